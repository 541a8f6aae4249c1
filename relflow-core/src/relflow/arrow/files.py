"""Parquet, Arrow and JSON Lines files, chosen by their suffix."""

import io
import itertools
import json
import re
from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import pyarrow as pa

from relflow.arrow import objects
from relflow.errors import DataError

_COLUMNAR = {".parquet": "parquet", ".pq": "parquet", ".arrow": "ipc", ".feather": "ipc", ".ipc": "ipc"}
_LINES = {".jsonl", ".ndjson", ".json"}
_COMPRESSED = {".gz", ".bz2", ".zst", ".lz4"}
_ROWS_AT_ONCE = 4096
_INTEGER_OR_NULL = re.compile(r"0|-?[1-9][0-9]{0,17}|__HIVE_DEFAULT_PARTITION__")


def read(path: Path, wanted: Collection[str]) -> tuple[pa.Table, list[str]]:
    """The wanted columns of a file, or of a folder of Parquet files, and the names of all columns."""
    if not path.exists():
        raise DataError(f"{path} does not exist. Check the path; only local files are read.")
    suffix = (Path(path.stem) if path.suffix in _COMPRESSED else path).suffix.lower()
    try:
        if path.is_dir():
            return _columnar(path, "parquet", wanted)
        if suffix in _COLUMNAR:
            return _columnar(path, _COLUMNAR[suffix], wanted)
        if suffix == ".arrows":
            table = pa.ipc.open_stream(pa.input_stream(path)).read_all()
            return table, table.schema.names
        if suffix in _LINES:
            return _lines(path, wanted)
    except UnicodeDecodeError as error:
        raise DataError(f"{path} is not UTF-8 text ({error.reason}). Save it with the UTF-8 encoding.") from error
    except (pa.ArrowException, OSError) as error:
        raise DataError(
            f"{path} cannot be read: {error} Check that it is whole and in the format that its suffix names "
            "(an Arrow stream is .arrows)."
        ) from error
    known = ", ".join([*_COLUMNAR, ".arrows", *sorted(_LINES)])
    raise DataError(f"{path} has no suffix that relflow reads ({known}). Load it as a table, and pass that.")


def _columnar(path: Path, kind: str, wanted: Collection[str]) -> tuple[pa.Table, list[str]]:
    import pyarrow.dataset  # Slow to import, and most data is in memory already.

    root = path.resolve()
    found = pyarrow.dataset.dataset(root, format=kind)
    if not found.files:
        raise DataError(f"{path} holds no files. Name a Parquet file, or a folder of them.")
    # A dataset takes its schema from the first file, and would drop what only later files have.
    stored = pa.unify_schemas([part.physical_schema for part in found.get_fragments()], promote_options="permissive")
    keys = pa.schema([key for key in _partition_keys(root, found.files) if key.name not in stored.names])
    schema = pa.unify_schemas([stored, keys])
    dataset = pyarrow.dataset.dataset(root, schema, kind, partitioning=pyarrow.dataset.HivePartitioning(keys))
    return dataset.to_table(columns=[name for name in schema.names if name in wanted]), schema.names


def _partition_keys(root: Path, files: list[str]) -> pa.Schema:
    """The columns that `key=value` folders under `root` stand for. pyarrow's own guess would read 007 as 7."""
    whole: dict[str, bool] = {}
    for file in files:
        for folder in Path(file).relative_to(root).parts[:-1]:
            key, separator, value = map(unquote, folder.partition("="))
            if separator:
                whole[key] = whole.get(key, True) and _INTEGER_OR_NULL.fullmatch(value) is not None
    return pa.schema({key: pa.int64() if integers else pa.string() for key, integers in whole.items()})


def _lines(path: Path, wanted: Collection[str]) -> tuple[pa.Table, list[str]]:
    # pyarrow's own reader guesses types: it turns text into timestamps and long integers into doubles.
    rows = _records(path)
    tables: list[pa.Table] = []
    while chunk := list(itertools.islice(rows, _ROWS_AT_ONCE)):
        tables.append(_converted(path, chunk, wanted, first=len(tables) * _ROWS_AT_ONCE))
    try:
        table = pa.concat_tables(tables or [pa.table({})], promote_options="permissive")
    except pa.ArrowException:
        # A column changes its type between chunks. Converting all rows together finds the row.
        table = _converted(path, list(_records(path)), wanted, first=0)
    return table, table.schema.names


def _converted(path: Path, rows: list[dict[str, Any]], wanted: Collection[str], first: int) -> pa.Table:
    try:
        return objects.convert(rows, wanted, first)[0]
    except DataError as error:
        raise DataError(f"{path}: {error}") from error


def _distinct(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record = dict(pairs)
    if len(record) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise DataError(f"a record has the key {key!r} twice. Rename or drop one.")
    return record


def _records(path: Path) -> Iterator[dict[str, Any]]:
    remedy = "JSON Lines has one whole {...} record on each line, and nothing else."
    decoder = json.JSONDecoder(object_pairs_hook=_distinct)
    with io.TextIOWrapper(pa.input_stream(path), encoding="utf-8-sig") as lines:
        for number, line in enumerate(lines, 1):
            if line.isspace():
                continue
            try:
                record = decoder.decode(line)
            except DataError as error:
                raise DataError(f"{path}, line {number:,}: {error}") from None
            except (ValueError, RecursionError) as error:
                reason = getattr(error, "msg", error)
                raise DataError(f"{path}, line {number:,}: {line!r:.60} is not JSON ({reason}). {remedy}") from error
            if not isinstance(record, dict):
                raise DataError(f"{path}, line {number:,}: found a {type(record).__name__}. {remedy}")
            yield record
