"""One level of a record: which rows it holds at a cutoff, and the values that it takes from them."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import relflow as rf
from relflow_tools.nesting.expressions import parse, quote
from relflow_tools.nesting.parts import by_length
from relflow_tools.nesting.sources import Source, present
from relflow_tools.nesting.spec import Level, Link
from relflow_tools.nesting.tables import Database
from relflow_tools.nesting.timelines import Timeline, timeline
from relflow_tools.nesting.workspace import blaming

_CARRIED = "p._rf_parent, p._rf_item, p._rf_at, p._rf_until, p._rf_own"
#: What the names of a candidate's values begin with, once they are columns of its record.
CANDIDATE = "_rf_candidate"


@dataclass
class Node:
    """A planned level. `values` is the SQL of each column that it selects, by that column's internal name.

    `keys` are the parent's values that it is joined by, and `own` says whether an event's row could be among its rows.
    Records for pairs have `candidates`, whose `key` is the columns that name one. `ages` are those that its expressions
    use, and `aged` the values that are themselves an age.
    """

    place: str
    line: Timeline
    keys: list[str]
    own: bool
    last: int | None = None
    values: dict[str, str] = field(default_factory=dict)
    ages: dict[str, int] = field(default_factory=dict)
    aged: set[str] = field(default_factory=set)
    fields: dict[str, str] = field(default_factory=dict)
    latest: dict[str, "Node"] = field(default_factory=dict)
    lists: dict[str, "Node"] = field(default_factory=dict)
    candidates: "Node | None" = None
    key: list[str] = field(default_factory=list)

    def select(self, database: Database, text: str, place: str) -> str:
        """Adds an expression. In a group, one without an aggregate gives its last known value."""
        columns, grouped = self.line.source.columns, bool(self.line.group)
        units = database.clock.ages if database.spec.cutoffs and self.line.link.time else {}
        aged = units.keys() - set(map(str.lower, columns))
        found = parse(database.connection, text, [*columns, *sorted(aged)], place, grouped=grouped)
        self.ages |= {name: units[name] for name in found.columns & aged}
        sql = f"arg_max({found.sql}, _rf_seq)" if grouped and not found.aggregates else found.sql
        ages = "".join(f", 0.0::DOUBLE AS {name}" for name in aged)
        with blaming(place):
            kind = database.columns(f"SELECT {sql} AS kind FROM (SELECT *{ages} FROM {self.line.rows})")["kind"]
        if sql not in self.values.values():
            self.values[f"_rf_value{len(self.values)}"] = sql
        value = next(name for name, each in self.values.items() if each == sql)
        if found.columns and found.columns <= aged and kind == "DOUBLE":
            self.aged.add(value)
        return value

    def tables_below(self) -> set[str]:
        """The tables that its lists and latest values are taken from."""
        children = [*self.latest.values(), *self.lists.values()]
        return {name for c in children for name in (c.line.rows, c.line.items, c.line.ends, *c.tables_below())}

    def age_fields(self) -> list[str]:
        """The fields here and below that hold an age, named as `orders/days_ago`."""
        aged = self.aged | {CANDIDATE + value for value in (self.candidates.aged if self.candidates else ())}
        return [
            *(name for name, value in self.fields.items() if value in aged),
            *(name for name, child in self.latest.items() if child.age_fields()),
            *(f"{name}/{inner}" for name, child in self.lists.items() for inner in child.age_fields()),
        ]

    def store(self, database: Database, chosen: str) -> str:
        """A table of the values of the `chosen` items, each from the rows known at its cutoff, in order of `_rf_id`."""
        line = self.line
        ages = "".join(
            f", (epoch_us(p._rf_at) - epoch_us(i._rf_time)) / {seconds}e6 AS {name}"
            for name, seconds in self.ages.items()
        )
        joined = f"({chosen}) p JOIN {line.items} i ON i._rf_seq = p._rf_item"
        if line.group:
            ranges = f"(SELECT p.*{ages}, i._rf_first AS _rf_low, i._rf_last AS _rf_high FROM {joined})"
            query = database.in_parts(ranges, by_length(database.memory.rows(len(self.values))), self._grouped)
        else:
            rows = f"SELECT p.*, i.*{ages} FROM {joined}" + (" WHERE i._rf_row != p._rf_own" if self.own else "")
            query = f"(SELECT {_CARRIED}{self._selected} FROM ({rows}) p)"
        kept = f"QUALIFY row_number() OVER (PARTITION BY _rf_parent ORDER BY _rf_item DESC) <= {self.last}"
        ordered = f"FROM {query} {kept if self.own and self.last else ''} ORDER BY _rf_parent, _rf_item"
        table = database.store(f"SELECT *, row_number() OVER () AS _rf_id FROM ({ordered})")
        database.drop(*[query] if line.group else [])
        return table

    def store_ranges(self, database: Database, ranges: str) -> str:
        """`store`, for every item of a table of `ranges`."""
        spread = "unnest(range(_rf_low, _rf_high + 1)) AS _rf_item"
        return self.store(database, f"SELECT * EXCLUDE (_rf_low, _rf_high), {spread} FROM {ranges}")

    @property
    def _selected(self) -> str:
        return "".join(f", {sql} AS {name}" for name, sql in self.values.items())

    def _grouped(self, ranges: str, covered: str) -> str:
        spread = f"SELECT *, unnest(range(_rf_low, _rf_high + 1)) AS _rf_member FROM {ranges}"
        rows = f"({spread}) JOIN (FROM {self.line.rows} WHERE {covered}) ON _rf_seq = _rf_member"
        return f"SELECT {_CARRIED}{self._selected} FROM (FROM {rows} WHERE _rf_known < _rf_until) p GROUP BY {_CARRIED}"

    def ranges(self, parents: str) -> str:
        """The query for the range of items of each parent. It has one more where the event's own row may have to go."""
        low = f"greatest(e._rf_low, e._rf_high + 1 - {self.last + self.own})" if self.last else "e._rf_low"
        return (
            f"SELECT p._rf_id AS _rf_parent, p._rf_at, p._rf_until, p._rf_own, {low} AS _rf_low, e._rf_high "
            f"FROM {parents} p {self.line.reach(self.keys, 'p._rf_until', 'e')}"
        )


def attach(
    database: Database, parent: Node, link: Link, group: list[str], root: Source, place: str, *, paired: bool = False
) -> Node:
    """Works out which rows `link` means, and reports those that belong nowhere.

    Without `by`, they are the entity's. If `paired`, they must also be the candidate's.
    """
    above, cutoffs = parent.line, database.spec.cutoffs
    source = database.source(link.table, f"{place}.table") if link.table else above.source
    time, where, by = link.time or source.spec.time, link.where, link.by
    if above.group and not link.table and not by:
        by = {name: name for name in (*above.link.by, *above.group)}
        time = link.time or above.link.time
        given = [each for each in (above.link.where, where) if each]
        checked = [parse(database.connection, each, source.columns, f"{place}.where").sql for each in given]
        where = " AND ".join(checked) or None
    by = by or {name: name for name in above.group or above.source.spec.key}
    if not by:
        raise rf.SchemaError(f"{place}: give by:, the column that joins {source.name} to {above.source.name}.")
    by, offered = _join(database, parent, source, by, paired and not link.by, f"{place}.by")
    own = bool(cutoffs and cutoffs.each) and source.identity == root.identity
    early = own and (source is not root or time != (database.spec.records.time or root.spec.time))
    if early and group:
        raise rf.SchemaError(f"{place}: a group of the events' file must use the events' table and time. Remove group.")
    with blaming(place):
        line = timeline(database, source, Link(by=by | offered, time=time, where=where), group, place)
        if by and source is not above.source:
            database.orphans(line.rows, source, above.source, by, place)
        if by and not (above.group or above.source.spec.key or (cutoffs and cutoffs.each and above.source is root)):
            names = list(by.values())
            rank = f"row_number() OVER (PARTITION BY {', '.join(map(quote, names))})"
            message = (
                f"rows of {above.source.name} that repeat a {', '.join(names)}, and so share rows of {source.name}"
            )
            repeats = f"(FROM {above.rows} WHERE {present(names)} QUALIFY {rank} > 1) a"
            database.note("duplicate_keys", place, repeats, message, names)
        if cutoffs and not time:
            database.note(
                "untimed_rows",
                place,
                line.rows,
                f"rows of {source.name} that have no time, and so are taken as always known",
            )
    keys = [parent.select(database, quote(name), place) for name in by.values()]
    if parent.candidates:
        keys += [CANDIDATE + parent.candidates.select(database, quote(name), place) for name in offered.values()]
    return Node(place, line, keys, early)


def _join(
    database: Database, parent: Node, source: Source, by: dict[str, str], paired: bool, place: str
) -> tuple[dict[str, str], dict[str, str]]:
    """The columns of `source` that must equal the parent's, and those that must equal its candidate's key."""
    offered = {}
    if other := parent.candidates:
        key = {name.lower() for name in other.key}
        named = {left: right for left, right in by.items() if right.lower() in key}
        by = {left: right for left, right in by.items() if left not in named}
        offered = database.keys(
            source, other.line.source, {name: name for name in other.key} if paired else named, place
        )
    return database.keys(source, parent.line.source, by, place), offered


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
        node.fields[name] = node.select(database, text, f"{node.place}.fields.{name}")
    for name, latest in level.latest.items():
        place = f"{node.place}.latest.{name}"
        source = database.source(latest.table, place) if latest.table else node.line.source
        given = [latest.value, *filter(None, [latest.where])]
        value, *where = (parse(database.connection, each, source.columns, place).sql for each in given)
        known = latest.model_copy(update={"where": " AND ".join([f"{value} IS NOT NULL", *where])})
        child = node.latest[name] = attach(database, node, known, [], root, place)
        child.last, child.fields[name] = 1, child.select(database, latest.value, place)
    for name, inner in level.lists.items():
        place = f"{node.place}.lists.{name}"
        distinct([*inner.fields, *inner.latest, *inner.lists], place)
        child = node.lists[name] = attach(database, node, inner, inner.group, root, place)
        child.last = inner.last
        plan(database, child, inner, root)
