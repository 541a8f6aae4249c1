"""The rules on running at all, on schemas and on outputs. A datatype that breaks one would fail many others."""

import math
from contextlib import suppress
from dataclasses import replace
from typing import Any
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from relflow.arrow.layouts import Indices
from relflow.errors import PluginError, TrainingError
from relflow.growth.labels import Labels
from relflow.growth.vocabulary import Vocabulary
from relflow.schema.mask import Mask
from relflow.schema.tree import Schema
from relflow.tokens import Strata
from relflow_conformance.cases import SHAPES, Case, Item
from relflow_conformance.differences import ROUNDING, columns_of, require, same_output
from relflow_conformance.gradients import first_gradients, scored
from relflow_conformance.probe import CLASSES
from relflow_conformance.rule import rule
from relflow_conformance.subject import Subject


@rule(shrinks=40)
def no_component_crashes(subject: Subject, case: Case) -> None:
    """Valid data is read, predicted, trained on and scored without an error."""
    subject.predict(case)
    nested = case.shape == SHAPES[1]
    if subject.can_be_target or nested:
        with suppress(TrainingError):  # A loss that is not finite has a rule of its own.
            first_gradients(subject, case)
    if subject.can_be_target and nested:
        known = {repr(value): value for value in subject.known}  # Unknown answers have a rule of their own too.
        subject.scores(case.changed(lambda item: replace(item, value=known.get(repr(item.value)))))


def _has_labels(subject: Subject) -> bool:
    return subject.can_be_target and subject.has_bind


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


def _each_shape(subject: Subject) -> list[Case]:
    return [subject.listed([Item(subject.pool.values[0])], shape) for shape in SHAPES]


@rule(cases=_each_shape, shrinks=0)
def schema_survives_a_round_trip(subject: Subject, case: Case) -> None:
    """A schema that is written as JSON and read again has the same options."""
    variants: list[dict[str, Any]] = [{}, {"mask": 0.25, "query": ("a", "b")}, {"mask": Mask(rate=0.5, skip=True)}]
    if subject.can_be_target:
        variants.append({"mask": True, "embed": True, "weight": 2.0, "pooling": "mean"})
    for variant in variants:
        schema = subject.schema(case.shape, **variant)
        restored = Schema.from_json(schema.to_json())
        before, after = schema.requests[case.address], restored.requests[case.address]
        for name in type(before).model_fields:
            was, now = getattr(before, name), getattr(after, name)
            require(was == now, f"The option {name} was {was!r}, and came back as {now!r}.")
        require(restored.to_json() == schema.to_json(), "The restored schema is written differently.")


@rule(applies=lambda subject: not subject.can_be_target, cases=_each_shape, shrinks=0)
def input_only_datatype_is_refused_as_a_target(subject: Subject, case: Case) -> None:
    """Without a Decoder and a loss, a reconstructing mask is refused with the datatype's name."""
    try:
        subject.schema(case.shape, mask=True)
    except PluginError as error:
        require(subject.name in str(error), f"The refusal does not name the datatype: {error}")
    else:
        raise AssertionError("The schema was accepted with mask=True.")


@rule(cases=lambda subject: [*subject.cases, *(Case(shape, ()) for shape in SHAPES)])
def output_is_stable_arrow(subject: Subject, case: Case) -> None:
    """Output is valid Arrow without NaN, has one row for each input row, and has one type whatever the data."""
    output, empty = subject.predict(case), subject.predict(Case(case.shape, ()))
    output.validate(full=True)
    require(len(output) == len(case.rows), f"The output has {len(output)} rows for {len(case.rows)}.")
    require(output.schema == empty.schema, f"The output has the type {output.schema}, but for no rows {empty.schema}.")
    for path, array in columns_of(output).items():
        require(not (pa.types.is_floating(array.type) and pc.is_nan(array).true_count), f"{path} holds NaN.")


@rule(cases=lambda subject: map(subject.varied, SHAPES))
def prediction_is_repeatable(subject: Subject, case: Case) -> None:
    """The same model gives the same output for the same data."""
    first, second = subject.predict(case), subject.model(case.shape).predict(subject.table(case))
    same_output(second, first, subject.reference(case.shape), "The second time")
