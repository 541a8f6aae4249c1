"""Enum: one label out of a closed list. Any other value is an error."""

from collections.abc import Iterable, Set
from functools import cached_property
from typing import Annotated, Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pydantic
from numpy.typing import NDArray
from tensordict import TensorDict
from torch import Tensor, nn
from torch.nn import functional

import relflow as rf
from relflow_types_builtin.labels import one_label_target
from relflow_types_builtin.labels.options import RANKING, Count, as_labels

enum = rf.Extension(
    name="enum",
    types=(str, int | float),
    packed=True,
    weighted=True,
    features="label",
    maximized=RANKING,
    structural={"labels": "Embedder"},
)


@enum.register
class Request(rf.RequestBase):
    """A label from a fixed list. As a target, it is written as Category is.

    Attributes:
        labels: The only labels that are allowed: all strings or all integers.
        topk: How many of the likeliest labels to write.
    """

    type: Literal["enum"] = "enum"
    labels: tuple[pydantic.StrictStr | pydantic.StrictInt, ...] = pydantic.Field(min_length=1, max_length=65_536)
    topk: Annotated[Count, rf.Role.ranking_length] = 5

    @pydantic.field_validator("labels", mode="before")
    @classmethod
    def check_order(cls, labels: Any) -> Any:
        if isinstance(labels, str) or not isinstance(labels, Iterable):
            return labels
        # A set's order differs from one process to the next.
        ordered = sorted(labels, key=repr) if isinstance(labels, Set) else labels
        return [label.item() if isinstance(label, np.generic) else label for label in ordered]

    @pydantic.field_validator("labels")
    @classmethod
    def check_labels(cls, labels: tuple[str | int, ...]) -> tuple[str | int, ...]:
        if len(set(labels)) < len(labels) or len({isinstance(label, str) for label in labels}) > 1:
            raise ValueError("labels must be distinct, and either all strings or all integers.")
        if any(isinstance(label, int) and abs(label) >= 2**63 for label in labels):
            raise ValueError("labels beyond 64 bits must be written as strings.")
        return labels

    @cached_property
    def choices(self) -> pa.Array:
        return pa.array(self.labels)


@enum.register
class TensorField(rf.ValueField):
    @classmethod
    def encode(cls, field: rf.RaggedField, request: Request, context: rf.Context) -> NDArray[np.int64]:
        values = as_labels(field).values
        if not len(values):
            return np.zeros(0, dtype=np.int64)
        reason = f"which is not among {request.labels!r:.200}. Fix it, add it to labels, or use Category."
        if pa.types.is_integer(values.type) != pa.types.is_integer(request.choices.type):
            field.refuse(0, f"of type {values.type}, {reason}")
        places = pc.index_in(values, request.choices)
        field.require(places.is_valid(), reason)
        return np.asarray(places, dtype=np.int64)


@enum.register
class Embedder(rf.ValueEmbedder):
    def __init__(self, schema: rf.Schema, address: rf.Address) -> None:
        super().__init__(schema, address)
        self.rows = nn.Embedding(len(self.request.labels), schema.d_model)
        self.rows.weight.data *= 0.3

    def vectors(self, content: Tensor) -> Tensor:
        vectors: Tensor = self.rows(content)
        return vectors


@enum.register
class Decoder(rf.DecoderBase):
    task = "classes"

    def __init__(self, schema: rf.Schema, address: rf.Address) -> None:
        super().__init__(schema, address)
        self.head = nn.Linear(schema.d_model, len(self.request.labels))

    def decode(self, pooled: Tensor) -> TensorDict:
        return TensorDict({"logits": self.head(pooled).float()}, pooled.shape[:-1])


@enum.register
def loss(module: rf.ModelView, prediction: rf.Prediction, batch: TensorField, strata: rf.Strata) -> Tensor:
    logits = prediction.blended(prediction.payload["logits"])[batch.answered]
    truths = batch.targets["content"][batch.answered]
    log_loss, count = batch.weighted_mean(functional.cross_entropy(logits, truths, reduction="none"))
    for name, value in {"log_loss": log_loss, "accuracy": batch.weighted_mean(logits.argmax(1) == truths)[0]}.items():
        module.track((prediction.address, strata, name, "content"), value=value, count=count)
    return log_loss


@enum.register
def output(module: rf.ModelView, address: rf.Address) -> pa.StructType:
    entry = pa.struct({"value": module.schema.requests[address].choices.type, "probability": pa.float32()})
    return pa.struct([*entry, pa.field("topk", pa.list_(entry))])


@enum.register
def write(module: rf.ModelView, prediction: rf.Prediction, datatype: pa.StructType) -> pa.StructArray:
    request = module.schema.requests[prediction.address]
    k = min(request.topk, len(request.labels))
    chances = prediction.blended(prediction.payload["logits"]).softmax(-1)
    probabilities, places = (part.flatten().cpu().numpy() for part in chances.topk(k))
    entries = pa.StructArray.from_arrays([request.choices.take(places), probabilities], ["value", "probability"])
    starts = np.arange(0, len(entries) + 1, k, dtype=np.int32)
    members = [*entries.take(starts[:-1]).flatten(), pa.ListArray.from_arrays(starts, entries)]
    return pa.StructArray.from_arrays(members, fields=list(datatype))


@enum.register
class Export(rf.ExportBase):
    def encode(self, source: rf.Source) -> rf.Symbol:
        return source.labels(self.request.labels)

    def embed(self, source: rf.Source) -> rf.Symbol:
        return rf.through(self.embedder.rows, self.encode(source))

    def write(self, decoded: rf.Decoded) -> dict[str, Any]:
        labels, asked = self.request.labels, decoded.pooled.graph.ranking_length(self.address)
        k = (asked > 0).where(asked, self.request.topk).clamp(high=len(labels))
        chances, places = decoded.blended(rf.through(self.decoder.head, decoded.pooled)).softmax().topk(k)
        topk = rf.Entries({"value": rf.Slots(places, labels), "probability": chances})
        return {"value": rf.Slots(places.column(0), labels), "probability": chances.column(0), "topk": topk}


enum.register(one_label_target.compare)
