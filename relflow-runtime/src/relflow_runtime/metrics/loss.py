"""The loss of one microbatch, and of a batch that has too many items to be computed at once."""

import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from relflow.datatype import checks
from relflow.datatype.model_view import ModelView
from relflow.datatype.tensorfield import TensorFieldBase
from relflow.errors import TrainingError, logger
from relflow.schema.nodes import RequestBase
from relflow.structs.packages import Prediction
from relflow.tokens import NULL, Strata
from relflow_runtime.batching.batch import Bound
from relflow_runtime.metrics.collector import Tracker
from relflow_runtime.metrics.diagnostics import diverged
from relflow_runtime.metrics.sample_weights import answers_in, by_weight, narrowed, position_weights
from relflow_runtime.network.network import Network


class _KnownGradients(torch.autograd.Function):
    """Hands gradients that are already known to the one backward pass that Lightning and DDP expect."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, gradients: list[Tensor | None], *parameters: Tensor) -> Tensor:
        ctx.gradients = gradients
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *(None if gradient is None else gradient * scale for gradient in ctx.gradients)


def summed(loss_of: Callable[[Bound], Tensor], parts: Sequence[Bound], parameters: Iterable[Tensor]) -> Tensor:
    """The loss of all parts, with their gradient. Only one part's graph exists at a time."""
    if len(parts) == 1:
        return loss_of(parts[0])
    learning = [parameter for parameter in parameters if parameter.requires_grad]
    gradients: list[Tensor | None] = [None] * len(learning)
    losses = []
    for part in parts:
        loss = loss_of(part)
        if loss.requires_grad:
            more = torch.autograd.grad(loss, learning, allow_unused=True)
            gradients = [b if a is None else a if b is None else a + b for a, b in zip(gradients, more, strict=True)]
        losses.append(loss.detach())
    total: Tensor = _KnownGradients.apply(torch.stack(losses).sum(), gradients, *learning)  # type: ignore[no-untyped-call]
    return total


@dataclass(frozen=True)
class Objective:
    model: ModelView
    network: Network
    tracker: Tracker

    def __call__(self, part: Bound, predictions: dict[str, Prediction]) -> Tensor:
        """The weighted sum of every target's loss for its state and its content. Zero if nothing is selected."""
        total = torch.zeros((), device=self.network.device)
        for leaf in self.model.schema.targets:
            if leaf.address in predictions:
                loss = self._target(leaf, part, predictions[leaf.address])
                if part.strata == Strata.train and not math.isfinite(loss.item()):
                    raise TrainingError(diverged(self.network, part, leaf))
                total = total.add(loss.to(total.dtype), alpha=leaf.weight * part.shares.get(leaf.address, 1.0))
        return total

    def _target(self, leaf: RequestBase, part: Bound, prediction: Prediction) -> Tensor:
        """One target's loss, as a weighted sum divided by the number of positions.

        Dividing by the batch's total weight would cancel the weight of a heavy record.
        """
        assert prediction.state is not None
        whole, weights, strata = _selected(leaf, part), position_weights(leaf, part), part.strata
        field = _weighted(leaf, part, whole, weights)
        states = whole.targets["state"]
        # Counted by NumPy, since a few small sums cost less there.
        selected = whole.trainable.cpu().numpy()
        answers_at, asked = selected & (states.cpu().numpy() != NULL), weights.cpu().numpy() * selected
        asked_weight, answered_weight = float(asked.sum()), float(asked.sum(where=answers_at))
        positions, answers, count = map(np.count_nonzero, (selected, answers_at, asked * answers_at))
        if not asked_weight:
            return weights.new_zeros(())
        losses = functional.cross_entropy(
            prediction.state.flatten(0, -2).float(), states.flatten().long(), reduction="none"
        )
        loss = losses.double() @ torch.from_numpy(asked.ravel() / positions).to(losses.device)
        self.model.track((leaf.address, strata, "loss", "state"), loss.item() * positions / asked_weight, asked_weight)
        self.tracker.count(strata, leaf.address, int(count))
        if not count:
            return loss
        if leaf.extension.weighted:
            content = self._content(leaf, strata, prediction, field, answered_weight)
            return loss.add(content, alpha=answered_weight / answers)
        for weight, predicted, alike in by_weight(leaf, prediction, field, weights):
            own = int(answers_in(alike).sum())
            with nullcontext() if part.weights is None else self.tracker.weighing(weight, share=own / count):
                loss = loss.add(self._content(leaf, strata, predicted, alike, own), alpha=weight * own / answers)
        return loss

    def _content(
        self, leaf: RequestBase, strata: Strata, prediction: Prediction, field: TensorFieldBase, count: float
    ) -> Tensor:
        """The datatype's own loss, which is a mean over `count`."""
        with checks.calling(leaf, "loss"):
            loss = leaf.extension.components["loss"](
                module=self.model, prediction=prediction, batch=field, strata=strata
            )
        if not isinstance(loss, Tensor) or loss.ndim:
            raise checks.fault(leaf, "loss must return a scalar tensor. Take the mean over the selected targets.")
        self.tracker.objective(strata, leaf.address, loss, count)
        return loss


def decoded_part(leaf: RequestBase, part: Bound) -> TensorFieldBase:
    """The leaf's field as `calibrate` gets it, with the leading shape of its prediction."""
    if part.weights is not None and not leaf.extension.weighted:
        _warn_of_unweighted(leaf.address, leaf.extension.name)
    return _weighted(leaf, part, _selected(leaf, part), position_weights(leaf, part))


@cache
def _warn_of_unweighted(address: str, datatype: str) -> None:
    logger.warning(
        f"{address}: the datatype {datatype!r} calibrates without the sample weights, which may undo their effect. "
        "It needs Extension(weighted=True)."
    )


def _selected(leaf: RequestBase, part: Bound) -> TensorFieldBase:
    field, selected = part.fields[leaf.address], part.positions[leaf.address].selected
    return field.take(selected) if leaf.extension.packed and len(selected) < len(field.state) else field


def _weighted(leaf: RequestBase, part: Bound, field: TensorFieldBase, weights: Tensor) -> TensorFieldBase:
    """No datatype is asked about a position of weight zero, so none divides by it."""
    if part.weights is None:
        return field
    field = narrowed(field, weights > 0)
    return field.replace(sample_weight=weights) if leaf.extension.weighted else field
