"""An exported model, ready to predict."""

import hashlib
import importlib
import os
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from types import ModuleType
from typing import TYPE_CHECKING, Any, Self, overload

import numpy as np

from relflow_scoring import python_columns
from relflow_scoring.columns import Column, Indices
from relflow_scoring.drift import FEWEST_RECORDS, Watch
from relflow_scoring.errors import DataError, ModelFileError, ScoringError
from relflow_scoring.graph import Graph
from relflow_scoring.levels import select
from relflow_scoring.manifest import Manifest, damaged
from relflow_scoring.outputs import Builder
from relflow_scoring.runs import RECORDS_AT_ONCE, Run, split_into_runs

if TYPE_CHECKING:
    import pyarrow as pa

Record = Mapping[str, Any]

_OBJECTS = python_columns.Builder()


class Scorer:
    """Gives what `Model.predict` does, from an exported file. Any number of threads may use one at once.

    Attributes:
        manifest: The file's description of the model, as JSON gives it.
        provenance: What the model remembers of how it was made.
        identity: The SHA-256 of the file, in hexadecimal.
    """

    def __init__(self, content: bytes, threads: int = 1, title: str = "The model") -> None:
        if not isinstance(threads, int) or threads < 1:
            raise ValueError(f"threads={threads!r} is not a number of threads. Give 1 or more.")
        self._graph = Graph(content, threads, title)
        self._model = Manifest(self._graph)
        self.manifest, self.provenance = self._model.document, self._model.provenance
        self.identity = hashlib.sha256(content).hexdigest()
        self._optional: dict[str, Indices] = {}
        self._arguments = content, threads, title

    def __reduce__(self) -> tuple[type[Self], tuple[bytes, int, str]]:
        """onnxruntime's objects cannot be pickled, so a copy is made from the file's bytes."""
        return type(self), self._arguments

    @classmethod
    def load(cls, source: str | os.PathLike[str] | bytes, *, threads: int = 1) -> Self:
        """Open a file that `relflow export` wrote, or its bytes. `threads` is how many cores one run may use."""
        if isinstance(source, bytes | bytearray | memoryview):
            return cls(bytes(source), threads)
        try:
            with open(os.path.expanduser(source), "rb") as file:  # noqa: PTH111, PTH123 (pathlib raises on ~model.)
                content = file.read()
        except OSError as error:
            raise ModelFileError(f"{source} cannot be read ({error.strerror}). Check the path.") from error
        return cls(content, threads, os.fspath(source))

    def predict_one(self, record: Record) -> dict[str, Any]:
        """The prediction for one record."""
        (levels,) = split_into_runs(select(self._model.root, _records([record]), 0), self._model)
        prediction: dict[str, Any] = self._run(Run(levels), _OBJECTS)[0]
        return prediction

    @overload
    def predict(self, data: Sequence[Record], *, warn: bool = True, first_row: int = 0) -> list[dict[str, Any]]: ...

    @overload
    def predict(self, data: Any, *, warn: bool = True, first_row: int = 0) -> Any: ...

    def predict(self, data: Any, *, warn: bool = True, first_row: int = 0) -> Any:
        """A list of dicts for a list of records, and an Arrow table for a table.

        With `warn`, a DriftWarning names each field whose values are grossly unlike those of training. Errors count
        rows from `first_row`, for data that is scored in parts.
        """
        if isinstance(data, Sequence) and not isinstance(data, str | bytes):
            rows = list(data)
            watch = self._watch(len(rows), warn)

            def part(start: int, count: int) -> Column:
                return _records(rows[start : start + count], first_row + start, rows)

            runs = self._predicted(len(rows), part, _OBJECTS, watch, first_row)
            predictions = [row for run in runs for row in run]
        elif hasattr(data, "__arrow_c_stream__"):
            table = _tables().table_of(data, self._columns)
            watch = self._watch(len(table), warn)
            predictions = self._table(table, watch, first_row)
        else:
            remedy = "Use predict_one." if isinstance(data, Mapping) else "Pass a list of dicts, a table or a frame."
            raise DataError(f"A {type(data).__name__} cannot be read as records. {remedy}")
        if watch:
            watch.warn()
        return predictions

    def input_schema(self) -> "pa.Schema":
        """The columns that `predict` reads, with the Arrow types that the model was trained on."""
        return self._schema(self._model.input_schema)

    def output_schema(self) -> "pa.Schema":
        """The columns that `predict` returns."""
        return self._output_schema

    @cached_property
    def _output_schema(self) -> "pa.Schema":
        return self._schema(self._model.output_schema)

    @cached_property
    def _columns(self) -> set[str]:
        return set(self.input_schema().names)

    @cached_property
    def _arrays(self) -> Any:
        return _tables().Builder()

    def _shown(self, table: "pa.Table") -> dict[str, "pa.Array"]:
        """What the model reads of a table, by address. relflow-tools summarises this."""
        tables = _tables()
        return dict(tables.shown(select(self._model.root, tables.records_of(table), 0)))

    def _kept(self, table: "pa.Table") -> dict[str, tuple[Indices, Indices]]:
        """For each branch, its kept items' parents and their places in the user's lists, for relflow-tools."""
        levels = select(self._model.root, _tables().records_of(table), 0)
        Run(levels)  # It refuses what `predict` would.
        return {level.branch.address: level.places() for level in levels}

    def _ranking(self, address: str, length: int) -> Self | None:
        """A scorer whose target ranks so many labels, with no threshold, if the file allows that."""
        if (name := f"{address}:ranking_length") not in self._graph.optional:
            return None
        longer = object.__new__(type(self))
        vars(longer).update(vars(self), _optional={name: np.array([length], np.int64)})
        return longer

    def _schema(self, stored: str) -> "pa.Schema":
        try:
            return _tables().schema_of(stored)
        except ValueError as error:
            raise damaged(self._graph, error) from error

    def _watch(self, total: int, warn: bool) -> Watch | None:
        return Watch(self._model.summary, total) if warn and total >= FEWEST_RECORDS else None

    def _table(self, table: "pa.Table", watch: Watch | None, first_row: int) -> "pa.Table":
        tables = _tables()
        if not len(table):
            Run(select(self._model.root, tables.records_of(table), 0))  # Even so, it must have the columns.
            return self._output_schema.empty_table()
        runs = self._predicted(
            len(table), lambda at, n: tables.records_of(table.slice(at, n)), self._arrays, watch, first_row
        )
        try:
            return tables.joined(runs, self._output_schema)
        except ValueError as error:
            raise damaged(self._graph, error) from error

    def _predicted(
        self, total: int, part: Callable[[int, int], Column], builder: Builder, watch: Watch | None, first_row: int
    ) -> list[Any]:
        """Each run's predictions. `part` gives so many records from a row on."""
        found = []
        for first in range(0, total, RECORDS_AT_ONCE):
            whole = select(self._model.root, part(first, RECORDS_AT_ONCE), first_row + first)
            found += [self._run(Run(levels, watch), builder) for levels in split_into_runs(whole, self._model)]
        return found

    def _run(self, run: Run, builder: Builder) -> Any:
        outputs = self._graph.run(run.arrays | self._optional if self._optional else run.arrays)
        try:
            return run.write(self._model.root, outputs, builder)
        except DataError:
            raise
        except (ValueError, LookupError, TypeError, ArithmeticError) as error:
            # Only running a graph shows whether its outputs have the shapes and the slots that the manifest promises.
            raise damaged(self._graph, error) from error


def _tables() -> ModuleType:
    try:
        return importlib.import_module("relflow_scoring.tables")
    except ModuleNotFoundError as error:
        raise ScoringError(f"Tables need pyarrow ({error}). Install it, or pass a list of dicts.") from error


def _records(rows: list[Any], first: int = 0, whole: Sequence[Any] = ()) -> Column:
    for number, row in enumerate(rows, first):
        if type(row) is not dict:
            if not isinstance(row, Mapping):
                raise DataError(
                    f"Row {number:,} is a {type(row).__name__}. Each record must be a dict of named values."
                )
            rows[number - first] = dict(row)  # A defaultdict would invent the keys that it lacks.
    if not any(isinstance(key, str) for row in whole or rows if isinstance(row, Mapping) for key in row):
        raise DataError("No record has a named value. Each record must be a dict whose keys are strings.")
    return python_columns.Objects(rows, "dict", False, lambda: whole)
