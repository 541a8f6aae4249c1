"""`nest`'s steps, planned once on empty tables and joined into one query that each request runs."""

from collections.abc import Callable, Mapping
from datetime import datetime
from typing import cast

import numpy as np
import pyarrow as pa

from relflow_tools.live.ownership import check_own_rows
from relflow_tools.live.recipe import Recipe
from relflow_tools.nesting.clock import Clock
from relflow_tools.nesting.expressions import quote
from relflow_tools.nesting.folding import Folded, flat_columns, fold
from relflow_tools.nesting.levels import Node
from relflow_tools.nesting.origins import Origin
from relflow_tools.nesting.parts import Memory, sequenced
from relflow_tools.nesting.records import plan_records
from relflow_tools.nesting.spec import Table
from relflow_tools.nesting.tables import Database, blaming
from relflow_tools.reading.engine import Connection


class _OpenClock(Clock):
    """Leaves the time of scoring to each request."""

    def moment(self, given: datetime | float, place: str) -> str:
        return "(SELECT moment FROM _rf_moment)" if place == "--at" else super().moment(given, place)


class _Rehearsal(Database):
    """Notes each step that `nest` takes. A request is small, so no step is done in parts."""

    advises = False

    def __init__(self, connection: Connection, recipe: Recipe, inputs: Mapping[str, str]) -> None:
        super().__init__(connection, recipe.spec, cast(Mapping[str, Origin], recipe.inputs), Memory.of(None))
        self.clock, self.inputs = _OpenClock(), inputs
        self.steps: dict[str, str] = {}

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

    def _read(self, name: str, table: Table, place: str) -> str:
        self._offered[self.inputs[name]] = self.columns(self.inputs[name])
        return self.inputs[name]


class Plan:
    """Builds records from tables that have these `schemas`."""

    def __init__(self, connection: Connection, recipe: Recipe, schemas: Mapping[str, pa.Schema]) -> None:
        self.connection, self.recipe = connection, recipe
        self._inputs = {name: f"_rf_input{number}" for number, name in enumerate(schemas)}
        connection.execute("CREATE TEMP TABLE _rf_moment (moment TIMESTAMP)")
        for name, schema in schemas.items():
            connection.register("_rf_empty", _numbered(schema.empty_table()))
            connection.execute(f"CREATE TEMP TABLE {self._inputs[name]} AS FROM _rf_empty")
            connection.unregister("_rf_empty")
        database = _Rehearsal(connection, recipe, self._inputs)
        self._records = plan_records(database, 0 if recipe.spec.cutoffs else None)
        self._clock = database.clock
        self._levels = [(self._records.root, self._records.table)]
        for node, rows in self._levels:
            for child in (node.latest | node.lists).values():
                with blaming(child.place):
                    self._levels.append((child, child.store_ranges(database, database.store(child.ranges(rows)))))
        check_own_rows(recipe.spec, self._records.root)
        steps = ", ".join(f"{name} AS ({query})" for name, query in database.steps.items())
        levels = " UNION ALL BY NAME ".join(
            f"SELECT struct_pack({', '.join(flat_columns(node))}) AS level{number} FROM {rows}"
            for number, (node, rows) in enumerate(self._levels)
        )
        self.sql = f"WITH {steps} {levels}"
        connection.execute(f"PREPARE build AS {self.sql}")

    def records(self, tables: Mapping[str, pa.Table], at: datetime | float | None) -> pa.Table:
        connection = self.connection
        moment = "NULL" if at is None else Clock.moment(self._clock, at, "at")
        # Nothing is ever committed, so one request's rows are gone before the next.
        connection.begin()
        try:
            connection.execute(f"INSERT INTO _rf_moment VALUES ({moment})")
            for name, table in tables.items():
                connection.from_arrow(_numbered(table)).insert_into(self._inputs[name])
            found = connection.sql("EXECUTE build").to_arrow_table()
        finally:
            connection.rollback()
        flat = {id(node): values for (node, _), values in zip(self._levels, found.columns, strict=True)}

        def folded(node: Node) -> Folded:
            items = flat[id(node)].combine_chunks().drop_null()
            return fold(node, pa.Table.from_struct_array(items).sort_by("_rf_id"), folded)

        _, columns = folded(self._records.root)
        return pa.table({name: columns[name] for name in self._records.columns})


def _numbered(table: pa.Table) -> pa.Table:
    return table.append_column("_rf_row", pa.array(np.arange(1, len(table) + 1)))
