"""The rows that a window or a wait looks at."""

from collections.abc import Iterator

from relflow_tools.nest.clock import ALWAYS, NEVER
from relflow_tools.nest.expressions import Expression, parse
from relflow_tools.nest.levels import Node
from relflow_tools.nest.links import Joined, are_own, check_rows, join
from relflow_tools.nest.spec import Target
from relflow_tools.nest.tables.as_of import AsOf
from relflow_tools.nest.tables.database import Database
from relflow_tools.nest.tables.row_times import looked_up_time
from relflow_tools.nest.targets.answers import given_end, periods
from relflow_tools.nest.timelines import filters, holding, numbered_rows
from relflow_tools.nest.workspace import blaming


class LaterRows:
    """The rows that a target looks at, as they stand when each split ends."""

    def __init__(self, database: Database, root: Node, target: Target, place: str) -> None:
        self.database, self.root, self.place = database, root, place
        self.joined: Joined = join(database, root, target, place, target=True)
        self.source, self.link = self.joined.source, self.joined.link
        self.keys = self.joined.keys(database, root, place)
        if target.where:
            parse(database.connection, target.where, self.source.columns, f"{place}.where")  # It has no ages.
        with blaming(place):
            if not (target.window or target.wait) and are_own(database, root, self.joined, place):
                self.link = self.link.model_copy(update={"time": None})

    def view(self, until: str) -> AsOf:
        return AsOf(self.database, self.source, self.link.time, until)

    def change(self, read: list[Expression]) -> bool:
        """Whether the rows, or what is `read` of them, can change after the rows' own time."""
        view = self.view(NEVER)
        filters(self.database, view, self.link, list(self.link.by), self.place)
        for each in read:
            view.sql(each)
        return bool(view.moments) or (self.source.corrected and self.database.spec.cutoffs is not None)

    def by_split(self, records: str, changing: bool) -> Iterator[tuple[str, AsOf]]:
        """The records of each split, with the view from its end. Rows that never change need only one view."""
        for begins, ends in periods(self.database) if changing else [(ALWAYS, NEVER)]:
            until = f"least({ends}, {given_end(self.database, self.source)})" if changing else NEVER
            some = f"(FROM {records} WHERE _rf_at >= {begins} AND _rf_at < {ends})" if changing else records
            yield some, self.view(until)

    def node(self, view: AsOf, *, filtered: bool = True) -> Node:
        """The level of the rows in `view`, once that has been asked for every value that will be read."""
        database, source, link, home = self.database, self.source, self.link, self.root.line
        fixed, changing = filters(database, view, link, list(link.by), self.place)
        conditions = [*fixed, *changing] if filtered else holding(database, view)
        rows, own = source.sql, False
        # A filter by age can only be the group's. No row that is yet to come is too old for it.
        rows = view.joined(f"(SELECT *, {NEVER} AS _rf_at, {NEVER} AS _rf_time FROM {rows})")
        rows = f"(SELECT * EXCLUDE (_rf_at, _rf_time) FROM {rows} WHERE {' AND '.join(conditions) or 'true'})"
        if link.time and (taken := looked_up_time(source, link.time)) and home.view.own:
            lookup, path = taken
            if lookup.other.identity == home.source.identity and path == ((home.link.time or "").lower(),):
                # The event's own items are no more part of what follows it than its own row is.
                rows, own = f"(SELECT * REPLACE ({lookup.hidden}._rf_row AS _rf_row) FROM {rows})", True
        if link.time and source.identity == home.source.identity and not own:
            # An event is not its own sequel, but its own row may tell of one, such as its delivery.
            key, joined_by = set(map(str.lower, home.source.spec.key)), set(map(str.lower, link.by.values()))
            own = not (key and key <= joined_by and link.time.lower() != (home.link.time or "").lower())
        line = numbered_rows(database, view, link, [], rows, self.place)
        if filtered:
            check_rows(database, self.root, self.joined, line.rows, home.source, self.place)
        return Node(self.place, line, self.keys, own)


def rows_between(database: Database, records: str, node: Node, start: str, stop: str) -> str:
    """A table of each record's range of rows that became known from `start`, and before `stop`."""
    return database.store(
        "SELECT p._rf_id, p._rf_own, coalesce(s._rf_high + 1, e._rf_low) AS _rf_low, e._rf_high "
        f"FROM (SELECT *, {start} AS _rf_start, {stop} AS _rf_stop FROM {records}) p "
        f"{node.line.reach(node.keys, 'p._rf_start', 's')} {node.line.reach(node.keys, 'p._rf_stop', 'e')}"
    )
