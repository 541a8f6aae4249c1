"""Rows from PostgreSQL, in types that lose nothing."""

import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import pyarrow as pa

import relflow as rf
from relflow_tools.reading.connection_strings import MALFORMED
from relflow_tools.reading.transfer import Transfer

#: The digits that each type is sure to hold.
_DOUBLE_DIGITS, _DECIMAL_DIGITS = 15, 38
#: The driver would give these as bytes, as padded text, or in cents.
_CASTS = {
    **dict.fromkeys(("uuid", "bpchar", "json", "jsonb", "oid"), "text"),
    **dict.fromkeys(("_uuid", "_bpchar", "_json", "_jsonb"), "text[]"),
    "money": "numeric::text",
}
_TIMES = ("date", "timestamp", "timestamptz")


def read(transfer: Transfer, address: str, rows: str) -> dict[str, str]:
    """Copies `rows`, and gives SQL for each column by its name."""
    with _connected(transfer, address) as source, source.cursor() as cursor:
        cursor.execute("SET TRANSACTION READ ONLY")
        fields = cursor.adbc_execute_schema(f"SELECT * FROM {rows} q")
        aliases = transfer.aliases(fields.names)
        columns = list(zip(fields, aliases, strict=True))
        chosen = ", ".join(f"{_sent(transfer, field, alias)} AS {alias}" for field, alias in columns)
        _awaited(cursor, lambda: cursor.execute(f"SELECT {chosen} FROM {rows} q({', '.join(aliases)})"))
        batches = cursor.fetch_record_batch()
        transfer.receive(batches.schema, iter(lambda: _awaited(cursor, lambda: next(batches, None)), None))
    return {field.name: _kept(transfer, field, alias) for field, alias in columns}


def _connected(transfer: Transfer, address: str) -> Any:
    driver = transfer.driver("postgresql")
    try:
        return driver.connect(address)
    except driver.Error as error:
        if re.search("connection to server|could not translate host name|timeout expired", str(error)):
            raise
    # libpq's other complaints quote a piece of the string, which may be a piece of the password.
    raise rf.SchemaError(f"{transfer.place}: the database {MALFORMED}")


def _awaited(cursor: Any, call: Callable[[], Any]) -> Any:
    """Waits for the server on another thread, so that a signal is heard meanwhile, and cancels the query."""
    with ThreadPoolExecutor(1) as thread:
        try:
            return thread.submit(call).result()
        except KeyboardInterrupt:
            cursor.adbc_cancel()
            raise


def _kind(field: pa.Field) -> str:
    return str((field.metadata or {}).get(b"POSTGRESQL:type", b"").decode())


def _sent(transfer: Transfer, field: pa.Field, alias: str) -> str:
    """PostgreSQL's SQL for a column, in a type that the driver hands on unchanged."""
    kind = _kind(field)
    if kind in _CASTS:
        return f"{alias}::{_CASTS[kind]}"
    if isinstance(field.type, pa.BaseExtensionType):
        return f"{alias}::text"
    if kind in _TIMES:
        # The driver's arithmetic overflows on infinity, so it travels as a year that `_kept` refuses.
        return f"CASE WHEN NOT isfinite({alias}) THEN '10001-01-01' ELSE {alias} END"
    inner = field.type.value_type if pa.types.is_list(field.type) else field.type
    if pa.types.is_nested(inner) or isinstance(inner, pa.BaseExtensionType) or kind == "_money":
        name = f"{kind[1:]}[]" if kind.startswith("_") else kind
        raise transfer.refusal(field.name, f"the type {name} is not read. Cast it or leave it out in a query:.")
    return alias


def _kept(transfer: Transfer, field: pa.Field, alias: str) -> str:
    """DuckDB's SQL for a column that has arrived."""
    if _kind(field) in _TIMES and transfer.measure(f"max(year({alias})) > 10000")[0]:
        raise transfer.refusal(field.name, "a time is infinite. Make it null with nullif in a query:.")
    return _numeric(transfer, alias) if _kind(field) in ("numeric", "money") else alias


def _numeric(transfer: Transfer, alias: str) -> str:
    """The plainest type that holds every digit of a NUMERIC, which has arrived as text."""
    value = f"nullif({alias}, 'NaN')"
    whole, scale, infinite, small = transfer.measure(
        f"coalesce(max(length(split_part(ltrim({value}, '-'), '.', 1))), 1), "
        f"coalesce(max(length(split_part({value}, '.', 2))), 0), bool_or(ends_with({value}, 'Infinity')), "
        f"count({value}) = count(try_cast({value} AS BIGINT))"
    )
    if not infinite and not scale and small:
        return f"{value}::BIGINT"
    if not infinite and _DOUBLE_DIGITS < whole + scale <= _DECIMAL_DIGITS:
        return f"{value}::DECIMAL({whole + scale}, {scale})"
    return f"{value}::DOUBLE" if scale or infinite else value
