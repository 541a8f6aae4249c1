"""Rows that are too many to hold, as a temporary Parquet file that a model streams."""

import itertools
import os
import shutil
import tempfile
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

#: Rows in memory train faster, and a model holds about this much of a stream to shuffle it anyway.
STREAM_BYTES = 64 * 2**20
#: Row groups are what workers share out and what shuffling reorders, so there should be many.
_GROUP_ROWS = 16_384


def held_or_staged(tables: Iterator[pa.Table]) -> Any:
    """A Table, or past `STREAM_BYTES` a Dataset whose file lasts as long as that very object."""
    held, size = [], 0
    for table in tables:
        held.append(table)
        if (size := size + table.get_total_buffer_size()) > STREAM_BYTES:
            return _staged(itertools.chain(held, tables), table.schema)
    return pa.concat_tables(held)


def _staged(tables: Iterator[pa.Table], schema: pa.Schema) -> Any:
    import pyarrow.dataset  # Slow to import.

    folder = Path(tempfile.mkdtemp(prefix="relflow-"))
    try:
        with pq.ParquetWriter(folder / "rows.parquet", schema) as writer:
            for table in tables:
                writer.write_table(table, _GROUP_ROWS)
        dataset = pyarrow.dataset.dataset(folder / "rows.parquet", schema)
        weakref.finalize(dataset, _remove, folder, os.getpid())
    except BaseException:
        _remove(folder, os.getpid())
        raise
    return dataset


def _remove(folder: Path, owner: int) -> None:
    if os.getpid() == owner:  # A forked worker has a copy of the dataset, but not of the file.
        shutil.rmtree(folder, ignore_errors=True)
