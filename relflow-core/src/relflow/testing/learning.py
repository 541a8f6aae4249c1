"""Rules on losses and gradients."""

import math
from dataclasses import replace

import numpy as np
import torch
from tensordict import TensorDict

from relflow.runtime.batching.batch import Batch, Bound
from relflow.runtime.model import Model
from relflow.runtime.scoring.loss import Objective, decoded_part
from relflow.runtime.scoring.weights import narrowed, position_weights
from relflow.structs.trees import tensors_in
from relflow.testing.cases import SHAPES, Case, Item
from relflow.testing.comparing import ROUNDING, require
from relflow.testing.probe import CLASSES
from relflow.testing.rules import rule
from relflow.testing.subject import Subject
from relflow.tokens import Strata, Tokens

_STEPS = 60
#: The share of its loss that a learnable task must lose.
_FALL = 0.1
_COPIES = (3, 1, 0, 2)


def _reconstructs(subject: Subject) -> bool:
    return subject.reconstructs


@rule(applies=_reconstructs, shrinks=40)
def losses_are_finite(subject: Subject, case: Case) -> None:
    """The loss is a finite scalar with finite gradients, from the first batch on and for values never met."""
    table, model = subject.table(case), subject.fresh(case.shape)
    model.training_step(model.encode(table, "train")).backward()
    for name, parameter in model.named_parameters():
        require(parameter.grad is None or parameter.grad.isfinite().all(), f"The gradient of {name} is not finite.")
    loss = subject.model(case.shape).evaluate(table)[case.address].get("loss", 0.0)
    require(math.isfinite(loss), f"In evaluation the loss is {loss}.")


@rule(applies=_reconstructs, cases=lambda subject: map(subject.rich, SHAPES))
def loss_reads_only_selected_targets(subject: Subject, case: Case) -> None:
    """A prediction at a position that is not trainable, or whose target is null, adds nothing to the loss."""
    model = subject.model(case.shape)
    batch = model.encode(subject.table(case), "test")
    field = decoded_part(model.schema.leaf(case.address), batch.parts[0])
    wanted = field.trainable & (field.targets["state"] != Tokens.null)
    if not wanted.any():
        return
    prediction = model(batch)[case.address]
    payload = TensorDict(prediction.payload, field.state.shape).apply(lambda tensor: tensor.clone())
    prediction = replace(prediction, payload=payload)
    try:
        loss = subject.extension.components["loss"](
            module=model, prediction=prediction, batch=field, strata=Strata.train
        )
    finally:
        model.tracker.discard(Strata.train)
    tensors = [tensor for tensor in tensors_in(payload) if tensor.requires_grad]
    for gradient in torch.autograd.grad(loss, tensors, materialize_grads=True):
        require(not gradient[~wanted].any(), "The loss depends on such a prediction. Select with batch.answered.")


@torch.no_grad()
def _weighted_and_repeated(model: Model, batch: Batch[Bound], address: str) -> list[dict[str, float]]:
    """Both score one prediction. Copies in the data would round differently, and so break ties in a ranking."""
    leaf, prediction = model.schema.leaf(address), model(batch).get(address)
    if prediction is None:
        return [{}, {}]
    (part,), objective = batch.parts, Objective(model, model.network, model.tracker)
    field, weighted_part = (
        decoded_part(leaf, part),
        replace(part, weights=np.resize(np.array(_COPIES, np.float64), len(part.rows))),
    )
    try:
        objective(weighted_part, {address: prediction})
        weighted, copies = model.tracker.close(Strata.test), position_weights(leaf, weighted_part)
        for copy in range(max(_COPIES)):
            objective(replace(part, fields={address: narrowed(field, copies > copy)}), {address: prediction})
        return [scores.get(address, {}) for scores in (weighted, model.tracker.close(Strata.test))]
    finally:
        model.tracker.discard(Strata.test)


@rule(applies=_reconstructs, cases=lambda subject: map(subject.rich, SHAPES), shrinks=40)
def weights_equal_repeated_rows(subject: Subject, case: Case) -> None:
    """A sample weight of n gives the loss and the metrics of n copies of its row, and a weight of 0 those of none."""
    model = subject.model(case.shape)
    found, expected = _weighted_and_repeated(model, model.encode(subject.table(case), "test"), case.address)
    # Without weighted=True, core weighs the tracked means, and Metrics go by another name.
    names = expected.keys() - {"count"} if subject.extension.weighted else expected.keys() & {"loss"}
    for name in sorted(names):
        weighted, value = found.get(name, math.nan), expected[name]
        require(
            name in found and np.isclose(weighted, value, rtol=ROUNDING, atol=ROUNDING, equal_nan=True),
            f"With the weights {_COPIES}, in turn, {name} is {weighted:.6g}, and with repeated rows it is "
            f"{value:.6g}. Return a mean over the answered positions. With weighted=True, take each mean "
            "and its count from batch.weighted_mean.",
        )


@rule(cases=lambda subject: [subject.generated(SHAPES[1], 48)], shrinks=0)
def gradients_reach_the_parameters(subject: Subject, case: Case) -> None:
    """Every parameter with requires_grad gets a finite gradient, and those of a module are not all zero."""
    model = subject.awake(case).train()
    model.training_step(model.encode(subject.table(case), "train")).backward()
    modules = {"Embedder": model.embedder(case.address)}
    if subject.reconstructs:
        modules["Decoder"] = model.decoder(case.address)
    for title, module in modules.items():
        gradients = {name: each.grad for name, each in module.named_parameters() if each.requires_grad}
        for name, gradient in gradients.items():
            require(gradient is not None, f"{title}.{name} gets no gradient. Use it, or freeze it.")
            require(gradient.to_dense().isfinite().all(), f"The gradient of {title}.{name} is not finite.")
        moved = any(gradient.to_dense().any() for gradient in gradients.values())
        require(moved or not gradients, f"Every gradient of the {title} is zero.")


def _task(subject: Subject, *, hide: bool) -> list[Case]:
    """A few values, each with a number of its own: as the cue if they are hidden, and as the answer if not."""
    values = subject.pool.values[:: math.ceil(len(subject.pool.values) / CLASSES)]
    case = subject.listed([Item(value, hide, cue=number * hide) for number, value in enumerate(values)])
    rows = [replace(row, answer=0 if hide else number) for number, row in enumerate(case.rows)]
    return [replace(case, rows=tuple(rows) * 4)]


def _train(model: Model, batch: Batch[Bound]) -> float:
    """Steps on one batch, so with one salt: a datatype that hashes its values can tell them apart too."""
    optimizer = torch.optim.Adam([each for each in model.parameters() if each.requires_grad], lr=0.01)
    losses = []
    for _ in range(_STEPS):
        optimizer.zero_grad()
        loss = model.training_step(batch)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return min(losses)


@rule(cases=lambda subject: _task(subject, hide=False), shrinks=0)
def loss_falls_when_the_value_tells_the_target(subject: Subject, case: Case) -> None:
    """As the only input that tells a target, the datatype brings the loss below that of guessing."""
    model = subject.fresh(case.shape)
    loss = _train(model, model.encode(subject.table(case), "train"))
    guessing = math.log(len({row.answer for row in case.rows}))
    require(loss < (1 - _FALL) * guessing, f"After {_STEPS} steps the loss is {loss:.4g}; guessing has {guessing:.4g}.")


@rule(applies=_reconstructs, cases=lambda subject: _task(subject, hide=True), shrinks=0)
def loss_falls_when_an_input_tells_the_value(subject: Subject, case: Case) -> None:
    """As a target that an input tells, the datatype's loss falls, and is higher when that input misleads."""
    model, classes = subject.fresh(case.shape), len({item.cue for _, item in case.kept()})

    def loss(data: Case) -> float:
        return model.evaluate(subject.table(data))[case.address]["loss"]

    batch = model.encode(subject.table(case), "train")
    before = loss(case)
    _train(model, batch)
    after, misled = loss(case), loss(case.changed(lambda item: replace(item, cue=(item.cue + 1) % classes)))
    require(after < before - _FALL * abs(before), f"In {_STEPS} steps the loss went from {before:.4g} to {after:.4g}.")
    require(after < misled, f"The loss is {after:.4g} with the right input, and {misled:.4g} with a wrong one.")
