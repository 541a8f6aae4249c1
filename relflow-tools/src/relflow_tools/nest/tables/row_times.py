"""Which columns hold times, and the moment after which each such time has certainly come."""

import re
from dataclasses import dataclass

import relflow as rf
from relflow_data.duckdb_connection import literal
from relflow_tools.nest.clock import MAX_NUMBER, MIN_NUMBER, TICK, from_number
from relflow_tools.nest.expressions import Path, column, quote
from relflow_tools.nest.tables.sources import Column, Lookup, Source, is_number, is_time
from relflow_tools.nest.workspace import Workspace

_DAY = f"INTERVAL 1 DAY - {TICK}"


@dataclass(frozen=True)
class RowTimes:
    """SQL for a row's time, and for when it is known. A `dated` row may be from any moment of its day."""

    time: str
    known: str
    dated: bool = False


def row_times(workspace: Workspace, source: Source, time: str, place: str, *, begun: bool = False) -> RowTimes:
    """Of the rows that the column `time` places. If `begun`, a correction has the time of the row that it corrects."""
    name = column(time, source.columns, f"{place}.time")
    kind, defined = source.columns[name], source.scope[name.lower()]
    check_typed(workspace, source, name, place)
    if not (isinstance(defined, Column) and (is_number(kind) or is_time(kind))):
        raise rf.DataError(
            f"{place}: the time {source.name}.{name} is {kind}, not a date, a timestamp or a number. "
            "Pass --date-format, or convert it under derive: with strptime."
        )
    first = begun and source.corrected and name.lower() == (source.spec.time or "").lower()
    value = "_rf_begun" if first else quote(name)
    if workspace.spec.cutoffs:
        workspace.clock.meet(f"{source.name}.{name}", is_number(kind), place)
    # As a cutoff, a bare date is the start of its day anyway.
    if name in source.bare and place != "cutoffs" and not has_dates(workspace, source, defined):
        raise rf.DataError(
            f"{place}: {source.bare[name]} has no time of day, though others have, so it would be seen too early. "
            "Write its time, or 23:59:59 if that is not known, or make the column a date with ::DATE under derive:."
        )
    if is_number(kind):
        sql = known = _plain(workspace, source, name, value, place)
    else:
        sql, known = f"{value}::TIMESTAMP", known_after(workspace, source, defined, value)
    taken = looked_up_time(source, name)
    if taken and taken[0].other.spec.time and workspace.delays_values:
        # greatest passes over a null, but a row without a time has none.
        known = f"CASE WHEN {value} IS NOT NULL THEN greatest({known}, {taken[0].hidden}._rf_since) END"
    return RowTimes(sql, known, not is_number(kind) and has_dates(workspace, source, defined))


def check_typed(workspace: Workspace, source: Source, name: str, place: str) -> None:
    """Refuses a column that is text only because it has no values to tell its type by."""
    counting = f"SELECT count({quote(name)}) FROM {source.having([name])}"
    if source.columns[name] == "VARCHAR" and workspace.advises and not workspace.value(counting):
        raise rf.DataError(
            f"{place}: {source.name}.{name} has no values, and so no type: the table has no rows, or that column is "
            "empty. Check the table, or give its columns their types under derive:, as with ::TIMESTAMP or ::BIGINT."
        )


def looked_up_time(source: Source, time: str | None) -> tuple[Lookup, Path] | None:
    """The lookup that a row takes this time from, if there is one, and the time's path in the row looked up."""
    found, path = source.scope.get((time or "").lower()), Path()
    while isinstance(found, Column) and found.expression and found.expression.alias:
        [path] = found.expression.paths
        found = found.scope.get(path[0])
    return (found, path[1:]) if isinstance(found, Lookup) and path[1:] else None


def _plain(workspace: Workspace, source: Source, name: str, value: str, place: str) -> str:
    if not workspace.spec.cutoffs:
        # Only the order counts, so a number may have any size.
        return f"(TIMESTAMP '1970-01-01' + to_microseconds(dense_rank() OVER (ORDER BY {value} NULLS FIRST)))"
    number = f"{quote(name)}::DOUBLE"
    if workspace.value(f"SELECT bool_or({number} NOT BETWEEN {MIN_NUMBER} AND {MAX_NUMBER}) FROM {source.unfiltered}"):
        raise rf.DataError(
            f"{place}: the time {source.name}.{name} has a number outside {MIN_NUMBER:.0e} to {MAX_NUMBER:.0e}. "
            "Divide it under derive:, or make it a timestamp with make_timestamp."
        )
    return from_number(value)


def holds_times(workspace: Workspace, source: Source, defined: Column) -> bool:
    """Whether a column says when something happens. A plain number does only if the spec says so."""
    name = defined.name.lower()
    if name in map(str.lower, source.spec.planned):
        return True
    if workspace.clock.plain:
        named = {time.lower().rpartition(".")[2] for _, time in workspace.spec.times()}
        # A target may be what names it, and live scoring plans without targets.
        query = f"SELECT {name.rpartition('.')[2] in named}"
        return is_number(defined.kind) and workspace.fact(fact_name(source, defined, "times"), query)
    if defined.kind == "VARCHAR" and not defined.expression:
        # Parquet files and frames often have their times as text.
        return _all(workspace, source, defined, "times", "try_cast({} AS TIMESTAMP) IS NOT NULL")
    return is_time(defined.kind)


def has_dates(workspace: Workspace, source: Source, defined: Column) -> bool:
    """Whether a column of times has only midnights, which is how pandas and spreadsheets hold dates."""
    if defined.kind == "DATE" or not workspace.delays_values:
        return defined.kind == "DATE"
    midnights = _all(workspace, source, defined, "dates", "{}::TIMESTAMP::TIME = TIME '00:00'")
    return midnights or _has_local_dates(workspace, source, defined)


def _has_local_dates(workspace: Workspace, source: Source, defined: Column) -> bool:
    if defined.kind != "TIMESTAMP WITH TIME ZONE":
        return False
    if defined.expression and defined.expression.alias:
        [path] = defined.expression.paths
        found = defined.scope[path[0]]
        if isinstance(found, Lookup):
            source, found = found.other, found.other.scope[path[-1]]
        return isinstance(found, Column) and _has_local_dates(workspace, source, found)
    zone = workspace.zones.get((source.name, defined.name), "UTC")
    if offset := re.fullmatch(r"([+-])(\d\d):?(\d\d)", zone):
        local = f"({{}}::TIMESTAMP {offset[1]} INTERVAL '{offset[2]}:{offset[3]}:00')"
    else:
        local = f"timezone({literal(zone)}, {{}})"
    return _all(workspace, source, defined, "local dates", f"{local}::TIME = TIME '00:00'")


def known_after(workspace: Workspace, source: Source, defined: Column, value: str) -> str:
    """SQL for when a `value` of this column of times is known: itself, or for a date the end of its day."""
    if is_number(defined.kind):
        bounded = from_number(f"least(greatest({value}::DOUBLE, {MIN_NUMBER}), {MAX_NUMBER})")
        return f"(CASE WHEN NOT isnan({value}::DOUBLE) THEN {bounded} END)"
    # A cast of text straight to TIMESTAMP would drop its offset.
    time = f"try_cast({value} AS {'TIMESTAMPTZ' if defined.kind == 'VARCHAR' else 'TIMESTAMP'})::TIMESTAMP"
    if defined.kind == "DATE" or (workspace.delays_values and _has_local_dates(workspace, source, defined)):
        return f"({time} + {_DAY})"
    mixed = workspace.fact(fact_name(source, defined, "some dates"), f"SELECT {defined.name in source.bare}")
    if defined.kind == "VARCHAR" or mixed or has_dates(workspace, source, defined):
        return f"(CASE WHEN {time}::TIME = TIME '00:00' THEN {time} + {_DAY} ELSE {time} END)"
    return time


def _all(workspace: Workspace, source: Source, defined: Column, what: str, condition: str) -> bool:
    """Whether the column has values, and all pass the `condition`, which has {} for the value."""
    rows, value = (source.unfiltered, defined.stored) if defined.expression else (source.as_read, defined.name)
    values = f"SELECT {quote(value)} AS _rf_value FROM {rows} WHERE _rf_value IS NOT NULL"
    passed = f"SELECT bool_and(({condition.replace('{}', '_rf_value')}) IS NOT FALSE) FROM"
    # The first few values nearly always settle it.
    return workspace.fact(fact_name(source, defined, what), f"{passed} ({values} LIMIT 100)", f"{passed} ({values})")


def fact_name(source: Source, defined: Column, what: str) -> str:
    return f"{source.name}.{defined.stored} has {what}"
