"""The temporary tables that hold each step in DuckDB, and the notes and errors that the steps give."""

import itertools
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import duckdb
import pyarrow as pa

import relflow as rf
from relflow_data.duckdb_connection import reason
from relflow_data.roles import EDITION
from relflow_tools.nest.clock import Clock
from relflow_tools.nest.expressions import quote
from relflow_tools.nest.memory import Memory, in_parts, numbered
from relflow_tools.nest.spec import Spec


@dataclass(frozen=True)
class Note:
    """Something that the user should know. `count` is of rows or records."""

    kind: str
    place: str
    count: int
    message: str


@contextmanager
def blaming(place: str) -> Iterator[None]:
    try:
        yield
    except duckdb.IOException as error:
        remedy = "If the temporary folder is full, free some space, or set TMPDIR to another."
        raise rf.RelflowError(f"{place}: {reason(error)}. {remedy}") from error
    except (duckdb.Error, pa.ArrowException) as error:
        kind = rf.SchemaError if isinstance(error, duckdb.BinderException | duckdb.ParserException) else rf.DataError
        cause = str(error).split("\n")[0]
        raise kind(f"{place}: {cause} Check the expressions here against the columns' types.") from error


class Workspace:
    """Live scoring plans on empty tables, so what records are built from asks of the rows only through `fact`,
    `may_have`, `refuse` and `note`, which it answers in its own way.
    """

    #: Whether it has the rows as it plans, and so can look at them for what the user should know.
    advises = True

    def __init__(
        self, connection: duckdb.DuckDBPyConnection, spec: Spec, memory: Memory, edition: int = EDITION
    ) -> None:
        self.connection, self.spec, self.memory, self.edition = connection, spec, memory, edition
        self.clock = Clock()
        self.facts: dict[str, bool] = {}
        #: The time zone that a column came with, by table and column. DuckDB keeps only the instant.
        self.zones: dict[tuple[str, str], str] = {}
        self._numbered: dict[tuple[str, ...], str] = {}
        self.notes: list[Note] = []
        self._numbers = itertools.count()

    @property
    def delays_values(self) -> bool:
        """Whether a value can be known later than its row."""
        return self.spec.cutoffs is not None and self.edition > 1

    def unique_name(self, stem: str) -> str:
        return f"_rf_{stem}{next(self._numbers)}"

    def fact(self, name: str, *queries: str) -> bool:
        """Whether each query's one value is true. That is something about whole tables, so a model remembers it."""
        if name not in self.facts:
            self.facts[name] = all(map(self.value, queries))
        return self.facts[name]

    def may_have(self, query: str) -> bool:
        """Whether the query has a row. A needless yes costs time, and changes no record."""
        return bool(self.connection.execute(f"FROM ({query}) LIMIT 1").fetchall())

    def refuse(self, query: str, error: Callable[[str], Exception]) -> None:
        """Raises the `error` for the least value of the query, which has one column of text, if there is any."""
        if (found := self.value(f"SELECT min(COLUMNS(*)) FROM ({query})")) is not None:
            raise error(found[:100])

    def store(self, query: str, kind: str = "TABLE") -> str:
        name = self.unique_name("table")
        self.connection.execute(f"CREATE TEMP {kind} {name} AS {query}").fetchall()
        return name

    def drop(self, *tables: str) -> None:
        for name in tables:
            self.connection.execute(f"DROP TABLE {name}").fetchall()

    def keep_only(self, needed: Collection[str]) -> None:
        """Frees every other table, which DuckDB would otherwise write to disk to make room."""
        stored = self.connection.execute("SELECT table_name FROM duckdb_tables() WHERE temporary").fetchall()
        self.drop(*(name for (name,) in stored if name not in needed))

    def numbered(self, query: str, keys: list[str]) -> str:
        """A table of the query's rows, with `_rf_seq` counting those of each key by `_rf_known`. Levels share it."""
        if (query, *keys) not in self._numbered:
            size = self.memory.rows(len(self.columns(query)))
            self._numbered[query, *keys] = numbered(self.store, self.connection, query, list(map(quote, keys)), size)
        return self._numbered[query, *keys]

    def in_parts(self, ranges: str, part: str, query: Callable[[str, str], str]) -> str:
        return in_parts(self.store, self.connection, ranges, part, query)

    def value(self, query: str) -> Any:
        return self.connection.execute(query).fetchall()[0][0]

    def columns(self, table: str) -> dict[str, str]:
        described = self.connection.execute(f"DESCRIBE {table}").fetchall()
        return {name: kind for name, kind, *_ in described if not name.startswith("_rf_")}

    def note(self, kind: str, place: str, rows: str, message: str, example: Iterable[str] = ()) -> None:
        """Reports how many `rows` there are, if any, with the least value of the `example` columns."""
        if not self.advises:
            return
        shown = ", ".join(f"a.{quote(name)}" for name in example) or "NULL"
        [(count, first)] = self.connection.execute(
            f"SELECT count(*), min(concat_ws(', ', {shown})) FROM {rows}"
        ).fetchall()
        text = f"{message}: {count:,}" + (f" (such as {first[:60]!r})" if first else "")
        if count and not any(each.message == text for each in self.notes):
            self.notes.append(Note(kind, place, count, text))
