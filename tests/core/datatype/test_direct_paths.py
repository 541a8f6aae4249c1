"""A datatype joins the direct paths by saying so, and is otherwise free to use the names that they use."""

from typing import Literal

import pytest
import torch
from tensordict import TensorDict
from torch import nn

import relflow as rf
from relflow.plugins.registry import registry
from tests.runtime.records import fitted

ROWS = [{"lines": [{"tag": "ab"[number % 2]}] * (1 + number % 3), "y": "ab"[number % 2]} for number in range(8)]


class Request(rf.RequestBase):
    type: Literal["mark"] = "mark"
    scopes: int = 1
    holders: int = 2
    matched: bool = True


class Embedder(rf.LabelEmbedder):
    def __init__(self, schema: rf.Schema, address: rf.Address):
        super().__init__(schema, address)
        self.table = self.vocabulary.table(schema.d_model, fade=2)
        self.seen = self.vocabulary.table(1, std=0.0, learned=False)
        self.measures = nn.Identity()

    def vectors(self, content):
        return self.measures(self.table(content))


class Decoder(rf.DecoderBase):
    def __init__(self, schema: rf.Schema, address: rf.Address):
        super().__init__(schema, address)
        self.score, self.wide = nn.Linear(schema.d_model, 1), nn.Linear(schema.d_model, 1)

    @property
    def d_model(self):
        return self.score.in_features

    def decode(self, pooled):
        return TensorDict({"logit": self.score(pooled)[..., 0], "wide": self.wide(pooled)}, pooled.shape[:-1])


def field_with(**attributes):
    class Field(rf.LabelField):
        @classmethod
        def new(cls, **given):
            return super().new(**given).replace(**attributes)

    return Field


def loss(module: rf.ModelView, prediction: rf.Prediction, batch: rf.TensorFieldBase, strata: rf.Strata):
    return (prediction.payload["logit"] - batch.targets["content"])[batch.answered].square().mean()


@pytest.fixture
def marks():
    def define(member=None, field=rf.LabelField, packed=True, **options):
        extension = rf.Extension(name="mark", types=(str,), packed=packed)
        decoder = type("Decoder", (Decoder,), {"score_member": member})
        for component in (Request, type("TensorField", (field,), {}), Embedder, decoder, loss):
            extension.register(component)
        lines = rf.Branch(length=4, tag=rf.Mark(**options))
        return rf.Model.xs(d_model=8, lines=lines, y=rf.Mark(mask=True, **options))

    yield define
    registry.manager.unregister(name="mark")
    registry._scripted.discard("mark")


@pytest.mark.parametrize("packed", [True, False])
def test_a_plugins_labels_count_towards_a_plugins_score(marks, packed):
    model = fitted(marks("logit", packed=packed), ROWS, max_epochs=2)
    weights = model.network.leaves["/lines/tag"].counts["/y"].weight
    (low, high), tags = model.embedder("/y").vocabulary.labels, model.embedder("/lines/tag").vocabulary.labels
    assert weights[tags.index(low)] < 0 < weights[tags.index(high)]


def test_a_plugins_measurements_have_a_path_to_a_number(marks, monkeypatch):
    monkeypatch.setattr(Embedder, "binds_measures", True)
    model = rf.Model.xs(d_model=8, lines=marks().schema.branches["/lines"], y=rf.Number(mask=True))
    assert list(model.network.leaves["/lines/tag"].counts) == ["/y"]


@pytest.mark.parametrize("member", [None, "logit"])
def test_a_datatype_keeps_attributes_of_its_own(marks, member):
    model = fitted(marks(member, field_with(measures="its own")), ROWS)
    assert model(model.encode(ROWS))["/y"].payload["logit"].shape == (8,)


@pytest.mark.parametrize("attributes", [{"held": "its own"}, {"labels": None}])
def test_held_must_be_positions_and_ids_of_labels(marks, attributes):
    with pytest.raises(rf.PluginError, match=r"/lines/tag.*held=\(positions, ids\)|/y.*held=\(positions, ids\)"):
        marks("logit", field_with(**attributes)).encode(ROWS)


@pytest.mark.parametrize("member", ["missing", "wide"])
def test_a_score_member_must_be_one_number_for_each_position(marks, member):
    with pytest.raises(rf.PluginError, match=f"/y.*score_member is '{member}'.*shape"):
        fitted(marks(member), ROWS)


def test_statistics_stay_with_their_field_and_out_of_training(marks):
    model = fitted(marks(vocabulary="marks"), ROWS)
    first, second = (model.embedder(address) for address in ("/y", "/lines/tag"))
    assert first.table.weight is second.table.weight
    assert first.seen.weight is not second.seen.weight
    assert first.seen.rows().tolist() == [[0], [0]]
    assert not first.seen.weight.requires_grad


def test_first_rows_fade_with_the_root_of_their_slot():
    vocabulary = rf.Vocabulary()
    plain, fading = vocabulary.table(4), vocabulary.table(4, fade=2)
    fading.seed = plain.seed
    for table in (plain, fading):
        table.reserve(8)
        table.populate(8)
    torch.testing.assert_close(fading.rows()[[0, 1, 7]], plain.rows()[[0, 1, 7]] * torch.tensor([[1], [1], [0.5]]))
