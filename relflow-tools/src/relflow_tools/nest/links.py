"""Works out which rows each list, latest value and target means, and plans the levels under a record."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

import relflow as rf
from relflow_tools.nest.expressions import quote
from relflow_tools.nest.levels import CANDIDATE, Node
from relflow_tools.nest.narrowing import Reach
from relflow_tools.nest.spec import Level, Period
from relflow_tools.nest.tables.as_of import MIN_TIES, AsOf
from relflow_tools.nest.tables.corrections import may_repeat
from relflow_tools.nest.tables.database import Database
from relflow_tools.nest.tables.row_times import holds_times, looked_up_time, row_times
from relflow_tools.nest.tables.sources import Column, Source, matching, present
from relflow_tools.nest.timelines import timeline
from relflow_tools.nest.workspace import blaming


@dataclass(frozen=True)
class Joined:
    """The rows of `source` whose columns equal the parent's, as `by` pairs them, and the candidate's in `offered`.

    `link` has both, and what it leaves to its parent filled in.
    """

    source: Source
    link: Period
    by: dict[str, str]
    offered: dict[str, str]

    def keys(self, database: Database, parent: Node, place: str) -> list[str]:
        """Adds to the parent the values that these rows are joined by."""
        keys = [parent.select(database, quote(name), place) for name in self.by.values()]
        if other := parent.candidates:
            keys += [CANDIDATE + other.select(database, quote(name), place) for name in self.offered.values()]
        return keys


def join(database: Database, parent: Node, link: Period, place: str, *, target: bool = False) -> Joined:
    """Without `by`, the rows are the entity's. Those of a `target` must then be the candidate's too."""
    above = parent.line
    source = database.source(link.table, f"{place}.table") if link.table else above.source
    time, where, by, window = link.time or source.spec.time, link.where, link.by, link.window
    if above.group and not link.table and not by:
        by = {name: name for name in (*above.link.by, *above.group)}
        time, window = link.time or above.link.time, window if target else window or above.link.window
        view, given = AsOf(database, source, time), filter(None, (above.link.where, where))
        where = " AND ".join(view.parse(each, f"{place}.where").sql for each in given) or None
    by = by or {name: name for name in above.group or above.source.spec.key}
    if not by:
        raise rf.SchemaError(f"{place}: give by:, the column that joins {source.name} to {above.source.name}.")
    offered = {}
    if other := parent.candidates:
        key = {name.lower() for name in other.key}
        named = {left: right for left, right in by.items() if right.lower() in key}
        by = {left: right for left, right in by.items() if left not in named}
        named = {name: name for name in other.key} if target and not link.by else named
        offered = database.keys(source, other.line.source, named, f"{place}.by")
    by = database.keys(source, above.source, by, f"{place}.by")
    return Joined(source, Period(by=by | offered, time=time, where=where, window=window), by, offered)


def are_own(database: Database, parent: Node, joined: Joined, place: str) -> bool:
    """Whether the rows are part of the event, as an order's items are: they join it, and all have its very time."""
    above, source, time = parent.line, joined.source, joined.link.time
    if not (above.view.own and time and source is not above.source):
        return False
    taken, key = looked_up_time(source, time), {name.lower() for name in above.source.spec.key}
    if taken and taken[0].keys.keys() <= joined.by.keys():
        least = 1
    elif key and key <= {name.lower() for name in joined.by.values()}:
        least = MIN_TIES
    else:
        return False
    times = row_times(database, source, time, place, begun=True)
    rows = f"(SELECT *, {times.time} AS _rf_time FROM {source.sql}) a JOIN {above.whole} b ON {matching(joined.by)}"
    query = f"SELECT bool_and(a._rf_time = b._rf_time) AND count(*) >= {least} FROM {rows}"
    return database.fact(f"{place} is part of the event", query)


def attach(
    database: Database, parent: Node, link: Period, group: list[str], last: int | None, root: Source, place: str
) -> Node:
    """The level of a list or a latest value."""
    joined, cutoffs = join(database, parent, link, place), database.spec.cutoffs
    source, time = joined.source, joined.link.time
    with blaming(place):
        own = are_own(database, parent, joined, place)
        early = bool(cutoffs and cutoffs.each) and source.identity == root.identity and not own
        early &= source is not root or time != (database.spec.records.time or root.spec.time)
        if early and group:
            raise rf.SchemaError(
                f"{place}: a group of the events' file must use the events' table and time. Remove group."
            )
        view = AsOf(database, source, time, own=own)
        # `last` counts groups, and a group needs all its rows.
        above, rows_kept = parent.line, None if group else last
        reach = Reach(parent.cutoffs, above.rows, above.view, rows_kept, place) if parent.cutoffs else None
        line = timeline(database, view, joined.link, group, place, listed=True, reach=reach)
        check_rows(database, parent, joined, line.rows, root, place)
        if database.delays_values and not time:
            _refuse_untimed_history(database, parent, joined, place)
    node = Node.of(database, place, line, joined.keys(database, parent, place), early)
    node.last, node.cutoffs = last, parent.cutoffs
    return node


def check_rows(database: Database, parent: Node, joined: Joined, rows: str, root: Source, place: str) -> None:
    """Counts the rows that belong to no parent, or to several."""
    above, source, by, cutoffs = parent.line, joined.source, joined.by, database.spec.cutoffs
    if by and source is not above.source and not parent.cutoffs:
        database.orphans(rows, source, above.source, by, place)
    if by and not (above.group or above.source.spec.key or (cutoffs and cutoffs.each and above.source is root)):
        names = list(by.values())
        rank = f"row_number() OVER (PARTITION BY {', '.join(map(quote, names))})"
        message = f"rows of {above.source.name} that repeat a {', '.join(names)}, and so share rows of {source.name}"
        repeats = f"(FROM {above.rows} WHERE {present(names)} QUALIFY {rank} > 1) a"
        database.note("duplicate_keys", place, repeats, message, names)


def _refuse_untimed_history(database: Database, parent: Node, joined: Joined, place: str) -> None:
    """Rows without a time are taken to come with their parent. An entity's come one by one, and need times."""
    source, above, cutoffs = joined.source, parent.line, database.spec.cutoffs
    if not database.advises or cutoffs is None:
        return
    planned = set(map(str.lower, source.spec.planned))
    named = {time.lower() for table, time in database.spec.times() if table == source.name}
    # Columns that the spec never mentions are not stored, so text among them cannot be looked at.
    times = [
        each.name
        for name, each in source.scope.items()
        if isinstance(each, Column) and name not in planned and (each.kind != "VARCHAR" or name in named)
        if holds_times(database, source, each)
    ]

    def repeats(table: Source, rows: str, names: Collection[str]) -> bool:
        query = f"SELECT 1 FROM {rows} GROUP BY {', '.join(map(quote, names))} HAVING count(DISTINCT _rf_row) > 1"
        return not names or (may_repeat(database, table.having(names), names) and database.may_have(query))

    entity = parent.place == "records" and not cutoffs.each
    same_row = source.identity == above.source.identity and not repeats(source, source.sql, joined.by)
    shared = (
        bool(times)
        and repeats(above.source, above.whole, joined.by.values())
        and repeats(source, source.sql, joined.link.by)
    )
    if times and not same_row and (entity or shared):
        raise rf.SchemaError(
            f"{place}: {source.name} has no time:, so rows from after the cutoff would be seen. Give tables."
            f"{source.name} the time: at which each row came to be, such as {times[0]}. If all its rows and their "
            f"times were known from the start, write planned: [{', '.join(times)}] there."
        )
    if entity or not above.link.time:
        message = f"rows of {source.name} that have no time, and so are taken as always known"
        database.note("untimed_rows", place, source.sql, message)


def distinct(names: Iterable[str], place: str) -> None:
    seen = set()
    for name in names:
        if name in seen:
            raise rf.SchemaError(f"{place}: two columns would be called {name}. Rename one.")
        seen.add(name)
    if len({name.lower() for name in seen}) < len(seen):
        twins = sorted(name for name in seen if sum(name.lower() == each.lower() for each in seen) > 1)
        raise rf.SchemaError(f"{place}: the columns {' and '.join(twins)} differ only in letter case. Rename one.")
    if not seen:
        raise rf.SchemaError(f"{place}: it holds nothing. List its columns under fields:.")


def plan(database: Database, node: Node, level: Level, root: Source) -> None:
    """Fills in `node`, and all that lies under it."""
    for name, text in level.fields.items():
        node.add_field(database, name, text, f"{node.place}.fields.{name}")
    for name, latest in level.latest.items():
        place, link = f"{node.place}.latest.{name}", latest
        if database.edition == 1:
            # It passed over rows whose value was null.
            view = AsOf(database, database.source(latest.table, place) if latest.table else node.line.source, None)
            value, *where = (view.parse(each, place).sql for each in (latest.value, latest.where) if each)
            link = latest.model_copy(update={"where": " AND ".join([f"{value} IS NOT NULL", *where])})
        child = node.latest[name] = attach(database, node, link, [], 1, root, place)
        child.add_field(database, name, latest.value, place)
    for name, inner in level.lists.items():
        place = f"{node.place}.lists.{name}"
        distinct([*inner.fields, *inner.latest, *inner.lists], place)
        child = node.lists[name] = attach(database, node, inner, inner.group, inner.last, root, place)
        plan(database, child, inner, root)
