"""A bounded number of rows, as they are once the preprocess steps have run."""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa

import relflow as rf
from relflow_data import nested_paths
from relflow_data.dialect import Dialect
from relflow_data.misspelling import suggestion
from relflow_data.nested_paths import Indices
from relflow_data.provenance import data_for
from relflow_tools.models.exported import Exported
from relflow_tools.models.load import opened

TYPICAL_ROWS, _FEW_ROWS = 512, 20

#: It is told the steps that are done, and how many there are, if that is known yet.
Progress: TypeAlias = Callable[[int, int | None], None]


def loaded(model: "rf.Model | str | os.PathLike[str]") -> "rf.Model":
    check_explainable(model := opened(model))
    return model


def check_explainable(model: "rf.Model | Exported") -> None:
    if not model.schema.targets:
        raise rf.SchemaError("The model has no target, so it predicts nothing. Give a field mask=True, and fit it.")
    if isinstance(model, Exported) and not model.schema.explainable:
        raise rf.ModelFileError(
            "This model was exported by an earlier release, without what an explanation needs. Export the saved model "
            "again, or give that."
        )


class Rows:
    """Data to take rows from. A Parquet file or a large CSV file is never held whole."""

    def __init__(
        self, model: "rf.Model", data: Any, dialect: Dialect | None, *, targets: bool, weight: str | None = None
    ) -> None:
        self.whole = data_for(model, data, targets=targets, dialect=dialect, weight=weight)
        self.decimal = (self.whole.dialect or Dialect()).decimal
        self._name, self.count = self.whole.name, len(self.whole)
        if not self.count:
            raise rf.DataError(f"{self._name} has no rows. Check the path or the filter that produced it.")

    def take(self, numbers: Indices) -> pa.Table:
        return self.whole.take(numbers)

    def column(self, name: str, flag: str) -> pa.ChunkedArray:
        """All of the column that a user named with `flag`."""
        names = self.whole.names
        if name not in names:
            raise rf.DataError(f"{flag} {name!r}: {self._name} has no such column. {suggestion(name, names)}")
        if names.count(name) > 1:
            raise rf.DataError(f"{flag} {name!r}: {self._name} has several such columns. Rename all but one.")
        return self.whole.column(name)


def drawn(count: int, most: int, seed: int) -> Indices:
    """At most `most` of `count` rows, at random and in order."""
    return np.sort(np.random.default_rng(seed).choice(count, min(count, most), replace=False))


def encoded(
    model: "rf.Model", table: pa.Table, strata: rf.Strata, preprocess: Any, weight: str | None = None
) -> Iterator[tuple[pa.Table, Any]]:
    """Each batch as the steps leave it, with only the model's columns and any weights, and its encoding."""
    for start in range(0, len(table), model.schema.batch_size):
        rows = model.prepare(
            table.slice(start, model.schema.batch_size), strata, preprocess=preprocess, sample_weight=weight
        )
        yield rows, model.encode(rows, strata, preprocess=False)


def typical_records(model: "rf.Model", rows: Rows, preprocess: Any, seed: int, notes: list[str]) -> pa.Array | None:
    """The records that a field's own values are compared with, if there are any."""
    if rows.count < _FEW_ROWS:
        notes.append(f"Too few rows ({rows.count}) say what is typical of a field. Name more with --against.")
    if rows.count < 2:
        return None
    sample = rows.take(drawn(rows.count, TYPICAL_ROWS, seed))
    try:
        tables = [table for table, _ in encoded(model, sample, rf.Strata.predict, preprocess) if len(table)]
    except rf.DataError as error:
        raise rf.DataError(f"Among the rows drawn for typical values, which are numbered anew: {error}") from error
    return nested_paths.as_records(pa.concat_tables(tables, promote_options="permissive")) if tables else None


@dataclass
class Tally:
    progress: Progress | None
    total: int
    done: int = 0

    def step(self, count: int = 1) -> None:
        self.done += count
        if self.progress:
            self.progress(self.done, self.total)


@contextmanager
def without_repeats() -> Iterator[None]:
    """The model gives its notes on every pass over the data, and here there are many passes."""
    logger, said = logging.getLogger("relflow"), set[str]()

    def is_new(record: logging.LogRecord) -> bool:
        new = record.getMessage() not in said
        said.add(record.getMessage())
        return new

    logger.addFilter(is_new)
    try:
        yield
    finally:
        logger.removeFilter(is_new)
