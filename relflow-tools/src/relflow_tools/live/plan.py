"""`nest`'s steps, planned once on empty tables and joined into one query that each request runs."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from datetime import datetime
from typing import cast

import numpy as np
import pyarrow as pa

import relflow as rf
from relflow_tools.live.ownership import check_one_entity, owned_tables
from relflow_tools.live.recipe import Recipe
from relflow_tools.nesting.clock import Clock
from relflow_tools.nesting.expressions import column, quote
from relflow_tools.nesting.folding import Folded, flat_columns, fold
from relflow_tools.nesting.keys import KEPT, lost_digits, rounded_values
from relflow_tools.nesting.levels import Node
from relflow_tools.nesting.origins import Origin
from relflow_tools.nesting.parts import Memory, sequenced
from relflow_tools.nesting.records import plan_records
from relflow_tools.nesting.sources import Read, Source, present
from relflow_tools.nesting.spec import Table
from relflow_tools.nesting.tables import Database
from relflow_tools.nesting.workspace import blaming
from relflow_tools.reading.engine import Connection


class _OpenClock(Clock):
    """Leaves the time of scoring to each request."""

    def moment(self, given: datetime | float, place: str) -> str:
        return "(SELECT moment FROM _rf_moment)" if place == "--at" else super().moment(given, place)


class _Rehearsal(Database):
    """Notes each step that `nest` takes. A request is small, so no step is done in parts."""

    advises = False

    def __init__(self, connection: Connection, recipe: Recipe, inputs: Mapping[str, str]) -> None:
        super().__init__(
            connection, recipe.spec, cast(Mapping[str, Origin], recipe.inputs), Memory.of(None), recipe.edition
        )
        self.clock, self.inputs, self._facts = _OpenClock(), inputs, recipe.facts
        self.steps: dict[str, str] = {}
        #: The place of each column that makes a key, by that column and the query that says if it keeps its digits.
        self.keys_seen: dict[tuple[Read, str], str] = {}
        #: For each table that has a key, the rows that lack it.
        self.keyless: dict[str, str] = {}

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

    def fact(self, name: str, query: str) -> bool:
        return name in self._facts

    def may_have(self, query: str) -> bool:
        return True

    def _check_exact(self, read: Read, kept: str, place: str) -> None:
        self.keys_seen.setdefault((read, kept), place)

    def _read(self, name: str, table: Table, place: str) -> str:
        self._offered[self.inputs[name]] = self.columns(self.inputs[name])
        return self.inputs[name]


class Plan:
    """Builds records from tables that have these `schemas`.

    `keys` and `times` have the columns of each table that those are made from, and `ages` the ages that levels use.
    """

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
        root, self.clock = self._records.root, database.clock
        self._levels = [(root, self._records.table)]
        for node, rows in self._levels:
            for child in (node.latest | node.lists).values():
                with blaming(child.place):
                    self._levels.append((child, child.store_ranges(database, child.store_reach(database, rows))))
        self._owned = owned_tables(recipe.spec, root, {name: database.source(name, "tables") for name in schemas})
        self._keys, self._keyless = database.keys_seen, database.keyless
        nodes = [*(node for node, _ in self._levels), *filter(None, [root.candidates])]
        self.ages = [node.ages for node in nodes]
        self.keys, self.times = defaultdict[str, set[str]](set), defaultdict[str, set[str]](set)
        for read, kept in self._keys:
            self.keys[read.table] |= {read.name} if kept == KEPT else set()
        for read in (read for node in nodes if recipe.spec.cutoffs for read in _time_columns(node)):
            self.times[read.table].add(read.name)
        connection.execute(f"PREPARE build AS {self._query(database.steps)}")

    def _query(self, steps: Mapping[str, str]) -> str:
        """Each row of its result is of one part, and is null in the columns of the others."""
        parts = [
            f"SELECT struct_pack({', '.join(flat_columns(node))}) AS level{number} FROM {rows}"
            for number, (node, rows) in enumerate(self._levels)
        ]
        for number, each in enumerate(self._owned):
            names = ", ".join(map(quote, each.columns))
            parts.append(f"SELECT DISTINCT struct_pack({names}) AS owner{number} FROM {each.source.unfiltered}")
        for number, (read, kept) in enumerate(self._keys):
            if query := rounded_values(read.rows, read.name, read.kind):
                condition = "" if kept == KEPT else f" WHERE EXISTS ({kept})"
                parts.append(f"SELECT v AS rounded{number} FROM ({query}) t(v){condition}")
        for number, rows in enumerate(self._keyless.values()):
            parts.append(f"SELECT _rf_row AS keyless{number} FROM {rows}")
        named = ", ".join(f"{name} AS ({query})" for name, query in steps.items())
        return f"WITH {named} {' UNION ALL BY NAME '.join(parts)}"

    def records(self, tables: Mapping[str, pa.Table], moment: str) -> pa.Table:
        """`moment` is SQL for the time of scoring."""
        self._check_same_rows(tables)
        found = self._run(tables, moment)
        for number, ((read, _), place) in enumerate(self._keys.items()):
            if len(values := found.get(f"rounded{number}", ())):
                raise lost_digits(place, f"{read.table}.{read.name}", values[0].as_py())
        check_one_entity(self._owned, [found[f"owner{number}"].to_pylist() for number in range(len(self._owned))])
        for number, name in enumerate(self._keyless):
            # nest leaves such a row out and says so, which an answer cannot.
            if rows := found[f"keyless{number}"].to_pylist():
                key = ", ".join(self.recipe.spec.tables[name].key)
                raise rf.DataError(
                    f"tables.{name}: row {min(rows):,} has no {key}, so it would not count. "
                    "Give each row a key of its own, or leave the row out."
                )
        flat = {id(node): found[f"level{number}"] for number, (node, _) in enumerate(self._levels)}

        def folded(node: Node) -> Folded:
            return fold(node, pa.Table.from_struct_array(flat[id(node)]).sort_by("_rf_id"), folded)

        if not len(flat[id(self._records.root)]):
            raise self._no_record(tables)
        _, columns = folded(self._records.root)
        return pa.table({name: columns[name] for name in self._records.columns})

    def _run(self, tables: Mapping[str, pa.Table], moment: str) -> dict[str, pa.Array]:
        connection = self.connection
        # Nothing is ever committed, so one request's rows are gone before the next.
        connection.begin()
        try:
            connection.execute(f"INSERT INTO _rf_moment VALUES ({moment})")
            for name, table in tables.items():
                if len(table):
                    connection.from_arrow(_numbered(table)).insert_into(self._inputs[name])
            found = connection.sql("EXECUTE build").to_arrow_table()
        finally:
            connection.rollback()
        return {name: found[name].combine_chunks().drop_null() for name in found.column_names}

    def _check_same_rows(self, tables: Mapping[str, pa.Table]) -> None:
        """An event is kept out of its own history by its position, also where another table reads its file."""
        home = self._records.root.line.source.name
        for name in {node.line.source.name for node, _ in self._levels if node.own} - {home}:
            one, other = tables[home], tables[name]
            if len(one) != len(other) or any(
                not one[each].equals(other[each]) and len(one) not in (one[each].null_count, other[each].null_count)
                for each in set(one.column_names) & set(other.column_names)
                if not pa.types.is_floating(one[each].type)
            ):
                raise rf.DataError(
                    f"tables.{name}: in training it had the same rows as {home}. Give both the same rows, in one order."
                )

    def _no_record(self, tables: Mapping[str, pa.Table]) -> rf.DataError:
        root, cutoffs = self._records.root, self.recipe.spec.cutoffs
        name = root.line.source.name
        when = ""
        if cutoffs and root.line.link.time:
            lead = f"{cutoffs.lead} " if cutoffs.lead else ""
            when = " is from that time on and" if cutoffs.each else f" is known {lead}before that time and"
        why = f"no row{when} passes the spec's filters" if len(tables[name]) else "it has no row"
        why += ", or the entity has no candidate" * bool(root.candidates and len(tables[name]))
        return rf.DataError(
            f"tables.{name}: {why}, so nest would make no record and the model has learned from none like it. "
            "Check the rows and the time, or answer for such an entity without the model."
        )


def _time_columns(node: Node) -> frozenset[Read]:
    """Those that its time is made from, if that has a time of day."""
    source, time = node.line.source, node.line.link.time
    if time is None or not source.columns[name := column(time, source.columns, node.place)].startswith("TIMESTAMP"):
        return frozenset()
    return source.made_from.get(name) or source.made_from.get(name.lower(), frozenset())


def _numbered(table: pa.Table) -> pa.Table:
    return table.append_column("_rf_row", pa.array(np.arange(1, len(table) + 1)))
