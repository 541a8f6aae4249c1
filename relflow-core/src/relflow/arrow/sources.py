"""Every accepted form of data, as one Arrow table."""

import os
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import pyarrow as pa

from relflow.arrow import files, objects
from relflow.arrow.layouts import single
from relflow.errors import DataError

#: A pyarrow Table, RecordBatch, reader or Dataset, a pandas or polars frame, a list of dicts, or a path.
Data: TypeAlias = Any


def read(data: Data, wanted: Collection[str]) -> pa.Table:
    """The `wanted` columns of `data`, unchanged.

    Any other column is never converted. It stays as an empty stand-in, so that an error can offer its name.
    """
    table, names = _select(data, wanted)
    for name in wanted:
        if names.count(name) > 1:
            raise DataError(f"The data has {names.count(name)} columns called {name!r}. Rename or drop all but one.")
    columns = {name: table[name] if name in wanted else pa.nulls(table.num_rows) for name in names}
    return pa.table(columns)


def records(table: pa.Table, wanted: Collection[str]) -> pa.Array:
    """The table as one struct array, a record each, that a batch can index without copying."""
    if not table.num_columns:
        return pa.nulls(0)
    try:
        columns = [single(table[name]) if name in wanted else pa.nulls(len(table)) for name in table.column_names]
    except (pa.ArrowInvalid, pa.ArrowCapacityError) as error:
        raise DataError(
            f"A column cannot be held as one Arrow array ({error}). "
            "Past 2 GiB of text or 2^31 items, cast it to large_string or large_list."
        ) from error
    return pa.StructArray.from_arrays(columns, table.column_names)


def _select(data: Data, wanted: Collection[str]) -> tuple[pa.Table, list[str]]:
    """A table with at least the wanted columns that exist, and the names of all columns."""
    if isinstance(data, str | os.PathLike):
        return files.read(Path(data).expanduser(), wanted)
    if isinstance(data, pa.Table | pa.RecordBatch):
        return pa.table(data), data.schema.names
    if isinstance(data, Sequence) and not isinstance(data, bytes):
        return objects.convert(data, wanted)
    if hasattr(data, "scanner") and hasattr(data, "to_table"):
        names = data.schema.names
        return data.to_table(columns=[name for name in names if name in wanted]), names
    if hasattr(data, "__arrow_c_stream__"):
        return _stream(data, wanted)
    remedy = (
        "Wrap one record in a list, or pass columns as pyarrow.table(columns)."
        if isinstance(data, Mapping)
        else "Pass a pyarrow Table, batch, reader or Dataset, a pandas or polars frame, a list of dicts or a path."
    )
    raise DataError(f"A {type(data).__name__} cannot be read as records. {remedy}")


def _stream(data: Data, wanted: Collection[str]) -> tuple[pa.Table, list[str]]:
    names = None
    if hasattr(data, "columns"):
        # A frame converts whole, so an index, or a column that nobody asked for, could fail it.
        if hasattr(data, "reset_index") and (levels := set(data.index.names) - set(data.columns)) & set(wanted):
            data = data.reset_index([level for level in data.index.names if level in levels and level in wanted])
        names = [str(name) for name in data.columns]
        if kept := [name for name in dict.fromkeys(data.columns) if str(name) in wanted]:
            data = data[kept]
        if hasattr(data, "reset_index"):
            data = data.reset_index(drop=True)
    try:
        table = pa.RecordBatchReader.from_stream(data).read_all()
    except (pa.ArrowException, ValueError, TypeError, OverflowError) as error:
        raise DataError(
            f"The {type(data).__name__} cannot be converted to Arrow: {error}. Give each column one type and one name."
        ) from error
    return table, names or table.schema.names
