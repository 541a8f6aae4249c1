import sys

import pytest
import torch
from hypothesis import strategies as st

import relflow as rf
from relflow.testing import Conformance
from relflow_types_builtin import text_encoder

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
ANIMALS = "dog cat horse cow sheep rabbit lion tiger wolf goat pig monkey bear fox deer zebra".split()  # noqa: SIM905
VEHICLES = "car bus truck train bicycle boat van taxi tram ship scooter airplane lorry ferry tractor jeep".split()  # noqa: SIM905


def sightings(part):
    return [{"note": f"I saw a {word}", "animal": word in ANIMALS} for word in ANIMALS[part] + VEHICLES[part]]


def declare(encoder=ENCODER):
    return rf.Model.xs(note=rf.Text(model=encoder), animal=rf.Boolean(mask=True))


@pytest.fixture(scope="module")
def model():
    return declare().fit(sightings(slice(12)), None, max_epochs=30, enable_progress_bar=False)


def test_meaning_carries_over_to_words_that_training_never_met(model):
    assert model.evaluate(sightings(slice(12, None)))["/animal"]["auc"] > 0.9


def test_each_distinct_string_is_encoded_once(model, monkeypatch):
    read, encode = [], text_encoder.Reader._encode
    monkeypatch.setattr(text_encoder.Reader, "_encode", lambda self, *args: read.extend(args[0]) or encode(self, *args))
    rows = [{"note": note, "animal": n % 2} for n, note in enumerate(["first note", "second note", None] * 100)]
    declare().fit(rows, max_epochs=2, enable_progress_bar=False).predict(rows)
    assert sorted(read) == ["first note", "second note"]


def test_a_folder_is_an_encoder_and_a_changed_one_is_noticed(tmp_path):
    reader = text_encoder.reader(ENCODER, None, 256)
    reader.tokenizer.save_pretrained(tmp_path / "encoder")
    reader.encoder.save_pretrained(tmp_path / "encoder")
    model, rows = declare(tmp_path / "encoder"), sightings(slice(1))
    first, second = (each.predict(rows).flatten()["animal.probability"].to_numpy() for each in (model, declare()))
    assert first == pytest.approx(second, abs=1e-5)
    model.save(tmp_path / "model")
    assert (tmp_path / "model").stat().st_size < 1e6
    local = text_encoder.Reader(str(tmp_path / "encoder"), None, 256)
    local.encoder.embeddings.word_embeddings.weight.data *= -1
    local.encoder.save_pretrained(tmp_path / "changed")
    (tmp_path / "changed" / "model.safetensors").replace(tmp_path / "encoder" / "model.safetensors")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(text_encoder, "reader", text_encoder.Reader)
        with pytest.raises(rf.PluginError, match=r"/note: .* is not the encoder that this field was trained with"):
            rf.Model.load(tmp_path / "model").predict(rows)


def test_mixed_precision_takes_the_same_encoder_and_notices_a_slightly_different_one():
    model, rows = declare(), sightings(slice(2))
    with torch.autocast("cpu", torch.bfloat16):
        model.encode(rows)
        model.embedder("/note").probe *= 0.9988  # In bfloat16, this likeness is 1.
        with pytest.raises(rf.PluginError, match="is not the encoder"):
            model.encode(rows)


def test_a_folder_without_an_encoder_is_named(tmp_path):
    with pytest.raises(rf.PluginError, match=r"/note: the encoder .* cannot be loaded"):
        declare(tmp_path)


def test_without_transformers_the_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(rf.PluginError, match=r"Install relflow-types-builtin\[text\]"):
        declare()


def test_exporting_is_refused_by_name(model):
    with pytest.raises(rf.SchemaError, match=r"/note \(text has no Export"):
        model.to_onnx()


class TestConformance(Conformance):
    datatype = "text"
    values = st.text(max_size=12)
    options = {"model": ENCODER}  # noqa: RUF012
