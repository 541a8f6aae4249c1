"""Targets that are a record's own value, or an aggregate of the window that starts at its cutoff."""

from collections.abc import Callable
from dataclasses import dataclass, field

import duckdb

import relflow as rf
from relflow_data.roles import Delay
from relflow_tools.nest.clock import ALWAYS, NEVER, from_number
from relflow_tools.nest.expressions import parse, totalled
from relflow_tools.nest.levels import Node
from relflow_tools.nest.spec import Target
from relflow_tools.nest.tables.as_of import AsOf
from relflow_tools.nest.tables.database import Database
from relflow_tools.nest.tables.sources import is_number, is_time
from relflow_tools.nest.targets.answers import end_of, given_end, last_news, settle, split_end, timing
from relflow_tools.nest.targets.later_rows import LaterRows, rows_between
from relflow_tools.nest.targets.sliding import aggregate
from relflow_tools.nest.warnings import warn_of_square
from relflow_tools.nest.workspace import blaming


@dataclass(frozen=True)
class Answered:
    """Records with an answer. If its delay is `measured`, they also have how long each took."""

    records: str
    measured: bool = False
    delay: Delay = field(default_factory=Delay)


#: Adds a target to a table of records, under a name. It is planned first, since it may need values of the record.
Adder = Callable[[str, str], Answered]


def plan_own_value(database: Database, root: Node, target: Target, place: str) -> Adder:
    assert target.value is not None
    line, cutoffs = root.line, database.spec.cutoffs
    view = later_view(database, root)
    corrected = line.source.corrected and line.view.own
    if corrected:
        view.follow_corrections()
    value = root.select(database, target.value, place, view)
    if not (view.moments or target.known):
        return lambda records, name: Answered(database.store(f"SELECT *, {value} AS {name} FROM {records}"))
    known = target.known and known_at(database, view, line.rows, target.known, place)
    when = root.add(timing(view, known, corrected=corrected, grouped=bool(line.group)))
    assert cutoffs is not None

    def add(records: str, name: str) -> Answered:
        end = last_news(database, line.source, line.link.time, [*filter(None, (target.value, target.known))], place)
        records = f"(SELECT *, {value} AS {name}, {when} AS {name}_timing FROM {records})"
        return Answered(settle(database, records, name, "_rf_at", end, place, given=bool(known)), measured=True)

    return add


def later_view(database: Database, root: Node) -> AsOf:
    """The record's own rows as they stand when its split ends."""
    line = root.line
    until = f"least({split_end(database)}, {given_end(database, line.source)})" if database.spec.cutoffs else NEVER
    root.later.append(view := AsOf(database, line.source, line.link.time, until, own=line.view.own))
    return view


def known_at(database: Database, view: AsOf, rows: str, text: str, place: str, *, final: bool = False) -> str:
    """SQL for the timestamp that a target's `known` gives for a row."""
    place = f"{place}.known"
    if not database.spec.cutoffs:
        raise rf.SchemaError(f"{place}: without cutoffs, everything counts as known. Add them, or remove known.")
    found = parse(database.connection, text, view.source.columns, place)
    with blaming(place):
        kind = database.columns(f"SELECT {found.sql} AS kind FROM {rows}")["kind"]
    if not (is_number(kind) if database.clock.plain else is_time(kind)):
        example = "booked + 60" if database.clock.plain else "booked + INTERVAL 60 DAY"
        raise rf.SchemaError(f"{place}: {text} is {kind}, not a time. Write when the answer is known, as in {example}.")
    sql = view.sql(found, final=final)
    if kind == "DATE":
        return f"({sql} + INTERVAL 1 DAY - INTERVAL 1 MICROSECOND)"
    return from_number(sql) if is_number(kind) else f"{sql}::TIMESTAMP"


def plan_window(database: Database, root: Node, target: Target, place: str) -> Adder:
    assert target.value is not None
    later, cutoffs = LaterRows(database, root, target, place), database.spec.cutoffs
    source, time = later.source, later.link.time
    if bool(target.window) != bool(cutoffs and time):
        remedy = (
            "a window needs cutoffs and a table with a time." if target.window else "add a window, such as 30 days."
        )
        raise rf.SchemaError(f"{place}: {remedy}")
    value = parse(database.connection, target.value, source.columns, f"{place}.value", grouped=True)
    if not value.aggregates:
        raise rf.SchemaError(f"{place}.value: {target.value} is not an aggregate. Write sum(amount) or count(*) > 0.")
    with blaming(place):
        listed = database.columns(f"SELECT {value.sql} AS kind FROM {source.sql}")["kind"].endswith("[]")
        changing = later.change([value]) or bool(target.known)
    if target.default == [] and not listed:
        raise rf.SchemaError(f"{place}.default: {target.value} is not a list. Give one value, such as 0.")
    if listed and isinstance(target.default, int | float):
        raise rf.SchemaError(f"{place}.default: {target.value} is a list. Write default: [].")
    window = target.window and database.clock.span(target.window, f"{place}.window")
    start, stop = ("_rf_at", f"_rf_at + {window}") if window else (ALWAYS, NEVER)

    def answers(records: str, view: AsOf) -> str:
        """The query for `_rf_id`, `_rf_target` and `_rf_timing`."""
        sql = totalled(database.connection, view.sql(value))
        known = target.known and known_at(database, view, source.sql, target.known, place)
        node = later.node(view)
        ranges = rows_between(database, records, node, start, stop)
        if listed and "distinct" not in sql.lower():
            warn_of_square(database, node, ranges, "Shorten its window, or keep only DISTINCT values")
        found = aggregate(database, node.line.rows, sql, ranges, own=node.own)
        empty = f"(SELECT {sql} FROM {node.line.rows} WHERE false)"
        empty = empty if target.default is None else str(duckdb.ConstantExpression(target.default))
        # A list is also null where its FILTER passes no row.
        absent = "t._rf_target IS NULL" if target.default == [] else "t._rf_id IS NULL"
        when, timed = "NULL", ""
        if changing:
            # A row that the filter leaves out may owe that to what came later.
            every = later.node(view, filtered=False)
            if source.corrected:
                view.moments["greatest(_rf_from, _rf_known)"] = None
            sql = timing(view, known, corrected=source.corrected, grouped=True)
            ranges = rows_between(database, records, every, start, stop)
            when = "w._rf_target"
            timed = f"LEFT JOIN {aggregate(database, every.line.rows, sql, ranges, own=every.own)} w USING (_rf_id)"
        return (
            f"SELECT p._rf_id, CASE WHEN {absent} THEN {empty} ELSE t._rf_target END AS _rf_target, "
            f"{when} AS _rf_timing FROM {records} p {timed} LEFT JOIN {found} t ON t._rf_id = p._rf_id"
        )

    def add(records: str, name: str) -> Answered:
        covered = inside = "true"
        with blaming(place):
            if window and time:
                covered = f"{stop} <= {end_of(database, source, time, window, place)}"
                inside = f"{stop} <= {split_end(database)}"
            found = " UNION ALL ".join(answers(some, view) for some, view in later.by_split(records, changing))
            records = database.store(
                f"SELECT p.*, CASE WHEN {covered} AND {inside} THEN _rf_target END AS {name}, "
                f"CASE WHEN {covered} AND {inside} THEN _rf_timing END AS {name}_timing "
                f"FROM {records} p JOIN ({found}) t ON t._rf_id = p._rf_id"
            )
        null, unanswered = (
            f"records whose {place} is null",
            f"{records} WHERE {covered} AND {inside} AND {name} IS NULL",
        )
        database.note("null_values", place, unanswered, f"{null}, as {target.value} has no value for them")
        message = f"{null}, as its window runs past the end of {source.name}"
        database.note("open_windows", place, f"{records} WHERE ({covered}) IS NOT TRUE", message)
        message = f"{null}, as its window reaches into the next split"
        database.note("crossing_windows", place, f"{records} WHERE {covered} AND NOT ({inside})", message)
        if not changing:
            return Answered(records)
        texts = [*filter(None, (target.value, target.known, later.link.where, source.spec.where))]
        end, since = last_news(database, source, time, texts, place), stop if window else "_rf_at"
        return Answered(settle(database, records, name, since, end, place, given=bool(target.known)), measured=True)

    return add
