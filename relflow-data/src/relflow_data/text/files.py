"""A text file or a workbook, as typed rows: a DuckDB relation, or Arrow data in memory or in a temporary file."""

import itertools
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq

import relflow as rf
from relflow_data import file_kinds
from relflow_data.column_names import Unread, all_are_read, leaf_types
from relflow_data.dialect import Dialect
from relflow_data.duckdb_connection import Connection, Relation, appended, connect, scratch, stored
from relflow_data.locations import Location, asking_once
from relflow_data.text import delimited, grids, json_records, remembered_dialect

#: What DuckDB may hold of a file's values before it spills them. Each thread has buffers of its own.
_LIMITS = "SET threads = 2; SET memory_limit = '256MB'"
#: DuckDB holds several copies of 2,048 values at a time, so longer texts do not fit in that, and get its usual limit.
_LONG_TEXT_BYTES = 4096
_GRIDS = ("csv", "tsv", "xlsx")
#: Rows in memory train faster, and a model holds about this much of a stream to shuffle it anyway.
STREAM_BYTES = 64 * 2**20
#: Row groups are what workers share out and what shuffling reorders, so there should be many.
_GROUP_ROWS = 16_384


@asking_once()
def read(
    file: Location,
    kind: str,
    types: pa.Schema | None,
    dialect: Dialect | None,
    remembered: Dialect | None,
    unread: Unread,
) -> tuple[Any, Dialect]:
    """A Table, or for a large CSV file a Dataset, and the dialect that it was read in."""

    def finished(table: pa.Table) -> pa.Table:
        if types is not None:
            return table.cast(pa.schema(_zoned(pa.struct(table.schema), pa.struct(types))))
        if dialect and dialect.text:
            _check_text(dialect, table.schema, file)
        return table

    with (
        file_kinds.naming(file, duckdb.Error),
        connect() as connection,
        _typed(connection, file, kind, types, dialect, remembered, limited=True, unread=unread) as (rows, found),
    ):
        if isinstance(rows, str):
            return finished(pa.table(connection.table(stored(connection, rows)))), found
        return _held_or_staged(map(finished, rows)), found


@asking_once()
def relation(
    connection: Connection, file: Location, kind: str, types: pa.Schema | None, dialect: Dialect | None
) -> Relation:
    """The rows in order, as a temporary table of the connection."""
    with scratch(connection) as kept, _typed(connection, file, kind, types, dialect, None) as (rows, _):
        kept.append(stored(connection, rows) if isinstance(rows, str) else appended(connection, rows))
    return connection.table(kept[-1])


@contextmanager
def _typed(
    connection: Connection,
    file: Location,
    kind: str,
    types: pa.Schema | None,
    dialect: Dialect | None,
    remembered: Dialect | None,
    limited: bool = False,
    unread: Unread = all_are_read,
) -> Iterator[tuple[str | Iterator[pa.Table], Dialect]]:
    """The rows of text or a workbook, as SQL or as Arrow tables, and the dialect that they are read in.

    `limited` bounds the connection's memory, which is not for a connection that a caller lent.
    """
    dialect = _checked(connection, remembered_dialect.with_spellings(file, kind, dialect or Dialect(), remembered))
    if kind not in _GRIDS:
        query = json_records.query(connection, file, kind == "jsonl", types, dialect, unread)
        yield query, replace(dialect, separator=None, sheet=None)
        return
    with tempfile.TemporaryDirectory(prefix="relflow-") as folder:
        if kind == "xlsx":
            from relflow_data.text import workbooks

            grid, dialect = workbooks.grid(file, Path(folder), types, dialect, remembered, unread)
        else:
            usual = (remembered and remembered.separator) or ("," if kind == "csv" else "\t")
            grid, dialect = delimited.grid(connection, file, usual, Path(folder), types, dialect)
        if limited and grid.cells.longest <= _LONG_TEXT_BYTES:
            connection.execute(_LIMITS)
        yield grids.read(connection, grid, types, dialect, remembered, unread)


def _check_text(dialect: Dialect, schema: pa.Schema, path: Location) -> None:
    names = {name.casefold() for name, _ in leaf_types(pa.struct(schema))}
    for name in dialect.text:
        if name.removeprefix("/").casefold() not in names:
            raise rf.SchemaError(f"--text {name!r}: {path} has no such column. Name a nested one as orders/sku.")


def _checked(connection: Connection, dialect: Dialect) -> Dialect:
    if dialect.date_format is not None:
        advice = f"--date-format {dialect.date_format!r} is not a format with a year. Write one such as %d/%m/%Y."
        if "%y" not in dialect.date_format.lower():
            raise rf.SchemaError(advice)
        try:
            connection.execute("SELECT try_strptime('', ?)", [dialect.date_format]).fetchall()
        except duckdb.Error:
            raise rf.SchemaError(advice) from None
    return dialect.checked()


def _zoned(found: pa.DataType, wanted: pa.DataType | None) -> pa.DataType:
    """`found`, with the time zones of `wanted`: DuckDB has one zone for all columns, and no durations."""
    if wanted is None:
        return found
    if pa.types.is_timestamp(found) and pa.types.is_timestamp(wanted):
        return pa.timestamp(found.unit, wanted.tz)
    if pa.types.is_int64(found) and pa.types.is_duration(wanted):
        return pa.duration("us")
    if pa.types.is_struct(found) and pa.types.is_struct(wanted):
        members = {field.name: field.type for field in wanted}
        return pa.struct([field.with_type(_zoned(field.type, members.get(field.name))) for field in found])
    if pa.types.is_list(found):
        return pa.list_(_zoned(found.value_type, getattr(wanted, "value_type", None)))
    return found


def _held_or_staged(tables: Iterator[pa.Table]) -> Any:
    """A Table, or past `STREAM_BYTES` a Dataset whose file lasts as long as that very object."""
    held, size = [], 0
    for table in tables:
        held.append(table)
        if (size := size + table.get_total_buffer_size()) > STREAM_BYTES:
            return _staged(itertools.chain(held, tables), table.schema)
    return pa.concat_tables(held)


def _staged(tables: Iterator[pa.Table], schema: pa.Schema) -> Any:
    def write(folder: Path) -> Path:
        with pq.ParquetWriter(folder / "rows.parquet", schema) as writer:
            for table in tables:
                writer.write_table(table, _GROUP_ROWS)
        return folder / "rows.parquet"

    return file_kinds.temporary_dataset(write, "parquet", schema)
