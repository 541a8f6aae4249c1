"""From each answer's score to standings, by a paired bootstrap."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from scipy import stats

import relflow as rf
from relflow_data.nested_paths import Indices
from relflow_tools.rivals.concordance import Waits
from relflow_tools.rivals.contests import Contest, Standing
from relflow_tools.rivals.levels import Flags, Numbers, as_text

_BOOTSTRAP_DRAWS, _CELLS = 2_000, 2_000_000
#: Fewer entities than this can all agree by luck, so their interval is stretched to hold zero.
_MIN_ENTITIES = 10
#: A key with fewer values than this, such as a region, is too coarse to draw by itself.
_ENOUGH_ENTITIES = 30
#: Models write single precision, so a smaller lead, relative to the score, is rounding.
_ROUNDING = 1e-6


@dataclass(frozen=True)
class Metric:
    """The mean of each answer's score, or if `rooted` the square root of that."""

    name: str
    higher_is_better: bool = False
    rooted: bool = False

    def of(self, means: Numbers) -> Numbers:
        return np.sqrt(means) if self.rooted else means


@dataclass(frozen=True)
class Entities:
    """Each row's entity, and the columns that name it."""

    codes: Indices
    columns: tuple[str, ...] = ()

    @classmethod
    def of(cls, data: pa.Table, keys: Sequence[str]) -> "Entities":
        """By as few of the first keys as will do: the records of one customer and many products are alike too."""
        codes, used = np.zeros(len(data), np.int64), list[str]()
        for key in (key for key in keys if key in data.column_names):
            own = pc.dictionary_encode(as_text(data[key].combine_chunks()), "encode").indices.to_numpy()
            distinct, codes = np.unique(codes * len(data) + own, return_inverse=True)
            used.append(key)
            if len(distinct) >= _ENOUGH_ENTITIES:
                break
        return cls(codes, tuple(used)) if used else cls(np.arange(len(data)))


@dataclass(frozen=True)
class Scorecard:
    """Each contestant's score on each of the `rows` that have an answer.

    Where the answers are `waits`, it has their predictions, whose scores depend on which other rows are chosen.
    `network` has the scores of the model's network alone, if the model is a blend.
    """

    address: str
    metric: Metric
    rows: Indices
    model: Numbers
    rivals: dict[str, Numbers]
    waits: Waits | None = None
    weights: Numbers | None = None
    network: Numbers | None = None

    def can_score(self, chosen: Flags) -> bool:
        return self.waits[chosen].comparable if self.waits else bool(chosen.any())

    def contest(self, chosen: Flags, entities: Entities, seed: int) -> Contest:
        groups = np.unique(entities.codes[self.rows[chosen]], return_inverse=True)[1]
        others = [*self.rivals.items(), *([] if self.network is None else [("network alone", self.network)])]
        entries = [self.model[chosen], *(each[chosen] for _, each in others)]
        entries = list(map(self.waits[chosen].scores, entries)) if self.waits else entries
        weights = np.ones(len(groups)) if self.weights is None else self.weights[chosen]
        totals = np.stack([np.bincount(groups, weights * each) for each in entries], 1)
        sizes, sign = np.bincount(groups, weights), 1 if self.metric.higher_is_better else -1
        scores, drawn = self.metric.of(totals.sum(0) / sizes.sum()), self.metric.of(_resampled(totals, sizes, seed))
        leads = sign * (scores[0] - scores[1:])
        bounds = np.quantile(sign * (drawn[:, :1] - drawn[:, 1:]), [0.025, 0.975], axis=0)
        low, high = leads + (bounds - leads) * _widening(sizes)
        unsure = (len(sizes) < _MIN_ENTITIES) | (np.abs(leads) <= _ROUNDING * scores[0])
        low, high = np.where(unsure, low.clip(max=0), low), np.where(unsure, high.clip(min=0), high)
        figures = np.stack([scores[1:], leads, low, high], 1).tolist()
        standings = [Standing(name, *each) for (name, _), each in zip(others, figures, strict=True)]
        network = None if self.network is None else standings.pop()
        ranked = tuple(sorted(standings, key=lambda each: each.lead))
        name, higher = self.metric.name, self.metric.higher_is_better
        few = bool(entities.columns) and _effective(sizes) < _MIN_ENTITIES
        score = float(scores[0])
        return Contest(self.address, name, higher, score, ranked, len(groups), entities.columns, few, network)


def _resampled(totals: np.ndarray, sizes: np.ndarray, seed: int) -> Numbers:
    """Each contestant's mean score in each draw of entities. All get the same draws, which makes them paired."""
    random, count, means = np.random.default_rng(seed), len(sizes), []
    step = max(1, _CELLS // count)
    for start in range(0, _BOOTSTRAP_DRAWS, step):
        draws = min(step, _BOOTSTRAP_DRAWS - start)
        picks = random.integers(count, size=(draws, count)) + count * np.arange(draws)[:, None]
        times = np.bincount(picks.ravel(), minlength=draws * count).reshape(draws, count).astype(np.float64)
        means.append(times @ totals / (times @ sizes)[:, None])
    return np.concatenate(means)


def _effective(sizes: np.ndarray) -> float:
    """The number of entities. Where a few have most of the rows, they count as that few."""
    return float(sizes.sum() ** 2 / np.square(sizes).sum())


def _widening(sizes: np.ndarray) -> float:
    """A bootstrap of few entities is too narrow, by as much as the normal interval is beside Student's."""
    count = max(2.0, _effective(sizes))
    return float(stats.t.ppf(0.975, count - 1) / stats.norm.ppf(0.975) * np.sqrt(count / (count - 1)))


@dataclass(frozen=True)
class Results:
    """How a model did beside its rivals.

    Attributes:
        contests: One for each target that could be compared.
        skipped: Why each other target was not, by its address.
        inputs: The columns that the rivals were fitted on. A nested one is named as `orders/price`.
        left_out: Why each other column was kept from them.
        training_rows: How many rows they were fitted on.
        notes: Sentences on what a reader should know, such as that some judged rows were trained on.
        overlap: The one of the notes that says so.
        training_sample: Some of the training rows, as the preprocess steps leave them, if there were any.
    """

    contests: list[Contest]
    skipped: dict[str, str]
    inputs: tuple[str, ...] = ()
    left_out: dict[str, str] = field(default_factory=dict)
    training_rows: int = 0
    notes: tuple[str, ...] = ()
    overlap: str | None = None
    training_sample: pa.Table | None = field(default=None, repr=False, compare=False)
    _cards: Sequence[Scorecard] = field(default=(), repr=False, compare=False)
    _entities: Entities | None = field(default=None, repr=False, compare=False)
    _seed: int = field(default=0, repr=False, compare=False)

    def within(self, rows: NDArray[np.bool_]) -> list[Contest]:
        """The contests on some of the judged rows, given a flag for each. Targets with no answer there have none."""
        rows = np.asarray(rows)
        if self._entities is None:
            return []
        if rows.dtype != np.bool_ or rows.shape != self._entities.codes.shape:
            raise rf.DataError(f"Choose a segment with True or False for each of {len(self._entities.codes):,} rows.")
        chosen = ((card, rows[card.rows]) for card in self._cards)
        return [card.contest(flags, self._entities, self._seed) for card, flags in chosen if card.can_score(flags)]
