"""A table's rows, numbered by key and time, so that a history or a window is a range of numbers.

One as-of join finds the end of a range, and the cost of a history is then that of the items that it keeps.

Rows have `_rf_seq` (that number), `_rf_time` and `_rf_known`, the moment after which they may be seen. A parent has
`_rf_id`, `_rf_at` (the cutoff), `_rf_until` (the cutoff less the lead) and `_rf_own` (its event's row).
"""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import relflow as rf
from relflow_tools.nest.clock import ALWAYS, TICK
from relflow_tools.nest.expressions import column, quote
from relflow_tools.nest.narrowing import NewEvents, Reach
from relflow_tools.nest.spec import Period
from relflow_tools.nest.tables.as_of import AsOf
from relflow_tools.nest.tables.database import Database
from relflow_tools.nest.tables.row_times import RowTimes, looked_up_time, row_times
from relflow_tools.nest.tables.sources import Source, present


@dataclass(frozen=True)
class Timeline:
    """The rows that a link means.

    Attributes:
        whole: `rows` as a full run has them, for what is asked of them all. They may lack `_rf_seq`.
        items: `rows`, or groups of them that span `_rf_first` to `_rf_last`.
        ends: The range of each key's items at each moment.
        view: Their values at a cutoff.
        condition: What else a row must pass at each cutoff, if anything.
        regrouped: Whether groups are formed anew at each cutoff, since rows leave them. The items are then the rows.
    """

    source: Source
    link: Period
    group: list[str]
    rows: str
    whole: str
    items: str
    ends: str
    view: AsOf
    condition: str | None = None
    regrouped: bool = False

    @property
    def until(self) -> str:
        """SQL for the moment before which a row must be known. An event's own rows come with it."""
        return f"_rf_at + {TICK}" if self.view.own else "_rf_until"

    def reach(self, keys: Sequence[str], moment: str, alias: str) -> str:
        """Joins to `p` the range `_rf_low` to `_rf_high` of the items known strictly before `moment`."""
        same = "".join(f"p.{key} = {alias}.{quote(name)} AND " for key, name in zip(keys, self.link.by, strict=True))
        return f"ASOF LEFT JOIN {self.ends} {alias} ON {same}{moment} > {alias}._rf_known"


def placed(database: Database, view: AsOf, place: str) -> RowTimes:
    """The times by which a view's rows are numbered."""
    if view.time is None:
        return RowTimes("NULL::TIMESTAMP", ALWAYS)
    times = row_times(database, view.source, view.time, place, begun=True)
    return RowTimes(times.time, times.time) if view.own else times


def filters(
    database: Database, view: AsOf, link: Period, keys: Sequence[str], place: str
) -> tuple[list[str], list[str]]:
    """The conditions on a link's rows: those that hold once and for all, and those that depend on the moment."""
    source, fixed, changing = view.source, list[str](), view.has_key(keys, place)
    for where in filter(None, [source.where, view.parse(link.where, f"{place}.where") if link.where else None]):
        (changing if view.changes(where) else fixed).append(view.sql(where))
    _refuse_corrected_time(database, source, view.time, place)
    if source.corrected and view.own and not link.by:
        # A correction is no new event.
        return [*fixed, f"{quote(source.spec.time or '')} IS NOT DISTINCT FROM _rf_begun"], changing
    return fixed, [*changing, *holding(database, view)]


def holding(database: Database, view: AsOf) -> list[str]:
    """The condition that a row is the version of its key that holds, if a key can have several."""
    corrected = view.source.corrected and database.spec.cutoffs
    return [f"_rf_from < {view.until} AND {view.until} <= _rf_to"] if corrected else []


def _refuse_corrected_time(database: Database, source: Source, time: str | None, place: str) -> None:
    """Rows are placed once, by the first version of the row that they look up. That is right for its own time."""
    if not (taken := looked_up_time(source, time)):
        return
    (lookup, path), other = taken, taken[0].other
    if (versions := lookup.versions) and path != ((other.spec.time or "").lower(),):
        keys, value = ", ".join(map(quote, lookup.keys.values())), ".".join(map(quote, path))
        database.refuse(
            f"SELECT concat_ws(', ', {keys}) FROM {versions} GROUP BY {keys} HAVING count(DISTINCT [{value}]) > 1",
            lambda example: rf.DataError(
                f"{place}: the time {time} is corrected in {other.name}, as for {example!r}, so these rows have no one "
                f"time. Make a list of {other.name} with time: {path[-1]}, and put the list of {source.name} in it."
            ),
        )


def timeline(
    database: Database,
    view: AsOf,
    link: Period,
    group: Sequence[str],
    place: str,
    *,
    listed: bool = False,
    reach: NewEvents | Reach | None = None,
) -> Timeline:
    """The rows of an input. Those of a list are `listed`. With a `reach`, only those within it are kept."""
    group = [column(name, view.source.columns, f"{place}.group") for name in group]
    database.check_exact(view.source, group, f"{place}.group")
    if link.window and not (database.spec.cutoffs and view.time):
        raise rf.SchemaError(f"{place}: a window needs cutoffs and a table with a time.")
    fixed, changing = filters(database, view, link, [*link.by, *group], place)
    rows = f"(FROM {view.source.sql} WHERE {' AND '.join(fixed)})" if fixed else view.source.sql
    regrouped = listed and bool(group) and bool(changing or link.window)
    condition = " AND ".join(changing) or None
    narrow = partial(reach.narrowed, database, view=view, link=link, condition=condition) if reach else None
    line = numbered_rows(database, view, link, [] if regrouped else group, rows, place, narrow)
    return dataclasses.replace(line, group=group, condition=condition, regrouped=regrouped)


def numbered_rows(
    database: Database,
    view: AsOf,
    link: Period,
    group: list[str],
    rows: str,
    place: str,
    narrow: Callable[[str], str] | None = None,
) -> Timeline:
    source, times = view.source, placed(database, view, place)
    needed = dict.fromkeys((*link.by, *group), "missing_keys")
    if link.time and database.spec.cutoffs:
        needed[link.time] = "missing_times"
    # No parent reaches a row that lacks its key or its time.
    for name, kind in () if narrow and link.by else needed.items():
        database.note(
            kind, place, f"{rows} WHERE {quote(name)} IS NULL", f"rows of {source.name} left out for no {name}"
        )

    keys = "".join(f"{quote(name)}, " for name in link.by)
    both = "".join(f"{quote(name)}, " for name in dict.fromkeys((*link.by, *group)))
    query = whole = (
        f"SELECT *, {times.time} AS _rf_time, coalesce({times.known}, {ALWAYS}) AS _rf_known FROM {rows} "
        f"WHERE {present(needed)}"
    )
    if narrow:
        reached = narrow(f"({whole})")
        database.note_lookups(source, reached)
        query = f"FROM {reached}"
    items = rows = database.numbered(query, list(dict.fromkeys((*link.by, *group))))
    if group:
        # A group is placed by its first row, which no later row can change.
        items = database.store(
            f"SELECT *, row_number() OVER (ORDER BY {keys}_rf_known, _rf_row) AS _rf_seq FROM (SELECT {both}"
            "min(_rf_time) AS _rf_time, min(_rf_known) AS _rf_known, arg_min(_rf_row, _rf_seq) AS _rf_row, "
            f"min(_rf_seq) AS _rf_first, max(_rf_seq) AS _rf_last FROM {rows} GROUP BY ALL)"
        )
    ends = ""
    if link.by:
        ends = database.store(
            f"SELECT {keys}_rf_known, max(_rf_seq) AS _rf_high, min(min(_rf_seq)) OVER (PARTITION BY {keys[:-2]}) "
            f"AS _rf_low FROM {items} GROUP BY {keys}_rf_known"
        )
    return Timeline(source, link, group, rows, f"({whole})" if narrow else rows, items, ends, view)
