"""The user's own functions from table to table, which run before the model or after it."""

import functools
import inspect
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, TypeAlias, overload

import pyarrow as pa

from relflow.errors import DataError, RelflowError, SchemaError, closest
from relflow.tokens import Strata

_OFFERED = ("strata", "encoding_context")

Function: TypeAlias = Callable[..., Any]


class Step:
    """A function that `preprocess` or `postprocess` has marked. Calling it calls the function."""

    def __init__(
        self, kind: str, function: Function, columns: Iterable[str] | None, name: str | None, keeps_rows: bool = False
    ) -> None:
        if not callable(function):
            raise SchemaError(f"{kind} takes a function, not {function!r:.80}. Give options by keyword: columns=[...].")
        functools.update_wrapper(self, function, updated=())
        self.kind, self.function, self.keeps_rows = kind, function, keeps_rows
        named = function.func if isinstance(function, functools.partial) else function
        self.name: str = name or getattr(named, "__name__", type(named).__name__)
        self.columns = None if columns is None else frozenset([columns] if isinstance(columns, str) else columns)
        signature = inspect.signature(function)
        self.asks = tuple(each for each in _OFFERED if each in list(signature.parameters)[1:])
        try:
            signature.bind(None, **dict.fromkeys(self.asks))
        except TypeError as error:
            raise SchemaError(
                f"The {kind} step {self.name!r} has the parameters {signature} ({error}). "
                f"It takes a table, and may ask for {' and '.join(_OFFERED)} by those names."
            ) from None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)

    def __repr__(self) -> str:
        return f"<{self.kind} step {self.name}>"

    def __reduce__(self) -> Any:
        # As a decorator, the step has taken its function's name in the module.
        name = getattr(self, "__qualname__", "")
        if getattr(sys.modules.get(self.__module__), name, None) is self:
            return name
        return Step, (self.kind, self.function, self.columns, self.name, self.keeps_rows)

    def run(self, table: pa.Table, offered: Mapping[str, Any]) -> pa.Table:
        """The function's result as a table. It is given those of the `offered` arguments that it asks for."""
        result = self._result(table, offered)
        if self.keeps_rows and len(result) != len(table):
            raise DataError(
                f"The {self.kind} step {self.name!r} has keeps_rows=True, but it made {len(result):,} rows of "
                f"{len(table):,}. Return every row in its place, or leave out keeps_rows=."
            )
        return result

    def _result(self, table: pa.Table, offered: Mapping[str, Any]) -> pa.Table:
        try:
            result = self.function(table, **{name: offered[name] for name in self.asks})
            if isinstance(result, pa.Table):
                return result
            if hasattr(result, "__arrow_c_stream__"):
                return pa.table(result)
        except RelflowError:
            raise
        except Exception as error:
            raise DataError(
                f"The {self.kind} step {self.name!r} raised {type(error).__name__}: {error}.{self._hint(table, error)}"
            ) from error
        raise DataError(f"The {self.kind} step {self.name!r} returned {type(result).__name__}. Return a pyarrow Table.")

    def _hint(self, table: pa.Table, error: Exception) -> str:
        for name in sorted((self.columns or frozenset()) - set(table.column_names)):
            return f" It declares the column {name!r}, which it was not given.{closest(name, table.column_names)}"
        if isinstance(error, KeyError):
            remedy = " Name all that it reads in columns=." if self.kind == "preprocess" and self.columns else ""
            return f" It was given the columns {table.column_names!r:.300}.{remedy}"
        return ""


Steps: TypeAlias = Function | Sequence[Function] | None
#: Where a trained model takes steps, False says that the rows have been through them.
StepsOrDone: TypeAlias = Steps | Literal[False]


@overload
def preprocess(
    function: Function, /, *, columns: Iterable[str] | None = None, name: str | None = None, keeps_rows: bool = False
) -> Step: ...
@overload
def preprocess(
    *, columns: Iterable[str] | None = None, name: str | None = None, keeps_rows: bool = False
) -> Callable[[Function], Step]: ...
def preprocess(
    function: Any = None, /, *, columns: Iterable[str] | None = None, name: str | None = None, keeps_rows: bool = False
) -> Any:
    """Make a function from an Arrow table to an Arrow table a step that runs on each batch before it is encoded.

    The function may ask for `strata`, and for `encoding_context`, which maps addresses to their known labels.

    Args:
        columns: What it reads beside the schema's own columns. Without this, every column is loaded.
        name: What a trained model knows it by. By default, the function's name.
        keeps_rows: It returns every row in its place. `predict` then runs it once, and does not trace the rows.
    """
    mark = functools.partial(Step, "preprocess", columns=columns, name=name, keeps_rows=keeps_rows)
    return mark if function is None else mark(function)


@overload
def postprocess(function: Function, /, *, columns: Iterable[str] | None = None, name: str | None = None) -> Step: ...
@overload
def postprocess(*, columns: Iterable[str] | None = None, name: str | None = None) -> Callable[[Function], Step]: ...
def postprocess(function: Any = None, /, *, columns: Iterable[str] | None = None, name: str | None = None) -> Any:
    """Make a function from an Arrow table to an Arrow table a step that runs on each batch of predictions.

    Args:
        columns: What it reads. Those that are neither outputs nor retained are retained from the data.
        name: What errors call it. By default, the function's name.
    """
    mark = functools.partial(Step, "postprocess", columns=columns, name=name)
    return mark if function is None else mark(function)


def steps_of(given: Steps, kind: str) -> tuple[Step, ...]:
    """One step, a list of them or none. A plain function counts as a step without options."""
    listed = () if given is None else given if isinstance(given, list | tuple) else (given,)
    steps = tuple(each if isinstance(each, Step) else Step(kind, each, None, None) for each in listed)
    for step in steps:
        if step.kind != kind:
            raise SchemaError(f"{step.name!r} is a {step.kind} step. Pass it as {step.kind}=, not {kind}=.")
    return steps


def run_steps(table: pa.Table, preprocess: Steps, strata: Strata | str = Strata.train) -> pa.Table:
    """What the steps make of a table before there is a model. In `encoding_context`, every address has no labels."""
    offered = {"strata": stage(strata), "encoding_context": defaultdict(tuple)}
    for step in steps_of(preprocess, "preprocess"):
        table = step.run(table, offered)
    return table


def stage(strata: Strata | str) -> Strata:
    if strata not in tuple(Strata):
        raise SchemaError(f"strata={strata!r} is not a stage. Pass one of {[each.value for each in Strata]}.")
    return Strata(strata)
