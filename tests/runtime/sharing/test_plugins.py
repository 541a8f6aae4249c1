"""A datatype that is built on the base classes shares, matches and points as the built-ins do."""

from typing import Literal

import pyarrow as pa
import pydantic
import pytest
import torch
from tensordict import TensorDict

import relflow as rf
from relflow.plugins.registry import registry
from tests.core.masking.models import awake, close
from tests.runtime.records import fitted
from tests.runtime.sharing.baskets import SKU, assert_shared


class Plain(rf.RequestBase):
    type: Literal["tag"] = "tag"


class WithOption(Plain):
    vocabulary: tuple[str, ...] = ()


class WithMethod(Plain):
    def vocabulary(self):
        return "its own"


class Embedder(rf.LabelEmbedder):
    def __init__(self, schema: rf.Schema, address: rf.Address):
        super().__init__(schema, address)
        self.table = self.vocabulary.table(schema.d_model, std=0.3)

    def vectors(self, content):
        return self.table(content)


class Decoder(rf.DecoderBase):
    def __init__(self, schema: rf.Schema, address: rf.Address):
        super().__init__(schema, address)
        self.pointer = rf.Pointer(self.request, schema.d_model)

    def decode(self, pooled):
        return TensorDict({}, pooled.shape[:-1])

    def point(self, pooled, held):
        self.given = held
        return held.candidates.padded(self.pointer(pooled, held))


def loss(module: rf.ModelView, prediction: rf.Prediction, batch: rf.TensorFieldBase, strata: rf.Strata):
    payload = prediction.payload[batch.answered]
    right = payload["held_labels"] == batch.targets["content"][batch.answered][:, None]
    return ((payload["held_scores"] - right.float()).square() * payload["held"]).sum(1).mean()


def output(module, address):
    return pa.struct({"held": pa.list_(pa.string())})


def write(module, prediction, datatype):
    held, labels = (prediction.payload[name].flatten(0, -2) for name in ("held", "held_labels"))
    values = module.embedder(prediction.address).vocabulary.take(labels[held], prediction.new_labels)
    offsets = [0, *held.sum(1).cumsum(0).tolist()]
    return pa.StructArray.from_arrays([pa.ListArray.from_arrays(offsets, values)], ["held"])


@pytest.fixture
def tag():
    def define(request=Plain, packed=True):
        extension = rf.Extension(name="tag", types=(str,), packed=packed)
        extension.register(pydantic.create_model("Request", __base__=request))
        for component in (type("TensorField", (rf.LabelField,), {}), Embedder, Decoder, loss, output, write):
            extension.register(component)
        return rf.datatype("tag")

    yield define
    registry.manager.unregister(name="tag")
    registry._scripted.discard("tag")


def row(ask, skus, hidden="", skipped=""):
    lines = [{"sku": sku, "hide": sku in hidden, "skip": sku in skipped} for sku in skus]
    return {"ask": ask, "lines": lines}


def declared(datatype, reconstruct=True):
    masks = [rf.Mask(query="hide", reconstruct=reconstruct), rf.Mask(query="skip", skip=True)]
    lines = rf.Branch(length=5, sku=datatype(mask=masks, **SKU))
    return rf.Model.xs(d_model=16, embed=True, ask=rf.Category(**SKU), lines=lines)


@pytest.mark.parametrize("packed", [True, False])
def test_a_decoder_is_given_the_visible_labels_with_their_tokens_and_owners(tag, packed):
    model = fitted(declared(tag(packed=packed)), [row("a", "abc", hidden="b"), row("d", "a", hidden="a")])
    assert_shared(model, "abcd", ["/ask", "/lines/sku"])
    rows = [row("x", "bxyz", hidden="y", skipped="b"), row(None, ""), row("a", "zcw", hidden="c")]
    written = model.predict(rows)["lines"].to_pylist()
    assert [sorted(written[0][2]["sku"]["held"]), sorted(written[2][1]["sku"]["held"])] == [[*"xz"], [*"awz"]]

    given = model.decoder("/lines/sku").given
    ask, sku = given.fields["/ask"], given.fields["/lines/sku"]
    assert (ask.owners.tolist(), sku.owners.tolist()) == ([0, 2], [0, 0, 2, 2])
    x, z, z_again, w = sku.labels.tolist()
    assert ask.labels.tolist() == [x, rf.Category.vocabulary(model, "/ask").index("a")]
    assert z == z_again
    assert len({x, z, w}) == 3
    assert max(x, z, w) <= -2
    assert sku.tokens.shape == (4, 16)


@pytest.mark.parametrize("packed", [True, False])
def test_new_labels_are_matched_by_equality_alone(tag, packed):
    model = awake(declared(tag(packed=packed), reconstruct=False), [row("a", "ab")])
    rows = [row("x", "zxy", skipped="z"), row("p", "rpq", skipped="r"), row("w", "zxy", skipped="z")]
    rows.append(row("z", "zxy", skipped="z"))
    match, renamed, none, skipped = model.predict(rows)["embedding"].to_pylist()
    assert match == close(renamed)
    assert none == close(skipped)
    assert not torch.allclose(torch.tensor(match), torch.tensor(none), atol=1e-3)


def test_a_request_keeps_a_vocabulary_option_of_its_own(tag, tmp_path):
    datatype = tag(WithOption)
    model = rf.Model.xs(a=datatype(vocabulary=["x"]), b=datatype(vocabulary=["y"], vocabulary_name="sku"))
    model.update("/a", embed=False).save(tmp_path / "model.relflow")
    requests = rf.Model.load(tmp_path / "model.relflow").schema.requests.values()
    assert [(each.vocabulary, each.vocabulary_name) for each in requests] == [(("x",), None), (("y",), "sku")]


def test_a_request_with_a_vocabulary_method_can_share(tag):
    model = awake(declared(tag(WithMethod)), [row("a", "bc")])
    assert_shared(model, "abc", ["/ask", "/lines/sku"])
    assert model.schema.requests["/lines/sku"].vocabulary() == "its own"


@pytest.mark.parametrize("packed", [True, False])
def test_exclude_seen_sees_a_plugins_labels_in_items_that_are_cut_off(tag, packed):
    lines = rf.Branch(length=2, sku=tag(packed=packed)(**SKU))
    model = rf.Model.xs(d_model=16, lines=lines, ask=rf.Category(mask=True, exclude_seen=True, **SKU))
    model.encode([row("a", "bc"), row("d", "ef")], "train")
    written = model.predict([row(None, "abcde"), row(None, "af")], warn=False)["ask"].to_pylist()
    assert [sorted(each["value"] for each in one["topk"]) for one in written] == [["f"], [*"bcde"]]
