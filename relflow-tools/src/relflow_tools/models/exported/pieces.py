"""Data as Arrow tables, a little at a time."""

import itertools
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import pyarrow as pa

import relflow as rf
from relflow_data.reading import arrow_dataset

_ROWS = 1024


def pieces(data: Any, wanted: Collection[str]) -> Iterator[pa.Table]:
    """In order, and at least one. A column of a file that is not `wanted` is not read, and stands there as nulls."""
    try:
        if isinstance(data, str | os.PathLike) or hasattr(data, "scanner"):
            tables = _of_dataset(arrow_dataset(data), wanted)
        elif isinstance(data, pa.RecordBatchReader):
            tables = itertools.chain(map(pa.table, data), [data.schema.empty_table()])
        else:
            tables = iter([_whole(data, wanted)])
        given = False
        for table in tables:
            for start in range(0, len(table), _ROWS):
                given = True
                yield table.slice(start, _ROWS)
        if not given:
            yield table
    except (pa.ArrowException, OSError) as error:
        raise rf.DataError(f"The data cannot be read ({error!s:.300}). Check that it is whole.") from error


def _of_dataset(dataset: Any, wanted: Collection[str]) -> Iterator[pa.Table]:
    names = dataset.schema.names
    read = [name for name in names if name in wanted]
    # One row group after another, since a scan of all reads ahead without bound.
    for file in dataset.get_fragments():
        for part in file.split_by_row_group() if hasattr(file, "split_by_row_group") else [file]:
            for batch in part.to_batches(dataset.schema, read, batch_size=_ROWS, use_threads=False):
                yield pa.table({name: batch[name] if name in read else pa.nulls(len(batch)) for name in names})
    yield dataset.schema.empty_table()


def _whole(data: Any, wanted: Collection[str]) -> pa.Table:
    if isinstance(data, Sequence) and all(isinstance(row, Mapping) for row in data):
        names = dict.fromkeys(name for row in data for name in row) if data else wanted
        return pa.table({name: [row.get(name) if name in wanted else None for row in data] for name in names})
    if not hasattr(data, "__arrow_c_stream__"):
        raise rf.DataError(f"A {type(data).__name__} cannot be read as records. Pass a path, a table or dicts.")
    return pa.table(data)
