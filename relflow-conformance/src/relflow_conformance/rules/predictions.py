"""The rule that what a datatype writes is what it was taught."""

import datetime
import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Any

import pyarrow as pa
import pytest
import torch

from relflow.errors import RelflowError
from relflow_conformance.cases import Case
from relflow_conformance.rule import rule
from relflow_conformance.rules.learning import STEPS, lesson, task, train
from relflow_conformance.subject import Subject
from relflow_runtime.model import Model

#: The share of a guess's error that may remain. Values in the wrong units keep about all of it.
_MAX_ERROR_SHARE = 0.5
#: Two values mean the same if their losses differ by this share of what a wrong value adds.
_SAME_LOSS_SHARE = 0.05
_ROUNDS, _ROUND_STEPS = 12, 25
#: The names under which an output is taken to be in the terms of the input.
_VALUE_MEMBERS = ("value", "mean", "median")


@dataclass(frozen=True)
class Gap:
    """How far one part of the output is from the truth, beside how far a guess is. `member` leads into the value."""

    name: str
    written: Sequence[Any]
    truths: Sequence[Any]
    error: float
    guess: float
    member: tuple[str, ...] | None = None

    @property
    def closed(self) -> bool:
        return self.error <= _MAX_ERROR_SHARE * self.guess

    def __str__(self) -> str:
        return (
            f"{self.name} is {list(self.written)!r:.300}\nwhere the truth is {list(self.truths)!r:.300}.\n"
            f"Its mean error is {self.error:.4g}, and that of a guess is {self.guess:.4g}."
        )


def _number(value: Any) -> float:
    if isinstance(value, datetime.datetime):
        return value.replace(tzinfo=value.tzinfo or datetime.UTC).timestamp()
    if isinstance(value, datetime.date):
        return value.toordinal()
    if isinstance(value, datetime.timedelta):
        return value.total_seconds()
    return math.inf if value is None else float(value)


def _kind(datatype: pa.DataType) -> str | None:
    """Types of one kind hold values that can be subtracted, or that can be equal."""
    if hasattr(datatype, "value_type") and not pa.types.is_map(datatype):
        inner = _kind(datatype.value_type)
        return inner if pa.types.is_dictionary(datatype) else "numbers" if inner == "numeric" else None
    tests = {
        "numeric": (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal),
        "duration": (pa.types.is_duration,),
        "time": (pa.types.is_timestamp,),
        "date": (pa.types.is_date,),
        "string": (pa.types.is_string, pa.types.is_large_string),
        "bytes": (pa.types.is_binary, pa.types.is_large_binary),
        "bool": (pa.types.is_boolean,),
    }
    return next((kind for kind, own in tests.items() if any(test(datatype) for test in own)), None)


def _gap(name: str, written: list[Any], truths: list[Any], observed: Sequence[bool] = ()) -> Gap:
    """The guess is the best constant. A wait that is not `observed` is only known to be at least so long."""
    pairs = [(ours, truth) for ours, truth in zip(written, truths, strict=True) if truth is not None]
    if not pairs:
        return Gap(name, written, truths, 0.0, 0.0)
    if isinstance(pairs[0][1], str | bytes | bool):
        usual = statistics.mode(truth for _, truth in pairs)
        errors = [float(ours != truth) for ours, truth in pairs]
        guesses = [float(usual != truth) for _, truth in pairs]
    else:
        numbers = [(_number(ours), _number(truth)) for ours, truth in pairs]
        middle = statistics.median_low(truth for _, truth in numbers)
        errors = [
            abs(truth - ours) if seen else max(truth - ours, 0.0)
            for (ours, truth), seen in zip(numbers, observed or [True] * len(pairs), strict=True)
        ]
        guesses = [abs(truth - middle) for _, truth in numbers]
    return Gap(name, written, truths, sum(errors) / len(pairs), sum(guesses) / len(pairs))


def _members(name: str, output: pa.Array, truth: pa.Array, member: tuple[str, ...] = ()) -> Iterator[Gap]:
    """The parts of the output that have the name and the kind of a part of the value."""
    if pa.types.is_struct(output.type):
        parts = dict(zip(output.type.names, output.flatten(), strict=True))
        wanted = dict(zip(truth.type.names, truth.flatten(), strict=True)) if pa.types.is_struct(truth.type) else {}
        for key, part in parts.items():
            if key in wanted:
                yield from _members(f"{name}.{key}", part, wanted[key], (*member, key))
            elif key in _VALUE_MEMBERS:
                yield from _members(f"{name}.{key}", part, truth, member)
    elif (kind := _kind(truth.type)) is not None and kind == _kind(output.type):
        written, truths = output.to_pylist(), truth.to_pylist()
        if kind != "numbers":
            yield replace(_gap(name, written, truths), member=member)
        elif len({each and len(each) for each in (*written, *truths)}) == 1 and truths[0]:
            columns = zip(zip(*written, strict=True), zip(*truths, strict=True), strict=True)
            gaps = [_gap(name, list(ours), list(theirs)) for ours, theirs in columns]
            error, guess = statistics.fmean(gap.error for gap in gaps), statistics.fmean(gap.guess for gap in gaps)
            yield Gap(name, written, truths, error, guess, member)


def _compared(subject: Subject, output: pa.Array, truth: pa.Array, names: Sequence[str]) -> Iterator[Gap]:
    compare = subject.extension.components.get("compare")
    for name, table in (compare(truth, output) if compare else {}).items():
        if name in names and len(table):
            columns, title = table.to_pydict(), f"In {name!r} from compare, predicted"
            if name == "calibration":
                columns["predicted"] = [chance > 0.5 for chance in columns["predicted"]]
            yield _gap(title, columns["predicted"], columns["actual"], columns.get("observed", ()))


def _gaps(subject: Subject, model: Model, case: Case) -> list[Gap]:
    table = subject.table(case)
    truth, output = (each["value"].combine_chunks() for each in (table, model.predict(table)))
    if (error := subject.prediction_error) is not None:
        values, written = [item.value for _, item in case.kept()], output.to_pylist()
        errors = [[error(value, each, **case.rows[0].companions) for each in written] for value in values]
        own = statistics.fmean(row[place] for place, row in enumerate(errors))
        return [Gap("The output", written, values, own, statistics.fmean(map(statistics.fmean, errors)))]
    gaps = [*_members("output", output, truth), *_compared(subject, output, truth, ("residuals", "waits"))]
    gaps = gaps or list(_compared(subject, output, truth, ("confusion", "calibration")))
    return [gap for gap in gaps if gap.guess]


def _with(value: Any, member: tuple[str, ...], part: Any) -> Any:
    if member:
        return {**value, member[0]: _with(value[member[0]], member[1:], part)}
    if isinstance(value, list | tuple):
        return [_with(old, (), new) for old, new in zip(value, part, strict=True)]
    return round(part) if type(value) is int else round(Decimal(part), 0) if isinstance(value, Decimal) else part


def _means_the_same(subject: Subject, model: Model, case: Case, gap: Gap) -> bool:
    """Whether the loss takes the output for the truth, as one of angles takes 370 for 10."""
    if (member := gap.member) is None:
        return False

    def loss(parts: Sequence[Any]) -> float:
        items = [
            replace(item, value=_with(item.value, member, part))
            for (_, item), part in zip(case.kept(), parts, strict=True)
        ]
        return model.evaluate(subject.table(subject.listed(items)))[case.address]["loss"]

    try:
        true, own, wrong = map(loss, (gap.truths, gap.written, [*gap.written[1:], gap.written[0]]))
    except (RelflowError, ArithmeticError, KeyError, TypeError, ValueError):
        return False  # The output is not even a valid value.
    return abs(own - true) < _SAME_LOSS_SHARE * (wrong - own)


def _applies(subject: Subject) -> bool:
    return subject.can_be_target and "write" in subject.extension.components and "comparable" in subject.claims


@rule(applies=_applies, cases=lambda subject: task(subject, hide=True), shrinks=0)
def predictions_approach_the_truth(subject: Subject, case: Case) -> None:
    """Once a few answers are learned by heart, what is written has at most half the error of a guess."""
    learned = lesson(subject, case)
    if learned.problem:
        pytest.skip("The datatype did not learn. See loss_falls_when_an_input_tells_the_value.")
    model, distinct = learned.model, replace(case, rows=tuple({repr(row): row for row in case.rows}.values()))
    # Rprop's steps grow and shrink by themselves, so it reaches a value of any size, and settles on it.
    optimizer = torch.optim.Rprop([each for each in model.parameters() if each.requires_grad], lr=1e-3)
    for done in range(_ROUNDS + 1):
        gaps = _gaps(subject, model, distinct)
        wide = [gap for gap in gaps if not gap.closed and not _means_the_same(subject, model, distinct, gap)]
        if not wide:
            break
        if done == _ROUNDS:
            raise AssertionError(
                f"After {STEPS + _ROUNDS * _ROUND_STEPS} steps:\n{wide[0]}\n"
                "Check that write undoes every transform of the targets. If the output is not meant to be in the "
                "terms of the input, define prediction_error in the test class, or set comparable = False."
            )
        list(train(model, learned.batch, optimizer, _ROUND_STEPS))
    if not gaps:
        pytest.skip(
            "Nothing in the output can be compared with the values. Register compare, define prediction_error in "
            "the test class, or set comparable = False."
        )
