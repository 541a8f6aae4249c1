"""Category: one label out of a vocabulary that grows as training meets new ones."""

from typing import Literal

import pyarrow as pa
from tensordict import TensorDict
from torch import Tensor, nn

import relflow as rf
from relflow_types_builtin import choice, labels

category = rf.Extension(name="category", types=labels.TYPES, arrow=labels.MATCHERS, packed=True)


@category.register
class Request(labels.LabelRequest):
    """A label, as the user writes it. As a target, it is written as `value`, `probability` and `topk`."""

    type: Literal["category"] = "category"


@category.register
class TensorField(labels.ScalarField):
    pass


@category.register
class Embedder(labels.ScalarEmbedder):
    def __init__(self, schema: rf.Schema, address: rf.Address) -> None:
        super().__init__(schema, address)
        self.table = self.vocabulary.table(schema.d_model, std=0.3)

    def vectors(self, content: Tensor) -> Tensor:
        vectors: Tensor = self.table(content)  # An unknown label gets zeros.
        return vectors


@category.register
class Decoder(rf.DecoderBase):
    """Gives a query for each position. It is only scored against the labels that are needed."""

    def __init__(self, schema: rf.Schema, address: rf.Address) -> None:
        super().__init__(schema, address)
        self.head = nn.Linear(schema.d_model, schema.d_model)

    def attach(self, embedder: Embedder) -> None:
        self.table = embedder.vocabulary.table(self.head.out_features, std=0.02)

    def decode(self, pooled: Tensor) -> TensorDict:
        return TensorDict({"query": self.head(pooled)}, pooled.shape[:-1])

    def keys(self, slots: Tensor) -> Tensor:
        return self.table.rows(slots)


@category.register
def loss(module: rf.Model, prediction: rf.Prediction, batch: TensorField, strata: rf.Strata) -> Tensor:
    return choice.loss(module, prediction, batch, strata)


@category.register
def output(module: rf.Model, address: rf.Address) -> pa.StructType:
    return choice.output(module, address)


@category.register
def write(module: rf.Model, prediction: rf.Prediction, datatype: pa.StructType) -> pa.StructArray:
    return choice.write(module, prediction, datatype)
