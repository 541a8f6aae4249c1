"""Warns when records are grossly unlike those of training, by the rules of `relflow.Summary.unlike`."""

import math
import warnings
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from relflow_scoring.columns import Column, Numbers
from relflow_scoring.documents import Entry
from relflow_scoring.errors import DriftWarning

#: With fewer records than this, chance explains too much.
FEWEST_RECORDS = 20
#: The rest are relflow's own, and tests/scoring/test_drift.py holds the two to the same verdicts.
_SAMPLE_RECORDS, _MOST_WARNINGS, _TIMES, _SURPRISE = 4_096, 10, 8, 14


class Training:
    """What one field's values were like in training."""

    def __init__(self, entry: Entry) -> None:
        self.count: int = max(0, min(entry.get("records", int), entry.get("values", int)))
        self.missing = float(entry.get("missing", float, int))
        stored = entry.get("percentiles", list) if entry.get("kind", str) == "numbers" else []
        self.percentiles = np.fromiter(stored, np.float64)


@dataclass
class Tally:
    values: int = 0
    missing: int = 0
    numbers: list[Numbers] = field(default_factory=list)


class Watch:
    """Tallies the values of one call's `total` records. Of many, it keeps the same share of each run's numbers."""

    def __init__(self, training: Mapping[str, Training], total: int) -> None:
        self.training, self.records, self._share = training, min(total, _SAMPLE_RECORDS), _SAMPLE_RECORDS / total
        self.tallies: dict[str, Tally] = defaultdict(Tally)
        self._random = np.random.default_rng(0)

    def add(self, address: str, shown: int, present: int, values: Column | None = None) -> None:
        """Of the values that no mask hides, so many are `present`."""
        if shown and address in self.training:
            tally = self.tallies[address]
            tally.values, tally.missing = tally.values + shown, tally.missing + shown - present
            if values is not None and present and values.kind in ("int", "float", "Decimal"):
                if self._share < 1:
                    values = values.take(self._random.integers(present, size=math.ceil(present * self._share)))
                tally.numbers.append(values.numbers())

    def warn(self) -> None:
        notes = [
            f"{address}: {how}"
            for address, training in self.training.items()
            if (how := _unlike(self.tallies[address], self.records, training))
        ]
        if len(notes) > _MOST_WARNINGS:
            notes[_MOST_WARNINGS - 1 :] = [f"{len(notes) - _MOST_WARNINGS + 1:,} more fields are unlike training's."]
        for note in notes:
            warnings.warn(note, DriftWarning, stacklevel=3)


def _unlike(tally: Tally, records: int, training: Training) -> str | None:
    count = min(records, tally.values)
    if count < FEWEST_RECORDS or not training.count:
        return None
    missing = tally.missing / tally.values
    if _emptier(missing, count, training):
        return (
            f"{missing:.0%} of its values are missing, against {training.missing:.0%} in training. "
            "Check how the column was exported or joined."
        )
    if not tally.numbers or not len(training.percentiles):
        return None
    numbers = np.sort(np.concatenate(tally.numbers))
    percentiles = numbers[np.rint(np.linspace(0, 1, 101) * (len(numbers) - 1)).astype(np.int64)]
    present = min(count * (1 - missing), len(numbers))
    advice = "Check its unit, and how missing values are written."
    now, before = (np.abs(each[each != 0]) for each in (percentiles, training.percentiles))
    if len(before) and present * len(now) / len(percentiles) >= FEWEST_RECORDS:
        typical, (small, usual, large) = np.median(now), np.quantile(before, [0.1, 0.5, 0.9])
        if not min(small, usual / _TIMES) <= typical <= max(large, usual * _TIMES):
            return f"its typical size is {typical:.4g}, against {usual:.4g} in training. {advice}"
    low, high = training.percentiles[[0, -1]]
    outside = np.mean((percentiles < low) | (percentiles > high))
    if outside > 0.5 and present >= FEWEST_RECORDS:
        return f"{outside:.0%} of its values lie outside training's range, {low:.4g} to {high:.4g}. {advice}"
    return None


def _emptier(missing: float, count: int, training: Training) -> bool:
    """Whether half the values that training had are gone, and by Chernoff's bound not by chance."""
    edge = 1 / (training.count + 2)
    now, before = np.clip(missing, 1e-9, 1 - 1e-9), np.clip(training.missing, edge, 1 - edge)
    divergence = now * np.log(now / before) + (1 - now) * np.log((1 - now) / (1 - before))
    halved = before < now and 1 - now <= (1 - before) / 2
    return bool(halved and training.missing < 1 and count * divergence > _SURPRISE)
