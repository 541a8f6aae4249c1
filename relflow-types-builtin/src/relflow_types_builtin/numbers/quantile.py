"""Quantile: a number that is predicted as several quantiles of its distribution, which never cross."""

from typing import Annotated, Literal

import numpy as np
import pyarrow as pa
import pydantic
import torch
from tensordict import TensorDict
from torch import Tensor, nn
from torch.nn import functional

import relflow as rf
from relflow_types_builtin import migrations
from relflow_types_builtin.numbers import quantities
from relflow_types_builtin.numbers.scale import LARGEST

quantile = rf.Extension(
    name="quantile",
    types=quantities.TYPES,
    arrow=quantities.MATCHERS,
    packed=True,
    weighted=True,
    features="numbers",
    structural={"quantiles": "Decoder"},
    version=2,
    migrate=migrations.quantity,
)

Level = Annotated[float, pydantic.Field(gt=0.0, lt=1.0)]


@quantile.register
class Request(rf.RequestBase):
    """A number whose range is to be predicted. The prediction is `quantiles`, a list of `{quantile, value}`.

    Attributes:
        quantiles: The quantiles to predict, in ascending order and between 0 and 1.
    """

    type: Literal["quantile"] = "quantile"
    quantiles: tuple[Level, ...] = pydantic.Field(default=(0.1, 0.5, 0.9), min_length=1, max_length=999)

    @pydantic.field_validator("quantiles")
    @classmethod
    def check_quantiles(cls, levels: tuple[float, ...]) -> tuple[float, ...]:
        if list(levels) != sorted(set(levels)):
            raise ValueError(f"quantiles={levels} must ascend, with none repeated.")
        return levels


for component in quantities.INPUT:
    quantile.register(component)


@quantile.register
class Decoder(rf.DecoderBase):
    """Works on the standardised asinh. Unlike a mean, a quantile survives any scale that keeps the order."""

    def __init__(self, schema: rf.Schema, address: rf.Address) -> None:
        super().__init__(schema, address)
        self.head = nn.Linear(schema.d_model, len(self.request.quantiles))
        self.head.weight.data *= 0.1
        # Start at the quantiles of a normal distribution.
        normal = torch.special.ndtri(torch.tensor(self.request.quantiles, dtype=torch.float64))
        self.head.bias.data.copy_(torch.cat([normal[:1], normal.diff().expm1().log()]))

    def decode(self, pooled: Tensor) -> TensorDict:
        raw = self.head(pooled).double()
        steps = torch.cat([raw[..., :1], functional.softplus(raw[..., 1:])], dim=-1)
        return TensorDict({"standard": steps.cumsum(-1)}, pooled.shape[:-1])


def _values(module: rf.ModelView, prediction: rf.Prediction) -> Tensor:
    mean, deviation = module.embedder(prediction.address).scale()
    values: Tensor = (prediction.payload["standard"] * deviation[1] + mean[1]).sinh()
    return values.clamp(-LARGEST, LARGEST)


def _pinball(shortfall: Tensor, levels: tuple[float, ...]) -> Tensor:
    return shortfall * (shortfall.new_tensor(levels) - (shortfall < 0).double())


@quantile.register
def loss(module: rf.ModelView, prediction: rf.Prediction, batch: quantities.TensorField, strata: rf.Strata) -> Tensor:
    address, answered = prediction.address, batch.answered
    levels, truths = module.schema.requests[address].quantiles, batch.targets["content"][answered][:, None]
    if strata != rf.Strata.train:
        shortfall = truths - _values(module, prediction)[answered]
        below = zip((f"below_{level}" for level in levels), (shortfall <= 0).T, strict=True)
        for name, values in (("pinball", _pinball(shortfall, levels)), *below):
            module.track((address, strata, name, "content"), *batch.weighted_mean(values))
    mean, deviation = module.embedder(address).scale()
    shortfall = truths.asinh() - mean[1] - prediction.payload["standard"][answered] * deviation[1]
    return batch.weighted_mean(_pinball(shortfall / module.loss_scale(address, strata, deviation[1]), levels))[0]


@quantile.register
def output(module: rf.ModelView, address: rf.Address) -> pa.StructType:
    entry = pa.struct({"quantile": pa.float64(), "value": quantities.unit_of(module, address)})
    return pa.struct({"quantiles": pa.list_(entry)})


@quantile.register
def write(module: rf.ModelView, prediction: rf.Prediction, datatype: pa.StructType) -> pa.StructArray:
    levels, entry = module.schema.requests[prediction.address].quantiles, datatype[0].type.value_type
    values = quantities.in_unit(_values(module, prediction), entry[1].type)
    entries = pa.StructArray.from_arrays([np.resize(levels, len(values)), values], fields=list(entry))
    starts = np.arange(0, len(values) + 1, len(levels), dtype=np.int32)
    return pa.StructArray.from_arrays([pa.ListArray.from_arrays(starts, entries)], fields=list(datatype))


@quantile.register
class Export(rf.ExportBase):
    def encode(self, source: rf.Source) -> rf.Symbol:
        return quantities.read(self, source)

    def embed(self, source: rf.Source) -> rf.Symbol:
        return quantities.embedded(self.embedder, self.encode(source))

    def write(self, decoded: rf.Decoded) -> dict[str, rf.Entries]:
        graph, levels, (mean, deviation) = decoded.pooled.graph, self.request.quantiles, self.embedder.scale()
        raw = rf.through(self.decoder.head, decoded.pooled)
        steps = graph.constant(np.arange(len(levels)) == 0).where(raw, graph.op("Softplus", raw))
        values = (steps.cast(np.float64).cumsum() * deviation[1] + mean[1]).sinh().clamp(-LARGEST, LARGEST)
        every = graph.full([raw.size(), 1], 0, np.float64) + levels
        return {"quantiles": rf.Entries({"quantile": every, "value": values})}


@quantile.register
def compare(truth: pa.Array, output: pa.StructArray) -> dict[str, pa.Table]:
    """The residuals of the quantile that is nearest to the median."""
    entries = output.field("quantiles").flatten()
    levels = entries.field("quantile").to_numpy()
    middle = levels[np.abs(levels - 0.5).argmin()] if len(levels) else 0.5
    return quantities.residuals(entries.field("value").filter(levels == middle), truth)
