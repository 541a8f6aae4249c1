"""Rules on what an output may depend on."""

from dataclasses import replace

import pyarrow as pa
import torch
from torch import Tensor

from relflow.tokens import Strata
from relflow_conformance.cases import SHAPES, Case, arrow
from relflow_conformance.differences import close, columns_of, require, same_output
from relflow_conformance.rule import rule
from relflow_conformance.subject import Subject
from relflow_runtime.batching.batch import Batch, Bound
from relflow_runtime.batching.encoder import Draw, Encoder
from relflow_runtime.model import Model
from relflow_runtime.splits.in_memory import Rows


def _bound(model: Model, table: pa.Table, strata: Strata) -> Bound:
    """A batch that is encoded for `strata`, but teaches the model nothing."""
    level = Rows.read(table, model.schema.columns).level()
    part = Encoder.of(model.network)(level, strata, Draw.fixed(model.schema))
    (bound,) = model._bound(Batch([replace(part, strata=Strata.test, observations={})])).parts
    return bound


def _tokens(model: Model, bound: Bound) -> Tensor:
    with torch.no_grad():
        return torch.cat(list(model._run(bound)[0].values()))


def _held(bound: Bound, address: str) -> list[tuple[int, object]]:
    field = bound.fields[address]
    held = field.held
    return [] if held is None else list(zip(held[0].tolist(), vars(field)["labels"].objects[held[1]], strict=True))


def _with_other_hidden_values(subject: Subject, case: Case) -> Case:
    other = case.changed(lambda it: replace(it, value=subject.pool.other(it.value)) if it.hide or it.skip else it)
    rows = [
        replace(
            row, companions={name: subject.companion_pools[name].other(value) for name, value in row.companions.items()}
        )
        if row.veil
        else row
        for row in other.rows
    ]
    return replace(other, rows=tuple(rows))


@rule()
def hidden_values_change_no_output(subject: Subject, case: Case) -> None:
    """With learned state frozen, a masked or skipped value changes nothing, in training or afterwards."""
    model, other = subject.model(case.shape), _with_other_hidden_values(subject, case)
    if repr(other) == repr(case):
        return
    for strata in (Strata.train, Strata.test):
        equal = close(*(_tokens(model, _bound(model, subject.table(each), strata)) for each in (other, case)))
        require(equal, f"With other hidden values, the model's tokens change in the stage {strata}.")
    same_output(
        subject.predict(other), subject.predict(case), subject.reference(case.shape), "With other hidden values"
    )


@rule(applies=lambda subject: subject.has_bind, cases=lambda subject: map(subject.varied, SHAPES), shrinks=30)
def hidden_labels_are_never_held(subject: Subject, case: Case) -> None:
    """In a shared vocabulary, a masked or skipped label is neither matched nor pointed at."""
    if subject.model(case.shape).network.leaves[case.address].vocabulary is None:
        return
    model = subject.model(case.shape, sharing=True)
    tables = [subject.table(each) for each in (_with_other_hidden_values(subject, case), case)]
    for strata in (Strata.train, Strata.test):
        other, own = (_bound(model, table, strata) for table in tables)
        found, expected = _held(other, case.address), _held(own, case.address)
        when = f"With other hidden values, in the stage {strata}"
        require(found == expected, f"{when}, `held` has {found!r:.200}, not {expected!r:.200}.")
        require(close(_tokens(model, other), _tokens(model, own)), f"{when}, the model's tokens change.")
    changed, output = map(model.predict, tables)
    same_output(changed, output, columns_of(output), "With other hidden values")


@rule(applies=lambda subject: subject.can_be_target, cases=lambda subject: map(subject.varied, SHAPES))
def target_is_predicted_without_its_source(subject: Subject, case: Case) -> None:
    """A field that is hidden everywhere is predicted alike whether or not the data has its column."""
    case = case.changed(lambda item: replace(item, hide=True, skip=False))
    found = subject.model(case.shape).predict(arrow(case, lambda values: None, subject.companion_pools))
    same_output(found, subject.predict(case), subject.reference(case.shape), "Without the column")


@rule(cases=lambda subject: [subject.generated(shape, 8) for shape in SHAPES], shrinks=30)
def row_alone_equals_row_in_a_batch(subject: Subject, case: Case) -> None:
    """A row's output does not depend on the rows that share its batch."""
    alone = pa.concat_tables(subject.predict(replace(case, rows=(row,))) for row in case.rows)
    same_output(alone, subject.predict(case), subject.reference(case.shape), "One row at a time")


@rule(applies=lambda subject: subject.extension.packed)
def packed_equals_padded(subject: Subject, case: Case) -> None:
    """A datatype with packed=True gives the same output and the same loss in schema geometry."""
    model, table, reference = subject.model(case.shape), subject.table(case), subject.reference(case.shape)

    def run() -> tuple[pa.Table, Tensor]:
        try:
            with torch.no_grad():
                return model.predict(table), model.test_step(model.encode(table, "test"))
        finally:
            model.tracker.discard(Strata.test)

    output, loss = run()
    with subject.padded():
        padded_output, padded_loss = run()
    same_output(padded_output, output, reference, "In schema geometry")
    require(close(padded_loss, loss), f"In schema geometry the loss is {padded_loss:.6g}, not {loss:.6g}.")
