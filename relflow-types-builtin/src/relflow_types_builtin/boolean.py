"""Boolean: true or false, also written as 1 or 0."""

import itertools
import math
from collections.abc import Iterable
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from numpy.typing import NDArray
from tensordict import TensorDict
from torch import Tensor, nn
from torch.nn import functional

import relflow as rf
from relflow_types_builtin import binary_metrics

boolean = rf.Extension(
    name="boolean",
    types=(bool | int | float,),
    packed=True,
    weighted=True,
    features="numbers",
    maximized=(*binary_metrics.MAXIMIZED, "accuracy"),
)

#: An answer with a smaller share of the rows than this gets its intercept fitted again.
_RARE_SHARE = 0.1


@boolean.register
class Request(rf.RequestBase):
    """True or false. As a target, it is written as `probability`."""

    type: Literal["boolean"] = "boolean"


def _truths(field: rf.RaggedField) -> NDArray[np.int64]:
    if not len(field.values):
        return np.zeros(0, dtype=np.int64)
    values = field.scalars().to_numpy(zero_copy_only=False)
    if values.dtype != np.bool_:
        field.require((values == 0) | (values == 1), "but a Boolean is true, false, 1 or 0. Fix it, or use Category.")
    return np.asarray(values, dtype=np.int64)


@boolean.register
class TensorField(rf.ValueField):
    @classmethod
    def encode(cls, field: rf.RaggedField, request: Request, context: rf.Context) -> NDArray[np.int64]:
        return _truths(field)


@boolean.register
class Embedder(rf.ValueEmbedder):
    pointwise = blank_when_hidden = True
    counts: Tensor

    def __init__(self, schema: rf.Schema, address: rf.Address) -> None:
        super().__init__(schema, address)
        self.direction = nn.Parameter(0.3 * torch.randn(schema.d_model))
        self.register_buffer("counts", torch.zeros(2, dtype=torch.int64))

    def vectors(self, content: Tensor) -> Tensor:
        return (2 * content[:, None] - 1) * self.direction


@boolean.register
class Group(rf.LinearGroup):
    def features(self, content: Tensor) -> Tensor:
        return 2 * content[:, None] - 1

    def weights(self) -> Tensor:
        return torch.stack([embedder.direction for embedder in self.embedders])[:, None]


@boolean.register
def observe(field: rf.RaggedField, *, address: rf.Address, schema: rf.Schema, state: Any, learn: bool) -> Any:
    if not learn or not schema.requests[address].reconstructed:
        return None
    return TensorDict({"counts": torch.from_numpy(np.bincount(_truths(field), minlength=2))})


@boolean.register
def learn(module: rf.ModelView, observation: TensorDict, *, address: rf.Address, strata: rf.Strata) -> None:
    counts = module.embedder(address).counts
    counts += counts.new_tensor(rf.gather(observation["counts"].tolist())).sum(0)


def _answers(module: rf.ModelView, prediction: rf.Prediction, batch: TensorField) -> tuple[Tensor, Tensor]:
    answered = batch.answered
    return _logits(module, prediction)[answered], batch.targets["content"][answered]


@boolean.register
class Decoder(rf.DecoderBase):
    """Predicts how far the odds are from the base rate, so a rare answer is calibrated from the first step."""

    normalized, score_member, zero_is_prior = False, "shift", True
    task = "binary"
    offset: Tensor

    def __init__(self, schema: rf.Schema, address: rf.Address) -> None:
        super().__init__(schema, address)
        self.head = nn.Linear(schema.d_model, 1, bias=False)
        self.head.weight.data *= 0.1
        self.ranking = binary_metrics.Ranking()
        self.register_buffer("offset", torch.zeros(()))

    def decode(self, pooled: Tensor) -> TensorDict:
        return TensorDict({"shift": self.head(pooled)[..., 0] + self.offset}, pooled.shape[:-1])

    def calibrate(self, module: rf.ModelView, decoded: Iterable[tuple[rf.Prediction, TensorField]]) -> None:
        """Refit the intercept. Adam predicts a rare answer too seldom, and the base rate knows nothing of weights."""
        counts, rest = module.embedder(self.address).counts, iter(decoded)
        first = next(rest, None)
        if first is None or (first[1].sample_weight is None and counts.min() >= _RARE_SHARE * counts.sum()):
            return
        parts = [
            (*_answers(module, each, batch), binary_metrics.weights_of(batch))
            for each, batch in itertools.chain([first], rest)
        ]
        logits, truths, weights = (torch.cat(part).double() for part in zip(*parts, strict=True))
        weights = weights / weights.mean()
        # The most likely shift under a standard normal prior, which keeps it small when there are few examples.
        shift = logits.new_zeros(())
        for _ in range(20):
            predicted = (logits + shift).sigmoid()
            step = (weights @ (truths - predicted) - shift) / (weights @ (predicted * (1 - predicted)) + 1)
            shift += step.clamp(-1, 1)
        self.offset += shift.to(self.offset.dtype)


def _base_rate(module: rf.ModelView, address: rf.Address) -> float:
    """As log odds."""
    false, true = module.embedder(address).counts.tolist()
    return math.log((true + 0.5) / (false + 0.5))


def _logits(module: rf.ModelView, prediction: rf.Prediction) -> Tensor:
    return prediction.blended(prediction.payload["shift"].float() + _base_rate(module, prediction.address))


@boolean.register
def loss(module: rf.ModelView, prediction: rf.Prediction, batch: TensorField, strata: rf.Strata) -> Tensor:
    address = prediction.address
    logits, truths = _answers(module, prediction, batch)
    losses = functional.binary_cross_entropy_with_logits(logits, truths.float(), reduction="none")
    log_loss, count = batch.weighted_mean(losses)
    module.track((address, strata, "log_loss", "content"), value=log_loss, count=count)
    if strata != rf.Strata.train:
        binary_metrics.track(module, address, batch, strata, logits, truths)
        module.track((address, strata, "accuracy", "content"), *batch.weighted_mean(((logits > 0) == truths).double()))
    return log_loss


@boolean.register
def output(module: rf.ModelView, address: rf.Address) -> pa.StructType:
    return pa.struct({"probability": pa.float32()})


@boolean.register
def write(module: rf.ModelView, prediction: rf.Prediction, datatype: pa.StructType) -> pa.StructArray:
    probabilities = _logits(module, prediction).sigmoid().flatten()
    return pa.StructArray.from_arrays([probabilities.cpu().numpy()], fields=list(datatype))


@boolean.register
class Export(rf.ExportBase):
    def encode(self, source: rf.Source) -> rf.Symbol:
        return source.booleans().cast(np.int64)

    def embed(self, source: rf.Source) -> rf.Symbol:
        direction = self.embedder.direction
        return source.graph.constant(torch.stack([-direction, direction]))[self.encode(source)]

    def write(self, decoded: rf.Decoded) -> dict[str, rf.Symbol]:
        shift = rf.through(self.decoder.head, decoded.pooled).column(0) + decoded.counted
        logits = shift + (self.decoder.offset + _base_rate(self.module, self.address))
        return {"probability": decoded.blended(logits).sigmoid()}


@boolean.register
def suggest(values: pa.Array, *, name: str, target: bool) -> rf.Suggestion | None:
    if pa.types.is_boolean(values.type):
        return rf.Suggestion(0.7, "true or false")
    # As an input, 0 and 1 may be a count that reaches 2 one day, and Number reads them as well.
    if target and not pa.types.is_nested(values.type) and set(values.unique().to_pylist()) <= {0, 1}:
        return rf.Suggestion(0.7, "only 0 and 1")
    return None


@boolean.register
def compare(truth: pa.Array, output: pa.StructArray) -> dict[str, pa.Table]:
    probability, actual = output.field("probability").cast(pa.float64()), truth.cast(pa.bool_())
    answers = {"predicted": pc.greater(probability, 0.5), "actual": actual}
    return {
        **binary_metrics.tables(probability, actual),
        "confusion": pa.table({name: column.cast(pa.string()) for name, column in answers.items()}),
    }
