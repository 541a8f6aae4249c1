"""What can be done as asked, but is probably not what the user wants."""

import warnings
from datetime import datetime

import relflow as rf
from relflow_tools.nest.levels import Node
from relflow_tools.nest.tables.database import Database
from relflow_tools.nest.tables.row_times import row_times
from relflow_tools.nest.workspace import Note

#: A list is warned of once it writes each row this often on average, and this many items in all.
REPEATS, MANY_ITEMS = 100, 1_000_000
#: A table may lag a cutoff by this share of its span, up to this many days, as exports and weekends make it do.
_LAG_SHARE, _LAG_DAYS = 0.05, 14


def warn_of_square(database: Database, node: Node, ranges: str, remedy: str) -> None:
    """Warns at once, so that the run can be stopped. On a grid, the records do not grow with an entity's events."""
    if database.spec.cutoffs and database.spec.cutoffs.every:
        return
    items = database.value(f"SELECT coalesce(sum(_rf_high + 1 - _rf_low), 0) FROM {ranges}")
    rows = database.value(f"SELECT count(*) FROM {node.line.items}")
    if items >= max(MANY_ITEMS, REPEATS * rows):
        message = (
            f"it will hold {items:,} items from {rows:,} rows, as it grows with the square of an entity's events. "
            + remedy
        )
        database.notes.append(Note("square_output", node.place, items, message))
        warnings.warn(f"{node.place}: {message}", rf.RelflowWarning, stacklevel=2)


def note_late_cutoff(database: Database, root: Node, at: datetime | float) -> None:
    """Notes each table that has been silent before `at` for longer than it ever was."""
    clock, nodes, seen = database.clock, [root], set()
    moment = clock.moment(at, "--at")
    for node in nodes:
        nodes += [*node.latest.values(), *node.lists.values(), *filter(None, [node.candidates])]
        source = node.line.source
        if not (time := node.line.link.time) or source.name in seen:
            continue
        seen.add(source.name)
        known = row_times(database, source, time, node.place).known
        until = "NULL" if source.spec.until is None else clock.moment(source.spec.until, f"tables.{source.name}.until")
        # Some rows can show that a table is up to date, and those at hand usually do.
        for rows in (node.line.rows, source.having([time])):
            times = f"(SELECT {known} AS t FROM {rows} WHERE {known} <= {moment})"
            lag = f"(epoch(max(t)) - epoch(min(t))) * {_LAG_SHARE}"
            lag = lag if clock.plain else f"least({lag}, epoch(INTERVAL {_LAG_DAYS} DAY))"
            end = f"greatest(max(t), {until})"
            [(silence, late, last, asked)] = database.connection.execute(
                f"SELECT epoch({moment}) - epoch({end}) AS silence, silence > {lag}, {clock.text(end)}, "
                f"{clock.text(moment)} FROM {times}"
            ).fetchall()
            if late is False:
                break
        pauses = f"(SELECT epoch(t) - epoch(lag(t) OVER (ORDER BY t)) AS pause FROM (SELECT DISTINCT t FROM {times}))"
        # Finding the longest pause sorts the whole table, so it comes last.
        if late and silence > database.value(f"SELECT coalesce(max(pause), 0) FROM {pauses}"):
            message = (
                f"{asked} is long after the last time of {source.name} before it, {last}, so the records show "
                "nothing recent. Give newer data, or an earlier time"
            )
            database.notes.append(Note("late_cutoff", "--at", 1, message))
