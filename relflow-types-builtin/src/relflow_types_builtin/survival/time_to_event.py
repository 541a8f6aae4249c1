"""TimeToEvent: a wait for something to happen, which may have been cut short before it did."""

import datetime
import logging
import math
from collections.abc import Iterable
from typing import Annotated, Any, Literal

import numpy as np
import pyarrow as pa
import pydantic
import torch
from tensordict import TensorDict
from torch import Tensor, nn

import relflow as rf
from relflow_types_builtin import binary_metrics
from relflow_types_builtin.numbers import quantities
from relflow_types_builtin.numbers.scale import LARGEST, Scale, observed
from relflow_types_builtin.survival import curve as survival_curve
from relflow_types_builtin.survival import waits
from relflow_types_builtin.survival.curve import Curve
from relflow_types_builtin.survival.metrics import Survival

time_to_event = rf.Extension(
    name="time_to_event", types=(dict,), packed=True, weighted=True, structural={}, maximized=("concordance",)
)

Positive = Annotated[float, pydantic.Field(gt=0.0, le=LARGEST)]
Length = Annotated[datetime.timedelta, pydantic.Field(gt=datetime.timedelta(0))]
Horizon = Annotated[Positive | Length, pydantic.Field(union_mode="left_to_right")]


@time_to_event.register
class Request(rf.RequestBase):
    """A struct of `duration` and `observed`, which is false if the event had not come when the watching ended.

    As a target, it is written as `median`, the predicted wait, and `horizons`, a list of `{horizon, probability}`.

    Attributes:
        horizons: The times by which to give the chance of the event: numbers in the unit of `duration`, or timedeltas
            if it holds those.
    """

    type: Literal["time_to_event"] = "time_to_event"
    horizons: Annotated[tuple[Horizon, ...], rf.Role.horizons] = pydantic.Field(default=(), max_length=999)

    @pydantic.field_validator("horizons")
    @classmethod
    def check_horizons(cls, horizons: tuple[Any, ...]) -> tuple[Any, ...]:
        if len(set(map(type, horizons))) > 1 or list(horizons) != sorted(set(horizons)):
            raise ValueError("horizons must be all numbers or all timedeltas, and ascend with none repeated.")
        return horizons


@time_to_event.register
class TensorField(rf.ValueField):
    @classmethod
    def encode(cls, field: rf.RaggedField, request: Request, context: rf.Context) -> Any:
        return np.stack(waits.read(field, request.horizons, context.source_type), axis=1)  # (values, 2)


@time_to_event.register
class Embedder(rf.LinearEmbedder):
    width = 3

    def __init__(self, schema: rf.Schema, address: rf.Address) -> None:
        super().__init__(schema, address)
        self.scale = Scale(survival_curve.SUMMARIES)

    def vectors(self, content: Tensor) -> Tensor:
        time, sign = survival_curve.standard(self.scale, content[:, 0]), 2 * content[:, 1] - 1
        return super().vectors(torch.stack([time, sign, time * sign], dim=1).to(self.linear.weight.dtype))


@time_to_event.register
def observe(field: rf.RaggedField, *, address: rf.Address, schema: rf.Schema, state: Any, learn: bool) -> Any:
    if not learn:
        return None
    durations, events = waits.read(field, schema.requests[address].horizons, None)
    return observed(survival_curve.summarized(durations, events, waits.step_of(field.scalars().type)))


@time_to_event.register
def learn(module: rf.ModelView, observation: TensorDict, *, address: rf.Address, strata: rf.Strata) -> None:
    module.embedder(address).scale.learn(observation)


@time_to_event.register
class Decoder(rf.DecoderBase):
    """Gives each position a curve's height and slopes. They start as those of one log-logistic distribution."""

    normalized, score_member = False, "shift"

    def __init__(self, schema: rf.Schema, address: rf.Address) -> None:
        super().__init__(schema, address)
        self.head = nn.Linear(schema.d_model, 1 + survival_curve.PIECES)
        self.head.weight.data *= 0.1
        self.head.bias.data.zero_()
        horizons = self.request.horizons
        self.survival = Survival(dict(zip(map(waits.name_of, horizons), waits.seconds(horizons), strict=True)))

    def calibrate(self, module: rf.ModelView, decoded: Iterable[tuple[rf.Prediction, TensorField]]) -> None:
        """There is nothing to adjust, but a fit that has met no event says so."""
        shares, _ = module.embedder(self.address).scale()
        if not shares[1]:
            logging.getLogger("relflow").warning(
                f"{self.address}: no wait in training ended after time 0, so the model cannot tell when any will. "
                "Check that `observed` is true where the event came."
            )

    def decode(self, pooled: Tensor) -> TensorDict:
        raw = self.head(pooled)
        return TensorDict({"shift": raw[..., 0], "bends": raw[..., 1:]}, pooled.shape[:-1])


def _curve(module: rf.ModelView, address: rf.Address, payload: Any) -> Curve:
    longest = waits.longest(waits.unit_of(module.source_type(address)))
    return Curve.of(
        module.embedder(address).scale, payload["shift"].flatten(), payload["bends"].flatten(0, -2), longest
    )


@time_to_event.register
def loss(module: rf.ModelView, prediction: rf.Prediction, batch: TensorField, strata: rf.Strata) -> Tensor:
    address, answered = prediction.address, batch.answered
    curve = _curve(module, address, prediction.payload[answered])
    durations, events = batch.targets["content"][answered].T
    if strata != rf.Strata.train:
        survival = module.decoder(address).survival
        horizons = durations.new_tensor(waits.seconds(module.schema.requests[address].horizons))
        reached = curve.reached(durations, events > 0)
        times = survival_curve.standard(curve.scale, durations)
        answers = torch.stack([durations, events, binary_metrics.weights_of(batch), times, *reached], dim=1)
        survival.update(torch.cat([curve.terms(), answers, curve.by(horizons)], dim=1))
        module.track((address, strata, "survival", "content"), value=survival)
    stretch = (curve.time_unit / module.loss_scale(address, strata, curve.time_unit)).log()
    losses = stretch * curve.has_density(durations, events > 0) - curve.log_likelihood(durations, events > 0)
    return batch.weighted_mean(losses)[0]


@time_to_event.register
def output(module: rf.ModelView, address: rf.Address) -> pa.StructType:
    unit = waits.unit_of(module.source_type(address))
    return pa.struct({"median": unit, "horizons": pa.list_(pa.struct({"horizon": unit, "probability": pa.float32()}))})


@time_to_event.register
def write(module: rf.ModelView, prediction: rf.Prediction, datatype: pa.StructType) -> pa.StructArray:
    curve, unit = _curve(module, prediction.address, prediction.payload), datatype[0].type
    medians = curve.median()
    horizons = medians.new_tensor(waits.seconds(module.schema.requests[prediction.address].horizons))
    members = [
        quantities.in_unit(horizons.repeat(len(medians)), unit),
        curve.by(horizons).flatten().float().cpu().numpy(),
    ]
    entries = pa.StructArray.from_arrays(members, fields=list(datatype[1].type.value_type))
    lists = pa.ListArray.from_arrays(np.arange(len(medians) + 1, dtype=np.int32) * len(horizons), entries)
    return pa.StructArray.from_arrays([quantities.in_unit(medians, unit), lists], fields=list(datatype))


@time_to_event.register
class Export(rf.ExportBase):
    def embed(self, source: rf.Source) -> rf.Symbol:
        learned = self.module.source_type(self.address)
        timed = None if learned is None else pa.types.is_duration(waits.unit_of(learned))
        durations = source.numbers("duration", low=0.0, high=LARGEST, durations=timed)
        time = survival_curve.exported_standard(self.embedder.scale, durations)
        sign = source.booleans("observed").cast(np.float64) * 2 - 1
        return rf.through(self.embedder.linear, source.graph.stack([time, sign, time * sign]))

    def write(self, decoded: rf.Decoded) -> dict[str, Any]:
        raw, graph = rf.through(self.decoder.head, decoded.pooled), decoded.pooled.graph
        horizons = np.array(waits.seconds(self.request.horizons))
        longest = waits.longest(waits.unit_of(self.module.source_type(self.address)))
        bends = raw.cast(np.float64) @ np.eye(1 + survival_curve.PIECES)[:, 1:]
        shift = (raw.column(0) + decoded.counted).cast(np.float64)
        # ONNX has no use for an axis of no length, so a model without horizons computes one and keeps none.
        asked = horizons if len(horizons) else np.ones(1)
        median, chances = survival_curve.exported(self.embedder.scale, shift, bends, asked, longest)
        every = graph.full([raw.size(), 1], 0, np.float64) + asked
        entries = rf.Entries({"horizon": every, "probability": chances}, None if len(horizons) else every < 0)
        return {"median": median, "horizons": entries}


@time_to_event.register
def suggest(values: pa.Array, *, name: str, target: bool) -> rf.Suggestion | None:
    if not waits.are_waits(values):
        return None
    durations, events = waits.columns(values)
    ended = durations[(events > 0) & (durations > 0)]
    horizons: list[Any] = []
    if target and len(ended):
        timed, unit = pa.types.is_duration(waits.unit_of(values.type)), waits.step_of(values.type)
        # The quartiles, rounded down to one digit.
        quartiles = np.quantile(ended, [0.25, 0.5, 0.75]) / unit
        rounded = {float(f"{int(each / 10 ** (power := math.floor(math.log10(each))))}e{power}") for each in quartiles}
        horizons = [f"PT{math.ceil(each * unit)}S" if timed else each for each in sorted(rounded - {0.0})]
    reason = f"waits, of which {1 - events.mean():.0%} were cut short"
    if target and not events.any():
        reason = "waits, of which none has ended, so the model will never predict the event. Check `observed`"
    return rf.Suggestion(0.7, reason, {"horizons": list(dict.fromkeys(horizons))} if horizons else {})


@time_to_event.register
def compare(truth: pa.Array, output: pa.StructArray) -> dict[str, pa.Table]:
    durations, events = waits.columns(truth)
    lists = output.field("horizons")
    entries, owners = lists.flatten(), np.repeat(np.arange(len(lists)), lists.value_lengths().fill_null(0))
    answers = {"actual": durations, "observed": events > 0}
    chances = {"horizon": waits.doubles(entries.field("horizon")), "predicted": waits.doubles(entries.field(1))}
    return {
        "waits": pa.table({"predicted": waits.doubles(output.field("median"))} | answers),
        "chances": pa.table(chances | {name: column[owners] for name, column in answers.items()}),
    }
