"""Gives a request's rows the types that the same columns had in `nest`."""

import contextlib
import dataclasses
import math
import re
from collections.abc import Collection, Iterator
from datetime import date, datetime
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

import relflow as rf
from relflow_data.column_names import is_text
from relflow_data.dialect import Dialect
from relflow_data.duckdb_connection import Connection, reason
from relflow_data.text.columns import DATE, CellError, Column
from relflow_data.text.types import typed
from relflow_tools.live.rows import FAILURES, Columns
from relflow_tools.nest.rounded_keys import lost_digits, rounded


class Reader:
    """Reads one table. `dialect` is that of its text file, and `keys` and `times` are the columns that make those."""

    def __init__(
        self, connection: Connection, place: str, dialect: Dialect | None, keys: Collection[str], times: Collection[str]
    ) -> None:
        self.connection, self.place, self.keys, self.times = connection, place, keys, times
        self.dialect = dialect or Dialect()
        #: Training's text file may have shown either mark, so 1.234 is then refused.
        self.marks = [".", ","] if dialect and not dialect.decimal else [self.dialect.decimal or "."]

    def table(self, given: Columns, schema: pa.Schema) -> pa.Table:
        columns = {}
        for field in schema:
            values = given.values.get(field.name, pa.nulls(given.count))
            try:
                columns[field.name] = self._converted(
                    self._array(values, field.type) if isinstance(values, list) else values, field
                )
            except (rf.RelflowError, MemoryError):
                raise
            except FAILURES as error:
                raise rf.DataError(
                    f"{self.place}, column {field.name!r}: {reason(error)}. "
                    f"In training it had the type {field.type}, so give that."
                ) from None
        return pa.table(columns)

    def _array(self, values: list[Any], wanted: pa.DataType) -> pa.Array:
        """In the type that the values show."""
        kinds = set(map(type, values)) - {type(None)}
        # Arrow would cut a time to the date before it, and take a number for a time or true for 1.0.
        alike = len(kinds) == 1 or not any(issubclass(kind, date | bool) for kind in kinds)
        if pa.types.is_timestamp(wanted) and not wanted.tz and any(issubclass(kind, datetime) for kind in kinds):
            # It would also give every time the first one's zone, and so hide another's.
            alike = alike and len({each.tzinfo for each in values if isinstance(each, datetime)}) == 1
        if alike:
            with contextlib.suppress(*FAILURES):
                return pa.array(values, from_pandas=True)
        if pa.types.is_nested(wanted) or pa.types.is_unsigned_integer(wanted):
            return pa.array(values, wanted, from_pandas=True)
        # Text beside numbers, as in codes such as 85123 and "85123A", is read as a text file would be.
        mark = None if is_text(wanted) else self.dialect.decimal or "."
        return pa.array([_written(each, mark) for each in values], pa.string(), from_pandas=True)

    def _converted(self, values: pa.Array, field: pa.Field) -> pa.Array:
        """Text is read by the reader of files, unless Arrow's cast is sure to agree with it."""
        wanted = field.type
        values = values.dictionary_decode() if pa.types.is_dictionary(values.type) else values
        if values.null_count == len(values):
            return pa.nulls(len(values), wanted)
        values = values.cast(pa.string()) if is_text(values.type) else values
        if field.name in self.times and pa.types.is_timestamp(wanted):
            self._refuse_bare_dates(values, field.name)
        if field.name in self.keys:
            self._refuse_rounded(values, field)
        if is_text(values.type):
            year_first = (self.dialect.date_format or "").startswith("%Y-%d")
            if (is_text(wanted) or (pa.types.is_temporal(wanted) and not year_first)) and not self._has_null(values):
                with contextlib.suppress(pa.ArrowException):
                    return values.cast(wanted)
            return self._read(values, field, self.dialect)
        if self.dialect.null and _is_number(values.type) and self._has_null(text := values.cast(pa.string())):
            text = self._read(text, field.with_type(pa.string()), dataclasses.replace(self.dialect, decimal=None))
            values = pc.if_else(text.is_null(), None, values)
        return _cast(values, wanted)

    def _has_null(self, text: pa.Array) -> bool:
        """Whether a value may be one of the dialect's spellings of a missing one."""
        stems = (re.split("[.,]", each.strip())[0] for each in self.dialect.null)
        return any(pc.any(pc.starts_with(pc.utf8_trim_whitespace(text), stem)).as_py() for stem in stems)

    def _refuse_bare_dates(self, values: pa.Array, name: str) -> None:
        bare = values.is_valid() if pa.types.is_date(values.type) else None
        if is_text(values.type) and not pc.all(timed := pc.match_substring(values, ":")).as_py():
            bare = pc.and_not(pc.match_substring_regex(values, rf"^\s*(?:{DATE})\s*$"), timed)
        if bare is not None and (row := pc.index(bare, True).as_py()) >= 0:
            raise rf.DataError(
                f"{self.place}, row {row + 1:,}, column {name!r}: {values[row]} has no time of day, though training's "
                "had, so it would be seen too early. Write its time, or 23:59:59 if that is not known."
            )

    def _refuse_rounded(self, values: pa.Array, field: pa.Field) -> None:
        """What the type of training would hide. The plan looks at the keys once they have that type."""
        kind = None
        if pa.types.is_floating(values.type) and values.type != field.type:
            kind = "DOUBLE" if values.type == pa.float64() else "FLOAT"
            kind = kind if (pc.max(pc.abs(values)).as_py() or 0) >= 2**24 else None
        elif is_text(values.type) and not is_text(field.type):
            kind = "VARCHAR" if pc.any(pc.match_substring_regex(values, "[+.,]")).as_py() else None
        if kind:
            with self._cells(values):
                if value := rounded(self.connection, "_rf_cells", "v", kind):
                    raise lost_digits(self.place, field.name, value)

    @contextlib.contextmanager
    def _cells(self, values: pa.Array) -> Iterator[None]:
        self.connection.register("_rf_cells", pa.table({"v": values, "r": np.arange(1, len(values) + 1)}))
        self.connection.begin()
        try:
            yield
        finally:
            self.connection.rollback()
            self.connection.unregister("_rf_cells")

    def _read(self, text: pa.Array, field: pa.Field, dialect: Dialect) -> pa.Array:
        if pa.types.is_decimal(field.type):
            with contextlib.suppress(pa.ArrowException):
                return text.cast(field.type)
        # The column has its type already, whatever made it so.
        dialect = dataclasses.replace(dialect, text=dialect.text if is_text(field.type) else ())
        with self._cells(text):
            column = Column(
                self.connection, field.name, "FROM _rf_cells", lambda row: f"{self.place}, row {row:,}", dialect
            )
            try:
                sql = typed(column, "v", field.type, self.marks)
            except CellError as error:
                # The reader's remedies are flags, which a request does not have.
                raise rf.DataError(
                    f"{error.problem} In training it had the type {field.type}. Give numbers as numbers, times as "
                    "2024-03-01T08:30:00, and null for a missing value."
                ) from None
            read = self.connection.sql(f"SELECT {sql} FROM _rf_cells").to_arrow_table()
        return _cast(read.column(0).combine_chunks(), field.type)


def _written(value: Any, mark: str | None) -> Any:
    """Without a decimal `mark`, a fraction has no spelling."""
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        return str(int(value))
    if isinstance(value, float) and mark and not math.isnan(value):
        # The exponent tells 1.234 from a thousand.
        return f"{value:.17e}".replace(".", mark)
    return str(value) if isinstance(value, int | date) else value


def _cast(values: pa.Array, wanted: pa.DataType) -> pa.Array:
    given = values.type
    if is_text(wanted) and pa.types.is_floating(given):
        # pandas has floats for whole numbers among which one is missing.
        return values.cast(pa.int64()).cast(wanted)
    if pa.types.is_boolean(wanted) and _is_number(given) and not set(values.unique().to_pylist()) - {0, 1, None}:
        return values.cast(wanted)
    if pa.types.is_timestamp(given) and pa.types.is_timestamp(wanted):
        if given.tz not in (None, "UTC", "+00:00") and not wanted.tz:
            raise ValueError(f"its times have the time zone {given.tz}")
        return values.cast(wanted, safe=given.unit != "ns")
    if pa.types.is_timestamp(given) and pa.types.is_date(wanted):
        if not values.cast(wanted).cast(given).equals(values):
            raise ValueError("it has times of day")
        return values.cast(wanted)
    for kind in (pa.types.is_temporal, pa.types.is_boolean):
        # Arrow would take 20240301 for microseconds, and 2 for true.
        if kind(given) != kind(wanted) and not is_text(wanted):
            raise ValueError(f"it has values of the type {given}")
    if pa.types.is_decimal(wanted) and _is_number(given):
        values = values.cast(pa.string())
    return values.cast(wanted, safe=not (pa.types.is_floating(wanted) and _is_number(given)))


def _is_number(kind: pa.DataType) -> bool:
    return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind))
