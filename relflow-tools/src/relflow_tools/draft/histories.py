"""Sums up all that ever happened to each row of a table, so that its columns can be compared with that."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import combinations

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from relflow_tools.draft.association import MIN_ROWS, quantile, ranks
from relflow_tools.draft.tables import Column, Lookup, Table, Values, as_numbers
from relflow_tools.draft.times import BRIEF, Span

#: A history is summed up for so many of a table's rows, in so many of its children, and of their children.
_ROWS, _CHILDREN, _GRANDCHILDREN = 5_000, 12, 6
#: So many numbers of a child are summed. If it has only a few, their products are too, as quantity times price.
_NUMBERS, _FEW_NUMBERS = 10, 4
#: A child's rows are also counted by label, for so many labels of at most so many values.
_LABELS, _LABEL_VALUES = 3, 6
#: So many pairs of columns are checked for whether the parent's has the latest value of the child's.
_PAIRS = 30
#: And for whether it has the commonest, if that has no more different values.
_COMMONEST_OF = 200


@dataclass(frozen=True)
class History:
    """What the rows of a child come to, over all time, for some `rows` of the parent's sample.

    Attributes:
        first: The time of the first of them, and `last` that of the last. NaN if there are none, or they have no time.
        totals: Counts and sums as ranks, by their descriptions. The first is the number of rows.
        levels: Means and maxima, likewise.
        picks: For a column of the parent, which of the child's values it has, such as the latest.
    """

    child: str
    rows: NDArray[np.intp]
    first: Values
    last: Values
    totals: dict[str, Values]
    levels: dict[str, Values]
    picks: dict[Column, str]

    @property
    def is_timed(self) -> bool:
        return not np.isnan(self.last).all()


def histories(table: Table, span: Span, questions: Table | None, copies: Collection[Column] = ()) -> list[History]:
    """Of the rows that did not all come with the table's own. Their `copies` of its columns are passed over."""
    children = [each for each in _children(table, questions) if not _gives_time(each)]
    # Of a child that has no time, it is enough to know which of the table's rows have any.
    direct = [(each,) for each in children if each.child.time or table.time]
    further = [
        (each, inner)
        for each in children
        for inner in _children(each.child, questions)
        if table not in (each.child, inner.child) and not all(column.unique for column in each.columns)
        if each.child.time or inner.child.time
        # A grandchild that names the table itself is among its children.
        if not any(one.child is inner.child for one in children)
    ]
    found = (_history(path, copies) for path in (*direct[:_CHILDREN], *further[:_GRANDCHILDREN]))
    return [each for each in found if _goes_on(each, table, span)]


def _children(table: Table, questions: Table | None) -> list[Lookup]:
    found = (each for each in table.children if each.child is not questions)
    return sorted(found, key=lambda each: (each.child.time is None, -each.child.rows))


def _gives_time(lookup: Lookup) -> bool:
    return lookup.child.time is not None and lookup in lookup.child.time.path


def _goes_on(past: History, table: Table, span: Span) -> bool:
    if not past.is_timed:
        return bool(np.ptp(next(iter(past.totals.values()))))
    if np.count_nonzero(~np.isnan(past.last)) < 1.5 * MIN_ROWS:
        return False
    begun = past.first if (own := table.own_time) is None else own.values[past.rows]
    # The table's time may be wrong, and lie after a long history.
    is_long = quantile(past.last - past.first, 0.9) > BRIEF * span.length
    return is_long or quantile(past.last - begun, 0.9) > span.slack / 24


def _history(path: tuple[Lookup, ...], copies: Collection[Column]) -> History:
    """`path` leads down from the table to a child, and perhaps on to a child of that."""
    parent, child = path[0].parent, path[-1].child
    rows = np.arange(0, len(parent.sample), len(parent.sample) // _ROWS + 1)
    parent.connection.register("parents", parent.sample.take(rows).append_column("_n", pa.array(np.arange(len(rows)))))
    timed = any(each.child.time for each in path)
    passed = {*child.times, *copies, *path[-1].columns}
    columns = [each for each in child.columns if timed and each not in passed and not each.unique]
    totals, levels = dict(_totals(child, columns)), dict(_levels(columns))
    pairs = _alike(parent, columns) if len(path) == 1 else []
    measures = ["count(c._row)", "min(c._t)", "max(c._t)", *totals.values(), *levels.values()]
    measures += [sql for own, other in pairs for sql in _matches(own, other)]
    on = " AND ".join(f"c._key{at} = p.{other.sql}" for at, (_, other) in enumerate(path[0].pairs))
    query = f"SELECT {', '.join(measures)} FROM parents p LEFT JOIN ({_rows(path)}) c ON {on} GROUP BY _n ORDER BY _n"
    found = (as_numbers(each.combine_chunks()) for each in parent.connection.sql(query).to_arrow_table().columns)
    count, first, last = next(found), next(found), next(found)
    summed = {f"the number of its rows in {child.name}": ranks(count)}
    summed |= {name: ranks(np.nan_to_num(next(found))) for name in totals}
    averaged, picks, several = {name: ranks(next(found)) for name in levels}, {}, count > 1
    for own, other in pairs if several.sum() >= MIN_ROWS else ():
        at_first, at_last, commonest = (np.nan_to_num(next(found))[several].mean() for _ in range(3))
        # A value that is set at the start, such as a home store, matches the first row as often as the last.
        if at_last >= max(0.8, at_first + 0.05 + several.sum() ** -0.5):
            picks[own] = f"the latest {other}"
        elif commonest >= 0.99 and at_first < 0.75:
            picks[own] = f"the commonest {other}, over all time"
    return History(child.name, rows, first, last, summed, averaged, picks)


def _matches(own: Column, other: Column) -> list[str]:
    """SQL for whether the parent's value is that of the child's first row, that of its last, and its commonest."""
    mine, theirs = f"p.{own.sql}::VARCHAR", f"c.{other.sql}::VARCHAR"
    most = f"list_max(map_values(histogram({theirs})))" if other.distinct <= _COMMONEST_OF else "-1"
    ends = [f"{end}({theirs}, c._t) = any_value({mine})" for end in ("arg_min", "arg_max")]
    return [*ends, f"count(*) FILTER ({theirs} = {mine}) = {most}"]


def _rows(path: tuple[Lookup, ...]) -> str:
    """SQL for the rows at the end of the path, with their time and the key of the row at its start."""

    def with_time(table: Table) -> str:
        return table.timed if table.time else f"(SELECT *, NULL::DOUBLE AS _t FROM {table.view})"

    keys = ", ".join(f"{'cp'[len(path) - 1]}.{own.sql} AS _key{at}" for at, own in enumerate(path[0].columns))
    if len(path) == 1:
        return f"SELECT *, 1 AS _row, {keys} FROM {with_time(path[0].child)} c"
    return (
        f"SELECT c.* REPLACE (coalesce(c._t, p._t) AS _t), 1 AS _row, {keys} "
        f"FROM {with_time(path[1].child)} c JOIN {with_time(path[0].child)} p ON {path[1].condition}"
    )


def _numbers(columns: list[Column]) -> dict[Column, str]:
    found = [each for each in columns if each.kind in ("integer", "number", "boolean") and not each.is_linked]
    return {each: f"c.{each.sql}::DOUBLE" for each in found[:_NUMBERS]}


def _totals(child: Table, columns: list[Column]) -> Iterator[tuple[str, str]]:
    numbers = _numbers(columns)
    yield from ((f"the sum of {each}", f"sum({sql})") for each, sql in numbers.items())
    for one, other in combinations(numbers if len(numbers) <= _FEW_NUMBERS else (), 2):
        yield f"the sum of {one} times {other.name}", f"sum({numbers[one]} * {numbers[other]})"
    for label in [each for each in columns if each.kind == "text" and 1 < each.distinct <= _LABEL_VALUES][:_LABELS]:
        for value in child.sample[label.name].drop_null().unique().sort().to_pylist()[:_LABEL_VALUES]:
            text = value.replace("'", "''").replace("\0", "")
            # Where all rows have the one value, it may only be the parent's own.
            varies = f"max(min(c.{label.sql}) != max(c.{label.sql})) OVER ()"
            counted = f"count(*) FILTER (c.{label.sql}::VARCHAR = '{text}')"
            yield f"how often {label} is {value}", f"CASE WHEN {varies} THEN {counted} END"


def _levels(columns: list[Column]) -> Iterator[tuple[str, str]]:
    for each, sql in _numbers(columns).items():
        # A child whose rows mostly agree, as on a product's price, only copies the parent's value.
        varies = f"avg(CASE WHEN count({sql}) > 1 THEN (min({sql}) < max({sql}))::INT END) OVER () > 0.5"
        for name, function in (("mean", "avg"), ("highest", "max")):
            yield f"the {name} {each}", f"CASE WHEN {varies} THEN {function}({sql}) END"


def _alike(parent: Table, columns: list[Column]) -> list[tuple[Column, Column]]:
    """A column of the parent that may hold the latest value of a child's has its type, and much the same range."""
    pairs = [
        (own, other)
        for own in parent.columns
        for other in columns
        if own.kind == other.kind != "time" and not own.unique and 1 < own.distinct <= 1.3 * other.distinct
        if own.kind == "text" or other.low <= own.low <= own.high <= other.high
    ]
    return sorted(pairs, key=lambda pair: -pair[0].distinct / pair[1].distinct)[:_PAIRS]
