"""Time-to-event targets: a `duration`, and whether the event was `observed` at its end or the watch ended first."""

import relflow as rf
from relflow_tools.nesting.levels import Node, attach
from relflow_tools.nesting.sources import is_number
from relflow_tools.nesting.spec import Target
from relflow_tools.nesting.tables import Database
from relflow_tools.nesting.targets import end_of, rows_between
from relflow_tools.nesting.timelines import NEVER, times
from relflow_tools.nesting.workspace import Note, blaming

#: The kind of note that says that a wait's events have dates, and so are known only when their day ends.
DATED = "dated_waits"


def plan_wait(database: Database, root: Node, target: Target, place: str) -> Node:
    """The rows to wait for."""
    node = attach(database, root, target, [], root.line.source, place, paired=True)
    if not (database.spec.cutoffs and node.line.link.time):
        raise rf.SchemaError(
            f"{place}: a wait needs cutoffs and a table with a time. If the record's own row says how long it took, "
            "write {duration: COLUMN, observed: COLUMN}."
        )
    if target.wait not in (units := database.clock.units):
        kind = "plain numbers" if database.clock.plain else "dates or timestamps"
        raise rf.SchemaError(f"{place}.wait: the times are {kind}. Write wait: {' or '.join(units)}.")
    node.own = node.line.source.identity == root.line.source.identity
    return node


def add_wait(database: Database, records: str, node: Node, target: Target, name: str) -> str:
    """`records` with the wait for the first row from the cutoff on, as the column `name`."""
    assert target.wait is not None
    clock, place, rows, source = database.clock, node.place, node.line.rows, node.line.source
    time, known = times(database, source, node.line.link.time, place)
    window = clock.span(target.window, f"{place}.window") if target.window else None
    end = end_of(database, source, known, window or "INTERVAL 0 DAY", place)
    # A table that ends at its last timestamp holds that row, but was watched no further.
    last = f"{end} - INTERVAL 1 MICROSECOND" if source.spec.until is None and time == known else end
    limits = ", ".join([f"_rf_at + {window}" if window else NEVER, _next_split(database)])
    if time != known:
        message = f"{source.name} has dates without times, so a wait ends at the start of its event's day"
        database.notes.append(Note(DATED, place, 1, message))
    with blaming(place):
        ranges = rows_between(database, records, node, "_rf_at", f"least({end}, {limits})")
        own = "(r._rf_row = p._rf_own)::INT" if node.own else "0"
        first = database.store(
            f"SELECT p._rf_id, r._rf_time FROM (SELECT p.*, p._rf_low + {own} AS _rf_next FROM {ranges} p "
            f"JOIN {rows} r ON r._rf_seq = p._rf_low) p JOIN {rows} r ON r._rf_seq = p._rf_next "
            "WHERE p._rf_next <= p._rf_high"
        )
        waited = clock.between("_rf_at", f"coalesce(e._rf_time, least({last}, {limits}))", target.wait)
        records = database.store(
            f"SELECT p.*, CASE WHEN _rf_at < {last} THEN {_packed(f'greatest({waited}, 0)', 'e._rf_id IS NOT NULL')} "
            f"END AS {name} FROM {records} p LEFT JOIN {first} e ON e._rf_id = p._rf_id"
        )
    message = f"records whose {place} is null, as {source.name} ends by their cutoff"
    database.note("open_windows", place, f"{records} WHERE {name} IS NULL", message)
    _note_no_event(database, records, name, place)
    return records


def _next_split(database: Database) -> str:
    """SQL for when the split after a record's own begins. What happens from then on is that split's to be judged by."""
    splits = database.spec.splits
    if not (splits and splits.timed):
        return NEVER
    edges = (database.clock.moment(edge, f"splits.{name}") for name, edge in splits.parts.items())
    return f"CASE {' '.join(f'WHEN _rf_at < {edge} THEN {edge}' for edge in edges)} ELSE {NEVER} END"


def plan_own_wait(database: Database, root: Node, target: Target, place: str) -> tuple[str, str]:
    """The names of the record's own duration, and of its flag."""
    assert target.duration is not None
    assert target.observed is not None
    duration = root.select(database, target.duration, f"{place}.duration")
    return duration, root.select(database, target.observed, f"{place}.observed")


def add_own_wait(database: Database, records: str, values: tuple[str, str], name: str, place: str) -> str:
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
    _note_no_event(database, records, name, place)
    if database.spec.splits and database.spec.splits.timed:
        message = (
            f"{place} is not cut off where the next split begins, which flatters its scores. "
            "To have it cut off, give the events a table with a time, and use wait:"
        )
        database.notes.append(Note("crossing_windows", "splits", 1, message))
    return records


def _packed(duration: str, observed: str) -> str:
    return f"struct_pack(duration := ({duration})::DOUBLE, observed := {observed})"


def _note_no_event(database: Database, records: str, name: str, place: str) -> None:
    if database.value(f"SELECT NOT bool_or({name}.observed) FROM {records}"):
        message = "no record's wait ends in the event, so there is nothing to learn. Check what counts as one"
        database.notes.append(Note("no_events", place, 1, message))
