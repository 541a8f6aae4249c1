"""Takes the columns that a spec reads from a caller's rows or frames."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

import relflow as rf
from relflow_data.column_names import check_names
from relflow_data.duckdb_connection import reason
from relflow_data.misspelling import misspells
from relflow_tools.live import limits

FAILURES = (pa.ArrowException, TypeError, ValueError, OverflowError)


@dataclass(frozen=True)
class Columns:
    """`count` rows. Each of `values` is a list or an Arrow array, as the caller gave it."""

    count: int
    values: dict[str, Any]


def columns_of(rows: Any, schema: pa.Schema, place: str, room: int) -> Columns:
    """Those of the `schema`'s columns that the rows have. There may be `room` rows at most."""
    if isinstance(rows, list | tuple):
        _check_count(len(rows), room, place)
        for number, row in enumerate(rows, 1):
            if type(row) is not dict and not isinstance(row, Mapping):
                raise rf.DataError(f'{place}: row {number:,} is not an object. Write each as {{"column": value}}.')
        names = set().union(*rows)
        spelled = _spelled(names, schema, place)
        _check_spelling(rows, names, spelled.values(), place)
        return Columns(len(rows), {name: [row.get(key) for row in rows] for name, key in spelled.items()})
    if not hasattr(rows, "__arrow_c_stream__"):
        raise rf.DataError(f"{place} is a {type(rows).__name__}. Give a list of rows, or a pandas or Arrow table.")
    _check_count(len(rows) if hasattr(rows, "shape") else 0, room, place)
    batches, count = [], 0
    try:
        stream = pa.RecordBatchReader.from_stream(rows)
        for batch in stream:
            batches.append(batch)
            if (count := count + len(batch)) > room:
                break
    except FAILURES as error:
        raise rf.DataError(f"{place} cannot be read ({reason(error)}). Give each column one type.") from None
    _check_count(count, room, place)
    spelled = _spelled(stream.schema.names, schema, place) if count else {}
    # A copy, since a slice would take all of its table along.
    return Columns(count, {name: pa.concat_arrays([each[key] for each in batches]) for name, key in spelled.items()})


def _check_count(count: int, room: int, place: str) -> None:
    if count > room:
        raise rf.DataError(
            f"{place}: the tables have more than {limits.ROWS:,} rows in all. Give one entity's rows, and of a table "
            "that is looked up only those that they name."
        )


def _check_spelling(rows: Sequence[Mapping[Any, Any]], names: set[Any], read: Collection[str], place: str) -> None:
    """A row may leave out a key that others have, which makes it null. It may not have a misspelling in its stead."""
    if min(map(len, rows), default=0) == len(names):
        return
    others = sorted(name for name in names.difference(read) if isinstance(name, str))
    for name, other in ((name, other) for name in read for other in others if misspells(other, name)):
        for number, row in enumerate(rows, 1):
            if other in row and name not in row:
                raise rf.DataError(
                    f"{place}: row {number:,} lacks {name}, but has {other!r:.80}. "
                    f"Correct that key, or give {name} as null."
                )


def _spelled(given: Iterable[Any], schema: pa.Schema, place: str) -> dict[str, str]:
    """How the caller spells each column. As in `nest`, letter case does not count."""
    wanted = {name.lower(): name for name in schema.names}
    names = sorted(name for name in given if isinstance(name, str) and name.lower() in wanted)
    check_names(names, place)
    return {wanted[name.lower()]: name for name in names}
