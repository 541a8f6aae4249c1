"""Number: an integer, a float, a decimal or a duration."""

from typing import Literal

import pyarrow as pa
from torch import Tensor

import relflow as rf
from relflow_types_builtin import numeric

number = rf.Extension(name="number", types=numeric.TYPES, arrow=numeric.MATCHERS, packed=True, weighted=True)


@number.register
class Request(rf.RequestBase):
    """A quantity on any scale. As a target, it is written as `value`: its conditional mean, in the user's units."""

    type: Literal["number"] = "number"


for component in numeric.INPUT:
    number.register(component)


@number.register
class Decoder(numeric.MeanDecoder):
    def __init__(self, schema: rf.Schema, address: rf.Address) -> None:
        super().__init__(schema, address)
        self.rmse = numeric.RootMeanSquare()


@number.register
def loss(module: rf.Model, prediction: rf.Prediction, batch: numeric.TensorField, strata: rf.Strata) -> Tensor:
    """Squared error on a linear scale. Any other loss, or any curved scale, would not estimate the mean."""
    address, answered = prediction.address, batch.answered
    scale = module.embedder(address).scale
    standard, truths = prediction.payload["standard"][answered], batch.targets["content"][answered]
    if strata != rf.Strata.train:
        errors = scale.restore(standard) - truths
        rmse = module.decoder(address).rmse
        rmse.update(*batch.weighted_mean(errors.square()))
        module.track((address, strata, "rmse", "content"), value=rmse)
        module.track((address, strata, "mae", "content"), *batch.weighted_mean(errors.abs()))
        module.track((address, strata, "bias", "content"), *batch.weighted_mean(errors))
    return batch.weighted_mean((standard - scale.standardize(truths)).square())[0]


@number.register
def output(module: rf.Model, address: rf.Address) -> pa.StructType:
    return pa.struct({"value": numeric.unit_of(module, address)})


@number.register
def write(module: rf.Model, prediction: rf.Prediction, datatype: pa.StructType) -> pa.StructArray:
    values = module.embedder(prediction.address).scale.restore(prediction.payload["standard"])
    return pa.StructArray.from_arrays([numeric.in_unit(values, datatype[0].type)], fields=list(datatype))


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
    return numeric.residuals(output.field("value"), truth)
