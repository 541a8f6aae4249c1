"""Number: an integer, a float, a decimal or a duration."""

from typing import Annotated, Any, Literal, Self

import pyarrow as pa
import pydantic
import torch
from torch import Tensor

import relflow as rf
from relflow_types_builtin import migrations
from relflow_types_builtin.numbers import quantities
from relflow_types_builtin.numbers.mean_curve import MeanCurve
from relflow_types_builtin.numbers.measurements import Kinds, Measurements
from relflow_types_builtin.numbers.scale import Scale

number = rf.Extension(
    name="number",
    types=quantities.TYPES,
    arrow=quantities.MATCHERS,
    packed=True,
    weighted=True,
    features="numbers",
    structural={"by": "Embedder"},
    version=3,
    migrate=migrations.number,
)


@number.register
class Request(rf.RequestBase):
    """A quantity on any scale. As a target, it is written as `value`: its conditional mean, in the user's units.

    Attributes:
        by: The name of a field beside this one whose label says what the value measures. Each label gets its own scale.
    """

    type: Literal["number"] = "number"
    by: Annotated[pydantic.StrictStr | None, rf.Role.kind_field] = None

    def references(self) -> tuple[str, ...]:
        return () if self.by is None else (self.by if self.by.startswith("/") else self.parent.address.child(self.by),)

    def post_bind_validate(self) -> None:
        for other in (leaf for branch in self.ancestors for leaf in branch.leaves if leaf.address in self.references()):
            if other.type != "enum" and not issubclass(other.extension.components["TensorField"], rf.LabelField):
                raise ValueError(
                    f"by={self.by!r} is a {other.type} field, which has no single label. Declare it as a Category."
                )


@number.register
class TensorField(quantities.TensorField):
    @classmethod
    def new(cls, *given: Any, **named: Any) -> Self:
        field = super().new(*given, **named)
        for beside in named["context"].references.values():
            return field.replace(kinds=Kinds.of(named["input"], beside, named["strata"] == rf.Strata.train))
        return field


@number.register
class Embedder(quantities.Embedder):
    def __init__(self, schema: rf.Schema, address: rf.Address) -> None:
        super().__init__(schema, address)
        self.measurements = None if self.request.by is None else Measurements(schema.d_model)
        self.binds_measures = self.measurements is not None
        self.blank_when_hidden = self.measurements is None
        if self.binds_measures:
            del self.project  # The scale remains, for the field as a target.

    def bind(self, field: Any, strata: rf.Strata) -> rf.TensorFieldBase:
        bound: rf.TensorFieldBase = field if self.measurements is None else self.measurements.bind(field, strata)
        return bound

    def forward(self, inputs: rf.TensorInput) -> rf.Parcel:
        if self.measurements is None:
            return super().forward(inputs)
        assert inputs.members is not None
        return self.parcel(self.measurements(inputs.members.index_select(0, inputs.content)))


for component in (quantities.Group, quantities.observe, quantities.learn):
    number.register(component)


@number.register
class Decoder(quantities.MeanDecoder):
    """Its output passes through a `MeanCurve`. In earlier models that is never skewed, or there is none."""

    normalized, score_member, zero_is_prior = False, "standard", True
    comparable_loss, task = "squared_error", "number"
    curved: Tensor
    skewed: Tensor

    def __init__(self, schema: rf.Schema, address: rf.Address) -> None:
        super().__init__(schema, address)
        self.rmse = quantities.RootMeanSquare()
        self.register_buffer("curved", torch.tensor(True))
        self.register_buffer("skewed", torch.tensor(True))

    def curve(self, scale: Scale) -> MeanCurve:
        return MeanCurve.of(scale) if self.skewed else MeanCurve()


def _means(module: rf.ModelView, address: rf.Address, raw: Tensor) -> Tensor:
    """Predictions in the user's units. Curved ones stay within the range that training has met."""
    scale: Scale = module.embedder(address).scale
    if not module.decoder(address).curved:
        return scale.restore(raw)
    means = scale.restore(module.decoder(address).curve(scale)(raw.double()))
    return means.clamp(scale.standard[2, 0], scale.standard[3, 0])


def _values(module: rf.ModelView, prediction: rf.Prediction) -> Tensor:
    """The whole model's predictions. A blend stays within training's range too."""
    means = _means(module, prediction.address, prediction.payload["standard"])
    if prediction.blend is None:
        return means
    return prediction.blended(means).clamp(*module.embedder(prediction.address).scale.standard[2:, 0])


@number.register
def loss(module: rf.ModelView, prediction: rf.Prediction, batch: quantities.TensorField, strata: rf.Strata) -> Tensor:
    """Squared error in standard deviations. Training takes its counterpart for the decoder's curve."""
    address, answered = prediction.address, batch.answered
    scale = module.embedder(address).scale
    raw, truths = prediction.payload["standard"][answered], batch.targets["content"][answered]
    errors = _values(module, prediction)[answered] - truths
    squared_error, count = batch.weighted_mean((errors / module.loss_scale(address, strata, scale()[1][0])).square())
    if strata == rf.Strata.train:
        # The decoder names this as its `comparable_loss`.
        module.track((address, strata, "squared_error", "content"), squared_error, count)
        if module.decoder(address).curved:
            return batch.weighted_mean(module.decoder(address).curve(scale).deviance(raw, scale.standardize(truths)))[0]
    else:
        rmse = module.decoder(address).rmse
        rmse.update(*batch.weighted_mean(errors.square()))
        module.track((address, strata, "rmse", "content"), value=rmse)
        module.track((address, strata, "mae", "content"), *batch.weighted_mean(errors.abs()))
        module.track((address, strata, "bias", "content"), *batch.weighted_mean(errors))
    return squared_error


@number.register
def output(module: rf.ModelView, address: rf.Address) -> pa.StructType:
    return pa.struct({"value": quantities.unit_of(module, address)})


@number.register
def write(module: rf.ModelView, prediction: rf.Prediction, datatype: pa.StructType) -> pa.StructArray:
    values = _values(module, prediction)
    return pa.StructArray.from_arrays([quantities.in_unit(values, datatype[0].type)], fields=list(datatype))


@number.register
class Export(rf.ExportBase):
    def encode(self, source: rf.Source) -> rf.Symbol:
        return quantities.read(self, source)

    def embed(self, source: rf.Source) -> rf.Symbol:
        numbers = self.encode(source)
        for beside in map(source.reference, self.request.references()):
            vectors: rf.Symbol = self.embedder.measurements.exported(source, numbers, beside)
            return vectors
        return quantities.embedded(self.embedder, numbers)

    def write(self, decoded: rf.Decoded) -> dict[str, rf.Symbol]:
        mean, deviation, least, greatest = self.embedder.scale.standard[:, 0]
        raw = (rf.through(self.decoder.head, decoded.pooled).column(0) + decoded.counted).cast("float64")
        means = raw * deviation + mean
        if self.decoder.curved:
            means = (self.decoder.curve(self.embedder.scale)(raw) * deviation + mean).clamp(least, greatest)
        return {"value": means if decoded.blend is None else decoded.blended(means).clamp(least, greatest)}


@number.register
def suggest(values: pa.Array, *, name: str, target: bool) -> rf.Suggestion | None:
    if pa.types.is_nested(values.type) or pa.types.is_boolean(values.type):
        return None
    if pa.types.is_duration(values.type):
        return rf.Suggestion(0.5, "lengths of time")
    numbers = values.cast(pa.float64(), safe=False).to_numpy()
    return rf.Suggestion(0.5, f"numbers from {numbers.min():,.7g} to {numbers.max():,.7g}")


@number.register
def compare(truth: pa.Array, output: pa.StructArray) -> dict[str, pa.Table]:
    return quantities.residuals(output.field("value"), truth)
