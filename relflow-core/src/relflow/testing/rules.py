"""What a rule is, how its check runs, and how a failure is reported."""

import inspect
import itertools
import textwrap
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from relflow.testing.cases import Case
from relflow.testing.subject import Subject

Check = Callable[[Subject, Case], None]
_ROWS_SHOWN = 8


class Violation(AssertionError):  # noqa: N818
    """A datatype broke a rule.

    Attributes:
        rule: The rule's name.
        table: The smallest Arrow input that was found to break it.
    """

    def __init__(self, rule: "Rule", subject: Subject, case: Case, error: Exception) -> None:
        self.rule, self.table = rule.name, subject.table(case)
        problem = str(error) if type(error) is AssertionError else f"{type(error).__name__}: {error}"
        rows = [repr(row) for row in self.table.slice(0, _ROWS_SHOWN).to_pylist()]
        if len(self.table) > _ROWS_SHOWN:
            rows.append(f"... and {len(self.table) - _ROWS_SHOWN} more rows")
        data = textwrap.indent("\n".join([*(f"{each.name}: {each.type}" for each in self.table.schema), *rows]), "  ")
        super().__init__(
            f"The datatype {subject.name!r} breaks the rule {rule.name}.\n{rule.statement}\n\n{problem}\n\n"
            f"The smallest input found, with the datatype at {case.address} (seed {subject.seed}):\n{data}"
        )


@dataclass(frozen=True)
class Rule:
    """A check that raises when a case breaks the rule that its docstring states.

    Attributes:
        applies: Whether the rule concerns a datatype. It runs when tests are collected, so it builds no model.
        cases: What to check.
        shrinks: How many smaller cases to try after a failure.
    """

    check: Check
    applies: Callable[[Subject], bool]
    cases: Callable[[Subject], Iterable[Case]]
    shrinks: int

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
                smallest, error = self._shrink(subject, case, error)
                raise Violation(self, subject, smallest, error) from (None if type(error) is AssertionError else error)

    def _failure(self, subject: Subject, case: Case) -> Exception | None:
        try:
            with warnings.catch_warnings():
                # Advice on rare labels and the like is about the suite's data, which no author can change.
                warnings.simplefilter("ignore", UserWarning)
                self.check(subject, case)
        except Exception as error:
            return error
        return None

    def _shrink(self, subject: Subject, case: Case, error: Exception) -> tuple[Case, Exception]:
        tried = itertools.count(1)
        while True:
            for smaller in case.smaller(subject.pool.values[0]):
                if next(tried) > self.shrinks:
                    return case, error
                again = self._failure(subject, smaller)
                if again is not None and type(again) is type(error):
                    case, error = smaller, again
                    break
            else:
                return case, error


def rule(
    applies: Callable[[Subject], bool] = lambda subject: True,
    cases: Callable[[Subject], Iterable[Case]] = lambda subject: subject.cases,
    shrinks: int = 100,
) -> Callable[[Check], Rule]:
    return lambda check: Rule(check, applies, cases, shrinks)
