"""Boolean: true or false, also written as 1 or 0."""

from collections.abc import Iterable
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray
from tensordict import TensorDict
from torch import Tensor, nn
from torch.nn import functional
from torchmetrics import Metric
from torchmetrics.functional.classification import binary_auroc, binary_average_precision
from torchmetrics.utilities import dim_zero_cat

import relflow as rf

boolean = rf.Extension(name="boolean", types=(bool | int | float,), packed=True)

_RARE = 0.1


@boolean.register
class Request(rf.RequestBase):
    """True or false. As a target, it is written as `probability`."""

    type: Literal["boolean"] = "boolean"


def _truths(field: rf.RaggedField) -> NDArray[np.int64]:
    values = field.scalars().to_numpy(zero_copy_only=False)
    field.require((values == 0) | (values == 1), "but a Boolean is true, false, 1 or 0. Fix it, or use Category.")
    return np.asarray(values, dtype=np.int64)


@boolean.register
class TensorField(rf.ValueField):
    @classmethod
    def encode(cls, field: rf.RaggedField, request: Request, context: rf.Context) -> NDArray[np.int64]:
        return _truths(field)


@boolean.register
class Embedder(rf.ValueEmbedder):
    counts: Tensor

    def __init__(self, schema: rf.Schema, address: rf.Address) -> None:
        super().__init__(schema, address)
        self.direction = nn.Parameter(0.3 * torch.randn(schema.d_model))
        self.register_buffer("counts", torch.zeros(2, dtype=torch.int64))

    def vectors(self, content: Tensor) -> Tensor:
        return (2 * content[:, None] - 1) * self.direction


@boolean.register
def observe(field: rf.RaggedField, *, address: rf.Address, schema: rf.Schema, state: Any, learn: bool) -> Any:
    if not learn or not schema.requests[address].reconstructed:
        return None
    return TensorDict({"counts": torch.from_numpy(np.bincount(_truths(field), minlength=2))})


@boolean.register
def learn(module: rf.Model, observation: TensorDict, *, address: rf.Address, strata: rf.Strata) -> None:
    counts = module.embedder(address).counts
    counts += counts.new_tensor(rf.gather(observation["counts"].tolist())).sum(0)


class Ranking(Metric):
    """AUC and average precision, which exist only once both answers have been met."""

    logits: list[Tensor]
    truths: list[Tensor]

    def __init__(self) -> None:
        super().__init__()
        self.add_state("logits", [], dist_reduce_fx="cat")
        self.add_state("truths", [], dist_reduce_fx="cat")

    def update(self, logits: Tensor, truths: Tensor) -> None:
        self.logits.append(logits.detach())
        self.truths.append(truths)

    def compute(self) -> dict[str, Tensor]:
        probabilities, truths = dim_zero_cat(self.logits).double().sigmoid(), dim_zero_cat(self.truths)
        if truths.min() == truths.max():
            return {}
        return {
            "auc": binary_auroc(probabilities, truths),
            "average_precision": binary_average_precision(probabilities, truths),
        }


@boolean.register
class Decoder(rf.DecoderBase):
    """Predicts how far the odds are from the base rate, so a rare answer is calibrated from the first step."""

    offset: Tensor

    def __init__(self, schema: rf.Schema, address: rf.Address) -> None:
        super().__init__(schema, address)
        self.head = nn.Linear(schema.d_model, 1, bias=False)
        self.head.weight.data *= 0.1
        self.ranking = Ranking()
        self.register_buffer("offset", torch.zeros(()))

    def decode(self, pooled: Tensor) -> TensorDict:
        return TensorDict({"shift": self.head(pooled)[..., 0] + self.offset}, pooled.shape[:-1])

    def calibrate(self, module: rf.Model, decoded: Iterable[tuple[rf.Prediction, TensorField]]) -> None:
        """Adam damps the large gradients of a rare answer, and so predicts it too seldom. Refit the intercept."""
        counts = module.embedder(self.address).counts
        if counts.min() >= _RARE * counts.sum():
            return
        pairs = [
            (_logits(module, each)[batch.answered], batch.targets["content"][batch.answered]) for each, batch in decoded
        ]
        if not pairs:
            return
        logits, truths = (torch.cat(parts).double() for parts in zip(*pairs, strict=True))
        # The most likely shift under a standard normal prior, which keeps it small when there are few examples.
        shift = logits.new_zeros(())
        for _ in range(20):
            predicted = (logits + shift).sigmoid()
            step = ((truths - predicted).sum() - shift) / ((predicted * (1 - predicted)).sum() + 1)
            shift += step.clamp(-1, 1)
        self.offset += shift.to(self.offset.dtype)


def _logits(module: rf.Model, prediction: rf.Prediction) -> Tensor:
    false, true = (module.embedder(prediction.address).counts + 0.5).log()
    logits: Tensor = prediction.payload["shift"].float() + (true - false)
    return logits


@boolean.register
def loss(module: rf.Model, prediction: rf.Prediction, batch: TensorField, strata: rf.Strata) -> Tensor:
    address, answered = prediction.address, batch.answered
    logits, truths = _logits(module, prediction)[answered], batch.targets["content"][answered]
    log_loss = functional.binary_cross_entropy_with_logits(logits, truths.float())
    module.track((address, strata, "log_loss", "content"), value=log_loss, count=len(truths))
    if strata != rf.Strata.train:
        ranking = module.decoder(address).ranking
        ranking.update(logits, truths)
        module.track((address, strata, "ranking", "content"), value=ranking)
        means = {"brier": (logits.sigmoid() - truths).square(), "accuracy": (logits > 0) == truths, "base_rate": truths}
        for name, values in means.items():
            module.track((address, strata, name, "content"), value=values.double().mean(), count=len(truths))
    return log_loss


@boolean.register
def output(module: rf.Model, address: rf.Address) -> pa.StructType:
    return pa.struct({"probability": pa.float32()})


@boolean.register
def write(module: rf.Model, prediction: rf.Prediction, datatype: pa.StructType) -> pa.StructArray:
    probabilities = _logits(module, prediction).sigmoid().flatten()
    return pa.StructArray.from_arrays([probabilities.cpu().numpy()], fields=list(datatype))
