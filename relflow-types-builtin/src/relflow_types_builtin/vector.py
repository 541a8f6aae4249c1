"""Vector: a list of numbers of one fixed width, such as an embedding from another model."""

from typing import Annotated, Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pydantic
from numpy.typing import NDArray
from tensordict import TensorDict
from torch import Tensor, nn

import relflow as rf
from relflow_types_builtin.numbers import quantities
from relflow_types_builtin.numbers.scale import LARGEST, Scale, observed

vector = rf.Extension(
    name="vector",
    types=(int | float,),
    packed=True,
    weighted=True,
    features="numbers",
    structural={"width": "Embedder"},
)


@vector.register
class Request(rf.RequestBase):
    """A list of `width` numbers. As a target, it is written as `value`: its conditional mean."""

    type: Literal["vector"] = "vector"
    width: Annotated[int, pydantic.Field(ge=1, le=65_536)]


def _rows(field: rf.RaggedField, width: int) -> NDArray[np.float64]:
    if not len(field.values):
        return np.zeros((0, width))
    if not hasattr(field.values, "value_lengths") or pa.types.is_nested(field.values.type.value_type):
        field.refuse(0, f"but a Vector takes a flat list of {width} numbers. For a single number, use Number.")
    widths = pc.list_value_length(field.values).to_numpy()
    field.require(widths == width, f"which is not of width {width}. Fix it, or use a Branch for lists of any length.")
    rows = field.values.flatten().cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False).reshape(-1, width)
    finite = (np.abs(rows) <= LARGEST).all(axis=1)
    field.require(finite, "but each element must be a finite number. Fix it, or make the whole vector null.")
    return np.asarray(rows)


@vector.register
class TensorField(rf.ValueField):
    @classmethod
    def encode(cls, field: rf.RaggedField, request: Request, context: rf.Context) -> NDArray[np.float64]:
        return _rows(field, request.width)


@vector.register
class Embedder(rf.ValueEmbedder):
    def __init__(self, schema: rf.Schema, address: rf.Address) -> None:
        super().__init__(schema, address)
        self.scale = Scale(self.request.width)
        self.project = nn.Linear(self.request.width, schema.d_model, bias=False)
        nn.init.normal_(self.project.weight, std=0.3 / self.request.width**0.5)

    def vectors(self, content: Tensor) -> Tensor:
        mean, deviation = self.scale()
        vectors: Tensor = self.project(((content - mean) / deviation).clamp(-20, 20).to(self.project.weight.dtype))
        return vectors


@vector.register
def observe(field: rf.RaggedField, *, address: rf.Address, schema: rf.Schema, state: Any, learn: bool) -> Any:
    return observed(_rows(field, schema.requests[address].width).T) if learn else None


@vector.register
def learn(module: rf.ModelView, observation: TensorDict, *, address: rf.Address, strata: rf.Strata) -> None:
    module.embedder(address).scale.learn(observation)


@vector.register
class Decoder(rf.DecoderBase):
    def __init__(self, schema: rf.Schema, address: rf.Address) -> None:
        super().__init__(schema, address)
        self.head = nn.Linear(schema.d_model, self.request.width, bias=False)
        self.head.weight.data *= 0.1
        self.rmse = quantities.RootMeanSquare()

    def decode(self, pooled: Tensor) -> TensorDict:
        return TensorDict({"standard": self.head(pooled)}, pooled.shape[:-1])


@vector.register
def loss(module: rf.ModelView, prediction: rf.Prediction, batch: TensorField, strata: rf.Strata) -> Tensor:
    address = prediction.address
    mean, deviation = module.embedder(address).scale()
    errors: Tensor = (prediction.payload["standard"] * deviation - (batch.targets["content"] - mean))[batch.answered]
    if strata != rf.Strata.train:
        module.decoder(address).rmse.update(*batch.weighted_mean(errors.square()))
        module.track((address, strata, "rmse", "content"), value=module.decoder(address).rmse)
    return batch.weighted_mean((errors / module.loss_scale(address, strata, deviation)).square())[0]


@vector.register
def output(module: rf.ModelView, address: rf.Address) -> pa.StructType:
    return pa.struct({"value": pa.list_(pa.float64(), module.schema.requests[address].width)})


@vector.register
def write(module: rf.ModelView, prediction: rf.Prediction, datatype: pa.StructType) -> pa.StructArray:
    mean, deviation = module.embedder(prediction.address).scale()
    values = (prediction.payload["standard"] * deviation + mean).flatten().cpu().numpy()
    return pa.StructArray.from_arrays([pa.FixedSizeListArray.from_arrays(values, len(mean))], fields=list(datatype))


@vector.register
class Export(rf.ExportBase):
    def encode(self, source: rf.Source) -> rf.Symbol:
        return source.numbers(width=self.request.width, low=-LARGEST, high=LARGEST)

    def embed(self, source: rf.Source) -> rf.Symbol:
        mean, deviation = self.embedder.scale()
        rows = self.encode(source)
        return rf.through(self.embedder.project, ((rows - mean) / deviation).clamp(-20, 20))

    def write(self, decoded: rf.Decoded) -> dict[str, rf.Symbol]:
        mean, deviation = self.embedder.scale()
        return {"value": rf.through(self.decoder.head, decoded.pooled).cast(np.float64) * deviation + mean}


@vector.register
def suggest(values: pa.Array, *, name: str, target: bool) -> rf.Suggestion | None:
    if not hasattr(values, "value_lengths") or not pa.types.is_floating(values.type.value_type):
        return None
    width, *others = pc.list_value_length(values).unique().to_pylist()
    if others or not 2 <= width <= 65_536 or values.flatten().is_null(nan_is_null=True).true_count:
        return None
    return rf.Suggestion(0.6, f"always {width:,} numbers", {"width": width})
