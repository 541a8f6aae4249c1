"""A datatype of a few small integers: the suite's own input and target, beside the one under test."""

from typing import Any, Literal

import numpy as np
import pyarrow as pa
from tensordict import TensorDict
from torch import Tensor, nn
from torch.nn import functional

from relflow.address import Address
from relflow.arrow.ragged import RaggedField
from relflow.datatype.decoder import DecoderBase
from relflow.datatype.export import Decoded, ExportBase, Source, through
from relflow.datatype.graph import Symbol
from relflow.datatype.simple import ValueEmbedder, ValueField
from relflow.datatype.tensorfield import Context, TensorFieldBase
from relflow.plugins.extension import Extension
from relflow.schema.nodes import RequestBase
from relflow.schema.tree import Schema
from relflow.structs.packages import Prediction
from relflow.tokens import Strata
from relflow_runtime.model import Model

CLASSES = 8

probe = Extension(name="conformance_probe", types=(int,), packed=True)


@probe.register
class Request(RequestBase):
    type: Literal["conformance_probe"] = "conformance_probe"


@probe.register
class TensorField(ValueField):
    @classmethod
    def encode(cls, field: RaggedField, request: Any, context: Context) -> Any:
        return np.array(field.values.cast("int64"), dtype=np.int64)


@probe.register
class Embedder(ValueEmbedder):
    def __init__(self, schema: Schema, address: Address) -> None:
        super().__init__(schema, address)
        self.rows = nn.Embedding(CLASSES, schema.d_model)

    def vectors(self, content: Tensor) -> Tensor:
        return functional.embedding(content, self.rows.weight)


@probe.register
class Decoder(DecoderBase):
    task = "classes"

    def __init__(self, schema: Schema, address: Address) -> None:
        super().__init__(schema, address)
        self.head = nn.Linear(schema.d_model, CLASSES)

    def decode(self, pooled: Tensor) -> TensorDict:
        return TensorDict({"logits": self.head(pooled)}, pooled.shape[:-1])


@probe.register
def loss(module: Model, prediction: Prediction, batch: TensorFieldBase, strata: Strata) -> Tensor:
    logits, answered = prediction.blended(prediction.payload["logits"]), batch.answered
    return functional.cross_entropy(logits[answered], batch.targets["content"][answered])


@probe.register
def output(module: Model, address: Address) -> pa.StructType:
    return pa.struct({"log_odds": pa.float32()})


@probe.register
def write(module: Model, prediction: Prediction, datatype: pa.StructType) -> pa.StructArray:
    """Of 1 against 0."""
    logits = prediction.blended(prediction.payload["logits"]).float().cpu().numpy()
    return pa.StructArray.from_arrays([logits[:, 1] - logits[:, 0]], fields=list(datatype))


@probe.register
class Export(ExportBase):
    def embed(self, source: Source) -> Symbol:
        return through(self.embedder.rows, source.numbers(low=0, high=CLASSES - 1).cast(np.int64))

    def write(self, decoded: Decoded) -> dict[str, Symbol]:
        logits = decoded.blended(through(self.decoder.head, decoded.pooled))
        return {"log_odds": logits.column(1) - logits.column(0)}
