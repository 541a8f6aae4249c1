"""Rules on losses and gradients."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch

from relflow.tokens import Strata
from relflow_conformance.cases import SHAPES, Case, Item
from relflow_conformance.differences import ROUNDING, require
from relflow_conformance.gradients import first_gradients, scored
from relflow_conformance.probe import CLASSES
from relflow_conformance.rule import rule
from relflow_conformance.subject import Subject, cached
from relflow_runtime.batching.batch import Batch, Bound
from relflow_runtime.metrics.loss import Objective, decoded_part
from relflow_runtime.metrics.sample_weights import narrowed, position_weights
from relflow_runtime.model import Model

STEPS = 60
#: The share of its loss that a learnable task must lose.
_MIN_LOSS_DROP = 0.1
_SAMPLE_WEIGHTS = (3, 1, 0, 2)


def _can_be_target(subject: Subject) -> bool:
    return subject.can_be_target


@rule(applies=_can_be_target, shrinks=40)
def losses_are_finite(subject: Subject, case: Case) -> None:
    """The loss is a finite scalar with finite gradients, from the first batch on and for values never met."""
    for name, finite in first_gradients(subject, case).items():
        require(finite, f"The gradient of {name} is not finite.")
    loss = subject.scores(case).get("loss", 0.0)
    require(math.isfinite(loss), f"In evaluation the loss is {loss}.")


def _with_few_answers(subject: Subject) -> list[Case]:
    """One answer, and several that are all the same, leave many metrics undefined."""
    first, second = (Item(value, hide=True) for value in subject.pool.values[:2])
    return [subject.listed([first]), subject.listed([second, replace(second, cue=1)]), *subject.cases]


@rule(applies=_can_be_target, cases=_with_few_answers, shrinks=40)
def metrics_are_finite_or_absent(subject: Subject, case: Case) -> None:
    """A metric that the answers leave undefined is left out. None is NaN or infinite."""
    stages = {"evaluation": subject.scores(case)}
    if not case.shape:
        stages["training"] = scored(subject, subject.model(case.shape), case, Strata.train).metrics
    for stage, metrics in stages.items():
        for name, value in metrics.items():
            require(
                math.isfinite(value) or not math.isfinite(stages["evaluation"].get("loss", 0.0)),
                f"In {stage}, {name} is {value}. Track it with count=0, or have its Metric compute an empty dict.",
            )


@rule(applies=_can_be_target, cases=lambda subject: map(subject.varied, SHAPES))
def loss_reads_only_selected_targets(subject: Subject, case: Case) -> None:
    """A prediction at a position that is not trainable, or whose target is null, adds nothing to the loss."""
    score = scored(subject, subject.model(case.shape), case, Strata.train)
    for gradient in score.gradients.values():
        require(
            not gradient[~score.answered].any(), "The loss depends on such a prediction. Select with batch.answered."
        )


@torch.no_grad()
def _weighted_and_repeated(model: Model, batch: Batch[Bound], address: str) -> list[dict[str, float]]:
    """Both score one prediction. Copies in the data would round differently, and so break ties in a ranking."""
    leaf, prediction = model.schema.leaf(address), model(batch).get(address)
    if prediction is None:
        return [{}, {}]
    (part,), objective = batch.parts, Objective(model, model.network, model.tracker)
    field, weighted_part = (
        decoded_part(leaf, part),
        replace(part, weights=np.resize(np.array(_SAMPLE_WEIGHTS, np.float64), len(part.rows))),
    )
    try:
        objective(weighted_part, {address: prediction})
        weighted, copies = model.tracker.close(Strata.test), position_weights(leaf, weighted_part)
        for copy in range(max(_SAMPLE_WEIGHTS)):
            objective(replace(part, fields={address: narrowed(field, copies > copy)}), {address: prediction})
        return [scores.get(address, {}) for scores in (weighted, model.tracker.close(Strata.test))]
    finally:
        model.tracker.discard(Strata.test)


@rule(applies=_can_be_target, cases=lambda subject: map(subject.varied, SHAPES), shrinks=40)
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
            f"With the weights {_SAMPLE_WEIGHTS}, in turn, {name} is {weighted:.6g}, and with repeated rows it is "
            f"{value:.6g}. Return a mean over the answered positions. With weighted=True, take each mean "
            "and its count from batch.weighted_mean.",
        )


@rule(cases=lambda subject: [subject.generated(SHAPES[1], 48)], shrinks=0)
def gradients_reach_the_parameters(subject: Subject, case: Case) -> None:
    """Every parameter with requires_grad gets a finite gradient, and those of a module are not all zero."""
    model = subject.model_for(case).train()
    model.training_step(model.encode(subject.table(case), "train")).backward()
    modules = {"Embedder": model.embedder(case.address)}
    if subject.can_be_target:
        modules["Decoder"] = model.decoder(case.address)
    for title, module in modules.items():
        gradients = {name: each.grad for name, each in module.named_parameters() if each.requires_grad}
        for name, gradient in gradients.items():
            require(gradient is not None, f"{title}.{name} gets no gradient. Use it, or freeze it.")
            require(gradient.to_dense().isfinite().all(), f"The gradient of {title}.{name} is not finite.")
        moved = any(gradient.to_dense().any() for gradient in gradients.values())
        require(moved or not gradients, f"Every gradient of the {title} is zero.")


def task(subject: Subject, *, hide: bool) -> list[Case]:
    """A few values, each with a number of its own: as the cue if they are hidden, and as the answer if not."""
    values = subject.pool.values[:: math.ceil(len(subject.pool.values) / CLASSES)]
    case = subject.listed([Item(value, hide, cue=number * hide) for number, value in enumerate(values)])
    rows = [replace(row, answer=0 if hide else number) for number, row in enumerate(case.rows)]
    return [replace(case, rows=tuple(rows) * 4)]


def _adam(model: Model) -> torch.optim.Optimizer:
    return torch.optim.Adam([each for each in model.parameters() if each.requires_grad], lr=0.01, foreach=True)


def train(model: Model, batch: Batch[Bound], optimizer: torch.optim.Optimizer, steps: int) -> Iterator[float]:
    """The loss at each step on one batch, so with one salt: a datatype that hashes its values can tell them apart."""
    for _ in range(steps):
        optimizer.zero_grad()
        loss = model.training_step(batch)
        loss.backward()
        optimizer.step()
        yield loss.item()


@rule(cases=lambda subject: task(subject, hide=False), shrinks=0)
def loss_falls_when_the_value_tells_the_target(subject: Subject, case: Case) -> None:
    """As the only input that tells a target, the datatype brings the loss below that of guessing."""
    model = subject.untrained(case.shape)
    guessing, loss = math.log(len({row.answer for row in case.rows})), math.inf
    for loss in train(model, model.encode(subject.table(case), "train"), _adam(model), STEPS):
        if loss < (1 - _MIN_LOSS_DROP) * guessing:
            return
    raise AssertionError(f"After {STEPS} steps the loss is {loss:.4g}; guessing has {guessing:.4g}.")


@dataclass(frozen=True)
class Lesson:
    """A model that has trained on one batch, and why that taught it nothing, if it did not."""

    model: Model
    batch: Batch[Bound]
    problem: str | None


@cached
def lesson(subject: Subject, case: Case) -> Lesson:
    model, classes = subject.untrained(case.shape), len({item.cue for _, item in case.kept()})

    def loss(data: Case) -> float:
        return model.evaluate(subject.table(data))[case.address]["loss"]

    batch = model.encode(subject.table(case), "train")
    before = loss(case)
    list(train(model, batch, _adam(model), STEPS))
    after, misled = loss(case), loss(case.changed(lambda item: replace(item, cue=(item.cue + 1) % classes)))
    if not after < before - _MIN_LOSS_DROP * abs(before):
        return Lesson(model, batch, f"In {STEPS} steps the loss went from {before:.4g} to {after:.4g}.")
    if not after < misled:
        return Lesson(model, batch, f"The loss is {after:.4g} with the right input, and {misled:.4g} with a wrong one.")
    return Lesson(model, batch, None)


@rule(applies=_can_be_target, cases=lambda subject: task(subject, hide=True), shrinks=0)
def loss_falls_when_an_input_tells_the_value(subject: Subject, case: Case) -> None:
    """As a target that an input tells, the datatype's loss falls, and is higher when that input misleads."""
    if problem := lesson(subject, case).problem:
        raise AssertionError(problem)
