"""Divides the work into parts whose size follows the memory allowed, and not the data."""

from collections.abc import Callable
from dataclasses import dataclass

import pydantic

import relflow as rf
from relflow_data.duckdb_connection import Connection

DEFAULT_MEMORY = "2GB"
#: What Python, Arrow and DuckDB take besides the data.
_BASE = 250 * 10**6
MIN_MEMORY = 2 * _BASE
#: DuckDB's share of the rest, beyond which it spills to disk. The records being written lie outside it.
_ENGINE = 0.72
#: The share for one part. Each part scans a table, so larger ones are faster, but a few copies of it exist at once.
_PART = 0.16
#: What DuckDB's manual asks for each thread.
_THREAD_BYTES = 125 * 10**6
#: Each part of a sort scans the whole table, so beyond this many it is left to spill.
_MAX_SCANS = 16
#: What a value is taken to cost, and the values that a row carries besides the user's.
_VALUE_BYTES, _CARRIED_VALUES = 16, 2


@dataclass(frozen=True)
class Memory:
    size: int

    @classmethod
    def of(cls, given: str | int | None) -> "Memory":
        try:
            size = pydantic.TypeAdapter(pydantic.ByteSize).validate_python(DEFAULT_MEMORY if given is None else given)
        except pydantic.ValidationError:
            size = pydantic.ByteSize(0)
        if not MIN_MEMORY <= size < 2**60:
            raise rf.SchemaError(f"--memory {given}: give a size of at least {MIN_MEMORY // 10**6}MB, such as 2GB.")
        return cls(int(size))

    def limit(self, connection: Connection) -> None:
        share = int((self.size - _BASE) * _ENGINE)
        [(threads,)] = connection.execute("SELECT current_setting('threads')").fetchall()
        connection.execute(f"SET memory_limit = '{share}B'; SET threads = {min(threads, share // _THREAD_BYTES)}")

    @property
    def part(self) -> int:
        """The bytes in one part."""
        return int(self.size * _PART)

    def rows(self, values: int) -> int:
        """How many rows of so many values make a part."""
        return max(1, self.part // row_bytes(values))


def row_bytes(values: int) -> int:
    return _VALUE_BYTES * (values + _CARRIED_VALUES)


def in_parts(
    store: Callable[[str], str], connection: Connection, ranges: str, part: str, query: Callable[[str, str], str]
) -> str:
    """A table of the rows of `query(some of the ranges, a condition on _rf_seq that covers them)`.

    `ranges` has `_rf_low` and `_rf_high`, and `part` is SQL that numbers them. Rows are numbered by entity, so a part
    that has neighbouring ranges reads only its own entities' rows.
    """
    numbered = store(f"SELECT *, {part} AS _rf_part FROM {ranges} WHERE _rf_low <= _rf_high ORDER BY _rf_part")
    result = store(query(f"(FROM {numbered} WHERE false)", "false"))
    for number, low, high in connection.execute(
        f"SELECT _rf_part, min(_rf_low), max(_rf_high) FROM {numbered} GROUP BY ALL ORDER BY ALL"
    ).fetchall():
        some = f"(FROM {numbered} WHERE _rf_part = {number})"
        connection.execute(f"INSERT INTO {result} {query(some, f'_rf_seq BETWEEN {low} AND {high}')}").fetchall()
    connection.execute(f"DROP TABLE {numbered}").fetchall()
    return result


def numbered(store: Callable[[str], str], connection: Connection, query: str, keys: list[str], size: int) -> str:
    """A table of the query's rows, sorted some entities at a time, since a sort that spills takes twice as long."""
    [(count,)] = connection.execute(f"SELECT count(*) FROM ({query})").fetchall()
    parts = min(count // size + 1, _MAX_SCANS) if keys else 1
    table, start = "", 0
    for part in range(parts):
        some = f" WHERE hash({keys[0]}) % {parts} = {part}" if parts > 1 else ""
        rows = sequenced(query, keys, start) + some
        if table:
            connection.execute(f"INSERT INTO {table} {rows}").fetchall()
        table = table or store(rows)
        [(start,)] = connection.execute(f"SELECT count(*) FROM {table}").fetchall()
    return table


def sequenced(query: str, keys: list[str], start: int = 0) -> str:
    """The query's rows, with `_rf_seq` counting them from `start` by key, and then as they became known."""
    order = ", ".join([*keys, "_rf_known", "_rf_row"])
    return f"SELECT *, {start} + row_number() OVER (ORDER BY {order}) AS _rf_seq FROM ({query})"


def by_length(rows: int) -> str:
    """SQL that numbers parts whose ranges add up to about so many rows."""
    return f"(sum(_rf_high + 1 - _rf_low) OVER (ORDER BY _rf_low ROWS UNBOUNDED PRECEDING) // {rows})::BIGINT"
