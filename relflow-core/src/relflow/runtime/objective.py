"""The loss of one batch."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn import functional

from relflow.contracts import checks
from relflow.contracts.tensorfield import TensorFieldBase
from relflow.errors import TrainingError
from relflow.runtime.batch import Batch
from relflow.runtime.diagnostics import diverged
from relflow.schema.nodes import RequestBase
from relflow.structs.packages import Prediction
from relflow.tokens import Strata, Tokens

if TYPE_CHECKING:
    from relflow.runtime.module import Module


def objective(model: "Module", batch: Batch, predictions: dict[str, Prediction]) -> Tensor:
    """The weighted sum of every target's loss for its state and its content. Zero if nothing is selected."""
    total = torch.zeros((), device=model.device)
    for leaf in model.schema.targets:
        if leaf.address in predictions:
            loss = _loss(model, leaf, batch, predictions[leaf.address])
            if batch.strata == Strata.train and not loss.isfinite():
                raise TrainingError(diverged(model.network, batch, leaf))
            total = total + leaf.weight * loss.to(total.dtype)
    return total


def decoded_part(leaf: RequestBase, batch: Batch) -> TensorFieldBase:
    """The leaf's field, with the leading shape of its prediction."""
    field, selected = batch.fields[leaf.address], batch.positions[leaf.address].selected
    return field.take(selected) if leaf.extension.packed and len(selected) < len(field.state) else field


def _loss(model: "Module", leaf: RequestBase, batch: Batch, prediction: Prediction) -> Tensor:
    assert prediction.state is not None
    field = decoded_part(leaf, batch)
    states = field.targets["state"][field.trainable].long()
    loss = functional.cross_entropy(prediction.state[field.trainable].float(), states)
    model.track((leaf.address, batch.strata, "loss", "state"), value=loss, count=len(states))
    answers = int((states != Tokens.null).sum())
    model.tracker.count(batch.strata, leaf.address, answers)
    if not answers:
        return loss
    with checks.calling(leaf, "loss"):
        content = leaf.extension.components["loss"](
            module=model, prediction=prediction, batch=field, strata=batch.strata
        )
    if not isinstance(content, Tensor) or content.ndim:
        raise checks.fault(leaf, "loss must return a scalar tensor. Take the mean over the selected targets.")
    model.tracker.objective(batch.strata, leaf.address, content, answers)
    return loss + content
