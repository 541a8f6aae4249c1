"""Python records, as columns."""

import bisect
import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import pyarrow as pa

from relflow.errors import DataError

_UNCONVERTIBLE = (pa.ArrowException, OverflowError, TypeError, UnicodeError)


def convert(rows: Sequence[Any], wanted: Collection[str], first: int = 0) -> tuple[pa.Table, list[str]]:
    """The wanted keys of `rows` as a table, and every key that any row has. `first` numbers the rows in errors."""
    for number, row in enumerate(rows, first):
        if not isinstance(row, Mapping):
            raise DataError(f"Row {number:,} is a {type(row).__name__}. Each record must be a dict of named values.")
    names = [name for name in dict.fromkeys(itertools.chain.from_iterable(rows)) if isinstance(name, str)]
    if rows and not names:
        raise DataError("No record has a named value. Each record must be a dict whose keys are strings.")
    columns = {
        name: _column(name, [row.get(name) for row in rows], first) if name in wanted else pa.nulls(len(rows))
        for name in names
    }
    return pa.table(columns), names


def _column(name: str, values: list[Any], first: int) -> pa.Array:
    try:
        return pa.array(values, from_pandas=True)
    except _UNCONVERTIBLE as error:
        row = bisect.bisect_left(range(len(values)), True, key=lambda last: _fails(values[: last + 1]))
        # The first value sets the column's type, so it may be the one at fault.
        lead = next(number for number, value in enumerate(values) if value is not None)
        beside = f" beside {values[lead]!r:.120} in row {first + lead:,}" if lead < row else ""
        raise DataError(
            f"Column {name!r}: row {first + row:,} has {values[row]!r:.120}, which does not convert to Arrow"
            f"{beside} ({error}). Give the column one type, and null where a value is missing; "
            "write integers beyond 64 bits as strings."
        ) from error


def _fails(values: list[Any]) -> bool:
    try:
        pa.array(values, from_pandas=True)
    except _UNCONVERTIBLE:
        return True
    return False
