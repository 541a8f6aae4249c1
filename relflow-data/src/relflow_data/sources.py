"""Every accepted form of data, as Arrow tables."""

import itertools
import os
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import pyarrow as pa

from relflow.arrow.layouts import ordinary, single
from relflow.errors import DataError
from relflow_data import arrow_files, python_records

if TYPE_CHECKING:
    from relflow_data.scans import Scan

#: A pyarrow Table, RecordBatch, reader or Dataset, a pandas or polars frame, a list of dicts, or a path.
Data: TypeAlias = Any


class _Everything(Container[str]):
    def __contains__(self, name: object) -> bool:
        return True


EVERYTHING = _Everything()


def scan(data: Data, wanted: Container[str]) -> "Scan | None":
    """The data as something to read piece by piece, if it is a Parquet or Arrow file, a folder or a dataset."""
    if hasattr(data, "select") and hasattr(data, "roles"):
        return scan(data.data, wanted)
    kind = arrow_files.columnar(Path(data).expanduser()) if isinstance(data, str | os.PathLike) else None
    if kind is None and not (hasattr(data, "scanner") and hasattr(data, "to_table")):
        return None
    from relflow_data.scans import Scan  # Slow to import, and most data is in memory already.

    return Scan.of_dataset(data, wanted) if kind is None else Scan.of_path(Path(data).expanduser(), kind, wanted)


def tables(data: Data, wanted: Container[str], multiple: int) -> Iterator[pa.Table]:
    """What `read` gives, in order and a little at a time. All tables but the last have a `multiple` of rows."""
    chunks: Iterator[pa.Table]
    if (pieces := scan(data, wanted)) is not None:
        chunks = iter(pieces)
    elif isinstance(data, pa.RecordBatchReader):
        chunks = (read(batch, wanted) for batch in itertools.chain([data.schema.empty_table()], data))
    else:
        yield read(data, wanted)
        return
    left, any_given = None, False
    for chunk in gathered(chunks, lambda rows, size: rows >= multiple):
        table = chunk if left is None else pa.concat_tables([left, chunk])
        whole = len(table) - len(table) % multiple
        if whole:
            yield table.slice(0, whole)
        left, any_given = table.slice(whole), any_given or whole > 0
    if left is not None and (len(left) or not any_given):
        yield left


def gathered(chunks: Iterator[pa.Table], enough: Callable[[int, int], bool]) -> Iterator[pa.Table]:
    """The chunks, joined until their rows and their bytes are `enough`."""
    held, rows, size = [], 0, 0
    for chunk in chunks:
        held.append(chunk)
        rows, size = rows + len(chunk), size + chunk.nbytes
        if enough(rows, size):
            yield pa.concat_tables(held, promote_options="default")
            held, rows, size = [], 0, 0
    if held:
        yield pa.concat_tables(held, promote_options="default")


def read(data: Data, wanted: Container[str]) -> pa.Table:
    """The `wanted` columns of `data`, unchanged.

    Any other column is never converted. It stays as an empty stand-in, so that an error can offer its name.
    """
    table, names = _select(data, wanted)
    for name in names if len(set(names)) < len(names) else ():
        if name in wanted and names.count(name) > 1:
            raise DataError(f"The data has {names.count(name)} columns called {name!r}. Rename or drop all but one.")
    columns = {name: table[name] if name in wanted else pa.nulls(table.num_rows) for name in names}
    return pa.table(columns)


def records(table: pa.Table, wanted: Container[str]) -> pa.Array:
    """The table as one struct array, a record each, that a batch can index without copying."""
    if not table.num_columns:
        return pa.nulls(0)
    try:
        columns = [_whole(table[name]) if name in wanted else pa.nulls(len(table)) for name in table.column_names]
    except (pa.ArrowInvalid, pa.ArrowCapacityError) as error:
        raise DataError(
            f"A column cannot be held as one Arrow array ({error}). "
            "Past 2 GiB of text or 2^31 items, cast it to large_string or large_list."
        ) from error
    return pa.StructArray.from_arrays(columns, table.column_names)


def _whole(column: pa.ChunkedArray) -> pa.Array:
    return column.chunk(0) if column.num_chunks == 1 and ordinary(column.chunk(0)) else single(column)


def _select(data: Data, wanted: Container[str]) -> tuple[pa.Table, list[str]]:
    """A table with at least the wanted columns that exist, and the names of all columns."""
    if hasattr(data, "select") and hasattr(data, "roles"):
        data = data.data
    if isinstance(data, pa.Table | pa.RecordBatch):
        return data if isinstance(data, pa.Table) else pa.table(data), data.schema.names
    if (pieces := scan(data, wanted)) is not None:
        return pa.concat_tables(pieces), pieces.schema.names
    if isinstance(data, str | os.PathLike):
        return arrow_files.read(Path(data).expanduser(), wanted)
    if isinstance(data, Sequence) and not isinstance(data, bytes):
        return python_records.convert(data, wanted)
    if hasattr(data, "__arrow_c_stream__"):
        return _stream(data, wanted)
    remedy = (
        "Wrap one record in a list, or pass columns as pyarrow.table(columns)."
        if isinstance(data, Mapping)
        else "Pass a pyarrow Table, batch, reader or Dataset, a pandas or polars frame, a list of dicts or a path."
    )
    raise DataError(f"A {type(data).__name__} cannot be read as records. {remedy}")


def _stream(data: Data, wanted: Container[str]) -> tuple[pa.Table, list[str]]:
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
        if hasattr(data, "reset_index"):
            data = data.reset_index(drop=True)
    try:
        table = pa.RecordBatchReader.from_stream(data).read_all()
    except (pa.ArrowException, ValueError, TypeError, OverflowError) as error:
        raise DataError(
            f"The {type(data).__name__} cannot be converted to Arrow: {error}. Give each column one type and one name."
        ) from error
    return table, names or table.schema.names
