"""A seeded sample of bounded size, spread evenly over the data and in its order."""

import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
from numpy.typing import NDArray

import relflow as rf
from relflow_data.dialect import Dialect
from relflow_data.reading import arrow_dataset, named_by, open_data
from relflow_data.records_folder import training_file

MAX_ROWS = 50_000
MAX_BYTES = 128 * 2**20
MAX_ROW_GROUPS = 200
_BATCH = 2048


def sample(data: Any, dialect: Dialect | None, unread: Sequence[str] = ()) -> tuple[pa.Table, int]:
    """The sample with the data's metadata, and how many rows the data has.

    Those of the `unread` columns whose Python objects have no one type come back as nulls.
    """
    source = open_data(training_file(data), dialect=dialect, unread=named_by(unread))
    name = str(data) if isinstance(data, str | os.PathLike) else "The data"
    try:
        on_disk = isinstance(source, str | os.PathLike)
        table, total = _of_files(Path(source)) if on_disk else _of_table(source, unread)
    except rf.RelflowError:
        raise
    except (pa.ArrowException, OSError, TypeError, ValueError, OverflowError) as error:
        remedy = "Check that it is whole, holds records, and has one type in each column that is not dropped."
        raise rf.DataError(f"{name} cannot be read as one table ({error}). {remedy}") from error
    if not total:
        raise rf.DataError(f"{name} has no rows. Give data with examples of the target.")
    return table, total


def _spread(total: int, most: int) -> NDArray[np.int64]:
    """One from each of `most` equal stretches. A fixed stride could fall in step with a pattern in the rows."""
    edges = np.linspace(0, total, min(total, most) + 1).round().astype(np.int64)
    return np.random.default_rng(0).integers(edges[:-1], edges[1:])


def _affordable(rows: int, size: int) -> int:
    return min(MAX_ROWS, max(100, MAX_BYTES * rows // max(size, 1)))


def _of_table(data: Any, unread: Sequence[str] = ()) -> tuple[pa.Table, int]:
    if isinstance(data, ds.Dataset):
        total, first = data.count_rows(), data.head(_BATCH)
        table = data.take(_spread(total, _affordable(len(first), first.nbytes))) if total else first
        return table.replace_schema_metadata(data.schema.metadata), total
    names = {*unread, *(rf.Address.parse(each).names[0] for each in unread if re.fullmatch("/[^/]+", each))}
    if isinstance(data, list | tuple):
        rows = [data[index] for index in _spread(len(data), MAX_ROWS)]
        if blanks := {name: None for name in names if _is_mixed([dict(row).get(name) for row in rows])}:
            rows = [{**row, **blanks} for row in rows]
        return pa.Table.from_struct_array(pa.array(rows)) if rows else pa.table({}), len(data)
    if (pandas := sys.modules.get("pandas")) and isinstance(data, pandas.DataFrame):
        data = data.copy(deep=False)
        for name in (each for each in data.columns if str(each) in names and _is_mixed(data[each])):
            data[name] = None
    table = pa.table(data)
    chosen = _spread(len(table), _affordable(len(table), table.nbytes))
    return table if len(chosen) == len(table) else _take(table, chosen), len(table)


def _is_mixed(objects: Any) -> bool:
    try:
        pa.array(objects, from_pandas=True)
    except (pa.ArrowException, TypeError, OverflowError):
        return True
    return False


def _take(table: pa.Table, chosen: NDArray[np.int64]) -> pa.Table:
    # Arrow cannot take from views, which polars writes.
    views = {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}
    fields = [each.with_type(views.get(each.type, each.type)) for each in table.schema]
    return table.cast(pa.schema(fields, table.schema.metadata)).take(chosen)


def _of_files(path: Path) -> tuple[pa.Table, int]:
    """Only the chosen row groups are read, a batch at a time."""
    dataset = arrow_dataset(path)
    if not isinstance(dataset.format, ds.ParquetFileFormat):
        return _of_table(dataset)
    groups = [(file, group) for file in dataset.get_fragments() for group in file.row_groups if group.num_rows]
    total = sum(group.num_rows for _, group in groups)
    if not total:
        return pa.table({}), 0
    groups = [groups[index] for index in _spread(len(groups), MAX_ROW_GROUPS)]
    rows = sum(group.num_rows for _, group in groups)
    chosen = _spread(rows, _affordable(rows, sum(group.total_byte_size for _, group in groups)))
    parts, start = [], 0
    for file, group in groups:
        keys = ds.get_partition_keys(file.partition_expression)
        with pq.ParquetFile(file.path, buffer_size=2**20, coerce_int96_timestamp_unit="us") as reader:
            for batch in reader.iter_batches(_BATCH, row_groups=[group.id]):
                first, last = np.searchsorted(chosen, [start, start + len(batch)])
                part = _take(pa.table(batch), chosen[first:last] - start)
                for key in sorted(keys.keys() - set(part.column_names)):
                    part = part.append_column(key, pa.repeat(keys[key], len(part)))
                parts.append(part)
                start += len(batch)
    table = parts[0] if len(parts) == 1 else pa.concat_tables(parts, promote_options="permissive")
    return table.replace_schema_metadata(dataset.schema.metadata), total
