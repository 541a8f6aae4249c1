"""A table's columns in types that every database has, and whether an existing table can take them."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

import pyarrow as pa

from relflow.arrow.layouts import plain, stored
from relflow_data.writer import as_json, flattened, shortest

#: The most digits of a DECIMAL in DuckDB.
_DECIMAL_DIGITS = 38
#: For each of our types, the declared types that hold its values. A null column fits anywhere.
_HOLDERS = {
    "BOOLEAN": r"BOOL(EAN)?",
    "BIGINT": r"U?(TINY|SMALL|MEDIUM|BIG|HUGE)?INT(EGER|\d)?|NUMERIC|DECIMAL",
    "DOUBLE PRECISION": r"DOUBLE( PRECISION)?|REAL|FLOAT\d?|NUMERIC|DECIMAL",
    "DECIMAL": r"NUMERIC|DECIMAL",
    "DATE": r"DATE",
    "TIME": r"TIME( WITHOUT TIME ZONE)?",
    "TIMESTAMP": r"TIMESTAMP(_NS| WITHOUT TIME ZONE)?|DATETIME",
    "TIMESTAMPTZ": r"TIMESTAMP(TZ| WITH TIME ZONE)",
    "BLOB": r"BLOB|BYTEA",
    "JSON": r"JSONB?|TEXT|VARCHAR|CHARACTER VARYING",
    "TEXT": r"TEXT|VARCHAR|CHARACTER VARYING",
    "NULL": r".*",
}


@dataclass(frozen=True)
class Column:
    """`type` is SQL. `filled` says that the database gives it a value where an INSERT does not."""

    name: str
    type: str
    filled: bool = False

    @property
    def bare_type(self) -> str:
        """Without its length or precision."""
        return re.sub(r"\s*\(.*?\)", "", self.type).upper()

    @property
    def decimals(self) -> float:
        """The digits that it keeps after the point. A database would round away any more."""
        if declared := re.fullmatch(r"(?i)(?:NUMERIC|DECIMAL)\s*\(\s*\d+\s*(?:,\s*(-?\d+)\s*)?\)", self.type):
            return int(declared[1] or 0)
        return 0 if self.type in ("BIGINT", "NULL") else math.inf


def portable(table: pa.Table) -> tuple[list[Column], pa.Table]:
    """A column for each member of a struct, and their values as `c0`, `c1` and so on, which no driver must quote."""
    table = flattened(table)
    converted = [_portable(plain(column.combine_chunks())) for column in table.columns]
    columns = [Column(name, kind) for name, (kind, _) in zip(table.column_names, converted, strict=True)]
    return columns, pa.table({f"c{number}": values for number, (_, values) in enumerate(converted)})


def _portable(values: pa.Array) -> tuple[str, pa.Array]:
    """Decimals and times travel as text, which each database reads exactly."""
    if isinstance(values.type, pa.UuidType):
        return "TEXT", pa.array([each and str(each) for each in values.to_pylist()], pa.string())
    values = stored(values)
    kind, types = values.type, pa.types
    if types.is_boolean(kind):
        return "BOOLEAN", values
    if types.is_uint64(kind):
        return "DECIMAL(20, 0)", values.cast(pa.string())
    if types.is_integer(kind):
        return "BIGINT", values.cast(pa.int64())
    if types.is_floating(kind):
        return "DOUBLE PRECISION", shortest(values).cast(pa.float64())
    if types.is_duration(kind):
        per_second = {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}[kind.unit]
        ticks = values.cast(pa.int64()).to_numpy(zero_copy_only=False)
        return "DOUBLE PRECISION", pa.array(ticks / per_second, pa.float64(), from_pandas=True)
    if types.is_decimal(kind) and 0 <= kind.scale <= kind.precision <= _DECIMAL_DIGITS:
        return f"DECIMAL({kind.precision}, {kind.scale})", values.cast(pa.string())
    if types.is_timestamp(kind) and kind.tz:
        return "TIMESTAMPTZ", values.cast(pa.timestamp(kind.unit, "UTC")).cast(pa.string())
    if types.is_timestamp(kind) or types.is_date(kind) or types.is_time(kind):
        name = "TIMESTAMP" if types.is_timestamp(kind) else "DATE" if types.is_date(kind) else "TIME"
        return name, values.cast(pa.string())
    if kind in (pa.binary(), pa.large_binary(), pa.binary_view()) or types.is_fixed_size_binary(kind):
        return "BLOB", values.cast(pa.binary())
    if types.is_nested(kind):
        return "JSON", pa.array([None if each is None else as_json(each) for each in values.to_pylist()], pa.string())
    return "NULL" if types.is_null(kind) else "TEXT", values.cast(pa.string())


def misfit(columns: Sequence[Column], existing: Sequence[Column], *, cased: bool) -> str | None:
    """Why a table with the `existing` columns cannot take these, if it cannot. `cased` names differ by case."""
    key = str if cased else str.lower
    left = {key(each.name): each for each in existing}
    for column in columns:
        if (there := left.pop(key(column.name), None)) is None:
            return f"it has no column {column.name!r}"
        # In SQLite, a column that was declared with no type holds anything.
        holds = re.fullmatch(_HOLDERS[column.bare_type], there.bare_type) and there.decimals >= column.decimals
        if there.type and not holds:
            return f"its column {there.name!r} is {there.type}, and the new values are {column.type}"
    unfilled = next((each.name for each in left.values() if not each.filled), None)
    return None if unfilled is None else f"the new rows lack its column {unfilled!r}, which has no default"
