"""`nest`'s steps, planned once on empty tables and joined into one query that each request runs."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from datetime import datetime

import pyarrow as pa

import relflow as rf
from relflow_data.duckdb_connection import Connection
from relflow_tools.live.notes import Count, with_notes
from relflow_tools.live.own_rows import check_one_entity, ownership
from relflow_tools.live.recipe import Recipe
from relflow_tools.live.row_numbers import STEP, numbered, twin_of
from relflow_tools.live.step_recorder import StepRecorder
from relflow_tools.nest.expressions import quote
from relflow_tools.nest.levels import Node
from relflow_tools.nest.lists import Folded, flat_columns, fold
from relflow_tools.nest.records import plan_records
from relflow_tools.nest.rounded_keys import KEPT, lost_digits, rounded_values
from relflow_tools.nest.tables.row_times import fact_name
from relflow_tools.nest.tables.sources import Column, Read, Source
from relflow_tools.nest.workspace import Note, blaming


class UnusualRows(Exception):  # noqa: N818 (It is no error.)
    """The rows need a general plan, as when a key repeats."""


class Plan:
    """Builds records from tables that have these `schemas`. One that is not `general` is faster, but takes fewer.

    `keys` has the columns of each table that keys are made from, and `times` those that need a time of day. `ages` has
    the ages that levels use, and `twins` the other tables that could hold the event.
    """

    def __init__(
        self, connection: Connection, recipe: Recipe, schemas: Mapping[str, pa.Schema], *, general: bool = False
    ) -> None:
        self.connection, self.recipe = connection, recipe
        self._inputs = {name: f"_rf_input{number}" for number, name in enumerate(schemas)}
        connection.execute("CREATE TEMP TABLE _rf_moment (moment TIMESTAMP)")
        for name, schema in schemas.items():
            connection.register("_rf_empty", schema.append(pa.field("_rf_row", pa.int64())).empty_table())
            connection.execute(f"CREATE TEMP TABLE {self._inputs[name]} AS FROM _rf_empty")
            connection.unregister("_rf_empty")
        database = self._recorder = StepRecorder(connection, recipe, self._inputs, general)
        self._records = plan_records(database, 0 if recipe.spec.cutoffs else None)
        root, self.clock = self._records.root, database.clock
        self._levels = [(root, self._records.table)]
        for node, rows in self._levels:
            for child in (node.latest | node.lists).values():
                with blaming(child.place):
                    self._levels.append((child, child.store_ranges(database, child.store_reach(database, rows))))
        sources = {name: database.source(name, "tables") for name in schemas}
        owners, home = ownership(recipe.spec, root, sources, recipe.edition), root.line.source
        self._owned = owners.checked
        self.twins = {
            node.line.source.name: twin_of(home, node.line.source)
            for node, _ in self._levels
            if node.own and node.line.source.name != home.name
        }
        self._keys, self._keyless = database.keys_seen, database.keyless
        nodes = [*(node for node, _ in self._levels), *filter(None, [root.candidates])]
        self._counts = _telling(database.counts, nodes, owners.shared)
        self.ages = [node.ages for node in nodes]
        self.keys, self.times = defaultdict[str, set[str]](set), defaultdict[str, set[str]](set)
        for read, kept in self._keys:
            self.keys[read.table] |= {read.name} if kept == KEPT else set()
        for read in _times_of_day(database, nodes, sources.values()) if recipe.spec.cutoffs else ():
            self.times[read.table].add(read.name)
        connection.execute(f"PREPARE build AS {self._query()}")

    def _query(self) -> str:
        """Each row of its result is of one part, and is null in the columns of the others."""
        parts = [
            f"SELECT struct_pack({', '.join(flat_columns(node))}) AS level{number} FROM {rows}"
            for number, (node, rows) in enumerate(self._levels)
        ]
        for number, each in enumerate(self._owned):
            names = ", ".join(map(quote, each.columns))
            scored = f" WHERE _rf_row IN (SELECT _rf_own FROM {self._records.table})" * each.only_scored
            parts.append(f"SELECT DISTINCT struct_pack({names}) AS owner{number} FROM {each.source.unfiltered}{scored}")
        if (cutoffs := self.recipe.spec.cutoffs) and cutoffs.each:
            latest = self.clock.shown("max(_rf_time)")
            parts.append(f"SELECT {latest} AS latest FROM {self._records.root.line.items}")
        for number, (read, kept) in enumerate(self._keys):
            if query := rounded_values(read.rows, read.name, read.kind):
                condition = "" if kept == KEPT else f" WHERE EXISTS ({kept})"
                parts.append(f"SELECT v AS rounded{number} FROM ({query}) t(v){condition}")
        for number, rows in enumerate(self._keyless.values()):
            parts.append(f"SELECT _rf_row AS keyless{number} FROM {rows}")
        parts += [f"SELECT * FROM ({each.query}) t(note{number})" for number, each in enumerate(self._counts)]
        for number, query in enumerate(self._recorder.refusals):
            parts.append(f"SELECT v AS refused{number} FROM ({query}) t(v)")
        parts += [f"SELECT true AS unusual FROM ({query})" for query in self._recorder.assumed_empty]
        named = ", ".join(f"{name} AS ({query})" for name, query in self._recorder.steps.items())
        return f"WITH {named} {' UNION ALL BY NAME '.join(parts)}"

    def records(self, tables: Mapping[str, pa.Table], moment: str) -> pa.Table:
        """`moment` is SQL for the time of scoring."""
        found = self._run(numbered(tables, self.twins), moment)
        if len(found.get("unusual", ())):
            raise UnusualRows
        for number, ((read, _), place) in enumerate(self._keys.items()):
            if len(values := found.get(f"rounded{number}", ())):
                raise lost_digits(place, f"{read.table}.{read.name}", values[0].as_py())
        check_one_entity(self._owned, [found[f"owner{number}"].to_pylist() for number in range(len(self._owned))])
        for number, name in enumerate(self._keyless):
            if rows := found[f"keyless{number}"].to_pylist():
                key = ", ".join(self.recipe.spec.tables[name].key)
                raise rf.DataError(
                    f"tables.{name}: row {min(rows) // STEP:,} has no {key}, so it would not count. "
                    "Give each row a key of its own, or leave the row out."
                )
        for number, error in enumerate(self._recorder.refusals.values()):
            if values := found[f"refused{number}"].to_pylist():
                # The fault is in these rows, since the spec took those of training.
                raise rf.DataError(str(error(min(values)[:100])))
        flat = {id(node): found[f"level{number}"] for number, (node, _) in enumerate(self._levels)}

        def folded(node: Node) -> Folded:
            return fold(node, pa.Table.from_struct_array(flat[id(node)]).sort_by("_rf_id"), folded)

        if not len(flat[id(self._records.root)]):
            raise self._no_record(tables, found["latest"].to_pylist() if "latest" in found else [])
        _, columns = folded(self._records.root)
        notes: dict[str, Note] = {}
        for number, each in enumerate(self._counts):
            for counted in found[f"note{number}"].to_pylist():
                notes.setdefault((note := each.note(**counted)).message, note)
        return with_notes(pa.table({name: columns[name] for name in self._records.columns}), list(notes.values()))

    def _run(self, tables: Mapping[str, pa.Table], moment: str) -> dict[str, pa.Array]:
        connection = self.connection
        # Nothing is ever committed, so one request's rows are gone before the next.
        connection.begin()
        try:
            connection.execute(f"INSERT INTO _rf_moment VALUES ({moment})")
            for name, table in tables.items():
                if len(table):
                    connection.from_arrow(table).insert_into(self._inputs[name])
            found = connection.sql("EXECUTE build").to_arrow_table()
        finally:
            connection.rollback()
        return {name: found[name].combine_chunks().drop_null() for name in found.column_names}

    def _no_record(self, tables: Mapping[str, pa.Table], latest: list[datetime | float]) -> rf.DataError:
        """`latest` has the time of the last event, if records are of events and any was given."""
        root, cutoffs = self._records.root, self.recipe.spec.cutoffs
        name = root.line.source.name
        for time in latest:
            shown = time.isoformat() if isinstance(time, datetime) else time
            return rf.DataError(
                f"at: the events from this time on are scored, and every event in {name} is earlier. "
                f"Give the event's own time: the latest is at {shown}."
            )
        when = ""
        if cutoffs and root.line.link.time and not cutoffs.each:
            lead = f"{cutoffs.lead} " if cutoffs.lead else ""
            when = f" is known {lead}before that time and"
        when = " has a time and" if cutoffs and cutoffs.each else when
        why = f"no row{when} passes the spec's filters" if len(tables[name]) else "it has no row"
        why += ", or the entity has no candidate" * bool(root.candidates and len(tables[name]))
        return rf.DataError(
            f"tables.{name}: {why}, so nest would make no record and the model has learned from none like it. "
            "Check the rows and the time, or answer for such an entity without the model."
        )


def _telling(counts: list[Count], nodes: list[Node], shared: set[str]) -> list[Count]:
    """The counts that would tell the caller something, each once."""
    # Most rows of a table that is given in full are not meant for this entity.
    idle = {("orphan_rows", node.place) for node in nodes if node.line.source.name in shared}
    # A row without its table's key is refused.
    idle |= {("missing_keys", f"tables.{node.line.source.name}") for node in nodes}
    once: dict[tuple[str, str], Count] = {}
    for each in counts:
        if (each.kind, each.place) not in idle:
            once.setdefault((each.rows, each.message), each)
    return list(once.values())


def _times_of_day(database: StepRecorder, nodes: list[Node], sources: Iterable[Source]) -> set[Read]:
    """The columns that say when something is known, and in which training had no bare dates."""
    placing = {(node.line.source.name, (node.line.link.time or "").lower()) for node in nodes}
    timed, dated = set[Read](), set[Read]()
    for source in sources:
        for name, each in source.scope.items():
            if isinstance(each, Column) and each.kind.startswith("TIMESTAMP"):
                reads = source.made_from.get(each.name) or source.made_from.get(name, frozenset())
                facts = [database.facts.get(fact_name(source, each, what)) for what in ("dates", "some dates")]
                if any(facts):
                    dated |= reads if not each.expression or each.expression.alias else set()
                elif False in facts or (source.name, name) in placing:
                    timed |= reads
    return timed - dated
