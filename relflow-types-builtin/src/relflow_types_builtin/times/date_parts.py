"""DateParts: where a date or a timestamp falls in the cycles of the calendar and the clock."""

import math
from collections.abc import Callable
from typing import Annotated, Any, Literal, NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pydantic
import torch
from numpy.typing import NDArray
from tensordict import TensorDict
from torch import Tensor, nn
from torch.nn import functional

import relflow as rf
from relflow_types_builtin.times import calendar_export, instants

date_parts = rf.Extension(
    name="date_parts",
    types=instants.TYPES,
    packed=True,
    weighted=True,
    features="numbers",
    maximized="*_accuracy",
    structural={"parts": "Embedder"},
)


class Cycle(NamedTuple):
    read: Callable[[pa.Array], pa.Array]
    first: int
    size: int


Part = Literal["month", "day_of_year", "day", "weekday", "hour", "minute", "second"]
CYCLES: dict[Part, Cycle] = {
    "month": Cycle(pc.month, 1, 12),
    "day_of_year": Cycle(pc.day_of_year, 1, 366),
    "day": Cycle(pc.day, 1, 31),
    "weekday": Cycle(pc.day_of_week, 0, 7),
    "hour": Cycle(pc.hour, 0, 24),
    "minute": Cycle(pc.minute, 0, 60),
    "second": Cycle(pc.second, 0, 60),
}
_HARMONICS = 6


@date_parts.register
class Request(rf.RequestBase):
    """A date, a timestamp or ISO 8601 text. As a target, each part is written as `value` and `probability`.

    Attributes:
        parts: The cycles that the model sees.
        timezone: The zone whose clock is read. A value with no zone is taken to be on that clock already.
            By default, zoned values are read in UTC, and a field takes values either with a zone or without.
    """

    type: Literal["date_parts"] = "date_parts"
    parts: Annotated[tuple[Part, ...], pydantic.Field(min_length=1)] = ("month", "day", "weekday", "hour")
    timezone: instants.Zone | None = None

    @pydantic.model_validator(mode="after")
    def check_parts(self) -> Self:
        if len(set(self.parts)) < len(self.parts):
            raise ValueError(f"parts={self.parts} has a repeat. Name each part once.")
        return self


@date_parts.register
class TensorField(rf.TensorFieldBase):
    """Content is each part's place in its cycle, from zero."""

    #: For values with a zone (True) and without (False), a description of the batch's first.
    kinds: dict[bool, str]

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
        kinds: dict[bool, str] = {}

        def content(field: rf.RaggedField) -> Tensor:
            micros, zoned = instants.read(field)
            for index in np.sort(np.unique(zoned, return_index=True)[1]):
                place = "the data" if field.rows is None else f"row {field.rows[index]:,}"
                kinds.setdefault(bool(zoned[index]), f"{place} has {field.values[index].cast(pa.string())}")
            return torch.from_numpy(field.place(_places(micros, zoned, schema.requests[address])))

        return cls(
            state=torch.tensor(input.dense),
            content=content(input),
            present=present,
            trainable=trainable,
            inferred=inferred,
            targets=TensorDict({"state": torch.tensor(target.dense), "content": content(target)}, target.shape),
            kinds=kinds,
        )


def _places(micros: NDArray[np.int64], zoned: NDArray[np.bool_], request: Request) -> NDArray[np.int64]:
    clock = pa.array(micros, pa.timestamp("us"))
    if request.timezone is not None and zoned.any():
        clock = pc.if_else(zoned, pc.local_timestamp(pa.array(micros, pa.timestamp("us", request.timezone))), clock)
    return np.stack([CYCLES[part].read(clock).to_numpy() - CYCLES[part].first for part in request.parts], axis=1)


@date_parts.register
class Embedder(rf.ValueEmbedder):
    """Waves around each cycle, so that December lies beside January. The finer waves start quieter."""

    steps: Tensor
    zoned: Tensor

    def __init__(self, schema: rf.Schema, address: rf.Address) -> None:
        super().__init__(schema, address)
        sizes = torch.tensor([CYCLES[part].size for part in self.request.parts])
        harmonics = torch.arange(1, _HARMONICS + 1)
        self.register_buffer("steps", 2 * math.pi * harmonics / sizes[:, None], persistent=False)
        self.project = nn.Linear(2 * self.steps.numel(), schema.d_model, bias=False)
        nn.init.normal_(self.project.weight, std=0.25 / math.sqrt(len(sizes)))
        self.project.weight.data /= harmonics.repeat(2 * len(sizes))
        #: Whether training met values with a zone (1) or without (0). The Arrow type of text does not say.
        self.register_buffer("zoned", torch.tensor(-1))

    def bind(self, field: Any, strata: rf.Strata) -> rf.TensorFieldBase:
        """Refuse to compare a clock in UTC with one in a zone that nobody named."""
        checked: TensorField = field
        if self.request.timezone is not None:
            return checked
        training = strata == rf.Strata.train
        for kinds in rf.gather(checked.kinds) if training else [checked.kinds]:
            for zoned, example in kinds.items():
                if training and self.zoned < 0:
                    self.zoned.fill_(zoned)
                if self.zoned == int(not zoned):
                    has, learned = ("a", "without") if zoned else ("no", "with")
                    raise rf.DataError.at(
                        self.address,
                        f"{example}, with {has} time zone, but this field learned times {learned} one. "
                        "Convert the column, or train with timezone= to say which clock both are on.",
                    )
        return checked

    def vectors(self, content: Tensor) -> Tensor:
        angles = (content[..., None] * self.steps).flatten(1)
        vectors: Tensor = self.project(torch.cat([angles.sin(), angles.cos()], dim=1))
        return vectors


@date_parts.register
class Decoder(rf.DecoderBase):
    def __init__(self, schema: rf.Schema, address: rf.Address) -> None:
        super().__init__(schema, address)
        self.heads = nn.ModuleDict({part: nn.Linear(schema.d_model, CYCLES[part].size) for part in self.request.parts})

    def decode(self, pooled: Tensor) -> TensorDict:
        return TensorDict({part: head(pooled) for part, head in self.heads.items()}, pooled.shape[:-1])


@date_parts.register
def loss(module: rf.ModelView, prediction: rf.Prediction, batch: TensorField, strata: rf.Strata) -> Tensor:
    """The mean of the parts' cross-entropies. A mean angle would put a shop open at 9 and at 21 at neither."""
    address, answered = prediction.address, batch.answered
    losses = []
    for part, truths in zip(module.schema.requests[address].parts, batch.targets["content"][answered].T, strict=True):
        logits = prediction.payload[part][answered].float()
        log_loss, count = batch.weighted_mean(functional.cross_entropy(logits, truths, reduction="none"))
        losses.append(log_loss)
        if strata != rf.Strata.train:
            accuracy, _ = batch.weighted_mean(logits.argmax(1) == truths)
            for name, value in {"log_loss": log_loss, "accuracy": accuracy}.items():
                module.track((address, strata, f"{part}_{name}", "content"), value=value, count=count)
    return torch.stack(losses).mean()


@date_parts.register
def output(module: rf.ModelView, address: rf.Address) -> pa.StructType:
    entry = pa.struct({"value": pa.int64(), "probability": pa.float32()})
    return pa.struct(dict.fromkeys(module.schema.requests[address].parts, entry))


@date_parts.register
def write(module: rf.ModelView, prediction: rf.Prediction, datatype: pa.StructType) -> pa.StructArray:
    entries = []
    for part in datatype:
        probabilities, places = prediction.payload[part.name].flatten(0, -2).float().softmax(1).cpu().max(1)
        members = [places.numpy() + CYCLES[part.name].first, probabilities.numpy()]
        entries.append(pa.StructArray.from_arrays(members, fields=list(part.type)))
    return pa.StructArray.from_arrays(entries, fields=list(datatype))


@date_parts.register
class Export(rf.ExportBase):
    def encode(self, source: rf.Source) -> rf.Symbol:
        request, embedder = self.request, self.embedder
        zoned = bool(embedder.zoned) if request.timezone is None and embedder.zoned >= 0 else None
        places = calendar_export.places(source.times(timezone=request.timezone, clock=True, zoned=zoned))
        return source.graph.stack([places[part] for part in request.parts])

    def embed(self, source: rf.Source) -> rf.Symbol:
        graph, embedder, content = source.graph, self.embedder, self.encode(source).cast(np.float32)
        angles = (content.unsqueeze() * embedder.steps).reshape(source.count, embedder.steps.numel())
        return rf.through(embedder.project, graph.cat([angles.sin(), angles.cos()]))

    def write(self, decoded: rf.Decoded) -> dict[str, Any]:
        members = {}
        for part, head in self.decoder.heads.items():
            chance, place = rf.through(head, decoded.pooled).softmax().topk(1)
            members[part] = {"value": place.column(0) + CYCLES[part].first, "probability": chance.column(0)}
        return members


@date_parts.register
def suggest(values: pa.Array, *, name: str, target: bool) -> rf.Suggestion | None:
    """Only cycles that vary. The month also needs two years, or it would stand for the date itself."""
    try:
        for some in (values[:1], values):  # Most text is no time, which its first value shows.
            micros, zoned = instants.read(rf.RaggedField.packed(some, rf.Address(name), np.arange(len(some))))
    except rf.DataError:
        return None
    clock, days = pa.array(micros, pa.timestamp("us")), np.ptp(micros) / 86_400e6
    cycles: list[Part] = ["month", "weekday", "hour"] if days >= 730 else ["weekday", "hour"]
    parts = [part for part in cycles if len(CYCLES[part].read(clock).unique()) > 1] or ["month"]
    zone = getattr(values.type, "tz", None) or ("UTC" if zoned.any() else None)
    options = {"parts": parts} | ({"timezone": zone} if zone else {})
    return rf.Suggestion(0.6, f"times over {days:,.0f} days, read by their place in the calendar", options)
