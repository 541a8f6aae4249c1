"""Finds the columns that name the same things, and from those each table's key and what it can look up."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import permutations

import numpy as np
import pyarrow as pa

from relflow_tools.draft import names
from relflow_tools.draft.tables import Column, Lookup, Table

#: So many of a column's different values are looked for in each possible key.
_PROBES = 200
#: The share of them that must be found if the names agree, and if only the values speak.
_MIN_SHARE_NAMED, _MIN_SHARE = 0.1, 0.8
#: Integers overlap by chance. So many more must be found than of the same values plus one, and this share more.
_MIN_SURPLUS, _MIN_SURPLUS_SHARE = 6, 0.15
#: Keys that count from one leave no such surplus. If they are many, a column of their range refers to them.
_MIN_DENSE_KEYS = 30
#: If they are so many, a column that fills most of their range will do, unless its name says that it is something else.
_MANY_DENSE_KEYS = 200
#: A label that completes a compound key, such as a season, has at most so many values.
_MOST_PARTS = 200


@dataclass(frozen=True)
class _Overlap:
    """Of `probed` different values of `column`, `home` has `found`, and `by_chance` of their successors."""

    column: Column
    home: Column
    probed: int
    found: int
    by_chance: int

    @property
    def named(self) -> bool:
        own, other = self.column, self.home
        if names.words(own.name) == names.words(other.name) and names.subject(own.name):
            telling = names.identifies(own.name) or own.kind == "text" or other is other.table.columns[0]
            return telling and self.found >= _MIN_SHARE_NAMED * self.probed
        refers = names.refers_to(own.name, other.table.name if other.unique else "", other.name)
        # Small numbers are keys of any table, so a bare noun such as `order` or `store` must also reach far enough.
        plausible = names.identifies(own.name) or own.kind == "text" or own.high >= other.high / 2 or self.evidence > 0
        return refers and plausible and self.found >= _MIN_SHARE_NAMED * self.probed

    @property
    def evidence(self) -> float:
        """From the values alone: zero for none, and more for a likelier link."""
        own, other = self.column, self.home
        if self.found < _MIN_SHARE * self.probed:
            return 0
        if own.kind == "text":
            return 2 + self.found / self.probed if self.found >= (3 if other.unique else 10) else 0
        if self.found - self.by_chance >= max(_MIN_SURPLUS, _MIN_SURPLUS_SHARE * self.probed):
            return 1 + (self.found - self.by_chance) / self.probed
        keys = min(own.distinct, other.distinct)
        if own.unique or keys < (_MIN_DENSE_KEYS if other.unique else _MANY_DENSE_KEYS):
            return 0
        # So many different draws leave about one gap at either end.
        missed = max(abs(own.low - other.low), abs(own.high - other.high)) / max(other.high - other.low, 1)
        gaps = missed * own.distinct
        may_be_key = names.identifies(own.name) or names.says_nothing(own.name)
        fills = may_be_key and keys >= max(_MANY_DENSE_KEYS, other.distinct / 3) and missed < 0.2
        return 1 / (2 + gaps) if fills or (gaps < 5 and other.unique and self.found == self.probed) else 0


def join(one: Column, other: Column) -> None:
    """From now on they name the same things."""
    if one.thing is not other.thing:
        thing = one.thing + other.thing
        for each in thing:
            each.thing = thing


def find_things(tables: list[Table], asked: Iterable[Column], settled: set[Column]) -> None:
    """`asked` are the columns that name what a question is about. Those `settled` get no links but their present."""
    columns = [
        each
        for table in tables
        for each in table.columns
        if each.kind in ("integer", "text") and each.distinct > 1 and each not in table.times
    ]
    homes = _homes(columns, asked)
    overlaps = [
        each
        for each in _overlaps(columns, homes)
        if each.column not in settled and (each.home not in settled or each.home.is_linked)
    ]
    for each in overlaps:
        if each.named and (each.column.table is not each.home.table or each.home.unique):
            join(each.column, each.home)
    named = {each for each in columns if each.is_linked}
    for each in sorted(overlaps, key=lambda each: (not each.home.unique, -each.evidence)):
        own, other = each.column, each.home
        # Where a table names its link to a key, a column that merely spans the key's range is no second one.
        doubled = each.evidence < 1 and any(one in named for one in other.thing if one.table is own.table)
        # Two columns of one table that have the same values are more often copies than links.
        beside = own.table is other.table and (each.evidence < 1 or own.unique or not other.unique)
        # Namesakes that share their text may still have a table of their own, under another name.
        homeless = own.kind == "text" and other.unique and not any(one.unique for one in own.thing)
        if each.evidence and not ((own.is_linked and not homeless) or doubled or beside):
            join(own, other)


def _homes(columns: list[Column], asked: Iterable[Column]) -> list[Column]:
    """What other columns may refer to: keys, what is asked about, and the fullest of identifiers that share a name."""
    homes = [each for each in columns if each.unique or each in asked]
    wanted = {"".join(names.words(each.name)) for each in asked}
    namesakes = defaultdict[str, list[Column]](list)
    for each in columns:
        if (name := "".join(names.words(each.name))) in wanted or names.identifies(each.name):
            namesakes[name].append(each)
    shared = (same for same in namesakes.values() if len(same) > 1 and names.subject(same[0].name))
    return list(dict.fromkeys([*homes, *(max(same, key=lambda each: each.distinct) for same in shared)]))


def _overlaps(columns: list[Column], homes: list[Column]) -> Iterator[_Overlap]:
    """One pass over each home finds the probes of all columns, so the cost does not grow with the pairs."""
    for kind, stored in (("integer", "HUGEINT"), ("text", "VARCHAR")):
        own = [each for each in columns if each.kind == kind]
        if not own:
            continue
        probes = [_probes(each) for each in own]
        connection, places = own[0].table.connection, np.arange(len(own)).repeat([len(each) for each in probes])
        connection.register("probes", pa.table({"place": places, "probe": pa.concat_arrays(probes)}))
        typed = f"SELECT place, try_cast(probe AS {stored}) AS probe, 0 AS shift FROM probes"
        shifted = f"UNION ALL SELECT place, probe + 1, 1 FROM ({typed})" * (kind == "integer")
        connection.execute(f"CREATE OR REPLACE TEMP TABLE sought AS {typed} {shifted}")
        for home in (each for each in homes if each.kind == kind):
            held = f"SELECT try_cast({home.sql} AS {stored}) AS probe FROM {home.table.view}"
            for place, found, by_chance in connection.execute(
                f"SELECT place, count(*) - sum(shift), sum(shift) FROM sought SEMI JOIN ({held}) USING (probe) "
                "GROUP BY place ORDER BY place"
            ).fetchall():
                if own[place] is not home:
                    yield _Overlap(own[place], home, len(probes[place]), found, by_chance)


def _probes(column: Column) -> pa.Array:
    """As text, since a float would round the long integers that keys often are."""
    different = column.table.sample[column.name].drop_null().unique()
    chosen = different.take(np.random.default_rng(0).permutation(len(different))[:_PROBES])
    return pa.array([str(int(each)) if column.kind == "integer" else each for each in chosen.to_pylist()], pa.string())


def find_lookups(tables: list[Table], questions: Table | None) -> None:
    """Gives each table its `key`, if it has none yet and one shows, its `lookups` and its `children`."""
    for table in tables:
        unique = [each for each in table.columns if each.unique]
        likely = [each for each in unique if each.is_linked or names.identifies(each.name) or each is table.columns[0]]
        table.key = table.key or sorted(likely, key=lambda each: not each.is_linked)[:1]
    for child, parent in [*permutations(tables, 2), *zip(tables, tables, strict=True)]:
        for lookup in () if parent is questions else _lookups(child, parent):
            child.lookups.append(lookup)
            parent.children.append(lookup)
            parent.key = parent.key or [other for _, other in lookup.pairs]


def _lookups(child: Table, parent: Table) -> list[Lookup]:
    pairs = [
        (own, other)
        for other in parent.columns
        for own in other.thing
        if own.table is child and own is not other and other.is_linked
    ]
    # A key whose rows repeat, as the user or the database gave it, has corrections.
    if single := [Lookup([pair]) for pair in pairs if pair[1].unique or (parent.key == [pair[1]] and parent.time)]:
        return single
    # Of several columns for one of the parent's, the one that has its name counts.
    chosen = {other: own for own, other in sorted(pairs, key=lambda pair: pair[0].name == pair[1].name)}
    if chosen and child is not parent and not parent.times and not parent.is_unique(chosen):
        chosen |= _completing(child, parent, chosen)
    if child is parent or len(set(chosen.values())) < max(len(chosen), 2) or not parent.is_unique(chosen):
        return []
    for other in sorted(chosen, key=lambda each: each.distinct):
        if len(chosen) > 2 and parent.is_unique(chosen.keys() - {other}):
            del chosen[other]
    return [Lookup([(chosen[other], other) for other in parent.columns if other in chosen])]


def _completing(child: Table, parent: Table, chosen: dict[Column, Column]) -> dict[Column, Column]:
    """A label that both have by one name, and that makes a key with the `chosen` columns, as a season with a team."""
    for other in (each for each in parent.columns if not each.is_linked and each not in parent.times):
        own = child.find(other.name)
        if own and own.kind == other.kind in ("integer", "text") and 1 < other.distinct <= _MOST_PARTS:
            pairs = chosen | {other: own}
            lookup = Lookup([(mine, theirs) for theirs, mine in pairs.items()])
            if parent.is_unique(pairs) and lookup.share_found() >= _MIN_SHARE:
                return {other: own}
    return {}


def break_circles(root: Table, tables: list[Table]) -> None:
    """Drops each lookup that leads back to where it came from, as `nest` takes none. Those nearer `root` stay."""
    done: set[Table] = set()

    def visit(table: Table, above: set[Table]) -> None:
        if table not in done:
            done.add(table)
            table.lookups = [each for each in table.lookups if each.parent not in above | {table}]
            for each in table.lookups:
                visit(each.parent, above | {table})

    for table in (root, *tables):
        visit(table, set())
