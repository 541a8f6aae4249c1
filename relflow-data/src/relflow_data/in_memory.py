"""Rows in memory, as an Arrow table: Arrow's own kinds, frames, and Python records."""

import bisect
import itertools
from collections.abc import Container, Iterator, Mapping, Sequence
from datetime import datetime
from decimal import Decimal
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from relflow.arrow.layouts import Indices
from relflow.errors import DataError

_UNCONVERTIBLE = (pa.ArrowException, OverflowError, TypeError, UnicodeError)


class Reader:
    """A `RecordBatchReader`, which can be read only once: batch by batch, or whole, and then its rows are kept."""

    def __init__(self, reader: pa.RecordBatchReader) -> None:
        self._reader, self.schema = reader, reader.schema

    @cached_property
    def table(self) -> pa.Table:
        return _of_stream(self._reader, ())[0]

    def __iter__(self) -> Iterator[pa.Table | pa.RecordBatch]:
        yield self.schema.empty_table()
        yield from [self.table] if "table" in vars(self) else self._reader


def read(data: Any, wanted: Container[str]) -> pa.Table:
    """The `wanted` columns of `data`, unchanged. Any other column is never converted, and is all null."""
    table, names = _select(data.table if isinstance(data, Reader) else data, wanted)
    for name in names if len(set(names)) < len(names) else ():
        if name in wanted and names.count(name) > 1:
            raise DataError(f"The data has {names.count(name)} columns called {name!r}. Rename or drop all but one.")
    if table is data and names and all(name in wanted for name in names):
        return table
    unread, names = pa.nulls(table.num_rows), list(dict.fromkeys(names))
    columns = [table.column(name) if name in wanted else unread for name in names]
    return pa.Table.from_arrays(
        columns, names, metadata=None if hasattr(data, "reset_index") else table.schema.metadata
    )


def take(table: pa.Table, numbers: Indices) -> pa.Table:
    """`Table.take`, also from views."""
    for number, column in enumerate(table.schema):
        # Only where it is needed: Arrow's cast breaks a list of structs that has a member of nothing but nulls.
        if (plain := without_views(column.type)) != column.type:
            table = table.set_column(number, column.with_type(plain), table[number].cast(plain))
    return table if np.array_equal(numbers, np.arange(len(table))) else table.take(numbers)


def without_views(datatype: pa.DataType) -> pa.DataType:
    """Arrow cannot pick rows out of the views that polars writes."""
    if pa.types.is_struct(datatype):
        return pa.struct([member.with_type(without_views(member.type)) for member in datatype])
    if pa.types.is_list(datatype) or pa.types.is_large_list(datatype):
        item = datatype.value_field.with_type(without_views(datatype.value_type))
        return pa.list_(item) if pa.types.is_list(datatype) else pa.large_list(item)
    if pa.types.is_string_view(datatype):
        return pa.large_string()
    return pa.large_binary() if pa.types.is_binary_view(datatype) else datatype


def _select(data: Any, wanted: Container[str]) -> tuple[pa.Table, list[str]]:
    """A table with at least the wanted columns that exist, and the names of all columns."""
    if isinstance(data, pa.Table | pa.RecordBatch):
        return data if isinstance(data, pa.Table) else pa.table(data), data.schema.names
    if isinstance(data, Sequence) and not isinstance(data, bytes):
        return _of_records(data, wanted)
    if hasattr(data, "__arrow_c_stream__"):
        return _of_stream(data, wanted)
    remedy = (
        "Wrap one record in a list, or pass columns as pyarrow.table(columns)."
        if isinstance(data, Mapping)
        else "Pass a pyarrow Table, batch, reader or Dataset, a pandas or polars frame, a list of dicts or a path."
    )
    raise DataError(f"A {type(data).__name__} cannot be read as records. {remedy}")


def _of_stream(data: Any, wanted: Container[str]) -> tuple[pa.Table, list[str]]:
    names = None
    # A database's relation also has columns, but it is no frame, and every one of them converts.
    if hasattr(data, "columns") and not hasattr(data, "fetchall"):
        # A frame converts whole, so an index, or a column that nobody asked for, could fail it.
        levels = data.index.names if hasattr(data, "reset_index") else ()
        if needed := [name for name in levels if name is not None and name not in data.columns and name in wanted]:
            data = data.reset_index(needed)
        names = [str(name) for name in data.columns]
        if kept := [name for name in dict.fromkeys(data.columns) if str(name) in wanted]:
            data = data[kept]
        elif names and hasattr(data, "shape"):
            return pa.table({names[0]: pa.nulls(data.shape[0])}), names
        if hasattr(data, "reset_index"):
            data = data.reset_index(drop=True)
    try:
        table = pa.RecordBatchReader.from_stream(data).read_all()
    except (pa.ArrowException, ValueError, TypeError, OverflowError) as error:
        raise DataError(
            f"The {type(data).__name__} cannot be converted to Arrow: {error}. Give each column one type and one name."
        ) from error
    return table, names or table.schema.names


def _of_records(rows: Sequence[Any], wanted: Container[str]) -> tuple[pa.Table, list[str]]:
    """The wanted keys of `rows` as a table, and every key that any row has."""
    for number, row in enumerate(rows):
        if not isinstance(row, Mapping):
            raise DataError(f"Row {number:,} is a {type(row).__name__}. Each record must be a dict of named values.")
    names = [name for name in dict.fromkeys(itertools.chain.from_iterable(rows)) if isinstance(name, str)]
    if rows and not names:
        raise DataError("No record has a named value. Each record must be a dict whose keys are strings.")
    columns = {
        name: _column(name, [row.get(name) for row in rows]) if name in wanted else pa.nulls(len(rows))
        for name in names
    }
    return pa.table(columns), names


def _column(name: str, values: list[Any]) -> pa.Array:
    try:
        return _array(values)
    except _UNCONVERTIBLE as error:
        row = bisect.bisect_left(range(len(values)), True, key=lambda last: _fails(values[: last + 1]))
        # The first value sets the column's type, so it may be the one at fault.
        lead = next(number for number, value in enumerate(values) if value is not None)
        beside = f" beside {values[lead]!r:.120} in row {lead:,}" if lead < row else ""
        raise DataError(
            f"Column {name!r}: row {row:,} has {values[row]!r:.120}, which does not convert to Arrow"
            f"{beside} ({error}). Give the column one type, and null where a value is missing; "
            "write integers beyond 64 bits as strings.",
            row=row,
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
