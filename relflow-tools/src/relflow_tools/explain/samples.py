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
from relflow_data.dialect import Dialect
from relflow_data.misspelling import suggestion
from relflow_data.nested_paths import Indices
from relflow_data.provenance import data_for
from relflow_tools.models.load import opened

#: It is told the steps that are done, and how many there are, if that is known yet.
Progress: TypeAlias = Callable[[int, int | None], None]


def loaded(model: "rf.Model | str | os.PathLike[str]") -> rf.Model:
    model = opened(model)
    if not model.schema.targets:
        raise rf.SchemaError("The model has no target, so it predicts nothing. Give a field mask=True, and fit it.")
    return model


class Rows:
    """Data to take rows from. A Parquet file or a large CSV file is never held whole."""

    def __init__(
        self, model: rf.Model, data: Any, dialect: Dialect | None, *, targets: bool, weight: str | None = None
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
    model: rf.Model, table: pa.Table, strata: rf.Strata, preprocess: Any, weight: str | None = None
) -> Iterator[tuple[pa.Table, Any]]:
    """Each batch as the steps leave it, with only the model's columns and any weights, and its encoding."""
    for start in range(0, len(table), model.schema.batch_size):
        rows = model.prepare(
            table.slice(start, model.schema.batch_size), strata, preprocess=preprocess, sample_weight=weight
        )
        yield rows, model.encode(rows, strata, preprocess=False)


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
