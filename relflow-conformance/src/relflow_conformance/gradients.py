"""A datatype's loss on one case, with the gradients that show what it depends on."""

from dataclasses import dataclass, field, replace
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor

from relflow.tokens import Strata
from relflow_conformance.cases import Case
from relflow_conformance.subject import Subject, cached
from relflow_runtime.metrics.loss import decoded_part
from relflow_runtime.metrics.sample_weights import answers_in
from relflow_runtime.model import Model


@dataclass(frozen=True)
class Score:
    """`gradients` has the members of the prediction's payload. They and `answered` have its leading shape."""

    answered: Tensor
    loss: float = 0.0
    gradients: dict[Any, Tensor] = field(default_factory=dict)
    metrics: dict[str, float] = field(default_factory=dict)


def scored(subject: Subject, model: Model, case: Case, strata: Strata) -> Score:
    """What `loss` gives when it is told that the stage is `strata`. The model learns nothing."""
    batch = model.encode(subject.table(case), "test")
    targets = decoded_part(model.schema.leaf(case.address), batch.parts[0])
    if not (answered := answers_in(targets)).any():
        return Score(answered)
    prediction = model(batch)[case.address]
    payload: Any = TensorDict(prediction.payload, targets.state.shape).apply(lambda tensor: tensor.clone())
    try:
        loss = subject.extension.components["loss"](
            module=model, prediction=replace(prediction, payload=payload), batch=targets, strata=strata
        )
        metrics = model.tracker.close(strata).get(case.address, {})
    finally:
        model.tracker.discard(strata)
    members = {name: each for name, each in payload.items(True, True) if each.requires_grad and loss.requires_grad}
    gradients = torch.autograd.grad(loss, list(members.values()), materialize_grads=True) if members else ()
    return Score(answered, loss.item(), dict(zip(members, gradients, strict=True)), metrics)


@cached
def first_gradients(subject: Subject, case: Case) -> dict[str, bool]:
    """For each parameter of a new model, whether its gradient from this first batch is finite."""
    model = subject.untrained(case.shape)
    model.training_step(model.encode(subject.table(case), "train")).backward()
    return {name: each.grad is None or bool(each.grad.isfinite().all()) for name, each in model.named_parameters()}
