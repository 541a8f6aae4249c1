"""What the datatypes that hold quantities share: reading them, their running scale, and their embedding."""

import datetime
from collections.abc import Callable
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray
from tensordict import TensorDict
from torch import Tensor, nn
from torchmetrics import Metric

import relflow as rf
from relflow_types_builtin.waves import Waves, first_of

TYPES = (bool | int | float | Decimal, datetime.timedelta)
MATCHERS: dict[type, Any] = {Decimal: pa.types.is_decimal}

_PLAIN = (pa.float64(), pa.int64())

#: Squares of larger values, summed over any data set, would leave the range of a double.
LARGEST = 1e100
#: The slope that a trend keeps outside the range that training has met.
_BEYOND = 0.05
PER_SECOND = {"s": 1.0, "ms": 1e3, "us": 1e6, "ns": 1e9}


def quantities(field: rf.RaggedField, learned: pa.DataType | None) -> NDArray[np.float64]:
    """The values as doubles, with durations in seconds whatever their unit."""
    values = field.scalars()
    if len(values) and learned is not None and pa.types.is_duration(learned) != pa.types.is_duration(values.type):
        field.refuse(0, f"of type {values.type}, but this field learned {learned}. Cast the column to that.")
    if pa.types.is_duration(values.type):
        return np.asarray(values.cast(pa.int64()).to_numpy() / PER_SECOND[values.type.unit])
    numbers = np.asarray(
        values.to_numpy() if values.type in _PLAIN else values.cast(pa.float64(), safe=False), np.float64
    )
    field.require(
        np.abs(numbers) <= LARGEST, f"but a number must be finite and within ±{LARGEST:g}. Fix it, or make it null."
    )
    return numbers


def moments(columns: NDArray[np.float64]) -> TensorDict:
    """The count, mean, sum of squared deviations, least and greatest of each of `(width, values)` columns."""
    width, count = columns.shape
    mean = columns.sum(axis=1) / max(count, 1)
    squares = np.square(columns - mean[:, None]).sum(axis=1)
    ends = columns.min(axis=1, initial=LARGEST), columns.max(axis=1, initial=-LARGEST)
    return TensorDict({"moments": torch.from_numpy(np.stack([np.full(width, float(count)), mean, squares, *ends]))})


def summarize(numbers: NDArray[np.float64]) -> TensorDict:
    """The moments of the numbers and of their asinh, which outliers barely move; and the first of the latter."""
    asinh = np.arcsinh(numbers)
    return moments(np.stack([numbers, asinh])).set("first", first_of(asinh))


class Scale(nn.Module):
    """The running mean and spread of some columns: by default, of a field's values and of their asinh."""

    moments: Tensor
    standard: Tensor  # (2, width) what `forward` gives, kept in step with the moments

    def __init__(self, width: int = 2) -> None:
        super().__init__()
        self.register_buffer("moments", moments(np.zeros((width, 0)))["moments"])
        self.register_buffer("standard", torch.zeros(2, width, dtype=torch.float64), persistent=False)
        self._derive()

    def learn(self, observation: TensorDict) -> None:
        count, mean, squares, least, greatest = self.moments.cpu().numpy()
        for more, other_mean, other_squares, low, high in rf.gather(observation["moments"].cpu().numpy()):
            share = more / np.maximum(count + more, 1)
            squares = squares + other_squares + np.square(other_mean - mean) * count * share
            count, mean = count + more, mean + (other_mean - mean) * share
            least, greatest = np.minimum(least, low), np.maximum(greatest, high)
        self.moments.copy_(torch.from_numpy(np.stack([count, mean, squares, least, greatest])))
        self._derive()

    def _derive(self) -> None:
        count, mean, squares = self.moments[:3].double().cpu().numpy()
        deviation = np.sqrt(squares / np.maximum(count, 1))
        deviation = np.where(deviation > 1e-14 * np.abs(mean), deviation, np.abs(mean) + (mean == 0))
        self.standard.copy_(torch.from_numpy(np.stack([mean, deviation])))
        self.learned = bool(count[0])

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        self._derive()

    def forward(self) -> tuple[Tensor, Tensor]:
        """Each `(width,)`: the mean and the standard deviation. A constant field takes its size, or one, as that."""
        mean, deviation = self.standard.unbind()
        return mean, deviation

    def nearest(self, views: Tensor) -> Tensor:
        """`(values, 2)` views, moved into the range that training has met, if it has met any."""
        return views.clamp(self.moments[3], self.moments[4]) if self.learned else views

    def standardize(self, numbers: Tensor) -> Tensor:
        mean, deviation = self()
        standard: Tensor = (numbers - mean[0]) / deviation[0]
        return standard

    def restore(self, standard: Tensor) -> Tensor:
        mean, deviation = self()
        numbers: Tensor = standard.double() * deviation[0] + mean[0]
        return numbers


class QuantityEmbedder(rf.ValueEmbedder):
    """The standardised value and its asinh give the trend. Waves over the asinh, starting silent, add the detail."""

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
        self.waves.learn(summary["first"])

    def vectors(self, content: Tensor) -> Tensor:
        mean, deviation = self.scale()
        views = torch.stack([content, content.asinh()], dim=1)  # (values, 2) in double precision
        # Training says nothing of what lies beyond its range, so a value there acts much as the nearest one within.
        inside = views if self.training else self.scale.nearest(views)
        standard = ((inside - mean) / deviation).clamp(-20, 20)
        if not (self.training or (views.is_cpu and views.equal(inside))):
            standard = standard + _BEYOND * ((views - inside) / deviation).clamp(-1e6, 1e6).asinh()
        features = torch.cat([standard.float(), *self.waves(inside[:, 1:])], dim=1)
        vectors: Tensor = self.project(features.to(self.project.weight.dtype))
        return vectors


class TensorField(rf.ValueField):
    @classmethod
    def encode(cls, field: rf.RaggedField, request: Any, context: rf.Context) -> NDArray[np.float64]:
        return quantities(field, context.source_type)


class Embedder(QuantityEmbedder):
    pass


def observe(field: rf.RaggedField, *, address: rf.Address, schema: rf.Schema, state: Any, learn: bool) -> Any:
    return summarize(quantities(field, None)) if learn else None


def learn(module: rf.Model, observation: TensorDict, *, address: rf.Address, strata: rf.Strata) -> None:
    module.embedder(address).learn(observation)


#: All that a datatype needs to read a quantity.
INPUT: tuple[Callable[..., Any], ...] = (TensorField, Embedder, observe, learn)


class MeanDecoder(rf.DecoderBase):
    """One standardised number for each position, which starts near the field's mean."""

    def __init__(self, schema: rf.Schema, address: rf.Address) -> None:
        super().__init__(schema, address)
        self.head = nn.Linear(schema.d_model, 1, bias=False)
        self.head.weight.data *= 0.1

    def decode(self, pooled: Tensor) -> TensorDict:
        return TensorDict({"standard": self.head(pooled)[..., 0]}, pooled.shape[:-1])


class RootMeanSquare(Metric):
    """Summed in double precision, where torchmetrics' own would overflow on large values."""

    sums: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.add_state("sums", torch.zeros(2, dtype=torch.float64), dist_reduce_fx="sum")

    def update(self, mean_square: Tensor, count: float) -> None:
        self.sums += torch.stack([mean_square * count, mean_square.new_tensor(count)])

    def compute(self) -> Tensor:
        return (self.sums[0] / self.sums[1]).sqrt()


def unit_of(module: rf.Model, address: rf.Address) -> pa.DataType:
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
