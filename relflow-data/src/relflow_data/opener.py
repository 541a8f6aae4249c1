"""Opens every form of data that relflow reads."""

import os
from collections.abc import Container
from typing import Any, Literal

import pyarrow as pa

from relflow_data import sources
from relflow_data.dialect import Dialect
from relflow_data.reading import dialect_of, open_data
from relflow_data.records_folder import split_file, testing_file, training_file
from relflow_data.source import Source
from relflow_data.text.columns import Unread, all_are_read


def open_table(
    data: Any,
    columns: Container[str] | None = None,
    *,
    split: Literal["train", "validate", "test"] | None = None,
    types: pa.Schema | None = None,
    dialect: Dialect | None = None,
    remembered: Dialect | None = None,
    unread: Unread = all_are_read,
) -> Source:
    """Open a table.

    Args:
        data: The path of a Parquet, Arrow, CSV, TSV, JSON or .xlsx file or of a folder of Parquet files; a pyarrow
            Table, RecordBatch, reader or Dataset; a pandas or polars frame; a list of dicts; or an open `Source`.
        columns: The columns to read. By default, all.
        split: Which file to read of a folder that `nest` wrote.
        types: The types of a text file's columns. Without them, each has the type that all of its values show.
        dialect: How text is written, where the file allows two readings.
        remembered: The dialect of a model's training file. It settles what `dialect` and the file leave open.
        unread: Tells the columns that nobody will look at. One whose values have no single type is then all null.
    """
    if isinstance(data, Source):
        return data if columns is None else data.select(columns)
    if split is not None:
        data = testing_file(data) if split == "test" else split_file(data, split) or training_file(data)
    name = str(data) if isinstance(data, str | os.PathLike) else "The data"
    data = open_data(data, types=types, dialect=dialect, remembered=remembered, unread=unread)
    return Source(data, name, dialect_of(data), sources.EVERYTHING if columns is None else columns)
