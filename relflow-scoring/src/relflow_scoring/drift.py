"""Warns when records are grossly unlike those of training, by the rules of `relflow.Summary.unlike`."""

import math
import warnings
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np

from relflow_scoring.columns import Column, Flags, Numbers, UnfitError
from relflow_scoring.errors import DriftWarning
from relflow_scoring.manifest_entry import Entry
from relflow_scoring.vocabularies import Vocabulary

#: With fewer records than this, chance explains too much.
FEWEST_RECORDS = 20
#: The rest are relflow's own, and tests/scoring/test_drift.py holds the two to the same verdicts.
_SAMPLE_RECORDS, _MOST_WARNINGS, _SIZE_RATIO, _MIN_SURPRISE = 4_096, 10, 8, 14
_ROUNDING, _NEARLY_ZERO = 5e-7, 1e-12


class Training:
    """What one field's values were like in training."""

    def __init__(self, entry: Entry) -> None:
        self.count: int = max(0, min(entry.get("records", int), entry.get("values", int)))
        self.missing = float(entry.get("missing", float, int))
        #: The ends of the range, and a small, the usual and a large size. Format 1 has percentiles in their place.
        self.bounds = [float(each) for each in entry.get("bounds", list, None) or ()]
        if entry.get("kind", str) == "numbers" and (stored := entry.get("percentiles", list)):
            sizes = _sizes(np.fromiter(stored, np.float64))
            typical = np.quantile(sizes, [0.1, 0.5, 0.9]).tolist() if len(sizes) else []
            self.bounds = [float(stored[0]), float(stored[-1]), *typical]
        if len(self.bounds) not in (0, 2, 5):
            raise entry.damaged("bounds")
        #: The share of new labels to expect, and the labels that are not new.
        self.unknown: float | None = entry.get("unknown", float, int, None)
        self.vocabulary: Vocabulary | None = None


@dataclass
class Tally:
    values: int = 0
    missing: int = 0
    labels: int = 0
    unknown: int = 0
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
            training = self.training[address]
            known = None if training.unknown is None else training.vocabulary
            if values is None or not present or (known is None and not training.bounds):
                return
            if self._share < 1:
                values = values.take(self._random.integers(present, size=math.ceil(present * self._share)))
            if known is not None:
                # The field's reader refuses, in its own words, what is no label.
                with suppress(UnfitError, TypeError, ValueError):
                    new = _is_new(values, known)
                    tally.labels, tally.unknown = tally.labels + len(new), tally.unknown + int(new.sum())
            elif values.kind in ("int", "float", "Decimal"):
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
    if _lost_half(missing, count, training.missing, training.count):
        return (
            f"{missing:.0%} of its values are missing, against {training.missing:.0%} in training. "
            "Check how the column was exported or joined."
        )
    if tally.labels and training.unknown is not None:
        unknown, present = tally.unknown / tally.labels, count * (1 - missing)
        if min(present, tally.labels) < FEWEST_RECORDS or not _lost_half(
            unknown, present, training.unknown, training.count
        ):
            return None
        return (
            f"{unknown:.0%} of its values are new labels, which training never met. "
            "Check their spelling, letter case and leading zeros, or train on newer rows."
        )
    if not tally.numbers:
        return None
    numbers = np.sort(np.concatenate(tally.numbers))
    percentiles = numbers[np.rint(np.linspace(0, 1, 101) * (len(numbers) - 1)).astype(np.int64)]
    present = min(count * (1 - missing), len(numbers))
    advice = "Check its unit, and how missing values are written."
    (low, high, *sizes), now = training.bounds, _sizes(percentiles)
    if sizes and present * len(now) / len(percentiles) >= FEWEST_RECORDS:
        typical, (small, usual, large) = np.median(now), sizes
        if (
            not min(small * (1 - _ROUNDING), usual / _SIZE_RATIO)
            <= typical
            <= max(large * (1 + _ROUNDING), usual * _SIZE_RATIO)
        ):
            return f"its typical size is {typical:.4g}, against {usual:.4g} in training. {advice}"
    slack = _ROUNDING * max(abs(low), abs(high)) or _NEARLY_ZERO
    outside = np.mean((percentiles < low - slack) | (percentiles > high + slack))
    if outside > 0.5 and present >= FEWEST_RECORDS:
        return f"{outside:.0%} of its values lie outside training's range, {low:.4g} to {high:.4g}. {advice}"
    return None


def _lost_half(lost: float, count: float, lost_before: float, count_before: int) -> bool:
    """Whether half the usable values that training had are `lost`, and by Chernoff's bound not by chance."""
    edge = 1 / (count_before + 2)
    now, before = np.clip(lost, 1e-9, 1 - 1e-9), np.clip(lost_before, edge, 1 - edge)
    divergence = now * np.log(now / before) + (1 - now) * np.log((1 - now) / (1 - before))
    return bool(before < now and 1 - now <= (1 - before) / 2 and lost_before < 1 and count * divergence > _MIN_SURPRISE)


def _sizes(percentiles: Numbers) -> Numbers:
    """The percentiles that are not zero, without their signs."""
    sizes = np.abs(percentiles)
    return np.asarray(sizes[sizes > _NEARLY_ZERO * np.quantile(sizes, 0.99)])


def _is_new(values: Column, known: Vocabulary) -> Flags:
    """Which labels are not `known`. Lists of labels are flattened."""
    if values.kind == "list":
        values, _ = values.items()
        if (missing := values.missing()) is not None:
            values = values.take((~missing).nonzero()[0])
    if not len(values) or values.kind not in ("str", "int", "float", "bool", "date", "Decimal", "bytes"):
        return np.zeros(0, bool)
    labels, index = values.distinct()
    new = known.find(labels) < 0
    return new if index is None else new[index]
