"""One row of features for each record: its own values, and counts, sums, extremes and shares of its lists."""

import itertools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from relflow_data.nested_paths import Indices
from relflow_tools.rivals import memory
from relflow_tools.rivals.levels import Flags, Labels, Level, Numbers, Place

#: How many of a column's commonest labels get a share, in a record's own lists and in lists within those.
_OUTER_LABELS, _INNER_LABELS = 30, 10
#: A label with at most this many values may say what kind of thing an item's few numbers measure.
_MAX_KINDS, _MAX_NUMBERS_BY_KIND = 50, 4
#: Trees tell this many of a column's commonest labels apart. An identifier would otherwise cost a bin a row.
_MAX_LABEL_CODES = 1_000
_LAST_ITEMS = (3, 10)
#: Windows of time hold these shares of training's items.
_AGE_QUANTILES = (0.1, 0.3, 0.6)
#: Bounds memory. The plainest aggregates come first.
_MAX_LIST_FEATURES = 1_500
#: The matrix, the rows that are taken from it for a fit, and the trees' own copy.
_COPIES = 3


@dataclass(frozen=True)
class Features:
    """`labelled` are the columns whose numbers are codes of labels."""

    matrix: NDArray[np.float32]
    labelled: list[int]


class Groups:
    """The statistics of some values in each of `count` groups. NaN is passed over, as SQL passes over null."""

    def __init__(self, owner: Indices, count: int, values: Numbers) -> None:
        present = ~np.isnan(values)
        self.owner, self.count, self.values = owner[present], count, values[present]

    def sum(self) -> Numbers:
        return np.bincount(self.owner, self.values, self.count).astype(np.float64)

    def mean(self) -> Numbers:
        return _ratio(self.sum(), np.bincount(self.owner, minlength=self.count))

    def spread(self) -> Numbers:
        squares = np.bincount(self.owner, np.square(self.values - self.mean()[self.owner]), self.count)
        return np.sqrt(_ratio(squares, np.bincount(self.owner, minlength=self.count) - 1))

    def least(self) -> Numbers:
        return self._reduced(np.fmin, self.values)

    def most(self) -> Numbers:
        return self._reduced(np.fmax, self.values)

    def first(self) -> Numbers:
        return self._at(np.fmin)

    def last(self) -> Numbers:
        return self._at(np.fmax)

    def _reduced(self, how: np.ufunc, values: Numbers) -> Numbers:
        found = np.full(self.count, np.nan)
        how.at(found, self.owner, values)
        return found

    def _at(self, how: np.ufunc) -> Numbers:
        places = self._reduced(how, np.arange(len(self.values), dtype=np.float64))
        return np.append(self.values, np.nan)[np.nan_to_num(places, nan=-1).astype(np.int64)]


def _ratio(above: np.ndarray, below: np.ndarray) -> Numbers:
    return np.where(below > 0, above / np.maximum(below, 1), np.nan)


def features(records: Level, ages: Collection[Place] = ()) -> Features:
    """Whatever is chosen, such as the commonest labels, is chosen by the training rows alone."""
    labelled = [_codes(each) for each in records.labels.values()]
    labelled += [
        Groups(items.owner, len(records), _codes(each)).last()
        for items in records.lists
        for each in items.labels.values()
    ]
    others = itertools.chain(
        records.numbers.values(),
        _matches(records),
        *(itertools.islice(_outer(items, len(records), ages), _MAX_LIST_FEATURES) for items in records.lists),
    )
    columns = []
    with np.errstate(over="ignore", invalid="ignore"):
        for each in itertools.chain(labelled, others):
            columns.append(each.astype(np.float32))
            if len(columns) % 10 == 0:
                memory.require(_COPIES * len(columns) * columns[0].nbytes)
    # Trees need a column, even if it tells nothing.
    return Features(np.stack(columns or [np.zeros(len(records), np.float32)], 1), list(range(len(labelled))))


def _codes(labels: Labels) -> Numbers:
    return np.where((labels.codes >= 0) & (labels.codes < min(labels.known, _MAX_LABEL_CODES)), labels.codes, np.nan)


def _numbers(items: Level) -> list[Numbers]:
    """Each item's own numbers, and the aggregates of the lists in it."""
    inner = (itertools.islice(_inner(each, len(items)), _MAX_LIST_FEATURES // 10) for each in items.lists)
    return [*items.numbers.values(), *itertools.chain(*inner)]


def _inner(items: Level, count: int) -> Iterator[Numbers]:
    sizes = np.bincount(items.owner, minlength=count)
    yield sizes.astype(np.float64)
    for values in _numbers(items):
        groups = Groups(items.owner, count, values)
        yield from (groups.mean(), groups.sum(), groups.most())
    for labels in items.labels.values():
        yield _distinct(items, labels, count)
        yield from (_ratio(each, sizes) for each in _tallies(items, labels, count, _INNER_LABELS))


def _outer(items: Level, count: int, ages: Collection[Place]) -> Iterator[Numbers]:
    sizes, numbers = np.bincount(items.owner, minlength=count), _numbers(items)
    yield sizes.astype(np.float64)
    for values in numbers:
        groups = Groups(items.owner, count, values)
        yield from (groups.mean(), groups.sum(), groups.least(), groups.most())
        yield from (groups.spread(), groups.first(), groups.last())
    for labels in items.labels.values():
        yield _distinct(items, labels, count)
        for tally in _tallies(items, labels, count, _OUTER_LABELS):
            yield from (tally, _ratio(tally, sizes))
        if labels.known <= _MAX_KINDS and len(numbers) <= _MAX_NUMBERS_BY_KIND:
            for values in numbers:
                yield from _by_kind(items, labels, count, values)
    for recent in (items.back < most for most in _LAST_ITEMS):
        yield from (Groups(items.owner[recent], count, values[recent]).mean() for values in numbers)
    for recent in _windows(items, ages):
        for values in (np.ones(len(items)), *numbers):
            yield Groups(items.owner[recent], count, values[recent]).sum()


def _distinct(items: Level, labels: Labels, count: int) -> Numbers:
    width = max(1, len(labels.values))
    pairs = np.unique((items.owner * width + labels.codes)[labels.codes >= 0])
    return np.bincount(pairs // width, minlength=count).astype(np.float64)


def _tallies(items: Level, labels: Labels, count: int, most: int) -> Numbers:
    """(labels, owners): how often each owner has each of the commonest labels."""
    width = min(most, labels.known)
    kept = (labels.codes >= 0) & (labels.codes < width)
    cells = (labels.codes * count + items.owner)[kept]
    return np.bincount(cells, minlength=width * count).reshape(width, count).astype(np.float64)


def _by_kind(items: Level, labels: Labels, count: int, values: Numbers) -> Iterator[Numbers]:
    kept = (labels.codes >= 0) & (labels.codes < labels.known)
    groups = Groups((labels.codes * count + items.owner)[kept], labels.known * count, values[kept])
    for each in (groups.mean(), groups.last(), groups.least(), groups.most(), groups.sum()):
        yield from each.reshape(labels.known, count)


def age_of(items: Level, ages: Collection[Place]) -> Numbers | None:
    """How long ago each item was, by the records' roles or else by a name such as `days_ago`."""
    named = [place for place in items.numbers if place in ages]
    named += [place for place in items.numbers if place[-1].endswith("_ago")]
    return items.numbers[named[0]] if named else None


def _windows(items: Level, ages: Collection[Place]) -> Iterator[Flags]:
    age = age_of(items, ages)
    if age is not None and len(trained := age[items.trained & ~np.isnan(age)]):
        yield from (age <= limit for limit in np.quantile(trained, _AGE_QUANTILES))


def inherited(chain: Sequence[Level]) -> Iterator[tuple[Level, Indices]]:
    """Each list of a chain, innermost first, and for each innermost item the item of that list that it is in."""
    places = np.arange(len(chain[-1]))
    for items in reversed(chain):
        yield items, places
        places = items.owner[places]


def item_numbers(chain: Sequence[Level], chosen: Flags) -> Iterator[Numbers]:
    """For some innermost items, their own numbers and their parents', and how far each is from its list's end."""
    for items, places in inherited(chain):
        yield from (values[places[chosen]] for values in (*items.numbers.values(), items.back.astype(np.float64)))


def _matches(records: Level) -> Iterator[Numbers]:
    """A record about one category, say, gets aggregates of just its items of that category."""
    for chain in records.chains():
        items = chain[-1]
        for (place, own), (inner, labels) in itertools.product(records.labels.items(), items.labels.items()):
            if place[-1] == inner[-1]:
                codes = labels.among(own.values)
                same = (codes >= 0) & (codes == own.codes[items.record])
                yield np.bincount(items.record[same], minlength=len(records)).astype(np.float64)
                for values in item_numbers(chain, same):
                    groups = Groups(items.record[same], len(records), values)
                    yield from (groups.mean(), groups.sum(), groups.least(), groups.most(), groups.last())
