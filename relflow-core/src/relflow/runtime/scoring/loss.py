"""The loss of one batch."""

from functools import cache
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn import functional

from relflow.contracts import checks
from relflow.contracts.tensorfield import TensorFieldBase
from relflow.errors import TrainingError, logger
from relflow.runtime.batching.batch import Batch
from relflow.runtime.scoring.diagnostics import diverged
from relflow.runtime.scoring.weights import answers_in, by_weight, narrowed, position_weights
from relflow.schema.nodes import RequestBase
from relflow.structs.packages import Prediction
from relflow.tokens import Strata, Tokens

if TYPE_CHECKING:
    from relflow.runtime.training.module import Module


def objective(model: "Module", batch: Batch, predictions: dict[str, Prediction]) -> Tensor:
    """The weighted sum of every target's loss for its state and its content. Zero if nothing is selected."""
    total = torch.zeros((), device=model.device)
    for leaf in model.schema.targets:
        if leaf.address in predictions:
            loss = _loss(model, leaf, batch, predictions[leaf.address])
            if batch.strata == Strata.train and not loss.isfinite():
                raise TrainingError(diverged(model.network, batch, leaf))
            total = total + leaf.weight * batch.shares.get(leaf.address, 1.0) * loss.to(total.dtype)
    return total


def decoded_part(leaf: RequestBase, batch: Batch) -> TensorFieldBase:
    """The leaf's field as `calibrate` gets it, with the leading shape of its prediction."""
    field = _selected(leaf, batch)
    if batch.weights is None:
        return field
    if not leaf.extension.weighted:
        _warn_of_unweighted(leaf.address, leaf.extension.name)
    return _weighted(leaf, field, position_weights(leaf, batch))


@cache
def _warn_of_unweighted(address: str, datatype: str) -> None:
    logger.warning(
        f"{address}: the datatype {datatype!r} calibrates without the sample weights, which may undo their effect. "
        "It needs Extension(weighted=True)."
    )


def _selected(leaf: RequestBase, batch: Batch) -> TensorFieldBase:
    field, selected = batch.fields[leaf.address], batch.positions[leaf.address].selected
    return field.take(selected) if leaf.extension.packed and len(selected) < len(field.state) else field


def _weighted(leaf: RequestBase, field: TensorFieldBase, weights: Tensor) -> TensorFieldBase:
    """No datatype is asked about a position of weight zero, so none divides by it."""
    field = narrowed(field, weights > 0)
    return field.replace(sample_weight=weights) if leaf.extension.weighted else field


def _loss(model: "Module", leaf: RequestBase, batch: Batch, prediction: Prediction) -> Tensor:
    assert prediction.state is not None
    field = _selected(leaf, batch)
    if batch.weights is not None:
        return _weighted_loss(model, leaf, batch.strata, prediction, field, position_weights(leaf, batch))
    states = field.targets["state"][field.trainable].long()
    loss = functional.cross_entropy(prediction.state[field.trainable].float(), states)
    model.track((leaf.address, batch.strata, "loss", "state"), value=loss, count=len(states))
    answers = int((states != Tokens.null).sum())
    model.tracker.count(batch.strata, leaf.address, answers)
    return loss + _content(model, leaf, batch.strata, prediction, field, answers) if answers else loss


def _weighted_loss(
    model: "Module", leaf: RequestBase, strata: Strata, prediction: Prediction, whole: TensorFieldBase, weights: Tensor
) -> Tensor:
    """Weighted sums over counts of positions. Over a batch's own weight, a heavy record would count too little."""
    assert prediction.state is not None
    field = _weighted(leaf, whole, weights)
    states, selected = field.targets["state"][field.trainable].long(), weights[field.trainable]
    if not len(states):
        return weights.new_zeros(())
    losses = functional.cross_entropy(prediction.state[field.trainable].float(), states, reduction="none")
    summed, total = (losses * selected).sum(), float(selected.sum())
    model.track((leaf.address, strata, "loss", "state"), value=summed / total, count=total)
    loss = summed / whole.trainable.sum()
    answered, answers = selected[states != Tokens.null], int(answers_in(whole).sum())
    model.tracker.count(strata, leaf.address, len(answered))
    if not len(answered):
        return loss
    if leaf.extension.weighted:
        total = float(answered.sum())
        return loss + _content(model, leaf, strata, prediction, field, total).double() * (total / answers)
    for weight, predicted, part in by_weight(leaf, prediction, field, weights):
        count = int(answers_in(part).sum())
        with model.tracker.weighing(weight, share=count / len(answered)):
            loss = loss + _content(model, leaf, strata, predicted, part, count).double() * (weight * count / answers)
    return loss


def _content(
    model: "Module", leaf: RequestBase, strata: Strata, prediction: Prediction, field: TensorFieldBase, count: float
) -> Tensor:
    """The datatype's own loss, which is a mean over `count`."""
    with checks.calling(leaf, "loss"):
        content = leaf.extension.components["loss"](module=model, prediction=prediction, batch=field, strata=strata)
    if not isinstance(content, Tensor) or content.ndim:
        raise checks.fault(leaf, "loss must return a scalar tensor. Take the mean over the selected targets.")
    model.tracker.objective(strata, leaf.address, content, count)
    return content
