"""The three ways to a file's rows: a relation, a table, or whatever a model reads best."""

import os
import re
import tempfile
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import duckdb
import pyarrow as pa

import relflow as rf
from relflow_data import file_kinds
from relflow_data.column_names import check_members
from relflow_data.dialect import Dialect
from relflow_data.duckdb_connection import Connection, Relation, appended, connect, reason, scratch, stored
from relflow_data.reading import staging
from relflow_data.text import delimited, grids, json_records, remembered_dialect
from relflow_data.text.columns import Unread, all_are_read

#: What DuckDB may hold of a file's values before it spills them. Each thread has buffers of its own.
_LIMITS = "SET threads = 2; SET memory_limit = '256MB'"
#: DuckDB holds several copies of 2,048 values at a time, so longer texts do not fit in that, and get its usual limit.
_LONG_TEXT_BYTES = 4096
_GRIDS = ("csv", "tsv", "xlsx")
#: By the identity of what was read. A schema's metadata would follow the rows into other tables and files.
_DIALECTS: dict[int, Dialect] = {}


def relation(
    connection: Connection,
    path: str | os.PathLike[str],
    *,
    types: pa.Schema | None = None,
    dialect: Dialect | None = None,
    alone: bool = True,
    remembered: Dialect | None = None,
) -> Relation:
    """A file's rows in order, out of core, as for `read_table`. Unless it is `alone`, --text may be for other files."""
    file, kind = file_kinds.located(path)
    with _reading(file):
        if kind in file_kinds.COLUMNAR:
            dataset = _dataset(file, kind)
            check_members(pa.struct(dataset.schema), file)
            if kind != "parquet" or not file.is_file():
                return connection.from_arrow(dataset)
            pattern = re.sub(r"[*?\[]", r"[\g<0>]", str(file.absolute()))
            return connection.read_parquet(pattern, hive_partitioning=False)
        with scratch(connection) as kept, _typed(connection, file, kind, types, dialect, remembered) as (rows, _):
            kept.append(stored(connection, rows) if isinstance(rows, str) else appended(connection, rows))
        read = connection.table(kept[-1])
        if alone and types is None and dialect and dialect.text:
            _check_text(dialect, pa.table(read.limit(0)).schema, file)
        return read


@contextmanager
def _typed(
    connection: Connection,
    file: Path,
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


def _read(
    path: str | os.PathLike[str],
    types: pa.Schema | None,
    dialect: Dialect | None,
    remembered: Dialect | None,
    gather: Callable[[Iterator[pa.Table]], Any],
    unread: Unread = all_are_read,
) -> Any:
    def finished(table: pa.Table) -> pa.Table:
        if types is not None:
            return table.cast(pa.schema(_zoned(pa.struct(table.schema), pa.struct(types))))
        if dialect and dialect.text:
            _check_text(dialect, table.schema, file)
        return table

    file, kind = file_kinds.located(path)
    with (
        _reading(file),
        connect() as connection,
        _typed(connection, file, kind, types, dialect, remembered, limited=True, unread=unread) as (rows, found),
    ):
        if isinstance(rows, str):
            read = finished(pa.table(connection.table(stored(connection, rows))))
        else:
            read = gather(map(finished, rows))
    _DIALECTS[id(read)] = found
    weakref.finalize(read, _DIALECTS.pop, id(read))
    return read


def read_table(
    path: str | os.PathLike[str],
    *,
    types: pa.Schema | None = None,
    dialect: Dialect | None = None,
    remembered: Dialect | None = None,
) -> pa.Table:
    """A CSV, TSV, JSON, JSON Lines, .xlsx or Parquet file, or a folder of Parquet files.

    Args:
        path: A local path, never a pattern or a URL.
        types: The columns' types, normally `model.input_schema()`. Other columns stay as they are written. Without it,
            each column has the type that all of its values show. Parquet keeps its own types.
        dialect: How the text is written, where the file allows two readings.
        remembered: The dialect of a model's training file. It settles what `dialect` and the file leave open.
    """
    if file_kinds.located(path)[1] in file_kinds.COLUMNAR:
        with _reading(Path(path)):
            return arrow_dataset(path).to_table()
    return _read(path, types, dialect, remembered, pa.concat_tables)


def dialect_of(opened: Any) -> Dialect | None:
    """The dialect in which `open_data` or `read_table` read this very object from text or a workbook."""
    return _DIALECTS.get(id(opened))


def arrow_dataset(data: Any) -> Any:
    """A pyarrow Dataset, with the schema's metadata, of whatever `open_data` returns for a path."""
    import pyarrow.dataset  # Slow to import.

    if not isinstance(data, str | os.PathLike):
        return data if isinstance(data, pyarrow.dataset.Dataset) else pyarrow.dataset.dataset(data)
    file, kind = file_kinds.located(data)
    with _reading(file):
        return _dataset(file, kind)


def first_rows(path: str | os.PathLike[str], count: int) -> pa.Table:
    """The beginning of a Parquet file or folder."""
    file, kind = file_kinds.located(path)
    with _reading(file):
        return _dataset(file, kind).head(count)


def leaf_types(datatype: pa.DataType, name: str = "") -> Iterator[tuple[str, pa.DataType]]:
    """The innermost types, each with its name for --text."""
    if pa.types.is_struct(datatype):
        for field in datatype:
            yield from leaf_types(field.type, f"{name}/{field.name}")
    elif pa.types.is_list(datatype):
        yield from leaf_types(datatype.value_type, name)
    else:
        yield name.removeprefix("/"), datatype


def retyped(datatype: pa.DataType, types: Mapping[str, pa.DataType], name: str = "") -> pa.DataType:
    """`datatype`, with other types at the places that `types` names as `leaf_types` does."""
    if name and name[1:] in types and not pa.types.is_list(datatype):
        return types[name[1:]]
    if pa.types.is_struct(datatype):
        return pa.struct([each.with_type(retyped(each.type, types, f"{name}/{each.name}")) for each in datatype])
    return pa.list_(retyped(datatype.value_type, types, name)) if pa.types.is_list(datatype) else datatype


def named_by(names: Collection[str]) -> Unread:
    """Tells whether a column is among those that --drop names, each by its name or its address."""
    return lambda column: not {column, f"/{column}", column.rpartition("/")[2]}.isdisjoint(names)


def _check_text(dialect: Dialect, schema: pa.Schema, path: Path) -> None:
    names = {name.casefold() for name, _ in leaf_types(pa.struct(schema))}
    for name in dialect.text:
        if name.removeprefix("/").casefold() not in names:
            raise rf.SchemaError(f"--text {name!r}: {path} has no such column. Name a nested one as orders/sku.")


def open_data(
    data: Any,
    *,
    types: pa.Schema | None = None,
    dialect: Dialect | None = None,
    remembered: Dialect | None = None,
    unread: Unread = all_are_read,
) -> Any:
    """What a model takes. Parquet and data in memory pass through, and other files are read into a Table.

    A large CSV file becomes a Dataset instead. Keep that object for as long as anything made from it is in use.
    A column that is `unread` never stops the reading: if its values have no one type, they are all null.
    """
    if not isinstance(data, str | os.PathLike) or file_kinds.located(data)[1] in file_kinds.COLUMNAR:
        return data
    return _read(data, types, dialect, remembered, staging.held_or_staged, unread)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (duckdb.Error, pa.ArrowException, OSError) as error:
        raise rf.DataError(
            f"{path} cannot be read ({reason(error)}). Check that it is whole, and is what its suffix says."
        ) from error


def _dataset(path: Path, kind: str) -> Any:
    import pyarrow.dataset  # Slow to import.

    root = path.absolute()
    found = pyarrow.dataset.dataset(root, pa.schema([]), kind).files
    if not found:
        raise rf.DataError(f"{path} has no Parquet files. Name a file, or a folder of Parquet files.")
    if root.is_dir():
        rf.check_plain_folder(found)
    # pyarrow's own guess would read the folder id=007 as 7.
    keys: dict[str, pa.DataType] = {}
    for folder in (part for file in found for part in Path(file).relative_to(root).parts[:-1] if "=" in part):
        key, _, value = map(unquote, folder.partition("="))
        whole = re.fullmatch(r"-?(0|[1-9]\d{0,17})|__HIVE_DEFAULT_PARTITION__", value)
        keys[key] = keys.get(key, pa.int64()) if whole else pa.string()
    partitioning = pyarrow.dataset.HivePartitioning(pa.schema(keys)) if keys else None
    # Spark writes times as INT96. As nanoseconds, those outside the years 1677 to 2262 would wrap around.
    form = pyarrow.dataset.ParquetFileFormat(coerce_int96_timestamp_unit="us") if kind == "parquet" else kind
    dataset = pyarrow.dataset.dataset(root, format=form, partitioning=partitioning)
    # A dataset would otherwise leave out the columns that its first file lacks.
    schemas = [dataset.schema, *(part.physical_schema for part in dataset.get_fragments())]
    return dataset.replace_schema(pa.unify_schemas(schemas, promote_options="permissive"))


def _checked(connection: Connection, dialect: Dialect) -> Dialect:
    separator = "\t" if dialect.separator in ("\\t", "tab") else dialect.separator
    if separator is not None and (len(separator) != 1 or separator in '"\r\n\0'):
        raise rf.SchemaError(f"--separator {separator!r} is not one character. Pass one such as ';', or tab.")
    if dialect.decimal not in (None, ".", ","):
        raise rf.SchemaError(f"--decimal {dialect.decimal!r} is not a decimal mark. Pass . or ,")
    if dialect.first_year is not None and not 1000 <= dialect.first_year <= 9900:
        raise rf.SchemaError(f"--first-year {dialect.first_year} is not a year of four digits. Pass one such as 1930.")
    if dialect.date_format is not None:
        advice = f"--date-format {dialect.date_format!r} is not a format with a year. Write one such as %d/%m/%Y."
        if "%y" not in dialect.date_format.lower():
            raise rf.SchemaError(advice)
        try:
            connection.execute("SELECT try_strptime('', ?)", [dialect.date_format]).fetchall()
        except duckdb.Error:
            raise rf.SchemaError(advice) from None
    return replace(dialect, separator=separator)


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
