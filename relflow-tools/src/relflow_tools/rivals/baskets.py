"""Rivals for a list of labels: the most popular, the record's own again, and trees that choose among both."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from relflow_data.nested_paths import Indices
from relflow_data.tabular.arrays import Groups
from relflow_tools.rivals.features import Features, singles
from relflow_tools.rivals.learners import Lesson, trees
from relflow_tools.rivals.levels import Flags, Labels, Level, Numbers, Place, as_text

#: An item's weight halves at these quantiles of the items' ages.
_HALF_LIVES = (0.1, 0.4, 0.9)
#: Pairs are judged apart, so their chances can add up to more than 1. Other labels always keep about this much.
_MIN_LEFT = 0.02
#: Whole numbers up to this are exact as floats.
_MAX_EXACT_FLOAT = 2**53


@dataclass(frozen=True)
class Pairs:
    """Distinct pairs of a record and a label's code, each as one number, in order."""

    keys: Indices
    width: int

    @property
    def record(self) -> Indices:
        return self.keys // self.width

    @property
    def label(self) -> Indices:
        return self.keys % self.width


def places_within(owner: Indices) -> Indices:
    """Each item's place among those of its owner. Owners are in order."""
    return np.arange(len(owner)) - np.searchsorted(owner, owner)


class Baskets:
    """The answers are `labels`, each of a `record`. The lesson has only records that have some."""

    def __init__(self, records: Level, record: Indices, labels: Labels, lesson: Lesson) -> None:
        self.records, self.lesson, self.values = records, lesson, labels.values
        self.chain: tuple[Level, ...] = ()
        self.held, most = np.zeros(0, np.int64), 0
        # The record's own labels are in the column that foretells most of training's answers.
        width, taught = len(labels.values), records.trained[record]
        answers = (record * width + labels.codes)[taught]
        for chain in records.chains():
            for each in _labels_in(chain[-1], labels.values):
                codes = each.among(labels.values)
                hits = np.isin(answers, (chain[-1].record * width + codes)[codes >= 0]).sum()
                if hits > most:
                    self.values = pa.concat_arrays([labels.values, each.values]).unique()
                    self.chain, self.held, most = chain, each.among(self.values), hits
        self.width, self.known = len(self.values), labels.known
        self.truth = Pairs(np.unique(record * self.width + labels.codes), self.width)
        taught = np.isin(np.arange(len(records)), lesson.taught)
        weights = np.ones(len(records)) if lesson.weights is None else lesson.weights
        #: What each record's answer adds to its label's popularity.
        self.votes = weights * taught
        self.popularity = np.bincount(self.truth.label, self.votes[self.truth.record], self.width)

    def rankings(self, k: int, ages: Collection[Place], seed: int) -> Iterator[tuple[str, Indices, pa.Array]]:
        """Each rival's name, and its best `k` labels for each judged record, in order, beside their records."""
        pairs = Pairs(self._popular(k), self.width)
        yield "popularity", *self._best(pairs, k, self.popularity[pairs.label])
        if self.chain:
            pairs, times, chances = self._fitted(k, ages, seed)
            yield "boosted trees", *self._best(pairs, k, chances, self.popularity[pairs.label])
            yield "buy it again", *self._best(pairs, k, times, self.popularity[pairs.label])

    def chances(self, labels: Indices, ages: Collection[Place], seed: int) -> Numbers:
        """Where a record has just one answer: the chance of each judged record's label.

        What the trees leave over is shared among the labels that they were not offered, by popularity.
        """
        pairs, _, chances = self._fitted(1, ages, seed)
        rows, count = self.lesson.judged, len(self.records)
        offered = np.bincount(pairs.record, chances, count)[rows]
        others = self.popularity.sum() - np.bincount(pairs.record, self.popularity[pairs.label], count)[rows]
        keys, left = rows * self.width + labels, (1 - offered).clip(_MIN_LEFT)
        at = np.searchsorted(pairs.keys, keys).clip(max=len(chances) - 1)
        own = np.where(pairs.keys[at] == keys, chances[at], left * self.popularity[labels] / others.clip(1))
        return np.asarray(own / (offered + left))

    def _popular(self, k: int) -> Indices:
        """Each record of the lesson, paired with each of the `k` most popular labels."""
        rows = np.concatenate([self.lesson.train, self.lesson.validate, self.lesson.judged])
        popular = np.argsort(-self.popularity, kind="stable")[: min(k, self.known)]
        return np.sort((rows[:, None] * self.width + popular).ravel())

    def _fitted(self, k: int, ages: Collection[Place], seed: int) -> tuple[Pairs, Indices, Numbers]:
        """Each record's own labels and the popular ones, how often it holds each, and if judged, the trees' chance."""
        items, offered = self.chain[-1], self._popular(k)
        chosen = (self.held >= 0) & np.isin(items.record, offered // self.width)
        own = (items.record * self.width + self.held)[chosen]
        pairs = Pairs(np.union1d(own, offered), self.width)
        pair = np.searchsorted(pairs.keys, own)
        times = np.bincount(pair, minlength=len(pairs.keys))
        right = np.isin(pairs.keys, self.truth.keys)
        train, validate, judged = (
            np.flatnonzero(np.isin(pairs.record, each))
            for each in (self.lesson.train, self.lesson.validate, self.lesson.judged)
        )
        # A training record's own answer must not count towards its label's popularity.
        popularity = self.popularity[pairs.label] - right * self.votes[pairs.record]
        columns = [times, *self._described(pairs, pair, chosen, ages), _coarse(popularity)]
        features = Features(np.stack(columns, dtype=np.float32), [])
        chances = np.zeros(len(pairs.keys))
        lesson = Lesson(right.astype(np.int64), 2, train, validate, judged, self.lesson.weights_of(pairs.record))
        chances[judged] = trees(features, lesson, seed)[:, 1]
        return pairs, times, chances

    def _described(self, pairs: Pairs, pair: Indices, chosen: Flags, ages: Collection[Place]) -> Iterator[np.ndarray]:
        """Features of each pair. `pair` is that of each `chosen` item."""
        count, outer, lists = len(pairs.keys), self.chain[0], list(_inherited(self.chain))
        groups = Groups(pair, count)
        for items, at in lists:
            for numbers in (*items.numbers.values(), items.back):
                values = singles(numbers[at[chosen]].astype(np.float64))[None]
                yield from (groups.sums(np.nan_to_num(values))[0], -groups.maxima(-values)[0], groups.maxima(values)[0])
        dated = [items.numbers[place][at] for items, at in lists if (place := items.age(ages)) is not None]
        age = np.nan_to_num((dated[0] if dated else outer.back[lists[-1][1]])[chosen]).clip(0)
        for half_life in np.quantile(age[self.chain[-1].trained[chosen]], _HALF_LIVES):
            yield np.bincount(pair, 0.5 ** (age / (half_life or 1)), count)
        for items in self.chain:
            yield np.bincount(items.record, minlength=len(self.records))[pairs.record]
        # In what share of the record's orders, say, the label is.
        visits = np.unique(pair * len(outer) + lists[-1][1][chosen]) // len(outer)
        orders = np.bincount(outer.record, minlength=len(self.records))[pairs.record]
        yield np.bincount(visits, minlength=count) / orders.clip(1)
        yield from (singles(values)[pairs.record] for values in self.records.numbers.values())

    def _best(self, pairs: Pairs, k: int, *merits: np.ndarray) -> tuple[Indices, pa.Array]:
        judged = np.flatnonzero(np.isin(pairs.record, self.lesson.judged))
        order = judged[np.lexsort((*(-each[judged] for each in reversed(merits)), pairs.record[judged]))]
        best = order[places_within(pairs.record[order]) < k]
        return pairs.record[best], self.values.take(pairs.label[best])


def _inherited(chain: Sequence[Level]) -> Iterator[tuple[Level, Indices]]:
    """Each list of a chain, innermost first, and for each innermost item the item of that list that it is in."""
    places = np.arange(len(chain[-1]))
    for items in reversed(chain):
        yield items, places
        places = items.owner[places]


def _labels_in(items: Level, answers: pa.Array) -> Iterator[Labels]:
    """If the answers are whole numbers, a column of those may hold labels too."""
    yield from items.labels.values()
    if pc.all(pc.ascii_is_decimal(answers)).as_py():
        for numbers in items.numbers.values():
            if not np.nansum(numbers % 1) and not (np.abs(numbers) > _MAX_EXACT_FLOAT).any():
                yield Labels.of(as_text(pa.array(numbers, from_pandas=True).cast(pa.int64())), items.trained)


def _coarse(counts: np.ndarray) -> Numbers:
    """Exact counts would name a label, and then one less would give the answer away."""
    return np.asarray(np.floor(2 * np.log2(1.0 + counts)))
