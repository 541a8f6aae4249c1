"""The rules that run first, since a datatype that breaks one would fail many others for the wrong reason."""

import math
from contextlib import suppress
from dataclasses import replace
from unittest import mock

import numpy as np
import torch
from torch import Tensor

from relflow.arrow.layouts import Indices
from relflow.errors import TrainingError
from relflow.growth.labels import Labels
from relflow.growth.vocabulary import Vocabulary
from relflow.testing.cases import SHAPES, Case, Item
from relflow.testing.comparing import ROUNDING, require
from relflow.testing.probe import CLASSES
from relflow.testing.rules import rule
from relflow.testing.scoring import first_gradients, scored
from relflow.testing.subject import Subject
from relflow.tokens import Strata


@rule(shrinks=40)
def no_component_crashes(subject: Subject, case: Case) -> None:
    """Valid data is read, predicted, trained on and scored without an error."""
    subject.predict(case)
    nested = case.shape == SHAPES[1]
    if subject.reconstructs or nested:
        with suppress(TrainingError):  # A loss that is not finite has a rule of its own.
            first_gradients(subject, case)
    if subject.reconstructs and nested:
        known = {repr(value): value for value in subject.known}  # So has an unknown label.
        subject.scores(case.changed(lambda item: replace(item, value=known.get(repr(item.value)))))


def _has_labels(subject: Subject) -> bool:
    return subject.reconstructs and subject.binds


def _known_answers(subject: Subject) -> list[Case]:
    values = subject.known[-2 * CLASSES :]
    return [subject.listed([Item(value, hide=True, cue=place % CLASSES) for place, value in enumerate(values)])]


@rule(applies=_has_labels, cases=_known_answers, shrinks=20, explains_crashes=True)
def targets_are_bound_to_slots(subject: Subject, case: Case) -> None:
    """A target is numbered by the vocabulary and not by its batch, so the order of the rows changes no loss."""
    model, rows = subject.model(case.shape), case.rows
    expected = scored(subject, model, case, Strata.test).loss
    for others in (rows[::-1], rows[1:] + rows[:1]):
        found = scored(subject, model, replace(case, rows=others), Strata.test).loss
        require(
            np.isclose(found, expected, rtol=ROUNDING, atol=ROUNDING, equal_nan=True),
            f"The loss is {expected:.6g}, and {found:.6g} for the same rows in another order. "
            'In Embedder.bind, look up targets["content"] in the slots, as you do content.',
        )


def _with_slot(subject: Subject, case: Case, vocabulary: Vocabulary, every: int, slot: int) -> dict[str, Tensor]:
    """The loss and its gradients, if the vocabulary gave `slot` in place of every so many of its own."""

    def find(labels: Labels) -> Indices:
        slots = Vocabulary.find(vocabulary, labels)
        return np.where(slots % every == 0, slot, slots)

    with mock.patch.object(vocabulary, "find", find):
        score = scored(subject, subject.model(case.shape), case, Strata.test)
    return {"The loss": torch.tensor(score.loss)} | {
        f"The gradient of {name!r}": gradient for name, gradient in score.gradients.items()
    }


@rule(applies=_has_labels, cases=_known_answers, shrinks=20)
def unknown_answer_does_not_reach_the_loss(subject: Subject, case: Case) -> None:
    """An answer that training never met has the slot -1. The loss stays finite, and takes it for no known label."""
    modules = subject.model(case.shape).embedder(case.address).modules()
    remedy = "Leave out the answers whose slot is negative, and allow for there being no others."
    for vocabulary in (each for each in modules if isinstance(each, Vocabulary) and len(each)):
        for every, share in ((2, "some"), (1, "all")):
            # A lookup by -1 reads the last label, and one that is clamped reads the first.
            first, last, unknown = (
                _with_slot(subject, case, vocabulary, every, slot) for slot in (0, len(vocabulary) - 1, -1)
            )
            when, loss = f"with {share} of these labels made unknown", float(unknown["The loss"])
            require(math.isfinite(loss) or not first["The loss"].isfinite(), f"The loss is {loss} {when}. {remedy}")
            for name in sorted(unknown.keys() & first.keys() & last.keys(), reverse=True):
                for label, known in (("first", first), ("last", last)):
                    require(
                        torch.equal(first[name], last[name]) or not torch.equal(unknown[name], known[name]),
                        f"{name} is the same {when} as with the vocabulary's {label} label in their place. {remedy}",
                    )
