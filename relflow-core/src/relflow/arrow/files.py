"""Parquet, Arrow and JSON Lines files, chosen by their suffix."""

import io
import itertools
import json
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa

from relflow.arrow import objects
from relflow.errors import DataError

_COLUMNAR = {".parquet": "parquet", ".pq": "parquet", ".arrow": "ipc", ".feather": "ipc", ".ipc": "ipc"}
_LINES = {".jsonl", ".ndjson", ".json"}
_COMPRESSED = {".gz", ".bz2", ".zst", ".lz4"}
_ROWS_AT_ONCE = 4096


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

    dataset = pyarrow.dataset.dataset(path.resolve(), format=kind, partitioning="hive")
    if not dataset.files:
        raise DataError(f"{path} holds no files. Name a Parquet file, or a folder of them.")
    # A dataset takes its schema from the first file, and would drop what only later files have.
    schemas = [dataset.schema, *(fragment.physical_schema for fragment in dataset.get_fragments())]
    schema = pa.unify_schemas(schemas, promote_options="permissive")
    columns = [name for name in schema.names if name in wanted]
    return dataset.replace_schema(schema).to_table(columns=columns), schema.names


def _lines(path: Path, wanted: Collection[str]) -> tuple[pa.Table, list[str]]:
    # pyarrow's own reader guesses types: it turns text into timestamps and long integers into doubles.
    rows = _records(path)
    tables: list[pa.Table] = []
    while chunk := list(itertools.islice(rows, _ROWS_AT_ONCE)):
        tables.append(objects.convert(chunk, wanted, first=len(tables) * _ROWS_AT_ONCE)[0])
    try:
        table = pa.concat_tables(tables or [pa.table({})], promote_options="permissive")
    except pa.ArrowException as error:
        raise DataError(f"{path}: a column changes its type partway ({error}). Give each column one type.") from error
    return table, table.schema.names


def _records(path: Path) -> Iterator[dict[str, Any]]:
    remedy = "JSON Lines has one whole {...} record on each line, and nothing else."
    with io.TextIOWrapper(pa.input_stream(path), encoding="utf-8-sig") as lines:
        for number, line in enumerate(lines, 1):
            if line.isspace():
                continue
            try:
                record = json.loads(line)
            except (ValueError, RecursionError) as error:
                reason = getattr(error, "msg", error)
                raise DataError(f"{path}, line {number:,}: {line!r:.60} is not JSON ({reason}). {remedy}") from error
            if not isinstance(record, dict):
                raise DataError(f"{path}, line {number:,}: found a {type(record).__name__}. {remedy}")
            yield record
