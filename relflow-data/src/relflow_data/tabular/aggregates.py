"""The features of each record: its own values, and counts, sums, extremes, trends and shares of its lists."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from relflow_data.tabular.arrays import NUMPY, Array, Arrays
from relflow_data.tabular.levels import Level, tally

#: How many of a column's commonest labels get a share, in a record's own lists and in lists within those.
OUTER_LABELS, INNER_LABELS = 30, 10
#: Trees tell this many of a column's commonest labels apart. An identifier would otherwise cost a bin a row.
MAX_LABEL_CODES = 1_000
_LAST_ITEMS = (3, 10)


@dataclass(frozen=True, eq=False)
class Plan:
    """Which features a level gives. `planning.plan_for` chooses them from training's rows.

    Attributes:
        width: How many columns of numbers there are.
        known: For each column of labels, how many labels there are.
        lists: The plans of the lists in it.
        rows: For each block of features that is used, by its name, which of its rows.
        age: The row of the numbers that says how long ago an item was. Without one, its place does.
        windows: The greatest age in each window of time.
        half_lives: An item of one of these ages weighs a quarter of a new one.
        products: The rows of the numbers to multiply, such as a quantity and a price: `(2, pairs)`.
        kinds: The columns of labels that get the numbers summed up for each label.
    """

    width: int
    known: tuple[int, ...]
    lists: tuple["Plan", ...]
    rows: dict[str, np.ndarray] = field(default_factory=dict)
    age: int | None = None
    windows: tuple[float, ...] = ()
    half_lives: tuple[float, ...] = ()
    products: np.ndarray | None = None
    kinds: tuple[int, ...] = ()

    def labelled(self) -> np.ndarray:
        """Of the records' plan: for each feature, whether it holds codes of labels."""
        blocks = (each for plan in (self, *self.lists) for each in plan.rows.items())
        return np.array([name.startswith("codes") for name, rows in blocks for _ in rows], np.bool_)

    def only(self, features: np.ndarray) -> "Plan":
        """Of the records' plan: one that gives just these features, which ascend."""
        flags = iter(np.isin(np.arange(len(self.labelled())), features))

        def narrowed(plan: Plan) -> Plan:
            rows = {name: each[[next(flags) for _ in each]] for name, each in plan.rows.items()}
            return replace(plan, rows={name: each for name, each in rows.items() if len(each)})

        return replace(narrowed(self), lists=tuple(map(narrowed, self.lists)))


#: By name, what works out each block of features: a matrix with a column for each parent.
Blocks = dict[str, Callable[[], Array]]


def features(records: Level, plan: Plan, arrays: Arrays = NUMPY) -> Array:
    """`(features, records)` singles. A plan without features gives one row of zeros, since trees need one."""
    with np.errstate(all="ignore"):
        found = _chosen(own_blocks(records, arrays), plan)
        for items, inner in zip(records.lists, plan.lists, strict=True):
            found += _chosen(Summaries(items, inner, records.count, arrays).outer(), inner)
    return arrays.cat(found or [arrays.row(arrays.arange(records.count) * 0)])


def own_blocks(records: Level, arrays: Arrays) -> Blocks:
    blocks: Blocks = {} if records.numbers is None else {"numbers": lambda: records.numbers}
    if records.labels:
        blocks["codes"] = lambda: _codes(records, arrays)
    return blocks


def _chosen(blocks: Blocks, plan: Plan) -> list[Array]:
    return [blocks[name]()[rows] for name, rows in plan.rows.items()]


def _codes(level: Level, arrays: Arrays) -> Array:
    codes = arrays.cat([arrays.row(each) for each in level.labels])
    return arrays.where((codes >= 0) & (codes < MAX_LABEL_CODES), codes, np.nan)


class Summaries:
    """The blocks of features that one list gives its parents. Nothing is worked out until a block needs it."""

    def __init__(self, items: Level, plan: Plan, parents: Any, arrays: Arrays) -> None:
        self.items, self.plan, self.parents, self.arrays = items, plan, parents, arrays

    def inner(self) -> Blocks:
        """For a list within a list. These become numbers of its parent items, so they are few."""
        blocks: Blocks = {"size": lambda: self._sizes}
        if self._has_values:
            blocks |= {"mean": lambda: self._means, "sum": lambda: self._sums, "most": self._most}
            if self.plan.age is not None:
                blocks["recent means"] = self._recent_means
        for column, known in enumerate(self.plan.known):
            blocks[f"distinct {column}"] = partial(self._distinct, column)
            blocks[f"shares {column}"] = partial(self._shares, column, min(known, INNER_LABELS))
        return blocks

    def outer(self) -> Blocks:
        """For a record's own list, the plainest first."""
        blocks: Blocks = {"size": lambda: self._sizes}
        ordered, values = self.items.after is not None, self._has_values
        if values:
            blocks |= {"mean": lambda: self._means, "sum": lambda: self._sums, "most": self._most}
            blocks["least"] = lambda: -self._lists.maxima(-self._values)
        if values and ordered:
            blocks["last"] = lambda: self._last(self._values, self._lists)
        for column, known in enumerate(self.plan.known):
            blocks[f"distinct {column}"] = partial(self._distinct, column)
            blocks[f"counts {column}"] = partial(self._counts, column, min(known, OUTER_LABELS))
            blocks[f"shares {column}"] = partial(self._shares, column, min(known, OUTER_LABELS))
        if ordered and self.items.labels:
            blocks["codes last"] = lambda: self._last(_codes(self.items, self.arrays), self._lists)
        for column in self.plan.kinds:
            blocks[f"kinds {column}"] = partial(self._by_kind, column)
        if ordered:
            blocks["recent counts"] = lambda: self._lists.sums(self._ones, self._windows)
        if values and ordered:
            blocks["recent means"] = self._recent_means
            blocks["recent sums"] = lambda: self._lists.sums(self._filled, self._windows)
            blocks["first"] = lambda: self._first(self._values, self._lists)
        if values:
            blocks["spread"] = self._spread
        return blocks

    # The items.

    @cached_property
    def _lists(self) -> Any:
        return self.arrays.groups(self.items.owner, self.parents)

    @cached_property
    def _index(self) -> Array:
        return self.arrays.arange(self.items.count)

    @cached_property
    def _ones(self) -> Array:
        return self.arrays.row(self._index >= 0 if self.items.counted is None else self.items.counted)

    @cached_property
    def _children(self) -> list["Summaries"]:
        lists = zip(self.items.lists, self.plan.lists, strict=True)
        return [Summaries(items, plan, self.items.count, self.arrays) for items, plan in lists]

    @property
    def _has_values(self) -> bool:
        return self.items.numbers is not None or bool(self._matches) or any(each.rows for each in self.plan.lists)

    @cached_property
    def _age(self) -> Array:
        age = self.plan.age
        return self.arrays.row(self.items.after) if age is None else self.items.numbers[np.array([age])]

    @cached_property
    def _own(self) -> Array:
        """Each item's numbers and their products, or None."""
        numbers, pairs = self.items.numbers, self.plan.products
        return numbers if pairs is None else self.arrays.cat([numbers, numbers[pairs[0]] * numbers[pairs[1]]])

    @cached_property
    def _matches(self) -> dict[str, Array]:
        """For each label of the record, `(1, items)` flags for the items that have it, or have an item that does."""
        found = {name: self.arrays.row(flags) > 0 for name, flags in self.items.matches.items()}
        for child in self._children:
            for name, flags in child._matches.items():
                beneath = child._lists.sums(self.arrays.where(flags, child._ones, 0)) > 0
                found[name] = found[name] | beneath if name in found else beneath
        return found

    @cached_property
    def _values(self) -> Array:
        """All that is summed up: numbers, products, gaps, the same for matching items, and inner lists' features."""
        arrays, rows = self.arrays, [] if self._own is None else [self._own]
        if self.plan.age is not None:
            before = self._index - 1
            follows = (before >= 0) & arrays.equal(arrays.take(self.items.owner, before), self.items.owner)
            rows.append(arrays.where(follows, arrays.take(self._age, before) - self._age, np.nan))
        for flags in self._matches.values():
            rows.append(arrays.where(flags, self._ones, 0))
            rows += [] if self._own is None else [arrays.where(flags, self._own, np.nan)]
        rows += itertools.chain.from_iterable(_chosen(child.inner(), child.plan) for child in self._children)
        values = arrays.cat(rows)
        return values if self.items.counted is None else arrays.where(self.items.counted, values, np.nan)

    @cached_property
    def _filled(self) -> Array:
        return self._zero_for_nan(self._values)

    @cached_property
    def _valued(self) -> Array:
        return self._one_for_value(self._values)

    def _zero_for_nan(self, values: Array) -> Array:
        return self.arrays.where(self.arrays.isnan(values), 0, values)

    def _one_for_value(self, values: Array) -> Array:
        return self.arrays.where(self.arrays.isnan(values), 0, self._ones)

    @cached_property
    def _decays(self) -> Array:
        lives = np.array(self.plan.half_lives, np.float32)[:, None]
        roots = lives / (lives + self.arrays.where(self._age > 0, self._age, 0))
        return roots * roots

    @cached_property
    def _windows(self) -> Array:
        """Weights for sums."""
        inside = self._age <= np.array(self.plan.windows, np.float32)[:, None]
        return self.arrays.cat([self.arrays.where(inside, self._ones, 0), self._decays])

    # Their summaries.

    @cached_property
    def _sizes(self) -> Array:
        return self.arrays.row(self.items.sizes)

    @cached_property
    def _sums(self) -> Array:
        return self._lists.sums(self._filled)

    @cached_property
    def _value_counts(self) -> Array:
        return self._lists.sums(self._valued)

    @cached_property
    def _means(self) -> Array:
        return self._sums / self._value_counts

    def _most(self) -> Array:
        return self._lists.maxima(self._values)

    def _spread(self) -> Array:
        """The mean distance from the mean."""
        gaps = self._zero_for_nan(self._values - self.arrays.take(self._means, self.items.owner))
        return self._lists.sums(self.arrays.where(gaps < 0, -gaps, gaps)) / self._value_counts

    def _recent_means(self) -> Array:
        latest = self.arrays.row(self.items.after) < np.array(_LAST_ITEMS, np.float32)[:, None]
        weights = self.arrays.cat([self.arrays.where(latest, self._ones, 0), self._decays])
        return self._lists.sums(self._filled, weights) / self._lists.sums(self._valued, weights)

    def _places(self, values: Array) -> Array:
        return self.arrays.where(self.arrays.isnan(values), np.nan, self.arrays.row(self._index))

    def _last(self, values: Array, groups: Any) -> Array:
        return self.arrays.pick(values, groups.maxima(self._places(values)))

    def _first(self, values: Array, groups: Any) -> Array:
        return self.arrays.pick(values, -groups.maxima(-self._places(values)))

    def _distinct(self, column: int) -> Array:
        owners, codes, _ = tally(self.items.labels[column], self.items.owner, self.arrays)
        return self.arrays.groups(owners, self.parents).sums(self.arrays.row(codes >= 0))

    def _by_label(self, column: int, width: int) -> Any:
        """A group for each of the `width` commonest labels in each list."""
        codes = self.items.labels[column]
        cells = self.arrays.where((codes >= 0) & (codes < width), codes * self.parents + self.items.owner, -1)
        return self.arrays.groups(cells, self.parents * width)

    def _counts(self, column: int, width: int) -> Array:
        return self._by_label(column, width).sums(self._ones).reshape(width, self.parents)

    def _shares(self, column: int, width: int) -> Array:
        return self._counts(column, width) / self._lists.sums(self._ones)

    def _by_kind(self, column: int) -> Array:
        """As for measurements, where a label says what the value is of."""
        width, values = self.plan.known[column], self.items.numbers
        groups = self._by_label(column, width)
        sums = groups.sums(self._zero_for_nan(values))
        last, means = self._last(values, groups), sums / groups.sums(self._one_for_value(values))
        blocks = [means, last, -groups.maxima(-values), groups.maxima(values), sums, last - self._first(values, groups)]
        return self.arrays.cat(blocks).reshape(self.plan.width * width * len(blocks), self.parents)
