"""Python records, as columns."""

import bisect
import itertools
from collections.abc import Container, Mapping, Sequence
from datetime import datetime
from decimal import Decimal
from typing import Any

import pyarrow as pa

from relflow.errors import DataError

_UNCONVERTIBLE = (pa.ArrowException, OverflowError, TypeError, UnicodeError)


def convert(rows: Sequence[Any], wanted: Container[str], first: int = 0) -> tuple[pa.Table, list[str]]:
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
        return _array(values)
    except _UNCONVERTIBLE as error:
        row = bisect.bisect_left(range(len(values)), True, key=lambda last: _fails(values[: last + 1]))
        # The first value sets the column's type, so it may be the one at fault.
        lead = next(number for number, value in enumerate(values) if value is not None)
        beside = f" beside {values[lead]!r:.120} in row {first + lead:,}" if lead < row else ""
        raise DataError(
            f"Column {name!r}: row {first + row:,} has {values[row]!r:.120}, which does not convert to Arrow"
            f"{beside} ({error}). Give the column one type, and null where a value is missing; "
            "write integers beyond 64 bits as strings.",
            row=first + row,
        ) from error


def _array(values: list[Any]) -> pa.Array:
    array = pa.array(values, from_pandas=True)
    _refuse_mixed_times(values, array)
    return array


def _has_times(datatype: pa.DataType) -> bool:
    members = (datatype.field(number).type for number in range(datatype.num_fields))
    return bool(pa.types.is_temporal(datatype)) or any(map(_has_times, members))


def _refuse_mixed_times(values: list[Any], array: pa.Array) -> None:
    """pyarrow follows the first value: it cuts a datetime to a date, reads 5 as a time, and assumes a zone."""
    if not _has_times(datatype := array.type):
        return
    given = list(itertools.compress(values, array.is_valid().to_pylist()))
    if pa.types.is_struct(datatype):
        for member in datatype:
            _refuse_mixed_times([value.get(member.name) for value in given], array.drop_null().field(member.name))
    elif pa.types.is_list(datatype):
        _refuse_mixed_times(list(itertools.chain.from_iterable(given)), array.flatten())
    else:
        kinds = {
            (isinstance(v, int | float | Decimal), isinstance(v, datetime), getattr(v, "tzinfo", None) is None)
            for v in given
        }
        if len(kinds) > 1:
            raise TypeError("dates, times with and without a zone, and numbers cannot be mixed")


def _fails(values: list[Any]) -> bool:
    try:
        _array(values)
    except _UNCONVERTIBLE:
        return True
    return False
