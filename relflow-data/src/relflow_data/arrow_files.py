"""Tells files apart by their suffix, and reads those that cannot be scanned: JSON Lines and Arrow streams."""

import io
import itertools
import json
from collections import Counter
from collections.abc import Container, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa

from relflow.errors import DataError
from relflow_data import python_records

_COLUMNAR = {".parquet": "parquet", ".pq": "parquet", ".arrow": "ipc", ".feather": "ipc", ".ipc": "ipc"}
_LINES = {".jsonl", ".ndjson", ".json"}
_COMPRESSED = {".gz", ".bz2", ".zst", ".lz4"}
_ROWS_AT_ONCE = 4096


def columnar(path: Path) -> str | None:
    """The format of a file that can be scanned, or of a folder."""
    if not path.exists():
        raise DataError(f"{path} does not exist. Check the path; only local files are read.")
    return "parquet" if path.is_dir() else _COLUMNAR.get(_suffix(path))


def read(path: Path, wanted: Container[str]) -> tuple[pa.Table, list[str]]:
    """The wanted columns of a file that is read whole, and the names of all columns."""
    from relflow_data.scans import reading

    try:
        with reading(path):
            if _suffix(path) == ".arrows":
                table = pa.ipc.open_stream(pa.input_stream(path)).read_all()
                return table, table.schema.names
            if _suffix(path) in _LINES:
                return _lines(path, wanted)
    except UnicodeDecodeError as error:
        raise DataError(f"{path} is not UTF-8 text ({error.reason}). Save it with the UTF-8 encoding.") from error
    known = ", ".join([*_COLUMNAR, ".arrows", *sorted(_LINES)])
    raise DataError(f"{path} has no suffix that relflow reads ({known}). Load it as a table, and pass that.")


def _suffix(path: Path) -> str:
    return (Path(path.stem) if path.suffix in _COMPRESSED else path).suffix.lower()


def _lines(path: Path, wanted: Container[str]) -> tuple[pa.Table, list[str]]:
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


def _converted(path: Path, rows: list[dict[str, Any]], wanted: Container[str], first: int) -> pa.Table:
    try:
        return python_records.convert(rows, wanted, first)[0]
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
