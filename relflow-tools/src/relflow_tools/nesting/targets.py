"""Targets: a record's own value, or an aggregate of the window that starts at its cutoff."""

from datetime import UTC, datetime, timedelta

import duckdb

import relflow as rf
from relflow_tools.nesting.doubts import warn_of_square
from relflow_tools.nesting.expressions import parse
from relflow_tools.nesting.levels import Node, attach
from relflow_tools.nesting.sliding import aggregate
from relflow_tools.nesting.sources import Source
from relflow_tools.nesting.spec import Target
from relflow_tools.nesting.tables import Database
from relflow_tools.nesting.timelines import ALWAYS, NEVER, times
from relflow_tools.nesting.workspace import Note, blaming


def plan_target(database: Database, root: Node, target: Target, place: str) -> Node | str:
    """The rows to aggregate, or the name of the record's own value."""
    assert target.value is not None
    if target.model_fields_set == {"value"}:
        return root.select(database, target.value, place)
    node = attach(database, root, target, [], root.line.source, place, paired=True)
    if bool(target.window) != bool(database.spec.cutoffs and node.line.link.time):
        remedy = (
            "a window needs cutoffs and a table with a time." if target.window else "add a window, such as 30 days."
        )
        raise rf.SchemaError(f"{place}: {remedy}")
    value = parse(database.connection, target.value, node.line.source.columns, f"{place}.value", grouped=True)
    if not value.aggregates:
        raise rf.SchemaError(f"{place}.value: {target.value} is not an aggregate. Write sum(amount) or count(*) > 0.")
    node.values["_rf_target"] = value.sql
    node.own = bool(target.window) and node.line.source.identity == root.line.source.identity
    return node


def end_of(database: Database, source: Source, known: str, window: str, place: str) -> str:
    """SQL for the first moment that a table does not cover. One stray time would make unobserved windows look empty."""
    if source.spec.until is not None:
        return database.clock.moment(source.spec.until, f"tables.{source.name}.until")
    # Filters are left aside: a month with no row that passes them has still been observed.
    moments = f"(SELECT {known} AS t FROM {source.unfiltered})"
    last = f"(SELECT max(t) FROM {moments})"
    if (shown := database.value(f"SELECT {database.clock.text(last)}")) is None:
        return last
    remedy = f"Give tables.{source.name} an until:, the time at which its data ends"
    # The margin is for local times, and for today's bare date.
    soon = datetime.now(UTC).replace(tzinfo=None) + timedelta(days=2)
    if not database.clock.plain and database.value(f"SELECT {last} > TIMESTAMP '{soon}'"):
        raise rf.DataError(f"{place}: the last time of {source.name}, {shown}, is in the future. {remedy}.")
    notes = [
        Note("assumed_end", place, 1, f"{source.name} is taken to end at its last time, {shown}. {remedy}, if not")
    ]
    low, high = (f"(SELECT quantile_disc(t, {share}) FROM {moments} WHERE t < {last})" for share in (0.01, 0.99))
    gap = f"epoch({last}) - epoch({high})"
    if database.value(f"SELECT {gap} > greatest(epoch({window}), (epoch({high}) - epoch({low})) / 4)"):
        thinning = database.value(f"SELECT {database.clock.text(high)}").partition(" ")[0]
        message = (
            f"the last time of {source.name}, {shown}, lies far after the rest, which thin out at "
            f"{thinning}. Windows in between count as empty, not as unknown. "
        )
        count = database.value(f"SELECT count(*) FROM {moments} WHERE t > {high}")
        notes.append(Note("outlying_end", place, count, message + remedy))
    database.notes += [note for note in notes if all(note.message != each.message for each in database.notes)]
    return f"{last} + INTERVAL 1 MICROSECOND"


def rows_between(database: Database, records: str, node: Node, start: str, stop: str) -> str:
    """A table of each record's range of rows that became known from `start`, and before `stop`."""
    return database.store(
        "SELECT p._rf_id, p._rf_own, coalesce(s._rf_high + 1, e._rf_low) AS _rf_low, e._rf_high "
        f"FROM (SELECT *, {start} AS _rf_start, {stop} AS _rf_stop FROM {records}) p "
        f"{node.line.reach(node.keys, 'p._rf_start', 's')} {node.line.reach(node.keys, 'p._rf_stop', 'e')}"
    )


def add_target(database: Database, records: str, node: Node, target: Target, name: str) -> str:
    """`records` with the aggregate as the column `name`."""
    line, value = node.line, node.values["_rf_target"]
    start, stop, complete = ALWAYS, NEVER, "true"
    if target.window:
        window = database.clock.span(target.window, f"{node.place}.window")
        start, stop = "_rf_at", f"_rf_at + {window}"
        _, known = times(database, line.source, line.link.time, node.place)
        complete = f"{stop} <= {end_of(database, line.source, known, window, node.place)}"
    empty = f"(SELECT {value} FROM {line.rows} WHERE false)"
    with blaming(node.place):
        listed = database.columns(f"SELECT {empty} AS kind")["kind"].endswith("[]")
    if target.default == [] and not listed:
        raise rf.SchemaError(f"{node.place}.default: {target.value} is not a list. Give one value, such as 0.")
    if listed and isinstance(target.default, int | float):
        raise rf.SchemaError(f"{node.place}.default: {target.value} is a list. Write default: [].")
    with blaming(node.place):
        ranges = rows_between(database, records, node, start, stop)
        if listed and "distinct" not in value.lower():
            warn_of_square(database, node, ranges, "Shorten its window, or keep only DISTINCT values")
        found = aggregate(database, line.rows, value, ranges, own=node.own)
    if target.default is not None:
        empty = str(duckdb.ConstantExpression(target.default))
    # A list is also null where its FILTER passes no row.
    absent = "t._rf_target IS NULL" if target.default == [] else "t._rf_id IS NULL"
    with blaming(node.place):
        records = database.store(
            f"SELECT p.*, CASE WHEN {complete} THEN CASE WHEN {absent} THEN {empty} ELSE t._rf_target END END "
            f"AS {name} FROM {records} p LEFT JOIN {found} t ON t._rf_id = p._rf_id"
        )
    if listed:
        message = f"records whose {node.place} is null, not an empty list, for want of default: []"
        database.note("null_lists", node.place, f"{records} WHERE {complete} AND {name} IS NULL", message)
    message = f"records whose {node.place} is null, as its window runs past the end of {line.source.name}"
    database.note("open_windows", node.place, f"{records} WHERE ({complete}) IS NOT TRUE", message)
    return records
