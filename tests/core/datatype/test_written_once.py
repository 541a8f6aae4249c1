"""A Group and an Export reuse a stock embedder, and the tools find options by their roles."""

from typing import Annotated, Literal

import numpy as np
import pyarrow as pa
import pytest
import torch

import relflow as rf
from relflow.plugins.registry import registry
from relflow_scoring import Scorer
from relflow_tools.models.outputs import options_to_rank


class Request(rf.RequestBase):
    type: Literal["stock"] = "stock"
    best: Annotated[int, rf.Role.ranking_length] = 3
    threshold: float = 0.5


class Numbers(rf.ValueField):
    @classmethod
    def encode(cls, field, request, context):
        return np.asarray(field.scalars(), dtype=np.float32)[:, None]


class Doubled(rf.LinearEmbedder):
    def vectors(self, content):
        return 2 * super().vectors(content)


LINEAR = Numbers, rf.LinearEmbedder, rf.LinearGroup, lambda self, source: source.numbers().unsqueeze()
TABLE = rf.LabelField, rf.TableEmbedder, rf.TableGroup, lambda self, source: source.labels(self.embedder.vocabulary)
KNOWN = [{"a": n % 3, "b": n % 4} for n in range(12)]
ROWS = pa.Table.from_pylist([*KNOWN, {"a": None, "b": 1}, {"a": 7, "b": None}])


@pytest.fixture
def stock():
    extension = rf.Extension(name="stock", types=(int,), packed=True)

    def model(field, embedder, group, encode, **options):
        for name, base in {"TensorField": field, "Embedder": embedder, "Group": group}.items():
            extension.register(type(name, (base,), {}))
        extension.register(type("Export", (rf.ExportBase,), {"encode": encode}))
        built = rf.Model.xs(d_model=8, seed=0, embed=True, a=rf.Stock(**options), b=rf.Stock(**options))
        built.encode(KNOWN, "train")
        return built

    extension.register(Request)
    yield model
    registry.manager.unregister(name="stock")
    registry._scripted.discard("stock")


def embeddings(table):
    return torch.tensor(table["embedding"].to_pylist())


@pytest.mark.parametrize("parts", [LINEAR, TABLE], ids=["linear", "table"])
def test_a_stock_embedder_gives_the_same_alone_in_a_group_and_exported(stock, parts):
    together, alone = stock(*parts), stock(*parts, mask=rf.Mask(rate=0.0))
    assert (len(together.network.groups), len(alone.network.groups)) == (1, 0)
    expected = embeddings(alone.predict(ROWS))
    assert len(expected.unique(dim=0)) == len(ROWS)
    torch.testing.assert_close(embeddings(together.predict(ROWS)), expected)
    torch.testing.assert_close(embeddings(Scorer.load(together.to_onnx()).predict(ROWS)), expected, atol=1e-4, rtol=0)


def test_an_embedder_with_arithmetic_of_its_own_is_never_taken_for_a_stock_one(stock):
    field, _, group, encode = LINEAR
    model = stock(field, Doubled, group, encode)
    with pytest.raises(rf.PluginError, match=r"/a.*Define Group\.features and Group\.weights"):
        model.predict(ROWS)
    with pytest.raises(rf.PluginError, match=r"/a.*Define Export\.embed"):
        model.to_onnx()


def test_an_option_is_found_by_its_role_and_never_by_its_name(stock):
    assert options_to_rank(rf.Stock(), 9) == {"best": 9}
    assert rf.Stock(best=4).value_for(rf.Role.ranking_length) == 4
    assert rf.Stock().value_for(rf.Role.ranking_filter) is None
    assert options_to_rank(rf.Set(), 9) == {"topk": 9, "threshold": None}
    assert options_to_rank(rf.Number(), 9) is None
    roles = {
        role: kind.option_for(role)
        for kind in (rf.Set, rf.Number, rf.TimeToEvent)
        for role in rf.Role
        if kind.option_for(role)
    }
    assert [roles[role] for role in rf.Role] == ["topk", "threshold", "horizons", "by", "p_unavailable", "exclude_seen"]
