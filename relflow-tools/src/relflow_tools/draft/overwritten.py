"""Finds the columns that were written, or written again, after their row's time. Each gets a `doubt`.

A table shows how things stood in the end, so such a column tells a model what came after the cutoff. No test can prove
a column honest, and these err on the side of leaving one out.
"""

from collections.abc import Iterator

import numpy as np

from relflow_tools.draft import names
from relflow_tools.draft.association import MIN_ROWS, correlation, explained, quantile, ranks, separation
from relflow_tools.draft.histories import History
from relflow_tools.draft.tables import Column, Table, Values
from relflow_tools.draft.times import BRIEF, Span

#: Rank correlations with a whole history at which a column tracks it: any, one named as a total, and a counter.
_TRACKS, _TOTAL_TRACKS, _COUNTER_TRACKS = 0.85, 0.3, 0.15
#: And at which it tracks a mean or a maximum, which a lasting trait also comes near: any, and one named so.
_LEVEL_TRACKS, _RATING_TRACKS = 0.92, 0.5
#: The shares of variance at which a column tells when a history ends, whether a later event comes, and whether its
#: row was changed.
_TELLS_END, _TELLS_EVENT, _TELLS_CHANGE = 0.3, 0.6, 0.25
#: A column of no more values may be a state, even if they are numbers or refer to a table of states.
_STATES = 12
#: To see what sets the newest rows apart, all are cut by their time into so many slices.
_SLICES = 40
#: A table that has a row for less than this share of another's only adds to some of them.
_MOST = 0.8
_NOW = "by its name, it says how things stand now"


def doubt_links(table: Table, span: Span) -> None:
    """Of the links that were filled in later. Nothing is looked up through one, in either direction."""
    for column in (each for each in table.columns if each.is_linked and each not in table.key):
        column.doubt = column.doubt or next(_points_ahead(column, span), None)
    for lookup in dict.fromkeys([*table.lookups, *table.children]):
        if any(column.doubt for pair in lookup.pairs for column in pair):
            lookup.parent.children.remove(lookup)
            lookup.child.lookups.remove(lookup)


def _points_ahead(column: Column, span: Span) -> Iterator[str]:
    table = column.table
    for lookup in (each for each in table.lookups if each.columns == [column] and each.parent.time):
        parent = lookup.parent
        for back in (each for each in parent.lookups if each.parent is table is not parent):
            # As a customer's last order: it is one of several, and names the customer in turn.
            if not all(each.unique for each in back.columns) and column.distinct > column.filled / 2:
                same = " AND ".join(f"p.{own.sql} = c.{other.sql}" for own, other in back.pairs)
                joined = f"{table.view} c JOIN {parent.view} p ON {lookup.condition}"
                if (table.one(f"SELECT avg(({same})::INT) FROM {joined}")[0] or 0) > 0.9:
                    yield f"it picks one of its own rows in {parent.name}, such as the last"
        if table.time and column.share_filled < 0.95:
            is_date = bool(span.slack) and not np.nansum(table.time.column.values % span.slack)
            later = f"avg((p._t > c._t + {span.slack * is_date})::INT)"
            # A parent that many rows name is an entity, whose time may yet prove to be that of its last change.
            joined = f"{table.timed} c JOIN {parent.timed} p ON {lookup.condition}"
            [share, lag] = table.one(f"SELECT {later}, median(p._t - c._t) FROM {joined}")
            if (share or 0) > 0.5 and (column.distinct > column.filled / 2 or lag < BRIEF * span.length):
                yield f"it names a row of {parent.name} that came later"


def doubt_times(table: Table, pasts: list[History], span: Span) -> None:
    """A time that follows a history is rewritten, even if it is the only one that its table has."""
    for column in (each for each in table.times if not (each.doubt or each.planned)):
        for past in (each for each in pasts if each.is_timed):
            own, lived = column.values[past.rows], past.last - past.first
            several = np.where(lived > 0, 0, np.nan)
            follows = correlation(ranks(own - past.first + several), ranks(lived + several)) >= 0.6
            # A time of beginning lies nearer to the first row.
            if follows and quantile(np.abs(own - past.last) - np.abs(own - past.first) + several, 0.5) < 0:
                column.doubt = f"it moves with the last of its rows in {past.child}"
            elif column is table.own_time and quantile(own - past.first, 0.8) > BRIEF * span.length + span.slack:
                column.doubt = f"it is a time of change, as many of its rows in {past.child} came long before it"


def doubt_additions(table: Table, questions: Table | None) -> None:
    """Of a table with no time that has a row for only some rows of another, as returns are for some orders."""
    for lookup in table.children if table.time is None else ():
        whole = lookup.child
        extends = whole is not questions and set(lookup.columns) == set(whole.key) and table.rows < _MOST * whole.rows
        # Of two tables with no time, the smaller is the main one if it has all that events name.
        if extends and (whole.time or any(each.child.time and each.share_found() < _MOST for each in table.children)):
            for column in (each for each in table.columns if all(each is not other for _, other in lookup.pairs)):
                column.doubt = (
                    f"only some rows of {whole.name} have one, and nothing says when it was added. "
                    f"If from the start, pass --time {table.name}=always"
                )


def doubt_columns(table: Table, pasts: list[History]) -> None:
    lives_on = any(each.is_timed for each in pasts)
    _doubt_later_times(table, lives_on)
    compound = {own for each in table.lookups if len(each.pairs) > 1 for own in each.columns}
    for column in table.columns:
        varies = column.distinct > 1 or column.share_filled < 1
        if varies and column not in (*table.times, *table.key, *compound):
            column.doubt = column.doubt or next(_doubts(column, pasts), None)
    # A table in which something is kept up to date has more counters than can be traced.
    if lives_on and any(each.doubt for each in table.columns):
        for column in (each for each in table.columns if not each.doubt and _is_counter(each)):
            column.doubt = "it looks like a counter, in a table that is kept up to date"


def _doubt_later_times(table: Table, lives_on: bool) -> None:
    """A time of something that happens once is safe, as `nest` keeps it null until then. One that moves on is not."""
    own = table.own_time
    for column in (each for each in table.times if not (each.planned or each.doubt or each is own)):
        if own is None:
            if lives_on and not names.has(column.name, names.BIRTH):
                column.doubt = "it may have been rewritten, and its table has no time to go by"
            continue
        lag, length = (column.values - own.values)[~np.isnan(column.values)], own.high - own.low
        if not quantile(lag, 0.99) > 0:
            continue
        late, own_late = (np.mean(v[~np.isnan(v)] > own.high - length / 10) for v in (column.values, own.values))
        if np.mean(lag == 0) > 0.05 or (late > 0.3 and late > 2 * own_late):
            column.doubt = "it behaves like a time of the last change"
        elif quantile(lag, 0.95) > length / 5 and (lives_on or column.share_filled > 0.99):
            column.doubt = "it may have been rewritten, as it comes long after its row"


def _doubts(column: Column, pasts: list[History]) -> Iterator[str]:
    """Each reason to doubt a column that is neither a time nor a key, the most telling first."""
    table, label = column.table, column.kind == "text" or column.is_linked or names.identifies(column.name)
    is_sort = label and names.has(column.name, names.SORT)
    yield from _set_with_later_times(column, label, is_sort)
    yield from (f"it has {past.picks[column]}" for past in pasts if column in past.picks)
    if column.is_linked and names.has(column.name, names.STATE | {"last"}):
        yield _NOW
    if column.is_linked and column.distinct > _STATES:
        return
    for past in () if is_sort else pasts:
        yield from _tracks(column, past, label)
    if (own := table.own_time) and not is_sort:
        yield from _unsettled_in_newest_rows(column, own.values)
        # Rows that have no key of their own are not looked up to be changed.
        counts = len(table.key) == 1 and _is_counter(column)
        if counts and correlation(ranks(column.values), ranks(own.values)) <= -_TOTAL_TRACKS:
            yield "it looks like a counter, and grows with the age of its row"
    lives_on = any(each.is_timed for each in pasts) or len(table.times) > 1 or (table.children and table.time is None)
    words = names.STATE | names.OUTCOME if lives_on else names.STATE
    if names.has(column.name, words) and not (column.is_linked or names.has(column.name, names.PERSONAL)):
        yield _NOW


def _set_with_later_times(column: Column, label: bool, is_sort: bool) -> Iterator[str]:
    begun = own.values if (own := column.table.own_time) else None
    # Which store an order went to may bear on its delivery. Only whether it names one can have been set later.
    clue = np.isnan(column.values) * 1.0 if column.is_linked and column.distinct > _STATES else column.values
    for later in (each for each in column.table.times if not (each.planned or names.has(each.name, names.BIRTH))):
        if begun is not None and not quantile(later.values - begun, 0.99) > 0:
            continue
        happened = ~np.isnan(later.values) if begun is None else later.values > begun
        if min(happened.sum(), (~happened).sum()) >= MIN_ROWS / 2:
            least = _TELLS_CHANGE if later.doubt and not (is_sort or column.is_linked) else _TELLS_EVENT
            marks = column.distinct <= _STATES and not is_sort and _marks(clue, happened * 1.0)
            if marks or explained(clue, happened * 1.0, label=label) >= least:
                yield f"it tells whether {later.name} comes"
        if begun is not None and not label and correlation(ranks(column.values), ranks(later.values - begun)) >= 0.9:
            yield f"it tells how long it takes until {later.name}"


def _marks(clue: Values, happened: Values) -> bool:
    """Whether some value, such as `cancelled`, nearly always goes with the rarer of the two outcomes."""
    rarer = happened if happened.mean() < 0.5 else 1 - happened
    _, groups, counts = np.unique(clue, return_inverse=True, return_counts=True)
    return bool(np.any((counts >= MIN_ROWS) & (np.bincount(groups, rarer) >= 0.95 * counts)))


def _unsettled_in_newest_rows(column: Column, begun: Values) -> Iterator[str]:
    """The newest rows have had no time to reach their final state, so they differ from those of any earlier time."""
    known = ~np.isnan(begun)
    values = column.values[known] if column.distinct <= _STATES else np.isnan(column.values[known]) * 1.0
    _, slices, sizes = np.unique(np.floor(ranks(begun[known]) * _SLICES), return_inverse=True, return_counts=True)
    if len(sizes) < _SLICES / 2:
        return
    _, groups = np.unique(values, return_inverse=True)
    for group in range(groups.max() + 1):
        shares = np.bincount(slices, groups == group) / sizes
        # The slices just before the newest are partly unsettled too.
        newest, earlier = shares[-1], shares[len(shares) // 3 : -len(shares) // 5]
        usual = np.median(earlier)
        if newest * sizes[-1] >= MIN_ROWS / 2 and newest > max(5 * usual, 2 * earlier.max(), 0.1):
            yield "one of its values is common only in the newest rows, as that of a passing state is"
        if usual * sizes[-1] >= MIN_ROWS / 2 and newest < min(usual / 4, earlier.min() / 2):
            yield "the newest rows lack one of its values, as they would if it is set later"


def _tracks(column: Column, past: History, label: bool) -> Iterator[str]:
    values = column.values[past.rows]
    by_groups, own = label or column.distinct <= 5, ranks(values)

    def fit(summary: Values) -> float:
        return separation(values, summary) if by_groups else abs(correlation(own, summary))

    fits = {name: fit(total) for name, total in past.totals.items()}
    best, count = max(fits, key=fits.__getitem__), next(iter(fits))
    if fits[best] >= (_TOTAL_TRACKS if names.has(column.name, names.TOTAL) and not label else _TRACKS):
        yield f"it tracks {best}, over all time"
    least = _RATING_TRACKS if names.has(column.name, names.RATING) else _LEVEL_TRACKS
    for name, level in () if label else past.levels.items():
        if correlation(own, level) >= least:
            yield f"it tracks {name}"
    if _is_counter(column) and past.is_timed and fits[count] >= _COUNTER_TRACKS:
        yield f"it looks like a counter, and grows with {count}"
    # What was known from the start may go with when a history begins, and so with its end. This goes beyond that.
    first, last = ranks(past.first), ranks(past.last)
    beyond = explained(values, last - correlation(first, last) * first, label=label)
    if beyond >= _TELLS_END or fit(last) >= max(0.75, fit(first) + 0.3):
        yield f"it tells when its rows in {past.child} end"


def _is_counter(column: Column) -> bool:
    """Whole numbers, of which most are small and a few are very large."""
    if column.kind != "integer" or column.is_linked or column.unique or column.distinct <= 5:
        return False
    low, middle, high = (quantile(column.values, share) for share in (0.05, 0.5, 0.999))
    known = column.values[~np.isnan(column.values)]
    tied = low <= 1 and np.unique(known, return_counts=True)[1].max(initial=0) >= 0.1 * len(known)
    return bool(high - middle > (4 if tied else 50) * (middle - low) and not names.identifies(column.name))
