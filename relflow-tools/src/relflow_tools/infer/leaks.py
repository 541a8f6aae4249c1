"""Finds a column that gives a target away, by predicting each half of the sample from the other half."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from relflow_tools.infer.columns import Column
from relflow_tools.infer.missing_markers import unmarked

Codes = NDArray[np.int64]

#: A leak leaves at most this share of the error of always giving the same answer.
_CLASS_ERROR, _RANK_ERROR = 0.01, 0.02
#: Nulls that leave at most this share of it are worth a remark, as a match in 97% of rows is if 9% or more are true.
_SUSPECT_ERROR = 1 / 3
#: How many records must differ from the commonest answer. With fewer, an honest column is often flawless by luck.
_EVIDENCE, _EVIDENCE_OF_COPY = 30, 10
_MOST_CLASSES = 20


@dataclass(frozen=True)
class _Coded:
    """Values as their ranks among the distinct ones, with -1 for null."""

    codes: Codes
    ordered: bool


def _coded(column: Column, places: Codes | None = None) -> _Coded:
    """All values, or those at `places`. A list counts as its length, and a struct as whether it is there.

    A marker counts as null. Sensors fail together, so one's marker would otherwise give another's away.
    """
    values = unmarked(column.values, column.marker)
    if column.nested:
        values = pa.array(column.sizes if column.listed else np.zeros(len(values)), mask=np.asarray(values.is_null()))
    values = values if places is None else values.take(places)
    kinds = (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal, pa.types.is_temporal)
    levels = values.drop_null().unique().sort()
    codes = np.asarray(pc.index_in(values, levels).fill_null(-1), dtype=np.int64)
    return _Coded(codes, any(kind(values.type) for kind in kinds))


class Leaks:
    """The judge for one target."""

    def __init__(self, target: Column) -> None:
        self.target, coded = target, _coded(target)
        self.known = np.flatnonzero(coded.codes >= 0)
        self.answers = coded.codes[self.known]
        self.counts = np.bincount(self.answers)
        self.quantity = coded.ordered and len(self.counts) > _MOST_CLASSES
        records = target.owners["/"][self.known]
        self.half = np.random.default_rng(0).random(records.max() + 1)[records] < 0.5

    def reason(self, column: Column) -> str | None:
        if self.target.listed and self.target.sizes.sum() >= _EVIDENCE and column.values.equals(self.target.values):
            return f"gives {self.target.address} away: it is a copy of it"
        if self.target.nested:
            copied = (member.target.title for member in self._members if member._is_copied_by(column))
            return next((f"gives {self.target.address} away: it repeats its {name}" for name in copied), None)
        clue = self._beside(column)
        how = self._how(clue) if np.ptp(clue.codes) else None
        if how and column.listed:
            how = "its length tells the answer"
        return how and f"gives {self.target.address} away: {how}"

    @cached_property
    def _members(self) -> "list[Leaks]":
        """The judges for the single values of a struct, such as the two that say how long a wait lasted."""
        members = () if self.target.listed else self.target.children
        return [Leaks(each) for each in members if not each.nested and len(each.present)]

    def _is_copied_by(self, column: Column) -> bool:
        """Only a copy counts, since an honest column may tell a part of an answer, as a date does a cut-off wait."""
        if column.nested or len(self.answers) - self.counts.max() < _EVIDENCE:
            return False
        ranks = np.unique(self._beside(column).codes, return_inverse=True)[1]
        return np.array_equal(ranks, self.answers) or np.array_equal(ranks.max() - ranks, self.answers)

    def suspicion(self, column: Column) -> str | None:
        """A remark on a column that is missing, or an empty list, nearly just when the target has one answer."""
        empty = column.listed and np.count_nonzero(column.sizes == 0) > column.values.null_count
        if self.target.nested or not (empty or column.values.null_count or column.marker is not None):
            return None
        wrong = self._mismatches(self._beside(column).codes < int(empty), _SUSPECT_ERROR)
        if wrong is None:
            return None
        share = 1 - wrong / len(self.answers)
        return (
            f"it may be a leak, since whether it is {'empty' if empty else 'missing'} matches {self.target.address} "
            f"in {share:.0%} of rows"
        )

    def _mismatches(self, missing: NDArray[np.bool_], most: float) -> int | None:
        """How often `missing` fails to tell one answer from the rest, if that is at most `most` of a guess's errors."""
        total = len(self.answers)
        for answer in np.flatnonzero(np.minimum(self.counts, total - self.counts) >= _EVIDENCE)[:_MOST_CLASSES]:
            wrong = int(np.count_nonzero(missing != (self.answers == answer)))
            if min(wrong, total - wrong) <= most * min(self.counts[answer], total - self.counts[answer]):
                return min(wrong, total - wrong)
        return None

    def _beside(self, column: Column) -> _Coded:
        """The column's value for each answer. From a list that the target is not in, that of the last item."""
        level = [each for each in self.target.owners if each in column.owners][-1]
        owners, wanted = column.owners[level], self.target.owners[level][self.known]
        last = (np.searchsorted(owners, wanted, side="right") - 1).clip(min=0)
        coded = _coded(column, last)
        return _Coded(np.where(owners[last] == wanted, coded.codes, -1), coded.ordered)

    def _how(self, clue: _Coded) -> str | None:
        answers, total = self.answers, len(self.answers)
        surprises = total - self.counts.max()
        pairs = len(np.unique(clue.codes * len(self.counts) + answers))
        if surprises >= _EVIDENCE_OF_COPY and total >= 3 * pairs == 3 * len(self.counts) == 3 * len(set(clue.codes)):
            return "it is the same answer under other labels"
        if self._mismatches(clue.codes < 0, _CLASS_ERROR) is not None:
            return "whether it is missing tells the answer"
        if not self.quantity:
            return self._classifies(clue, answers, "it alone predicts the answer")
        if surprises >= _EVIDENCE_OF_COPY and self._ranks(clue):
            return "it alone puts the answers in order"
        usual = self.counts.argmax()
        value = self.target.values[self.known[np.argmax(answers == usual)]]
        return self._classifies(clue, (answers == usual).astype(np.int64), f"it alone tells whether that is {value}")

    def _classifies(self, clue: _Coded, answers: Codes, finding: str) -> str | None:
        surprises = len(answers) - np.bincount(answers).max()
        if surprises < _EVIDENCE:
            return None
        wrong = np.count_nonzero(self._predicted(clue, answers) != answers)
        if wrong > _CLASS_ERROR * surprises:
            return None
        return f"{finding}, with {wrong:,} mistakes in {len(answers):,} held-out values"

    def _ranks(self, clue: _Coded) -> bool:
        ranks = (np.cumsum(self.counts) - self.counts / 2)[self.answers]
        if np.square(ranks - self._predicted(clue, ranks, mean=True)).mean() <= _RANK_ERROR * ranks.var():
            return True
        # Neighbours are far apart in a small sample, where a rank correlation, which fits nothing, still sees it.
        counts = np.bincount(clue.codes + 1)
        own = (np.cumsum(counts) - counts / 2)[clue.codes + 1]
        return clue.ordered and bool(np.corrcoef(own, ranks)[0, 1] ** 2 >= 1 - _RANK_ERROR / 2)

    def _predicted(self, clue: _Coded, answers: np.ndarray, *, mean: bool = False) -> np.ndarray:
        """The other half's answer for the same value, or for the next one if values have an order."""
        codes, half = clue.codes + 1, self.half
        counts = np.bincount(codes)
        if clue.ordered and np.count_nonzero(counts) > 2 * _MOST_CLASSES:
            # Repeated records would be recognised by any precise number, so all of a rare value go to one half.
            half = np.where(counts[codes] < 0.02 * len(codes), codes % 2 == 0, half)
        predicted = np.full(len(codes), -1.0)
        for taught in (half, ~half) if half.any() and not half.all() else ():
            seen, places = np.unique(codes[taught], return_inverse=True)
            if mean:
                table = np.bincount(places, answers[taught]) / np.bincount(places)
            else:
                width = answers.max() + 1
                pairs, votes = np.unique(places * width + answers[taught], return_counts=True)
                pairs = pairs[np.argsort(-votes, kind="stable")]
                table = pairs[np.unique(pairs // width, return_index=True)[1]] % width
            nearest = np.searchsorted(seen, codes[~taught]).clip(max=len(seen) - 1)
            predicted[~taught] = table[nearest]
        return predicted
