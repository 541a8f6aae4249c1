"""Opens every form of data that relflow reads."""

import os
import re
import weakref
from collections.abc import Container
from functools import partial
from typing import TYPE_CHECKING, Literal

import pyarrow as pa

from relflow.errors import logger
from relflow_data import file_kinds, in_memory
from relflow_data.column_names import Unread, all_are_read, check_members
from relflow_data.dialect import Dialect
from relflow_data.locations import Location, Url, asking_once, download, location, on_disk, once
from relflow_data.roles import roles_of
from relflow_data.source import Data, Source
from relflow_data.uploads import check_finished

if TYPE_CHECKING:
    from relflow_data.duckdb_connection import Connection, Relation

SplitName = Literal["train", "validate", "test"]

#: The splits to read in place of each, where a folder lacks it: those that training has seen least of come first.
_STAND_INS: dict[SplitName, tuple[SplitName, ...]] = {
    "train": ("train",),
    "validate": ("validate", "train"),
    "test": ("test", "validate", "train"),
}
#: The dialects of `read_table`'s tables, by their identity. Metadata would follow the rows into other files.
_DIALECTS: dict[int, Dialect] = {}


def open_table(
    data: Data,
    columns: Container[str] | None = None,
    *,
    split: SplitName | None = None,
    types: pa.Schema | None = None,
    dialect: Dialect | None = None,
    remembered: Dialect | None = None,
    unread: Unread = all_are_read,
) -> Source:
    """Open a table. Text is read at once, into memory or a temporary file, and all else only when it is used.

    Args:
        data: The path or URL of a Parquet, Arrow, CSV, TSV, JSON or .xlsx file or of a folder of Parquet files or
            of a Delta table; a pyarrow Table, RecordBatch, reader or Dataset; a pandas or polars frame; a list of
            dicts; or an open `Source`.
        columns: The columns to read, which every file of a folder must then have. By default, all, with nulls for a
            file that lacks one.
        split: Which file to read of a folder that `nest` wrote.
        types: The types of a text file's columns. Without them, each has the type that all of its values show.
        dialect: How text is written, where the file allows two readings.
        remembered: The dialect of a model's training file. It settles what `dialect` and the file leave open.
        unread: Tells the columns that nobody will look at. One whose values have no single type is then all null.
    """
    if isinstance(data, Source):
        return data if columns is None else data.select(columns)
    if not isinstance(data, str | os.PathLike):
        rows = in_memory.Reader(data) if isinstance(data, pa.RecordBatchReader) else data
        return Source(rows, None, _DIALECTS.get(id(data)), columns, unread)
    with asking_once():
        path, kind = file_kinds.located(data)
        if kind not in file_kinds.COLUMNAR:
            from relflow_data.text import files  # It imports DuckDB, which is slow.

            rows, dialect = files.read(path, kind, types, dialect, remembered, unread)
            return Source(rows, path, dialect, columns)
        if kind == "stream":
            with file_kinds.naming(path), on_disk(path) as stream:
                return Source(pa.ipc.open_stream(pa.input_stream(stream)).read_all(), path, None, columns)
        if kind == "ipc" and isinstance(path, Url):
            # pyarrow would fetch all of it just to count the rows, and with several requests for each batch.
            with file_kinds.naming(path):
                copy = once(("dataset", path), lambda: file_kinds.temporary_dataset(partial(download, path), kind))
            return Source(copy, path, None, columns)
        file = next(filter(None, (split_file(path, each) for each in _STAND_INS[split])), path) if split else path
        if split == "test" and file != path:
            logger.info(f"Reading {file}.")
        return Source(file, path, None, columns)


def read_table(
    path: str | os.PathLike[str],
    *,
    types: pa.Schema | None = None,
    dialect: Dialect | None = None,
    remembered: Dialect | None = None,
) -> pa.Table:
    """A CSV, TSV, JSON, JSON Lines, .xlsx, Arrow or Parquet file, or a folder of Parquet files.

    Args:
        path: A local path, or an s3://, gs:// or abfs:// URL. It is never a pattern.
        types: The columns' types, normally `model.input_schema()`. Other columns stay as they are written. Without it,
            each column has the type that all of its values show. Parquet keeps its own types.
        dialect: How the text is written, where the file allows two readings.
        remembered: The dialect of a model's training file. It settles what `dialect` and the file leave open.
    """
    source = open_table(path, types=types, dialect=dialect, remembered=remembered)
    table = source.read()
    if source.dialect is not None:
        _DIALECTS[id(table)] = source.dialect
        weakref.finalize(table, _DIALECTS.pop, id(table), None)
    return table


def relation(
    connection: "Connection",
    path: str | os.PathLike[str],
    *,
    types: pa.Schema | None = None,
    dialect: Dialect | None = None,
) -> "Relation":
    """A file's rows in order, for DuckDB to query out of core. `dialect.text` may name columns of other files."""
    import duckdb  # Slow to import.

    from relflow_data.text import files

    file, kind = file_kinds.located(path)
    with file_kinds.naming(file, duckdb.Error):
        if kind not in file_kinds.COLUMNAR:
            return files.relation(connection, file, kind, types, dialect)
        source = open_table(file)
        check_members(pa.struct(source.schema), file)
        if kind != "parquet" or isinstance(file, Url) or not file.is_file():
            return connection.from_arrow(source.dataset())
        pattern = re.sub(r"[*?\[]", r"[\g<0>]", str(file.absolute()))
        return connection.read_parquet(pattern, hive_partitioning=False)


def split_file(data: Data, split: SplitName) -> Location | None:
    """That split's file, if `data` is a folder in which `nest` left a file for each split."""
    data = data.path if isinstance(data, Source) else data
    if not isinstance(data, str | os.PathLike):
        return None
    folder = location(data)
    if isinstance(folder, Url):
        if not folder.is_dir() or folder / "train.parquet" not in folder.iterdir():
            return None
        check_finished(folder)
    train, file = folder / "train.parquet", folder / f"{split}.parquet"
    return file if file.is_file() and train.is_file() and roles_of(train) else None


def training_file(data: Data) -> Data:
    """The training split of such a folder. Anything else is returned as it is."""
    return split_file(data, "train") or data
