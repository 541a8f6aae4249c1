"""Finds the files of a table, in a folder, an object store or a Delta table's log, and their partitions."""

import re
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.dataset as ds
from pyarrow.fs import LocalFileSystem

from relflow_data import delta, stored_files
from relflow_data.file_kinds import check_plain_folder, located, naming
from relflow_data.locations import Location, Url, asking_once, once

#: Spark writes times as INT96. As nanoseconds, those outside the years 1677 to 2262 would wrap around.
SPARK_TIMES = {"coerce_int96_timestamp_unit": "us"}
_INTEGER_OR_NULL = re.compile(r"0|-?[1-9][0-9]{0,17}|__HIVE_DEFAULT_PARTITION__")


@asking_once()
def table_files(path: Location) -> tuple[Any, dict[str, Url], bool]:
    """A dataset of the files, their objects by path if they are in a store, and whether the dataset's schema is whole.

    Only a Delta table states its schema. Any other's has just the keys of its partitions.
    """
    if delta.is_delta(path):
        return *once(("files", path), lambda: _dataset(path, *delta.current_files(path))), True
    if isinstance(path, Url):
        return *once(("files", path), lambda: _stored_files(path)), False
    return _local_files(path), {}, False


def _local_files(path: Path) -> Any:
    root, kind = path.resolve(), located(path)[1]
    with naming(path):
        found = ds.dataset(root, pa.schema([]), kind)
    if root.is_dir():
        check_plain_folder(found.files)
    keys = _partition_keys(root, found.files)
    form = ds.ParquetFileFormat(**SPARK_TIMES) if kind == "parquet" else kind
    return ds.dataset(root, keys, form, partitioning=ds.HivePartitioning(keys))


def _stored_files(url: Url) -> tuple[Any, dict[str, Url]]:
    files = stored_files.listed(url)
    keys = _partition_keys(Path(url.path), [file.path for file in files])
    partitions = {file: ds.HivePartitioning(keys).parse(file.path[len(url.path) :]) for file in files}
    return _dataset(url, keys, partitions)


def _dataset(root: Location, schema: pa.Schema, partitions: dict[Any, Any]) -> tuple[Any, dict[str, Url]]:
    """`partitions` has an expression for each file's location."""
    if not isinstance(root, Url):
        form = ds.ParquetFileFormat(**SPARK_TIMES)
        files = [form.make_fragment(str(file), LocalFileSystem(), keys) for file, keys in partitions.items()]
        return ds.FileSystemDataset(files, schema, form, LocalFileSystem()), {}
    form = ds.ParquetFileFormat(default_fragment_scan_options=stored_files.scan_options(), **SPARK_TIMES)
    store = root.filesystem
    files = [form.make_fragment(url.path, store, keys, file_size=url.size) for url, keys in partitions.items()]
    stored_files.read_footers(files)
    return ds.FileSystemDataset(files, schema, form, store), {url.path: url for url in partitions}


def _partition_keys(root: Path, files: list[str]) -> pa.Schema:
    """The columns that `key=value` folders under `root` stand for. pyarrow's own guess would read 007 as 7."""
    whole: dict[str, bool] = {}
    for file in files:
        for folder in Path(file).relative_to(root).parts[:-1]:
            key, separator, value = map(unquote, folder.partition("="))
            if separator:
                whole[key] = whole.get(key, True) and _INTEGER_OR_NULL.fullmatch(value) is not None
    return pa.schema({key: pa.int64() if integers else pa.string() for key, integers in whole.items()})
