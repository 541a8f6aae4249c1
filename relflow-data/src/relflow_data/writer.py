"""Tables to Parquet, JSON Lines or CSV, as they come."""

import csv
import itertools
import json
import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa
from pydantic_core import to_jsonable_python

import relflow as rf
from relflow_data.locations import Location
from relflow_data.source import gathered

_ROW_GROUP_BYTES = 2**24
#: What a spreadsheet would run. A signed number is not a formula.
_FORMULA = re.compile(r"(?![+-][0-9.]+\Z)[=+\-@\t\r]")


def writer_for(path: Location, default: str | None = None) -> Callable[[Iterator[pa.Table], Path], None]:
    """By the path's suffix. The suffix `default` stands in for one that names no format."""
    writers: dict[str, Callable[[Iterator[pa.Table], Path], None]] = {
        ".parquet": _parquet,
        ".jsonl": _lines,
        ".ndjson": _lines,
        ".csv": partial(_delimited, separator=","),
        ".tsv": partial(_delimited, separator="\t"),
    }
    if (suffix := path.suffix.lower() if path.suffix.lower() in writers else default) is None:
        raise rf.SchemaError(f"{path} does not say which format to write. End it in one of {', '.join(writers)}.")
    return writers[suffix]


def is_delimited(path: Location) -> bool:
    return path.suffix.lower() in (".csv", ".tsv")


def column_names(table: pa.Table, path: Location) -> list[str]:
    """The names that the table's columns have in that file."""
    return list(map(_cell, flattened(table).column_names) if is_delimited(path) else table.column_names)


def _parquet(tables: Iterator[pa.Table], path: Path) -> None:
    import pyarrow.parquet as pq  # Slow to import.

    groups = gathered(tables, lambda rows, size: size >= _ROW_GROUP_BYTES)
    try:
        first = next(groups)
        with pq.ParquetWriter(path, first.schema) as writer:
            for group in itertools.chain([first], groups):
                writer.write_table(group.cast(first.schema))
    except pa.ArrowException as error:
        raise rf.DataError(f"The output cannot be written as Parquet ({error}). Give each column one type.") from error


def _lines(tables: Iterator[pa.Table], path: Path) -> None:
    with path.open("w", encoding="utf-8") as file:
        for table in tables:
            file.writelines(f"{as_json(row)}\n" for row in table.to_pylist())


def _delimited(tables: Iterator[pa.Table], path: Path, separator: str) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, delimiter=separator)
        for number, table in enumerate(map(flattened, tables)):
            if not number:
                writer.writerow(map(_cell, table.column_names))
            writer.writerows(zip(*(map(_cell, shortest(column).to_pylist()) for column in table.columns), strict=True))


def flattened(table: pa.Table) -> pa.Table:
    """With a column for each member of a struct, at any depth."""
    return flattened(table.flatten()) if any(map(pa.types.is_struct, table.schema.types)) else table


def shortest(column: Any) -> Any:
    """Through text, a single-precision number keeps only the digits that it has."""
    return column.cast(pa.string()).cast(pa.float64()) if column.type == pa.float32() else column


def _cell(value: Any) -> Any:
    value = jsonable(value)
    if isinstance(value, str):
        return f"'{value}" if _FORMULA.match(value) else value
    return as_json(value) if isinstance(value, list | bool) else value


def as_json(value: Any) -> str:
    return json.dumps(jsonable(value), ensure_ascii=False)


def jsonable(value: Any) -> Any:
    """The form of a value in files and in the server's answers.

    NaN is null, times are ISO 8601, durations are seconds and bytes are URL-safe Base64.
    """
    return to_jsonable_python(value, timedelta_mode="float", bytes_mode="base64", inf_nan_mode="null", fallback=str)
