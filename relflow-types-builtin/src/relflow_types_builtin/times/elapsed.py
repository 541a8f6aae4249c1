"""Elapsed: a point in time as its age, measured at the time in another field."""

import datetime
from typing import Any, Literal, Self, get_args

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from numpy.typing import NDArray
from tensordict import TensorDict
from torch import Tensor

import relflow as rf
from relflow_types_builtin import migrations
from relflow_types_builtin.numbers import quantities
from relflow_types_builtin.times import instants

elapsed = rf.Extension(
    name="elapsed",
    types=instants.TYPES,
    packed=True,
    weighted=True,
    features="numbers",
    structural={},
    version=2,
    migrate=migrations.quantity,
)


@elapsed.register
class Request(rf.RequestBase):
    """A date, a timestamp or ISO 8601 text, seen as its age. As a target, the mean age is written as `value`.

    Attributes:
        since: The address of the time to measure from, in this field's branch or one that encloses it.
            What came before that time has a positive age.
        timezone: The zone of values that have none. Without it, both times have a zone or neither does.
    """

    type: Literal["elapsed"] = "elapsed"
    since: str
    timezone: instants.Zone | None = None

    def references(self) -> tuple[str, ...]:
        return (self.since,)

    def post_bind_validate(self) -> None:
        other = next(leaf for branch in self.ancestors for leaf in branch.leaves if leaf.address == self.since)
        if not any(datetime.datetime in (family, *get_args(family)) for family in other.extension.types):
            raise ValueError(f"since={self.since!r} is a {other.type} field, not a time. Declare it as DateParts.")


def _reference_zone(schema: rf.Schema, request: Request) -> str | None:
    return getattr(schema.requests[request.since], "timezone", None) or request.timezone


def _read(field: rf.RaggedField, timezone: str | None) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
    micros, zoned = instants.read(field)
    if timezone is None or zoned.all():
        return micros, zoned
    local = pc.assume_timezone(
        pa.array(micros, pa.timestamp("us")), timezone, ambiguous="earliest", nonexistent="latest"
    )
    return np.where(zoned, micros, local.cast(pa.int64())), np.ones_like(zoned)


def _ages(
    field: rf.RaggedField, reference: rf.RaggedField, request: Request, zone: str | None
) -> tuple[Tensor, Tensor]:
    """In the field's geometry, the ages in seconds and where there is one."""
    micros, zoned = _read(field, request.timezone)
    then, then_zoned = (reference.place(part).ravel()[field.placement] for part in _read(reference, zone))
    aged = reference.state[field.placement] == rf.Tokens.valued
    field.require(
        ~aged | (zoned == then_zoned),
        f"but only one of it and {request.since} has a time zone. Say which zone the other is in, with timezone=.",
    )
    seconds = np.where(aged, (then - micros) / 1e6, 0.0)
    return torch.from_numpy(field.place(seconds)), torch.from_numpy(field.place(aged))


@elapsed.register
class TensorField(rf.TensorFieldBase):
    """An input whose reference is null or hidden has no age, and takes the state `other`."""

    @classmethod
    def new(
        cls,
        input: rf.RaggedField,
        target: rf.RaggedField,
        present: Tensor,
        trainable: Tensor,
        inferred: Tensor,
        address: rf.Address,
        schema: rf.Schema,
        strata: rf.Strata,
        context: rf.Context,
    ) -> Self:
        request = schema.requests[address]
        reference = context.references[request.since]
        zone = _reference_zone(schema, request)
        (ages, aged), (answers, answerable) = (_ages(field, reference, request, zone) for field in (input, target))
        state = torch.tensor(input.dense)
        targets = {"state": torch.tensor(target.dense), "content": answers, "aged": answerable}
        return cls(
            state=state.masked_fill((state == rf.Tokens.valued) & ~aged, rf.Tokens.other),
            content=ages,
            present=present,
            trainable=trainable,
            inferred=inferred,
            targets=TensorDict(targets, target.shape),
        )

    @property
    def answered(self) -> Tensor:
        aged: Tensor = self.targets["aged"]
        return self.trainable & aged


@elapsed.register
class Embedder(quantities.QuantityEmbedder):
    def bind(self, field: Any, strata: rf.Strata) -> rf.TensorFieldBase:
        """The scale is learned here, since `observe` is given the times and not their ages."""
        aged: TensorField = field
        if strata == rf.Strata.train:
            ages = torch.cat([aged.content[aged.state == rf.Tokens.valued], aged.targets["content"][aged.answered]])
            self.learn(quantities.summarize(ages.cpu().numpy()))
        return aged


@elapsed.register
class Decoder(quantities.MeanDecoder):
    pass


@elapsed.register
def loss(module: rf.ModelView, prediction: rf.Prediction, batch: TensorField, strata: rf.Strata) -> Tensor:
    """Squared error. A target with no age adds nothing to it."""
    address, answered = prediction.address, batch.answered
    scale = module.embedder(address).scale
    errors = scale.restore(prediction.payload["standard"][answered]) - batch.targets["content"][answered]
    if strata != rf.Strata.train and len(errors):
        module.track((address, strata, "mae", "content"), *batch.weighted_mean(errors.abs()))
    valued: Tensor = batch.trainable & (batch.targets["state"] == rf.Tokens.valued)
    squared, count = batch.weighted_mean((errors / module.loss_scale(address, strata, scale()[1][0])).square())
    total = float(valued.sum() if batch.sample_weight is None else batch.sample_weight[valued].sum())
    return squared * (count / total if total else 0.0)


@elapsed.register
def output(module: rf.ModelView, address: rf.Address) -> pa.StructType:
    return pa.struct({"value": pa.duration("us")})


@elapsed.register
def write(module: rf.ModelView, prediction: rf.Prediction, datatype: pa.StructType) -> pa.StructArray:
    ages = module.embedder(prediction.address).scale.restore(prediction.payload["standard"])
    return pa.StructArray.from_arrays([quantities.in_unit(ages, datatype[0].type)], fields=list(datatype))


@elapsed.register
class Export(rf.ExportBase):
    def encode(self, source: rf.Source) -> rf.Symbol:
        reference = source.reference(self.request.since)
        then = reference.times(timezone=_reference_zone(self.module.schema, self.request))
        micros = then - source.times(timezone=self.request.timezone, like=reference)
        source.state = (source.valued & ~reference.valued).where(rf.Tokens.other.value, source.state)
        seconds: rf.Symbol = micros.cast(np.float64) / 1e6
        return seconds

    def embed(self, source: rf.Source) -> rf.Symbol:
        return quantities.embedded(self.embedder, self.encode(source))

    def write(self, decoded: rf.Decoded) -> dict[str, rf.Symbol]:
        mean, deviation = self.embedder.scale()
        standard = rf.through(self.decoder.head, decoded.pooled).column(0).cast(np.float64)
        return {"value": standard * deviation[0] + mean[0]}
