"""Finds which row of its input each row of a preprocess step's output came from.

A step without `keeps_rows` may filter, sort or join. Predictions must still land on the right rows.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from relflow.arrow.layouts import Indices
from relflow.errors import DataError
from relflow_data.steps import Step

_MARKER = "__relflow_row__"


def traced(step: Step, table: pa.Table, offered: Mapping[str, Any]) -> tuple[pa.Table, Indices]:
    """The step's output, and each of its rows' position in `table`. Without `keeps_rows`, it may run several times."""
    run = partial(step.run, offered=offered)
    result, places = run(table), np.arange(len(table))
    if step.keeps_rows:
        return result, places
    if len(table) == 1 or not len(result):
        return result, np.zeros(len(result), dtype=np.int64)
    if len(result) == len(table) and _shares_a_column(result, table):
        return result, places
    # Text, so that a step which changes the marks makes them unknown, and not those of other rows.
    marks = pa.array([f"row {place}" for place in places])
    try:
        marked = run(table.append_column(_MARKER, marks))
        found = pc.index_in(marked[_MARKER].cast(pa.string()), marks)
        if len(marked) == len(result) and not found.null_count:
            return marked.drop_columns(_MARKER), found.to_numpy()
    except (DataError, KeyError, pa.ArrowException):
        pass  # It may count on its columns, as rename_columns does, or drop those that it does not know.
    # A step that keeps any order that it is given also keeps one that is rotated.
    rotated = np.roll(places, 1)
    if len(result) == len(table) and _same(run(table.take(rotated)), result.take(rotated)):
        return result, places
    parts = [run(table.slice(place, 1)) for place in places]
    return pa.concat_tables(parts, promote_options="permissive"), np.repeat(places, [len(part) for part in parts])


def _shares_a_column(result: pa.Table, table: pa.Table) -> bool:
    def memory(column: pa.ChunkedArray) -> tuple[int, ...] | None:
        if column.num_chunks != 1 or column.type.num_fields or pa.types.is_null(column.type):
            return None
        return column.chunk(0).offset, *(buffer.address for buffer in column.chunk(0).buffers()[1:2] if buffer)

    return bool(({memory(column) for column in result.columns} - {None}) & {memory(c) for c in table.columns})


def _same(first: pa.Table, second: pa.Table) -> bool:
    # NaN equals nothing, but prints as itself.
    return bool(first.equals(second)) or repr(first.to_pydict()) == repr(second.to_pydict())
