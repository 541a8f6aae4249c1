"""The one rule of `nest`: a value is null until it is known.

Tables are stored as they were in the end. `AsOf` writes SQL that winds a row back to an earlier moment: a time that has
not come is null, so is a looked-up row that is not there yet, and whatever is derived from them is worked out again.
So `delivered IS NULL` means that an order was still on its way, whether or not it arrived later.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial

import relflow as rf
from relflow_tools.nest.clock import ALWAYS, NEVER, TICK
from relflow_tools.nest.expressions import Expression, Path, parse, quote, substituted
from relflow_tools.nest.tables.row_times import holds_times, known_after
from relflow_tools.nest.tables.sources import Column, Lookup, Scope, Source
from relflow_tools.nest.workspace import Workspace

#: If this many rows or more all have the time of their event, they took it from the event. Fewer may tie by chance.
MIN_TIES = 20


@dataclass(frozen=True)
class _Row:
    """How SQL reaches a row: the one at hand, or the one at the end of some `lookups`, which is `there` or not."""

    source: Source
    lookups: tuple[Lookup, ...] = ()
    values: str = ""
    hidden: str = ""
    there: str = "true"
    #: Whether it may be a later version than the one that is stored.
    replaced: bool = False

    def __getitem__(self, stored: str) -> str:
        struct = self.hidden if stored.startswith("_rf_") else self.values
        return f"({struct}).{quote(stored)}" if struct else quote(stored)


class AsOf:
    """The rows of `source`, which the column `time` places, as they stood just before `until`.

    Attributes:
        until: SQL for that moment.
        moments: SQL for when each value that was read so far became known, or null if it had not.
        tables: The stored tables that `joined` reads.
        ages: The names that stand for a row's age, and the seconds in one of each.
    """

    def __init__(
        self, workspace: Workspace, source: Source, time: str | None, until: str = "_rf_until", *, own: bool = False
    ) -> None:
        """`own` rows are the event itself, or part of it."""
        self.workspace, self.source, self.time, self.until, self.own = workspace, source, time, until, own
        self.moments: dict[str, None] = {}
        self.tables: set[str] = set()
        self._joins: dict[str, str] = {}
        self._versions: dict[str, str] = {}
        self._row = _Row(source)
        #: What is known whenever the row is, by the lookups that lead to it.
        self._settled: set[tuple[tuple[Lookup, ...], Column | Lookup]] = set()
        if time and workspace.delays_values and time.lower() in source.scope:
            self._settle(self._row, source.scope, (time.lower(),))

    @property
    def ages(self) -> dict[str, int]:
        units = self.workspace.clock.ages if self.workspace.spec.cutoffs and self.time else {}
        return {name: seconds for name, seconds in units.items() if name not in self.source.scope}

    def parse(self, text: str, place: str, *, grouped: bool = False) -> Expression:
        return parse(self.workspace.connection, text, [*self.source.columns, *self.ages], place, grouped=grouped)

    def sql(self, expression: Expression, aged_from: str = "_rf_time", *, final: bool = False) -> str:
        """The expression's value at that moment, or if `final` in the end. Ages run from `aged_from` to `_rf_at`."""

        def instead(path: Path) -> str | None:
            if seconds := self.ages.get(path[0]):
                return f"((epoch_us(_rf_at) - epoch_us({aged_from})) / {seconds}e6)"
            return None if final else self._value(self._row, self.source.scope, path)

        return substituted(self.workspace.connection, expression, instead) or expression.sql

    def changes(self, expression: Expression) -> bool:
        return self.sql(expression) != expression.sql

    def has_key(self, names: Iterable[str], place: str) -> list[str]:
        """The conditions that a row's key is known. Rows are sorted by their keys once, so none may change."""
        conditions = []
        for name in names:
            if value := self._value(self._row, self.source.scope, (name.lower(),)):
                self._refuse_changing(self.source, self.source.scope, name, place)
                conditions.append(f"{value} = {quote(name)}")
        return conditions

    def follow_corrections(self, until: str | None = None) -> None:
        """From here on, values come from the latest row that has corrected the one at hand, by `until` if given."""
        version = self._version(self.source.sql, {"_rf_row": "_rf_row"}, "_rf_from", until or self.until)
        self._row = _Row(self.source, values=version, hidden=version, replaced=True)
        self.moments[f"greatest(({version})._rf_from, _rf_at)"] = None

    def joined(self, rows: str) -> str:
        """`rows`, beside the versions of what they look up."""
        return rows + "".join(self._joins.values())

    def _settle(self, row: _Row, scope: Scope, path: Path) -> None:
        """A row's time delays nothing in it. Nor does the one time that it was made from."""
        found = scope[path[0]]
        self._settled.add((row.lookups, found))
        if isinstance(found, Lookup):
            if path[1:2] and path[1] in found.other.scope:
                self._settle(_Row(found.other, (*row.lookups, found)), found.other.scope, path[1:])
        elif found.expression:
            times = [each for each in found.expression.paths if self._is_time(row.source, found.scope, each)]
            if len(times) == 1:
                self._settle(row, found.scope, times[0])

    def _is_time(self, source: Source, scope: Scope, path: Path) -> bool:
        found = scope.get(path[0])
        if isinstance(found, Lookup):
            return len(path) > 1 and self._is_time(found.other, found.other.scope, path[1:])
        return found is not None and holds_times(self.workspace, source, found)

    def _value(self, row: _Row, scope: Scope, path: Path) -> str | None:
        """SQL for a value as it stood. None if it has always been what is stored."""
        if not self.workspace.delays_values or (found := scope.get(path[0])) is None:
            return None
        if isinstance(found, Lookup):
            return self._looked_up(row, found, path[1:])
        value = None
        if (row.lookups, found) not in self._settled:
            value = found.expression and self._derived(row, found.scope, found.expression)
            if self._happens(row, found) and not self._restates_event(row, found.name, row[found.stored]):
                value = value or row[found.stored]
                known = known_after(self.workspace, row.source, found, value)
                self.moments[f"CASE WHEN {row.there} AND {known} < {self.until} THEN {known} END"] = None
                value = f"(CASE WHEN {known} < {self.until} THEN {value} END)"
        value = value or (row[found.stored] if row.replaced else None)
        return value and _member(value, path[1:])

    def _derived(self, row: _Row, scope: Scope, expression: Expression, *, always: bool = False) -> str | None:
        changed = {path: self._value(row, scope, path) for path in sorted(expression.paths)}
        if not (always or any(changed.values())):
            return None
        return substituted(
            self.workspace.connection, expression, lambda path: changed[path] or _stored(row, scope, path)
        )

    def _happens(self, row: _Row, found: Column) -> bool:
        """Whether a column is the time of something that may yet happen. A time made of other times tells no more."""
        if found.name.lower() in map(str.lower, row.source.spec.planned):
            return False
        made_of = found.expression.paths if found.expression else None
        return holds_times(self.workspace, row.source, found) and (
            made_of is None or not all(self._is_time(row.source, found.scope, path) for path in made_of)
        )

    def _restates_event(self, row: _Row, name: str, value: str) -> bool:
        """Whether a time is only the event's own, or its day or hour, in every row."""
        if not (self.own and self.time) or row.replaced or self.workspace.clock.plain:
            return False
        time, other = f"{quote(self.time)}::TIMESTAMP", f"try_cast({value} AS TIMESTAMP)"
        same = f"coalesce({other} IN ({time}, date_trunc('hour', {time}), date_trunc('day', {time})), false)"
        label = ".".join([self.source.name, *(each.other.name for each in row.lookups), name])
        query = f"SELECT bool_and({same}) AND count(*) >= {MIN_TIES} FROM {self.source.sql} WHERE {time} IS NOT NULL"
        return self.workspace.fact(f"{label} restates {self.time}", query)

    def _looked_up(self, row: _Row, lookup: Lookup, path: Path) -> str | None:
        other, lookups = lookup.other, (*row.lookups, lookup)
        inner = _Row(other, lookups, row[lookup.stored], row[lookup.hidden], replaced=row.replaced)
        time = other.spec.time and other.scope[other.spec.time.lower()]
        if time and self._restates_event(inner, other.spec.time or "", inner[time.stored]):
            self._settled.add((row.lookups, lookup))
            self._settle(inner, other.scope, (time.stored.lower(),))
        settled = (row.lookups, lookup) in self._settled
        keys = {name: _stored(row, lookup.scope, (name.lower(),)) for name in lookup.keys}
        conditions = []
        for name, stored in keys.items():
            if not settled and (value := self._value(row, lookup.scope, (name.lower(),))) and value != stored:
                self._refuse_changing(row.source, lookup.scope, name, f"tables.{row.source.name}.lookup.{other.name}")
                conditions.append(f"{value} = {stored}")
        if lookup.versions:
            # The first version is known with a row that has its time from it.
            until = f"greatest({self.until}, {inner['_rf_since']} + {TICK})" if settled else self.until
            pairs = {stored: quote(lookup.keys[name]) for name, stored in keys.items()}
            version = self._version(lookup.versions, pairs, "_rf_since", until)
            inner = _Row(other, lookups, version, version, replaced=True)
            conditions += [f"{until} <= {inner['_rf_to']}"] if other.corrected else []
        if time and not settled:
            conditions.append(f"{inner['_rf_since']} < {self.until}")
        there = " AND ".join([row.there, *conditions])
        inner = _Row(other, lookups, inner.values, inner.hidden, there, inner.replaced)
        if time and (lookup.versions or not settled):
            self.moments[f"CASE WHEN {there} THEN {inner['_rf_since']} END"] = None
        if other.where:
            conditions.append(self._derived(inner, other.scope, other.where, always=True) or other.where.sql)
        value = self._value(inner, other.scope, path) if path else self._whole(inner)
        if not conditions:
            return value
        value = value or (_stored(inner, other.scope, path) if path else inner.values)
        return f"(CASE WHEN {' AND '.join(conditions)} THEN {value} END)"

    def _whole(self, row: _Row) -> str | None:
        values = {name: self._value(row, row.source.scope, (name.lower(),)) for name in row.source.columns}
        members = ", ".join(f"{quote(name)} := {value or row[name]}" for name, value in values.items())
        return f"struct_pack({members})" if any(values.values()) else None

    def _version(self, table: str, keys: dict[str, str], since: str, until: str) -> str:
        """Joins the latest row of `table` before `until` whose columns equal the SQL in `keys`, as a struct."""
        same = repr((table, keys, until))
        if same not in self._joins:
            name = self.workspace.unique_name("version")
            picked = "".join(f", {right} AS {name}_key{number}" for number, right in enumerate(keys.values()))
            equal = "".join(f"{left} = {name}_key{number} AND " for number, left in enumerate(keys))
            # DuckDB wants a column on each side of the inequality, and `until` may be a constant.
            until = f"(CASE WHEN {next(iter(keys))} IS NOT NULL THEN {until} END)"
            self._joins[same] = (
                f" ASOF LEFT JOIN (SELECT _rf_whole AS {name}, {since} AS {name}_since{picked} FROM {table} _rf_whole) "
                f"ON {equal}{until} > {name}_since"
            )
            self._versions[same] = name
            self.tables.add(table)
        return self._versions[same]

    def _refuse_changing(self, source: Source, scope: Scope, name: str, place: str) -> None:
        """Refuses a key that differs from the stored one before anything is known, or once corrections have come."""
        for until, change, remedy in (
            (ALWAYS, "from", "Use it in a where:, or in the FILTER of an aggregate"),
            (NEVER, "to", "Make a list of the table in which it is corrected, and put these rows in a list under that"),
        ):
            view = AsOf(self.workspace, source, self.time if source is self.source else None, until)
            then, stored = view._value(view._row, scope, (name.lower(),)), _stored(view._row, scope, (name.lower(),))
            if then and (until == ALWAYS or view.tables):
                self.workspace.refuse(
                    f"SELECT {then}::VARCHAR FROM {view.joined(source.sql)} "
                    f"WHERE {then} IS NOT NULL AND {then} IS DISTINCT FROM {stored}",
                    partial(_changing_key, f"{place}: {source.name}.{name}", change, remedy),
                )


def _changing_key(key: str, change: str, remedy: str, example: str) -> rf.SchemaError:
    return rf.SchemaError(
        f"{key} changes with time, as {change} {example!r}, so rows cannot be joined or grouped by it. {remedy}."
    )


def _member(sql: str, names: Path) -> str:
    for name in names:
        sql = f"({sql}).{quote(name)}"
    return sql


def _stored(row: _Row, scope: Scope, path: Path) -> str:
    return _member(row[scope[path[0]].stored if path[0] in scope else path[0]], path[1:])
