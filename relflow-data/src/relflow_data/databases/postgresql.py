"""Rows from PostgreSQL, in types that lose nothing."""

import re
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import pyarrow as pa

import relflow as rf
from relflow_data.databases.connection_strings import MALFORMED
from relflow_data.databases.transfer import Access, Transfer

#: The digits that each type is sure to hold.
_DOUBLE_DIGITS, _BIGINT_DIGITS, _DECIMAL_DIGITS = 15, 18, 38
#: The driver would give these as bytes, as padded text, or in cents.
_CASTS = {
    **dict.fromkeys(("uuid", "bpchar", "json", "jsonb", "oid"), "text"),
    **dict.fromkeys(("_uuid", "_bpchar", "_json", "_jsonb"), "text[]"),
    "money": "numeric::text",
}
_TIMES = ("date", "timestamp", "timestamptz")


def read(transfer: Transfer, address: str, rows: str, keys: Collection[str]) -> dict[str, str]:
    """Copies `rows`, and gives SQL for each column by its name."""
    with connected(transfer, address) as source, source.cursor() as cursor:
        cursor.execute("SET TRANSACTION READ ONLY")
        fields = cursor.adbc_execute_schema(f"SELECT * FROM {rows} q")
        aliases = transfer.aliases(fields.names)
        columns = list(zip(fields, aliases, strict=True))
        chosen = ", ".join(f"{_sent(transfer, field, alias)} AS {alias}" for field, alias in columns)
        awaited(cursor, lambda: cursor.execute(f"SELECT {chosen} FROM {rows} q({', '.join(aliases)})"))
        batches = cursor.fetch_record_batch()
        transfer.receive(batches.schema, iter(lambda: awaited(cursor, lambda: next(batches, None)), None))
    return {field.name: _kept(transfer, field, alias, field.name.lower() in keys) for field, alias in columns}


def connected(access: Access, address: str) -> Any:
    driver = access.driver("postgresql")
    try:
        return driver.connect(address)
    except driver.Error as error:
        if re.search("connection to server|could not translate host name|timeout expired", str(error)):
            raise
    # libpq's other complaints quote a piece of the string, which may be a piece of the password.
    raise rf.SchemaError(f"{access.place}: the database {MALFORMED}")


def awaited(cursor: Any, call: Callable[[], Any]) -> Any:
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
    if kind.removeprefix("_") in _TIMES:
        return f"CASE WHEN {alias} && '{{infinity,-infinity}}' THEN '{{10001-01-01}}' ELSE {alias} END"
    inner = field.type.value_type if pa.types.is_list(field.type) else field.type
    if pa.types.is_nested(inner) or isinstance(inner, pa.BaseExtensionType) or kind == "_money":
        name = f"{kind[1:]}[]" if kind.startswith("_") else kind
        raise transfer.refusal(field.name, f"the type {name} is not read. Cast it or leave it out in a query:.")
    return alias


def _kept(transfer: Transfer, field: pa.Field, alias: str, is_key: bool) -> str:
    """DuckDB's SQL for a column that has arrived."""
    kind = _kind(field)
    latest = f"list_max({alias})" if kind.startswith("_") else alias
    if kind.removeprefix("_") in _TIMES and transfer.measure(f"max(year({latest})) > 10000")[0]:
        raise transfer.refusal(field.name, "a time is infinite. Make it null with nullif in a query:.")
    return _numeric(transfer, alias, _declared(field), is_key) if kind in ("numeric", "money") else alias


def _declared(field: pa.Field) -> tuple[int, int] | None:
    """The digits that a NUMERIC's declaration allows before its point and after it."""
    packed = int((field.metadata or {}).get(b"POSTGRESQL:typmod", -1)) - 4
    if packed < 0:
        return None
    precision, scale = packed >> 16, ((packed & 0x7FF) ^ 0x400) - 0x400  # The scale has 11 bits, with a sign.
    return max(precision - scale, 0), max(scale, 0)


def _numeric(transfer: Transfer, alias: str, declared: tuple[int, int] | None, is_key: bool) -> str:
    """A NUMERIC, which has arrived as text. Its type must also hold the values that the column may have tomorrow."""
    value = f"nullif({alias}, 'NaN')"
    whole, scale, infinite, small = transfer.measure(
        f"coalesce(max(length(split_part(ltrim({value}, '-'), '.', 1))), 1), "
        f"coalesce(max(length(split_part({value}, '.', 2))), 0), bool_or(ends_with({value}, 'Infinity')), "
        f"count({value}) = count(try_cast({value} AS BIGINT))"
    )
    # A whole number that is too long for a double is some kind of identifier, even if the spec does not say so.
    if infinite or not (declared or is_key or (not scale and whole > _DOUBLE_DIGITS)):
        return f"{value}::DOUBLE"
    if not (declared[1] if declared else scale):
        # nest takes a decimal of all 38 digits for a sum of integers.
        return f"{value}::BIGINT" if small else f"{value}::DECIMAL(37, 0)" if whole < _DECIMAL_DIGITS else value
    digits, scale = (sum(declared), declared[1]) if declared else (whole + scale, scale)
    if _DOUBLE_DIGITS < digits <= _DECIMAL_DIGITS:
        # DuckDB widens a product only if a factor has more than 18 digits.
        return f"{value}::DECIMAL({max(digits, _BIGINT_DIGITS + 1) if declared else _DECIMAL_DIGITS}, {scale})"
    return value if is_key and digits > _DECIMAL_DIGITS else f"{value}::DOUBLE"
