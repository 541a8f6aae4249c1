"""What the datatypes that hold quantities share: reading them, embedding them and writing them."""

import datetime
from collections.abc import Callable, Sequence
from decimal import Decimal
from typing import Any, Self

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray
from tensordict import TensorDict
from torch import Tensor, nn

import relflow as rf
from relflow_types_builtin.numbers.scale import LARGEST, Scale, learn_scales, moments, observed
from relflow_types_builtin.numbers.waves import Waves, first_of, learn_gains, waves

TYPES = (bool | int | float | Decimal, datetime.timedelta)
MATCHERS: dict[type, Any] = {Decimal: pa.types.is_decimal}

#: The slope that a trend keeps outside the range that training has met.
_EXTRAPOLATION_SLOPE = 0.05
PER_SECOND = {"s": 1.0, "ms": 1e3, "us": 1e6, "ns": 1e9}


def quantities(field: rf.RaggedField, learned: pa.DataType | None) -> NDArray[np.float64]:
    """The values as doubles, with durations in seconds whatever their unit."""
    values = field.scalars()
    is_duration = isinstance(values, pa.DurationArray)
    if learned is not None and isinstance(learned, pa.DurationType) != is_duration and len(values):
        field.refuse(0, f"of type {values.type}, but this field learned {learned}. Cast the column to that.")
    if is_duration:
        return np.asarray(values.cast(pa.int64()).to_numpy() / PER_SECOND[values.type.unit])
    if isinstance(values, pa.lib.IntegerArray):
        return np.asarray(values.to_numpy(), np.float64)
    doubles = values if isinstance(values, pa.DoubleArray) else values.cast(pa.float64(), safe=False)
    numbers: NDArray[np.float64] = doubles.to_numpy()
    field.require(
        np.abs(numbers) <= LARGEST, f"but a number must be finite and within ±{LARGEST:g}. Fix it, or make it null."
    )
    return numbers


def summarize(numbers: NDArray[np.float64]) -> TensorDict:
    """The moments of the numbers and of their asinh, which outliers barely move; and the first of the latter."""
    asinh = np.arcsinh(numbers)
    return observed(np.stack([numbers, asinh])).set("first", first_of(asinh))


class QuantityEmbedder(rf.ValueEmbedder):
    """The standardised value and its asinh give the trend. Its sines, with zero weights at first, add detail."""

    pointwise = True

    def __init__(self, schema: rf.Schema, address: rf.Address) -> None:
        super().__init__(schema, address)
        self.scale = Scale()
        self.waves = Waves(in_list=any(branch.length for branch in self.request.ancestors))
        self.project = nn.Linear(2 + Waves.WIDTH, schema.d_model, bias=False)
        nn.init.normal_(self.project.weight, std=0.3)
        self.project.weight.data[:, 2:] = 0

    def learn(self, summary: TensorDict) -> None:
        self.scale.learn(summary)
        learn_gains([self.waves], lambda _: summary["first"])

    def vectors(self, content: Tensor) -> Tensor:
        features = Group([self]).features(content[None])[0].T
        vectors: Tensor = self.project(features.to(self.project.weight.dtype))
        return vectors


class Group(rf.LinearGroup):
    def __init__(self, embedders: Sequence[QuantityEmbedder]) -> None:
        super().__init__(embedders)
        self.scales, self.waves = [each.scale for each in embedders], [each.waves for each in embedders]
        self.projections = [each.project for each in embedders]

    def learn(self, content: NDArray[np.float64], valued: NDArray[np.bool_]) -> None:
        views = np.stack([content, np.arcsinh(content)], axis=1)
        learn_scales(self.scales, moments(views, True if valued.all() else valued[:, None]))
        learn_gains(self.waves, lambda at: first_of(views[at, 1, valued[at]]))

    def features(self, content: Tensor) -> Tensor:
        mean, deviation, least, greatest = torch.stack([each.standard for each in self.scales]).unsqueeze(3).unbind(1)
        views = torch.stack([content, content.asinh()], dim=1)  # (fields, 2, values) in double precision
        # Training says nothing of what lies beyond its range, so a value there acts much as the nearest one within.
        training = self.embedders[0].training
        inside = views if training else views.clamp(least, greatest)
        standard = (inside - mean).div_(deviation).clamp_(-20, 20)
        if not training and not (content.is_cpu and inside.equal(views)):
            standard.add_((views - inside).div_(deviation).clamp_(-1e6, 1e6).asinh_(), alpha=_EXTRAPOLATION_SLOPE)
        return torch.cat([standard.float(), *waves(self.waves, inside.narrow(1, 1, 1))], dim=1)

    def weights(self) -> Tensor:
        return torch.stack([each.weight for each in self.projections]).transpose(1, 2)


def read(export: rf.ExportBase, source: rf.Source) -> rf.Symbol:
    """`quantities`, in a graph."""
    learned = export.module.source_type(export.address)
    return source.numbers(
        low=-LARGEST, high=LARGEST, durations=None if learned is None else pa.types.is_duration(learned)
    )


def embedded(embedder: QuantityEmbedder, numbers: rf.Symbol) -> rf.Symbol:
    """`QuantityEmbedder.vectors`, as a graph. The waves' gains join the weights."""
    graph, (mean, deviation, least, greatest) = numbers.graph, embedder.scale.standard.unsqueeze(2)
    row = numbers.unsqueeze(0)  # Items go along the last axis, where onnxruntime broadcasts quickly.
    views = graph.cat([row, row.asinh()], axis=0)
    inside = views.clamp(least, greatest)
    standard = ((inside - mean) / deviation).clamp(-20, 20).cast(np.float32)
    beyond = graph.op("Asinh", ((views - inside) / deviation).clamp(-1e6, 1e6).cast(np.float32))
    angles = inside[[1]].cast(np.float32) * embedder.waves.frequencies
    trend, detail = embedder.project.weight.T.tensor_split([2])
    weights = torch.cat([trend, _EXTRAPOLATION_SLOPE * trend, detail * embedder.waves.gains.repeat(2)[:, None]])
    return graph.op("Gemm", graph.cat([standard, beyond, angles.sin(), angles.cos()], axis=0), weights, transA=1)


class TensorField(rf.ValueField):
    @classmethod
    def encode(cls, field: rf.RaggedField, request: Any, context: rf.Context) -> NDArray[np.float64]:
        return quantities(field, context.source_type)


class Embedder(QuantityEmbedder):
    pass


def observe(field: rf.RaggedField, *, address: rf.Address, schema: rf.Schema, state: Any, learn: bool) -> Any:
    return summarize(quantities(field, None)) if learn else None


def learn(module: rf.ModelView, observation: TensorDict, *, address: rf.Address, strata: rf.Strata) -> None:
    module.embedder(address).learn(observation)


#: All that a datatype needs to read a quantity.
INPUT: tuple[Callable[..., Any], ...] = (TensorField, Embedder, Group, observe, learn)


class MeanDecoder(rf.DecoderBase):
    """One standardised number for each position, which starts near the field's mean."""

    def __init__(self, schema: rf.Schema, address: rf.Address) -> None:
        super().__init__(schema, address)
        self.head = nn.Linear(schema.d_model, 1, bias=False)
        self.head.weight.data *= 0.1

    def decode(self, pooled: Tensor) -> TensorDict:
        return TensorDict({"standard": self.head(pooled)[..., 0]}, pooled.shape[:-1])


class RootMeanSquare(rf.Metric):
    """Summed in double precision, since the squares of large values would overflow."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.total: Tensor | float = 0.0
        self.count = 0.0

    def update(self, mean_square: Tensor, count: float) -> None:
        self.total = self.total + mean_square.detach().double() * count
        self.count += count

    def merged(self, others: Sequence[Self]) -> Self:
        whole = type(self)()
        whole.total = sum(float(each.total) for each in (self, *others))
        whole.count = sum(each.count for each in (self, *others))
        return whole

    def compute(self) -> Tensor:
        return (torch.as_tensor(self.total, dtype=torch.float64) / self.count).sqrt()


def unit_of(module: rf.ModelView, address: rf.Address) -> pa.DataType:
    """The type that predictions are written in: the learned duration type, or double."""
    learned = module.source_type(address)
    return learned if learned is not None and pa.types.is_duration(learned) else pa.float64()


def in_unit(numbers: Tensor, unit: pa.DataType) -> pa.Array:
    values = numbers.flatten().cpu().numpy()
    if pa.types.is_duration(unit):
        return pa.array(np.rint(values * PER_SECOND[unit.unit]).astype(np.int64), unit)
    return pa.array(values, unit)


def residuals(predicted: pa.Array, actual: pa.Array) -> dict[str, pa.Table]:
    """Both as doubles, with durations in seconds."""

    def doubles(values: pa.Array) -> Any:
        if pa.types.is_duration(values.type):
            return np.asarray(values.cast(pa.int64())) / PER_SECOND[values.type.unit]
        return values.cast(pa.float64(), safe=False)

    return {"residuals": pa.table({"predicted": doubles(predicted), "actual": doubles(actual)})}
