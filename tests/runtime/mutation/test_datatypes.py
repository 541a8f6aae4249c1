"""Every built-in datatype through the changes that rebuild a leaf."""

import datetime
import types

import pytest
import torch

import relflow as rf
from relflow.schema.edits import options_of
from relflow_runtime.network.leaf import LeafNetwork
from relflow_types_builtin import text_encoder
from tests.runtime.mutation.shoppers import changed, fit, reloaded, state

DAY = datetime.date(2024, 3, 1)

#: A field, two values, and an option that its weights are built from.
CASES = {
    "boolean": (rf.Boolean(), [True, False], None),
    "number": (rf.Number(), [1.5, 1e9 + 0.1], None),
    "quantile": (rf.Quantile(), [1.5, 3.0], {"quantiles": (0.2, 0.5, 0.8)}),
    "category": (rf.Category(), ["a", "b"], None),
    "enum": (rf.Enum(labels=["a", "b"]), ["a", "b"], {"labels": ["b", "a"]}),
    "set": (rf.Set(), [["a"], ["a", "b"]], None),
    "cluster": (rf.Cluster(), ["a", "b"], {"bounds": (2, 8)}),
    "vector": (rf.Vector(width=2), [[1.0, 2.0], [0.0, 3.0]], {"width": 3}),
    "date_parts": (rf.DateParts(parts=["day"]), [DAY, DAY.replace(day=9)], {"parts": ["month"]}),
    "elapsed": (rf.Elapsed(since="/today"), [DAY, DAY.replace(day=9)], None),
    "hash": (rf.Hash(), ["a", "b"], None),
    "text": (rf.Text(model="letters"), ["a", "bb"], {"model": "words"}),
}


@pytest.fixture(autouse=True)
def _small_text_encoder(monkeypatch):
    reader = types.SimpleNamespace(read=lambda texts, device: torch.eye(4)[[len(text) % 4 for text in texts]])
    monkeypatch.setattr(text_encoder, "reader", lambda *_: reader)


@pytest.mark.parametrize("name", CASES)
def test_a_datatype_keeps_what_it_learned_through_changes(name, tmp_path):
    field, values, structural = CASES[name]
    rows = [{"today": DAY, "value": values[number % 2], "answer": number % 2} for number in range(8)]
    model = rf.Model(d_model=16, today=rf.DateParts, answer=rf.Boolean(mask=True))
    predictions = model.predict(rows)
    assert model.extend("/", value=field).predict(rows) == predictions

    mask = rf.Mask(rate=0.5, reconstruct=True) if "Decoder" in field.extension.components else 0.5
    fit(model.update("/value", mask=mask), rows)
    before, scores = state(model), model.evaluate(rows)
    model.update("/value", mask=False)
    if structural:
        with pytest.raises(rf.SchemaError, match=f"/value: {next(iter(structural))}= decides"):
            model.update("/value", **structural)
    model = reloaded(model.update("/value", active=False), tmp_path).update("/value", active=True, mask=mask)
    assert changed(before, state(model)) == set()
    assert model.evaluate(rows) == scores
    assert changed(before, state(model.reset("/value"))) == {"/value"}


def built_from(schema, address, option, decoded):
    """Whether the field's modules fail to be built from a request without `option`."""
    probe = rf.Schema(**options_of(schema), fields=schema.fields)
    request = probe.requests[address]
    vars(request)["embed"] |= decoded
    del vars(request)[option]
    try:
        LeafNetwork(probe, request)
    except rf.PluginError:
        return True
    return False


@pytest.mark.parametrize("name", CASES)
def test_a_builtin_declares_just_the_options_that_its_modules_are_built_from(name):
    field = CASES[name][0]
    schema, declared = rf.Schema(today=rf.DateParts, value=field), field.extension.structural
    for option in type(field).model_fields.keys() - rf.RequestBase.model_fields.keys():
        embedder = built_from(schema, "/value", option, decoded=False)
        either = built_from(schema, "/value", option, decoded="Decoder" in field.extension.components)
        assert declared.get(option) == ("Embedder" if embedder else "Decoder" if either else None)


@pytest.mark.parametrize(
    ("declared", "refused"),
    [(None, {"labels", "topk"}), ({"topk": "Embedder"}, {"topk"}), ({"labels": "Decoder"}, set()), ({}, set())],
)
def test_declared_options_are_structural_and_with_no_declaration_all_are(declared, refused, monkeypatch):
    monkeypatch.setattr(rf.Enum.extension, "structural", declared)
    model = rf.Model(d_model=16, value=rf.Enum(labels=["a", "b"]))
    model.encode([{"value": "a"}], "train")
    for option, value in {"labels": ["b", "a"], "topk": 1}.items():
        if option in refused:
            with pytest.raises(rf.SchemaError, match=f"{option}= decides"):
                model.update("/value", **{option: value})
        else:
            model.update("/value", **{option: value})


def test_a_mistaken_declaration_is_refused(monkeypatch):
    with pytest.raises(rf.PluginError, match="structural= maps an option"):
        rf.Extension(name="mistaken", types=(int,), structural=("width",))
    monkeypatch.setattr(rf.Vector.extension, "structural", {"widht": "Embedder"})
    with pytest.raises(rf.PluginError, match=r"'widht'.* closest name is 'width'"):
        rf.Vector.extension.register(rf.Vector)
