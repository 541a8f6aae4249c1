"""What a rule is, how its check runs, and how a failure is traced to a component and reported."""

import inspect
import itertools
import textwrap
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from types import FrameType
from typing import Any
from unittest import mock

import pytest
import torchmetrics

from relflow.datatype.metric import Metric
from relflow.errors import DataError, logger
from relflow.plugins.extension import Extension
from relflow_conformance.cases import Case
from relflow_conformance.subject import Subject

#: Their methods run on a datatype's objects too, but no author wrote them.
_LIBRARIES = ("pydantic", "torch", "torchmetrics")


def _frames(error: BaseException | None) -> Iterator[FrameType]:
    while error is not None:
        yield from (frame for frame, _ in traceback.walk_tb(error.__traceback__))
        error = error.__cause__


def _name(frame: FrameType, name: str, component: Any) -> str | None:
    code = frame.f_code
    if not inspect.isclass(component):
        return name if code is getattr(inspect.unwrap(component), "__code__", None) else None
    owner = frame.f_locals.get("cls", type(frame.f_locals.get("self")))
    runs = inspect.isclass(owner) and issubclass(owner, component) and hasattr(owner, code.co_name)
    return f"{name}.{code.co_name}" if runs else None


def component_of(error: Exception, extension: Extension) -> str | None:
    """The innermost component that the author wrote, such as "Embedder.vectors", or else the first that core called."""
    own, inherited = None, None
    for frame in _frames(error):
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        for name, component in [*extension.components.items(), ("Metric", Metric), ("Metric", torchmetrics.Metric)]:
            if package not in _LIBRARIES and (found := _name(frame, name, component)):
                own, inherited = (own, inherited or found) if package == "relflow" else (found, inherited)
    return own or inherited


Check = Callable[[Subject, Case], None]
_ROWS_SHOWN = 8


class Violation(AssertionError):  # noqa: N818
    """A datatype broke a rule, or crashed while one was checked.

    Attributes:
        rule: The rule's name.
        component: The component that crashed, such as "loss" or "Embedder.vectors". None if none did.
        table: The smallest Arrow input that was found to break it.
    """

    def __init__(self, rule: "Rule", subject: Subject, case: Case, error: Exception) -> None:
        self.rule, self.table = rule.name, subject.table(case)
        self.component = component_of(error, subject.extension)
        problem = f"{type(error).__name__}: {error}" if _is_crash(subject, error) else str(error)
        if self.component is None:
            title = f"The datatype {subject.name!r} breaks the rule {rule.name}.\n{rule.statement}"
        else:
            title = (
                f"{self.component} of the datatype {subject.name!r} crashed.\nThe rule being checked: {rule.statement}"
            )
            problem += "\nIf it is right to refuse this, leave it out of `values`." * isinstance(error, DataError)
        rows = [repr(row) for row in self.table.slice(0, _ROWS_SHOWN).to_pylist()]
        if len(self.table) > _ROWS_SHOWN:
            rows.append(f"... and {len(self.table) - _ROWS_SHOWN} more rows")
        data = textwrap.indent("\n".join([*(f"{each.name}: {each.type}" for each in self.table.schema), *rows]), "  ")
        super().__init__(
            f"{title}\n\n{problem}\n\n"
            f"The smallest input found, with the datatype at {case.address} (seed {subject.seed}):\n{data}"
        )


def _is_crash(subject: Subject, error: Exception) -> bool:
    """Whether this is anything but a check's own verdict."""
    return type(error) is not AssertionError or component_of(error, subject.extension) is not None


@dataclass(frozen=True)
class Rule:
    """A check that raises when a case breaks the rule that its docstring states.

    Attributes:
        applies: Whether the rule concerns a datatype. It runs when tests are collected, so it builds no model.
        cases: What to check.
        shrinks: How many smaller cases to try after a failure.
        explains_crashes: Breaking it leads to crashes elsewhere, which are then not reported.
    """

    check: Check
    applies: Callable[[Subject], bool]
    cases: Callable[[Subject], Iterable[Case]]
    shrinks: int
    explains_crashes: bool

    @property
    def name(self) -> str:
        return self.check.__name__

    @property
    def statement(self) -> str:
        return inspect.getdoc(self.check) or ""

    def run(self, subject: Subject) -> None:
        __tracebackhide__ = True
        for case in self.cases(subject):
            if error := self._failure(subject, case):
                crashed = _is_crash(subject, error)
                if crashed or self.explains_crashes:
                    self._report_once(subject, component_of(error, subject.extension))
                smallest, error = self._shrink(subject, case, error)
                raise Violation(self, subject, smallest, error) from (error if crashed else None)

    def _report_once(self, subject: Subject, component: str | None) -> None:
        """Skip if another rule has failed for this. An error from another process no longer shows its component."""
        __tracebackhide__ = True
        for name, earlier in subject.reported.items():
            if name != self.name and (None in (component, earlier) or component == earlier):
                cause = f"{earlier} crashes" if earlier else "the datatype fails"
                pytest.skip(f"Cannot be checked while {cause}. See test_{name}.")
        subject.reported[self.name] = component

    def _failure(self, subject: Subject, case: Case) -> Exception | None:
        try:
            with warnings.catch_warnings(), mock.patch.object(logger, "disabled", True):
                # Advice on rare labels and the like is about the suite's data, which no author can change.
                warnings.simplefilter("ignore", UserWarning)
                self.check(subject, case)
        except Exception as error:
            return error
        return None

    def _shrink(self, subject: Subject, case: Case, error: Exception) -> tuple[Case, Exception]:
        tried, component = itertools.count(1), component_of(error, subject.extension)
        while True:
            for smaller in case.smaller(subject.pool.values[0]):
                if next(tried) > self.shrinks:
                    return case, error
                again = self._failure(subject, smaller)
                if again and type(again) is type(error) and component_of(again, subject.extension) == component:
                    case, error = smaller, again
                    break
            else:
                return case, error


def rule(
    applies: Callable[[Subject], bool] = lambda subject: True,
    cases: Callable[[Subject], Iterable[Case]] = lambda subject: subject.cases,
    shrinks: int = 100,
    explains_crashes: bool = False,
) -> Callable[[Check], Rule]:
    return lambda check: Rule(check, applies, cases, shrinks, explains_crashes)
