"""Takes `nest`'s steps on empty tables, and keeps each step and each question about the rows for a request to run."""

from collections.abc import Callable, Iterable, Mapping
from datetime import datetime
from typing import cast

from relflow_data.duckdb_connection import Connection
from relflow_tools.live.notes import KINDS, Count
from relflow_tools.live.recipe import Recipe
from relflow_tools.nest.clock import Clock
from relflow_tools.nest.expressions import quote
from relflow_tools.nest.memory import Memory, sequenced
from relflow_tools.nest.spec import Table
from relflow_tools.nest.tables.database import Database
from relflow_tools.nest.tables.origins import Origin
from relflow_tools.nest.tables.sources import Read, Source, present


class _OpenClock(Clock):
    """Leaves the time of scoring to each request."""

    def moment(self, given: datetime | float, place: str) -> str:
        return "(SELECT moment FROM _rf_moment)" if place == "--at" else super().moment(given, place)


class StepRecorder(Database):
    """A request is small, so no step is done in parts. Unless `general`, the steps assume that nothing rare occurs."""

    advises = False

    def __init__(self, connection: Connection, recipe: Recipe, inputs: Mapping[str, str], general: bool) -> None:
        origins = cast(Mapping[str, Origin], recipe.inputs)
        super().__init__(connection, recipe.spec, origins, Memory.of(None), recipe.edition)
        self.clock, self.inputs, self._general, self._remembered = _OpenClock(), inputs, general, recipe.facts
        self.steps: dict[str, str] = {}
        #: The place of each column that makes a key, by that column and the query that says if it keeps its digits.
        self.keys_seen: dict[tuple[Read, str], str] = {}
        #: For each table that has a key, the rows that lack it.
        self.keyless: dict[str, str] = {}
        #: The queries that the steps assume to have no row.
        self.assumed_empty: list[str] = []
        #: The error for a request in which a query has a row.
        self.refusals: dict[str, Callable[[str], Exception]] = {}
        self.counts: list[Count] = []

    def fact(self, name: str, *queries: str) -> bool:
        return self.facts.setdefault(name, name in self._remembered)

    def may_have(self, query: str) -> bool:
        if not self._general and query not in self.assumed_empty:
            self.assumed_empty.append(query)
        return self._general

    def refuse(self, query: str, error: Callable[[str], Exception]) -> None:
        self.refusals.setdefault(query, error)

    def note(self, kind: str, place: str, rows: str, message: str, example: Iterable[str] = ()) -> None:
        # In a list, a repeated key only means that parents share their items. No row is left out.
        if kind in KINDS and (kind != "duplicate_keys" or place.startswith("tables.")):
            self.counts.append(Count(kind, place, rows, message, tuple(example)))

    def store(self, query: str, kind: str = "TABLE") -> str:
        name = super().store(query, kind)
        self.steps[name] = query
        return name

    def drop(self, *tables: str) -> None:
        """They are empty."""

    def numbered(self, query: str, keys: list[str]) -> str:
        step = sequenced(query, list(map(quote, keys)))
        return next((name for name, each in self.steps.items() if each == step), None) or self.store(step)

    def in_parts(self, ranges: str, part: str, query: Callable[[str, str], str]) -> str:
        return self.store(query(ranges, "true"))

    def with_key(self, source: Source, key: list[str], place: str) -> Source:
        if place == f"tables.{source.name}":
            self.keyless[source.name] = f"{source.sql} WHERE NOT ({present(key)})"
        return super().with_key(source, key, place)

    def _check_exact(self, read: Read, kept: str, place: str) -> None:
        self.keys_seen.setdefault((read, kept), place)

    def _read(self, name: str, table: Table, place: str) -> str:
        self._offered[self.inputs[name]] = self.columns(self.inputs[name])
        return self.inputs[name]
