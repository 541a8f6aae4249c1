"""Gives a request's rows the types that the same columns had in `nest`."""

import contextlib
import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

import relflow as rf
from relflow_tools.dialect import Dialect
from relflow_tools.reading.columns import Column
from relflow_tools.reading.engine import Connection, reason
from relflow_tools.reading.names import check_names
from relflow_tools.reading.types import is_text, typed

_FAILURES = (pa.ArrowException, TypeError, ValueError, OverflowError)


def as_given(rows: Any, schema: pa.Schema, place: str) -> pa.Table:
    """Those of the `schema`'s columns that rows or a frame have, in the types that their values show."""
    if isinstance(rows, list | tuple):
        if not all(isinstance(row, Mapping) for row in rows):
            raise rf.DataError(f'{place}: a row is not an object. Write each as {{"column": value}}.')
        if not rows:
            return schema.empty_table()
        spelled = _spelled(set().union(*rows), schema, place)
        columns = {
            name: _array([row.get(key) for row in rows], schema.field(name).type, f"{place}, column {name!r}")
            for name, key in spelled.items()
        }
    elif hasattr(rows, "__arrow_c_stream__"):
        try:
            table = rows if isinstance(rows, pa.Table) else pa.RecordBatchReader.from_stream(rows).read_all()
        except _FAILURES as error:
            raise rf.DataError(f"{place} cannot be read ({reason(error)}). Give each column one type.") from None
        if not len(table):
            return schema.empty_table()
        columns = {name: table[key] for name, key in _spelled(table.column_names, schema, place).items()}
    else:
        raise rf.DataError(f"{place} is a {type(rows).__name__}. Give a list of rows, or a pandas or Arrow table.")
    if not columns:
        raise rf.DataError(f"{place}: the rows have none of the columns {', '.join(schema.names)}. Add them.")
    return pa.table(columns)


def _spelled(given: Any, schema: pa.Schema, place: str) -> dict[str, str]:
    """How the caller spells each column. As in `nest`, letter case does not count."""
    wanted = {name.lower() for name in schema.names}
    names = sorted(name for name in given if isinstance(name, str) and name.lower() in wanted)
    check_names(names, place)
    found = {name.lower(): name for name in names}
    return {name: found[name.lower()] for name in schema.names if name.lower() in found}


def _array(values: list[Any], wanted: pa.DataType, place: str) -> pa.Array:
    try:
        with contextlib.suppress(*_FAILURES):
            return pa.array(values, from_pandas=True)
        if pa.types.is_nested(wanted) or pa.types.is_unsigned_integer(wanted):
            return pa.array(values, wanted, from_pandas=True)
        # Text beside numbers, as in codes such as 85123 and "85123A", is read as a text file would be.
        return pa.array([str(each) if isinstance(each, int | float) else each for each in values], pa.string())
    except _FAILURES as error:
        raise rf.DataError(f"{place} cannot be read ({reason(error)}). Give values of the type {wanted}.") from None


def converted(connection: Connection, values: pa.Array, field: pa.Field, dialect: Dialect | None, place: str) -> Any:
    """`values` in the `field`'s type. Text is read by the reader of files, unless Arrow's cast is sure to agree."""
    wanted, dialect = field.type, dialect or Dialect()
    try:
        values = values.dictionary_decode() if pa.types.is_dictionary(values.type) else values
        if values.null_count == len(values):
            return pa.nulls(len(values), wanted)
        if is_text(values.type):
            if not dialect.null and (is_text(wanted) or pa.types.is_temporal(wanted)):
                with contextlib.suppress(pa.ArrowException):
                    return values.cast(wanted)
            return _read(connection, values.cast(pa.string()), field, dialect, place)
        if dialect.null and (pa.types.is_integer(values.type) or pa.types.is_floating(values.type)):
            plain = dataclasses.replace(dialect, decimal=None)
            text = _read(connection, values.cast(pa.string()), field.with_type(pa.string()), plain, place)
            values = pc.if_else(text.is_null(), None, values)
        return _cast(values, wanted)
    except _FAILURES as error:
        if isinstance(error, rf.RelflowError):
            raise
        raise rf.DataError(
            f"{place}, column {field.name!r}: {reason(error)}. In training it had the type {wanted}, so give that."
        ) from None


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
    if pa.types.is_timestamp(given) and pa.types.is_date(wanted) and not values.cast(wanted).cast(given).equals(values):
        raise ValueError("it has times of day")
    for kind in (pa.types.is_temporal, pa.types.is_boolean):
        # Arrow would take 20240301 for microseconds, and 2 for true.
        if kind(given) != kind(wanted) and not is_text(wanted):
            raise ValueError(f"it has values of the type {given}")
    if pa.types.is_decimal(wanted) and _is_number(given):
        values = values.cast(pa.string())
    return values.cast(wanted, safe=not (pa.types.is_floating(wanted) and _is_number(given)))


def _is_number(kind: pa.DataType) -> bool:
    return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind))


def _read(connection: Connection, text: pa.Array, field: pa.Field, dialect: Dialect, place: str) -> pa.Array:
    if pa.types.is_decimal(field.type):
        with contextlib.suppress(pa.ArrowException):
            return text.cast(field.type)
    connection.begin()
    try:
        connection.register("_rf_cells", pa.table({"v": text, "r": np.arange(1, len(text) + 1)}))
        # The column has its type already, whatever made it so.
        dialect = dataclasses.replace(dialect, text=dialect.text if is_text(field.type) else ())
        column = Column(connection, field.name, "FROM _rf_cells", lambda row: f"{place}, row {row:,}", dialect)
        sql = typed(column, "v", field.type, [dialect.decimal or "."])
        read = connection.sql(f"SELECT {sql} FROM _rf_cells").to_arrow_table()
    finally:
        connection.rollback()
    return read.column(0).combine_chunks().cast(field.type)
