"""Time-to-event targets: a `duration`, and whether the event was `observed` at its end or the watch ended first."""

import math

import relflow as rf
from relflow_data.roles import Delay
from relflow_tools.nest.clock import NEVER, TICK
from relflow_tools.nest.levels import Node
from relflow_tools.nest.spec import Target
from relflow_tools.nest.tables.as_of import AsOf
from relflow_tools.nest.tables.database import Database
from relflow_tools.nest.tables.row_times import row_times
from relflow_tools.nest.tables.sources import is_number
from relflow_tools.nest.targets.answers import end_of, periods, split_end
from relflow_tools.nest.targets.later_rows import LaterRows, rows_between
from relflow_tools.nest.targets.values import Adder, Answered, known_at
from relflow_tools.nest.workspace import Note, blaming

#: The seconds in a second, a minute, an hour, a day, a week, a mean month and a mean year.
_USUAL_UNITS = (1, 60, 3_600, 86_400, 604_800, 2_629_746, 31_556_952)


def plan_wait(database: Database, root: Node, target: Target, place: str) -> Adder:
    """The wait for the first row from the cutoff on."""
    later, clock, unit = LaterRows(database, root, target, place), database.clock, target.wait
    source, time = later.source, later.link.time
    if not (database.spec.cutoffs and time):
        raise rf.SchemaError(
            f"{place}: a wait needs cutoffs and a table with a time. If the record's own row says how long it took, "
            "write {duration: COLUMN, observed: COLUMN}."
        )
    dated = row_times(database, source, time, place).dated
    if unit is None or unit not in clock.units:
        kind = "plain numbers" if clock.plain else "dates or timestamps"
        raise rf.SchemaError(f"{place}.wait: the times are {kind}. Write wait: {' or '.join(clock.units)}.")

    def first_rows(records: str, node: Node, stop: str) -> str:
        """The query for the time of each record's first row."""
        ranges, rows = rows_between(database, records, node, "_rf_at", stop), node.line.rows
        # An event's own rows lie together, and the first other one comes after them.
        own = f"(SELECT _rf_row, min(_rf_seq) AS _rf_first, max(_rf_seq) AS _rf_last FROM {rows} GROUP BY ALL)"
        skipped = f"o._rf_row = p._rf_own AND o._rf_first = p._rf_low AND {node.own}"
        return (
            f"SELECT p._rf_id, r._rf_time FROM (SELECT p.*, coalesce(o._rf_last + 1, p._rf_low) AS _rf_next "
            f"FROM {ranges} p LEFT JOIN {own} o ON {skipped}) p JOIN {rows} r ON r._rf_seq = p._rf_next "
            "WHERE p._rf_next <= p._rf_high"
        )

    def add(records: str, name: str) -> Answered:
        window = clock.span(target.window, f"{place}.window") if target.window else None
        end = end_of(database, source, time, window or "INTERVAL 0 DAY", place)
        # A table that ends at its last timestamp holds that row, but was watched no further.
        last = f"{end} - {TICK}" if source.spec.until is None and not dated else end
        limits = ", ".join([f"_rf_at + {window}" if window else NEVER, split_end(database)])
        if dated:
            message = f"{source.name} has dates without times, so a wait ends at the start of its event's day"
            database.notes.append(Note("dated_waits", place, 1, message))
        with blaming(place):
            parts = later.by_split(records, later.change([]))
            first = " UNION ALL ".join(
                first_rows(some, later.node(view), f"least({end}, {limits})") for some, view in parts
            )
            waited = clock.between("_rf_at", f"coalesce(e._rf_time, least({last}, {limits}))", unit)
            wait = _packed(f"greatest({waited}, 0)", "e._rf_id IS NOT NULL")
            records = database.store(
                f"SELECT p.*, CASE WHEN _rf_at < {last} THEN {wait} "
                f"END AS {name} FROM {records} p LEFT JOIN ({first}) e ON e._rf_id = p._rf_id"
            )
        message = f"records whose {place} is null, as {source.name} ends by their cutoff"
        database.note("open_windows", place, f"{records} WHERE {name} IS NULL", message)
        _note_no_event(database, records, name, place)
        return Answered(records, delay=Delay(unit=clock.units[unit], dated=dated))

    return add


def plan_own_wait(database: Database, root: Node, target: Target, place: str) -> Adder:
    """A wait that the record's own row holds. It is read as it was in the end, and then censored."""
    assert target.duration is not None
    assert target.observed is not None
    line = root.line
    cutoffs, split = database.spec.cutoffs, len(periods(database)) > 1
    if cutoffs and not cutoffs.each and (split or target.known):
        raise rf.SchemaError(
            f"{place}: its duration does not start at these cutoffs, so it cannot be cut off at a later one. Use "
            "cutoffs: {each: event}, or write wait: days, with the time at which it ended as its time:."
        )
    if split and not target.known:
        raise rf.SchemaError(
            f"{place}: nothing says when its duration ends, so it cannot be cut off where the next split begins. Add "
            f"that time as known:, such as {line.link.time or 'joined'} + ({target.duration}) * INTERVAL 1 DAY."
        )
    root.later.append(view := AsOf(database, line.source, line.link.time, NEVER, own=line.view.own))
    if line.source.corrected and line.view.own:
        view.follow_corrections(split_end(database))
    duration = root.select(database, target.duration, f"{place}.duration", view)
    observed = root.select(database, target.observed, f"{place}.observed", view)
    known = target.known and known_at(database, view, line.rows, target.known, place)
    ended = known and root.add(f"max({known})" if line.group else known)

    def add(records: str, name: str) -> Answered:
        records = _with_own_wait(database, records, (duration, observed), name, place)
        answered = _censored(database, records, ended, name) if ended else Answered(records)
        _note_no_event(database, answered.records, name, place)
        return answered

    return add


def _censored(database: Database, records: str, ended: str, name: str) -> Answered:
    """The waits as they stood when their split ended. Each ran from its cutoff to the time `ended`."""
    end = split_end(database)
    seconds = f"(epoch({ended}) - epoch(_rf_at)) / nullif({name}.duration, 0)"
    watched = f"round((epoch({end}) - epoch(_rf_at)) / {_unit(database, records, seconds) or 'NULL'}, 6)"
    running = f"{ended} IS NOT NULL AND {name} IS NOT NULL AND {watched} IS NOT NULL"
    cut = f"CASE WHEN {ended} < {end} THEN {name} WHEN {running} THEN {_packed(watched, 'false')} END"
    # Months differ in length. The longest unit cuts a wait off soonest.
    unit = database.value(f"SELECT max({seconds}) FROM {records} WHERE {seconds} > 0")
    return Answered(database.store(f"SELECT * REPLACE ({cut} AS {name}) FROM {records}"), delay=Delay(unit=unit))


def _unit(database: Database, records: str, seconds: str) -> float | None:
    """The seconds in one unit of duration, for all records. Each one's own `seconds` would betray its end."""
    query = f"SELECT quantile_disc({seconds}, [0.4, 0.6]) FROM {records} WHERE {seconds} > 0"
    low, high = database.value(query) or (None, None)
    if low is None or high is None or math.isclose(low, high):
        return low
    # They vary where durations are rounded, or end on a date.
    nearest = min((1,) if database.clock.plain else _USUAL_UNITS, key=lambda unit: abs(math.log(unit / low)))
    return nearest if 0.5 < nearest / low < 2 else float(low)


def _with_own_wait(database: Database, records: str, values: tuple[str, str], name: str, place: str) -> str:
    """`records` with two of their `values` as the column `name`, which is null if either is."""
    duration, observed = values
    kinds = database.columns(f"SELECT {duration} AS duration, {observed} AS observed FROM {records}")
    if not is_number(kinds["duration"]):
        raise rf.DataError(
            f"{place}.duration: it is {kinds['duration']}, not a number. "
            "For days, write epoch(length) / 86400, or between two times (epoch(ended) - epoch(started)) / 86400."
        )
    if not (is_number(kinds["observed"]) or kinds["observed"] == "BOOLEAN"):
        raise rf.DataError(
            f"{place}.observed: it is {kinds['observed']}, not true or false. "
            "Write a condition, such as status = 'churned' or ended IS NOT NULL."
        )
    # pandas writes NaN for a missing number.
    length, flag = (f"nullif({each}::DOUBLE, 'NaN'::DOUBLE)" for each in values)
    for member, value, sound, rule in (
        ("duration", length, f"{length} >= 0 AND isfinite({length})", "a finite number from 0 up"),
        ("observed", flag, f"{flag} IN (0, 1)", "true or 1 for an event, and false or 0 for none yet"),
    ):
        if (wrong := database.value(f"SELECT min({value}) FROM {records} WHERE NOT ({sound})")) is not None:
            raise rf.DataError(
                f"{place}.{member}: a record has {wrong:g}. Make it {rule}, or leave it out with where:."
            )
    records = database.store(
        f"SELECT *, CASE WHEN {length} + {flag} IS NOT NULL THEN {_packed(length, f'{flag} = 1')} END AS {name} "
        f"FROM {records}"
    )
    message = f"records whose {place} is null, for want of a duration or of observed"
    database.note("null_waits", place, f"{records} WHERE {name} IS NULL", message)
    return records


def _packed(duration: str, observed: str) -> str:
    return f"struct_pack(duration := ({duration})::DOUBLE, observed := {observed})"


def _note_no_event(database: Database, records: str, name: str, place: str) -> None:
    if database.value(f"SELECT NOT bool_or({name}.observed) FROM {records}"):
        message = "no record's wait ends in the event, so there is nothing to learn. Check what counts as one"
        database.notes.append(Note("no_events", place, 1, message))
