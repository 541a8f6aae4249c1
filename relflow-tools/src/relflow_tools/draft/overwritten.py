"""Finds the columns that were written, or written again, after their row's time. Each gets a `doubt`.

A table shows how things stood in the end, so such a column tells a model what came after the cutoff. No test can prove
a column honest, and these err on the side of leaving one out.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

import numpy as np

from relflow_tools.draft import names
from relflow_tools.draft.association import MIN_ROWS, correlation, explained, quantile, ranks
from relflow_tools.draft.tables import Column, Lookup, Table, Values, as_numbers
from relflow_tools.draft.times import Span, later_events

#: A history is summed up for so many of a table's rows, in so many of its children and of their columns.
_ROWS, _CHILDREN, _COLUMNS = 5_000, 12, 10
#: Rank correlations with a whole history: at which any number tracks it, one named as a total, and a counter.
_TRACKS, _TOTAL_TRACKS, _COUNTER_TRACKS, _MEAN_TRACKS = 0.85, 0.3, 0.15, 0.95
#: The shares of variance at which a column tells when a history ends, and whether a later event comes.
_TELLS_END, _TELLS_EVENT = 0.3, 0.6
_FEW_LABELS = 50


@dataclass(frozen=True)
class History:
    """What the rows of a child come to, over all time, for some `rows` of the parent's sample."""

    child: str
    rows: np.ndarray
    first: Values
    last: Values
    #: As ranks, by their descriptions. The first total is the count.
    totals: dict[str, Values]
    means: dict[str, Values]
    #: For a column of the parent, the child's column whose latest value it has.
    latest: dict[Column, str]


def histories(table: Table, span: Span, questions: Table | None, copies: Collection[Column] = ()) -> list[History]:
    """Of the children whose rows come over time, and not all at once. Their `copies` of its columns are passed over."""
    timed = [each for each in table.children if each.child.time and each.child is not questions]
    timed.sort(key=lambda each: -each.child.rows)
    found = (_history(each, copies) for each in timed[:_CHILDREN] if not _gives_time(each))
    begun = table.time.column.values if table.time and not table.time.path else None
    return [
        each
        for each in found
        if np.count_nonzero(~np.isnan(each.last)) >= 1.5 * MIN_ROWS
        if quantile(each.last - (each.first if begun is None else begun[each.rows]), 0.9) > span.slack / 24
    ]


def _gives_time(lookup: Lookup) -> bool:
    return lookup.child.time is not None and lookup in lookup.child.time.path


def _history(lookup: Lookup, copies: Collection[Column]) -> History:
    parent, child = lookup.parent, lookup.child
    rows = np.arange(0, len(parent.sample), len(parent.sample) // _ROWS + 1)
    parent.connection.register("parents", parent.sample.take(rows).append_column("_n", [np.arange(len(rows))]))
    plain = [
        each
        for each in child.columns
        if not (each.is_linked or each.unique or each in (*child.times, *copies, *lookup.columns))
    ]
    numbers = [each for each in plain if each.kind in ("integer", "number", "boolean")][:_COLUMNS]
    # A column that the parent may hold the latest value of has its type, and much the same range.
    alike = [
        (own, other)
        for own in parent.columns
        for other in plain
        if own.kind == other.kind != "time" and not own.unique and 1 < own.distinct <= 1.3 * other.distinct
        if own.kind == "text" or other.low <= own.low <= own.high <= other.high
    ][: 3 * _COLUMNS]
    measures = ["count(c._t)", "min(c._t)", "max(c._t)"]
    measures += [f"{how}(c.{each.sql}::DOUBLE)" for each in numbers for how in ("sum", "avg", "stddev_pop")]
    measures += [
        f"{how}(c.{other.sql}::VARCHAR, c._t) = any_value(p.{own.sql}::VARCHAR)"
        for own, other in alike
        for how in ("arg_min", "arg_max")
    ]
    query = f"SELECT {', '.join(measures)} FROM parents p LEFT JOIN {child.timed} c ON {lookup.condition}"
    found = parent.connection.sql(f"{query} GROUP BY p._n ORDER BY p._n").to_arrow_table()
    count, first, last, *rest = (as_numbers(each.combine_chunks()) for each in found.columns)
    totals, means, latest, several = {f"the number of its rows in {child.name}": count}, {}, {}, count > 1
    for each in numbers:
        total, mean, spread, *rest = rest
        totals[f"the sum of {each}"] = np.nan_to_num(total)
        if quantile(spread[several], 0.5) > 0:  # Otherwise the child only copies the parent's value.
            means[f"the mean of {each}"] = mean
    for (own, other), at_first, at_last in zip(alike, rest[::2], rest[1::2], strict=True):
        ends = (
            [np.nan_to_num(each[several]).mean() for each in (at_first, at_last)]
            if several.sum() >= MIN_ROWS
            else [1, 0]
        )
        if ends[1] >= max(0.9, ends[0] + 0.05):
            latest[own] = str(other)
    totals, means = ({name: ranks(values) for name, values in each.items()} for each in (totals, means))
    return History(child.name, rows, first, last, totals, means, latest)


def doubt_times(table: Table, pasts: list[History]) -> None:
    """A time that follows the end of a history is rewritten, even if it is the only one that its table has."""
    for column in (each for each in table.times if not (each.doubt or each.planned)):
        for past in pasts:
            own, lived = column.values[past.rows], past.last - past.first
            several = np.where(lived > 0, 0, np.nan)
            follows = correlation(ranks(own - past.first + several), ranks(lived + several)) >= 0.6
            # A time of beginning lies nearer to the first row.
            if follows and quantile(np.abs(own - past.last) - np.abs(own - past.first) + several, 0.5) < 0:
                column.doubt = f"it moves with the last of its rows in {past.child}"


def doubt_columns(table: Table, pasts: list[History], span: Span) -> None:
    _doubt_later_times(table, bool(pasts))
    for column in table.columns:
        if column not in table.times and column not in table.key and column.distinct + (column.share_filled < 1) > 1:
            column.doubt = column.doubt or next(_doubts(column, pasts, span), None)
    # A table in which something is kept up to date has more counters than can be traced.
    if pasts and any(each.doubt for each in table.columns):
        for column in (each for each in table.columns if not each.doubt and _is_counter(each)):
            column.doubt = "it looks like a counter, in a table that is kept up to date"


def _doubt_later_times(table: Table, lives_on: bool) -> None:
    for column in later_events(table):
        assert table.time is not None
        own = table.time.column
        lag, length = (column.values - own.values)[~np.isnan(column.values)], own.high - own.low
        late = [np.mean(each[~np.isnan(each)] > own.high - length / 10) for each in (column.values, own.values)]
        if np.mean(lag == 0) > 0.05 or (late[0] > 0.3 and late[0] > 2 * late[1]):
            column.doubt = "it behaves like a time of the last change"
        elif quantile(lag, 0.95) > length / 5 and (lives_on or column.share_filled > 0.99):
            column.doubt = "it may have been rewritten, as it comes long after its row"
    if table.time is None:
        for column in (each for each in table.times if lives_on and not each.planned):
            if not names.has(column.name, names.BIRTH):
                column.doubt = column.doubt or "it may have been rewritten, and its table has no time to go by"


def _doubts(column: Column, pasts: list[History], span: Span) -> Iterator[str]:
    table, label = column.table, column.kind == "text" or column.is_linked or names.identifies(column.name)
    yield from _set_with_later_times(column, label)
    if column.is_linked:
        yield from _points_ahead(column, span)
        if names.has(column.name, names.STATE | {"last"}):
            yield "by its name, it says how things stand now"
        return
    for past in () if label and names.has(column.name, names.SORT) else pasts:
        yield from _tracks(column, past, label)
    if table.time and not table.time.path and column.distinct <= _FEW_LABELS:
        newest = ranks(table.time.column.values) > 0.95
        for value in np.unique(column.values[newest & ~np.isnan(column.values)]) if label else ():
            if (rows := column.values == value).sum() >= MIN_ROWS and newest[rows].mean() > 0.8:
                yield "one of its values is found only in the newest rows, as that of a passing state is"
    lives_on = pasts or len(table.times) > 1 or (table.children and table.time is None)
    words = names.STATE | names.OUTCOME if lives_on else names.STATE
    if names.has(column.name, words) and not names.has(column.name, {"marital", "name"}):
        yield "by its name, it says how things stand now"


def _set_with_later_times(column: Column, label: bool) -> Iterator[str]:
    table = column.table
    begun = table.time.column.values if table.time and not table.time.path else None
    for later in (each for each in table.times if not each.planned):
        if begun is not None and not quantile(later.values - begun, 0.9) > 0:
            continue
        happened = ~np.isnan(later.values) if begun is None else later.values > begun
        if min(happened.sum(), (~happened).sum()) >= MIN_ROWS / 2 and not names.has(later.name, names.BIRTH):
            clue = np.isnan(column.values) * 1.0 if column.is_linked else column.values
            if explained(clue, happened * 1.0, label=label) >= _TELLS_EVENT:
                yield f"it tells whether {later.name} comes"
        if begun is not None and not label and correlation(ranks(column.values), ranks(later.values - begun)) >= 0.9:
            yield f"it tells how long it takes until {later.name}"


def _points_ahead(column: Column, span: Span) -> Iterator[str]:
    """A link that only some rows have, and to a row that came later, was filled in later."""
    table = column.table
    for lookup in table.lookups if table.time and column.share_filled < 0.95 else ():
        if lookup.columns == [column] and lookup.parent.time:
            dated = not np.nansum(table.time.column.values % span.slack) if table.time and span.slack else False
            later = f"avg((p._t > c._t + {span.slack * dated})::INT)"
            [share] = table.one(
                f"SELECT {later} FROM {table.timed} c JOIN {lookup.parent.timed} p ON {lookup.condition}"
            )
            if (share or 0) > 0.5:
                yield f"it names a row of {lookup.parent.name} that came later"


def _tracks(column: Column, past: History, label: bool) -> Iterator[str]:
    values = column.values[past.rows]
    if column in past.latest:
        yield f"it has the latest {past.latest[column]}"
    if label or column.distinct <= 5:
        fits = {name: explained(values, total, label=True) ** 0.5 for name, total in past.totals.items()}
    else:
        own = ranks(values)
        fits = {name: abs(correlation(own, total)) for name, total in past.totals.items()}
        yield from (f"it tracks {name}" for name, mean in past.means.items() if correlation(own, mean) >= _MEAN_TRACKS)
    best = max(fits, key=fits.__getitem__)
    named = names.has(column.name, names.TOTAL) and not label
    if fits[best] >= (_TOTAL_TRACKS if named else _TRACKS):
        yield f"it tracks {best}, over all time"
    if _is_counter(column) and next(iter(fits.values())) >= _COUNTER_TRACKS:
        yield f"it looks like a counter, and grows with {next(iter(fits))}"
    # What was known from the start may go with when a history begins, and so with its end. This goes beyond that.
    first, last = ranks(past.first), ranks(past.last)
    if explained(values, last - correlation(first, last) * first, label=label) >= _TELLS_END:
        yield f"it tells when its rows in {past.child} end"


def _is_counter(column: Column) -> bool:
    """Whole numbers, of which most are small and a few are very large."""
    if column.kind != "integer" or column.is_linked or column.unique or column.distinct <= 5:
        return False
    low, middle, high = (quantile(column.values, share) for share in (0.05, 0.5, 0.999))
    known = column.values[~np.isnan(column.values)]
    tied = low <= 1 and np.unique(known, return_counts=True)[1].max(initial=0) >= 0.1 * len(known)
    return bool(high - middle > (4 if tied else 50) * (middle - low) and not names.identifies(column.name))
