"""One level of a record: which rows it holds at a cutoff, and the values that it takes from them."""

from collections.abc import Callable
from dataclasses import dataclass, field

from relflow_tools.nest.expressions import Expression, quote, totalled
from relflow_tools.nest.memory import by_length
from relflow_tools.nest.tables.as_of import AsOf
from relflow_tools.nest.tables.database import Database
from relflow_tools.nest.tables.sources import present
from relflow_tools.nest.timelines import Timeline
from relflow_tools.nest.workspace import blaming

_MOMENTS = "_rf_at, _rf_until, _rf_own"
_CARRIED = f"_rf_parent, _rf_item, {_MOMENTS}"
_SPREAD = "unnest(range(_rf_low, _rf_high + 1))"
#: What the names of a candidate's values begin with, once they are columns of its record.
CANDIDATE = "_rf_candidate"
#: How much further back each round looks, for the lists that still lack rows that pass their filter.
_WIDENING = 8


@dataclass
class Node:
    """A planned level.

    Attributes:
        keys: The parent's values that it is joined by.
        own: Whether an event's row could be among its rows, and must be kept out.
        start: SQL for the moment from which its rows count, if it has a window.
        values: The SQL of each column that it selects, by that column's internal name.
        ages: The ages that its expressions use.
        aged: The values that are themselves an age.
        unknown: By a field's place, the value that says whether it is null only because it comes later.
        later: The views of its rows that answers are taken from.
        candidates: In records for pairs, the level whose `key` is the columns that name a candidate.
        cutoffs: Where rows are narrowed to those that the records reach, a table of the records' cutoffs.
    """

    place: str
    line: Timeline
    keys: list[str]
    own: bool
    start: str | None = None
    last: int | None = None
    values: dict[str, str] = field(default_factory=dict)
    ages: dict[str, int] = field(default_factory=dict)
    aged: set[str] = field(default_factory=set)
    unknown: dict[str, str] = field(default_factory=dict)
    later: list[AsOf] = field(default_factory=list)
    fields: dict[str, str] = field(default_factory=dict)
    latest: dict[str, "Node"] = field(default_factory=dict)
    lists: dict[str, "Node"] = field(default_factory=dict)
    candidates: "Node | None" = None
    key: list[str] = field(default_factory=list)
    cutoffs: str | None = None

    @classmethod
    def of(cls, database: Database, place: str, line: Timeline, keys: list[str], own: bool = False) -> "Node":
        window = line.link.window and database.clock.span(line.link.window, f"{place}.window")
        return cls(place, line, keys, own, f"_rf_at - {window}" if window else None)

    def select(self, database: Database, text: str, place: str, view: AsOf | None = None) -> str:
        """Adds an expression, and returns its value's name."""
        view = view or self.line.view
        found = view.parse(text, place, grouped=bool(self.line.group))
        ages = {name: seconds for name, seconds in view.ages.items() if name in found.columns}
        self.ages |= ages
        sql = self._sql(database, view, found)
        moments = ", ".join(f"NULL::TIMESTAMP AS {name}" for name in ("_rf_at", "_rf_until", "_rf_group_time"))
        with blaming(place):
            rows = view.joined(f"(SELECT *, {moments} FROM {self.line.rows})")
            kind = database.columns(f"SELECT {sql} AS kind FROM {rows}")["kind"]
        value = self.add(sql)
        if ages and len(ages) == len(found.columns) and kind == "DOUBLE":
            self.aged.add(value)
        return value

    def add_field(self, database: Database, name: str, text: str, place: str) -> None:
        self.fields[name] = self.select(database, text, place)
        if database.advises and database.delays_values:
            view = self.line.view
            found = view.parse(text, place, grouped=bool(self.line.group))
            now, final = (self._sql(database, view, found, final=final) for final in (False, True))
            if now != final:
                self.unknown[place] = self.add(f"{now} IS NULL AND {final} IS NOT NULL")

    def add(self, sql: str) -> str:
        if sql not in self.values.values():
            self.values[f"_rf_value{len(self.values)}"] = sql
        return next(name for name, each in self.values.items() if each == sql)

    def _sql(self, database: Database, view: AsOf, found: Expression, *, final: bool = False) -> str:
        """In a group, an aggregate sees each row's age. Anything else sees the group's, and gives its last value."""
        if not self.line.group:
            return view.sql(found, final=final)
        if not found.aggregates:
            return f"arg_max({view.sql(found, '_rf_group_time', final=final)}, _rf_seq)"
        if database.edition == 1:
            return view.sql(found, "_rf_group_time")
        # An entity with no row in its window is still there. A list's rows were chosen by the window already.
        recent = self.start and not self.line.regrouped and f"_rf_known >= {self.start}"
        return totalled(database.connection, view.sql(found, final=final), recent or None)

    def tables_below(self) -> set[str]:
        """The tables that its lists and latest values are taken from."""
        children = [*self.latest.values(), *self.lists.values()]
        lines = {name for c in children for name in (c.line.rows, c.line.items, c.line.ends, *c.line.view.tables)}
        return lines.union(*(child.tables_below() for child in children))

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
        joined = f"({chosen}) p JOIN {line.items} i ON i._rf_seq = p._rf_item"
        if line.group:
            ranges = (
                f"(SELECT p.*, _rf_time AS _rf_group_time, _rf_first AS _rf_low, _rf_last AS _rf_high FROM {joined})"
            )
            return self._ordered(database, self._in_parts(database, ranges, self._grouped))
        rows = self._visible(f"(SELECT p.*, i.* FROM {joined})", recent=True)
        return self._ordered(database, f"(SELECT {_CARRIED}{self._selected} FROM {rows})")

    def store_ranges(self, database: Database, ranges: str) -> str:
        """`store`, for every item of a table that `store_reach` gave."""
        if self.line.regrouped:
            return self._ordered(database, self._in_parts(database, ranges, self._regrouped))
        return self.store(database, f"SELECT * EXCLUDE (_rf_low, _rf_high), {_SPREAD} AS _rf_item FROM {ranges}")

    def _ordered(self, database: Database, items: str) -> str:
        kept = self._kept if self.own else ""
        ordered = f"FROM {items} {kept} ORDER BY _rf_parent, _rf_item"
        table = database.store(f"SELECT *, row_number() OVER () AS _rf_id FROM ({ordered})")
        database.drop(*[items] if self.line.group else [])
        return table

    @property
    def _selected(self) -> str:
        return "".join(f", {sql} AS {name}" for name, sql in self.values.items())

    @property
    def _kept(self) -> str:
        rank = "row_number() OVER (PARTITION BY _rf_parent ORDER BY _rf_item DESC)"
        return f"QUALIFY {rank} <= {self.last}" if self.last else ""

    def _visible(self, rows: str, *, recent: bool = False) -> str:
        """Those of `rows` that belong here at their parent's cutoff. If `recent`, they must lie in any window too."""
        line = self.line
        conditions = [
            f"_rf_known < {line.until}" if line.group else None,
            f"_rf_known >= {self.start}" if recent and self.start else None,
            "_rf_row != _rf_own" if self.own else None,
            line.condition,
        ]
        for view in (line.view, *self.later):
            rows = view.joined(rows)
        return f"(FROM {rows} WHERE {' AND '.join(filter(None, conditions)) or 'true'})"

    def _in_parts(self, database: Database, ranges: str, query: Callable[[str], str]) -> str:
        """A table of the `query` of the rows in all the `ranges`, each beside its range."""

        def part(some: str, covered: str) -> str:
            spread = f"SELECT * EXCLUDE (_rf_low, _rf_high), {_SPREAD} AS _rf_member FROM {some}"
            return query(f"({spread}) JOIN (FROM {self.line.rows} WHERE {covered}) ON _rf_seq = _rf_member")

        return database.in_parts(ranges, by_length(database.memory.rows(len(self.values))), part)

    def _grouped(self, rows: str) -> str:
        visible = self._visible(rows, recent=bool(self.key))
        if self.line.condition or (self.key and self.start):
            # The row that began the group may not be among these.
            began = "min(_rf_time) OVER (PARTITION BY _rf_parent, _rf_item)"
            visible = f"(SELECT * REPLACE ({began} AS _rf_group_time) FROM {visible})"
        return f"SELECT {_CARRIED}{self._selected} FROM {visible} GROUP BY {_CARRIED}"

    def _regrouped(self, rows: str) -> str:
        group = f"PARTITION BY _rf_parent, {', '.join(map(quote, self.line.group))}"
        members = (
            "SELECT *, min(_rf_seq) OVER w AS _rf_item, min(_rf_time) OVER w AS _rf_group_time "
            f"FROM {self._visible(rows)} WHERE {present(self.line.group)} WINDOW w AS ({group})"
        )
        return f"FROM (SELECT {_CARRIED}{self._selected} FROM ({members}) GROUP BY {_CARRIED}) {self._kept}"

    def ranges(self, parents: str) -> str:
        """The query for the range of items of each parent. It has one more where the event's own row may have to go."""
        line, lows, earlier = self.line, ["e._rf_low"], ""
        if self.last and not (line.condition or line.regrouped):
            lows.append(f"e._rf_high + 1 - {self.last + self.own}")
        if self.start:
            lows.append("s._rf_high + 1")
            earlier = line.reach(self.keys, self.start, "s")
        return (
            f"SELECT p._rf_id AS _rf_parent, {_MOMENTS}, greatest({', '.join(lows)}) AS _rf_low, e._rf_high "
            f"FROM {parents} p {line.reach(self.keys, line.until, 'e')} {earlier}"
        )

    def store_reach(self, database: Database, parents: str) -> str:
        """A table of the ranges that hold the items of `parents`, and few others."""
        ranges = database.store(self.ranges(parents))
        if not self.line.condition or self.line.regrouped:
            return ranges

        def passing(rows: str) -> str:
            kept = f"FROM (SELECT _rf_parent, _rf_seq AS _rf_item, {_MOMENTS} FROM {self._visible(rows)}) {self._kept}"
            return f"SELECT * EXCLUDE (_rf_item), _rf_item AS _rf_low, _rf_item AS _rf_high FROM ({kept})"

        found, width = [], 2 * (self.last or 0)
        # Most lists find their last rows close by, so the rest of a long history is read only where they do not.
        while width and database.advises and database.value(f"SELECT max(_rf_high - _rf_low) >= {width} FROM {ranges}"):
            near = f"(SELECT * REPLACE (greatest(_rf_low, _rf_high + 1 - {width}) AS _rf_low) FROM {ranges})"
            some = self._in_parts(database, near, passing)
            full = f"(SELECT _rf_parent FROM {some} GROUP BY ALL HAVING count(*) = {self.last})"
            found.append(database.store(f"FROM {some} SEMI JOIN {full} USING (_rf_parent)"))
            rest = database.store(f"FROM {ranges} ANTI JOIN {full} USING (_rf_parent)")
            database.drop(some, ranges)
            ranges, width = rest, width * _WIDENING
        found.append(self._in_parts(database, ranges, passing))
        reach = database.store(" UNION ALL ".join(f"FROM {each}" for each in found))
        database.drop(ranges, *found)
        return reach
