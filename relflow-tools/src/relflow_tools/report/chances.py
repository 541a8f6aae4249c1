"""Predicted chances beside how often they came true, and what acting on them would catch at each threshold."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

_BINS, _ANSWERS_IN_A_BIN = 10, 20


@dataclass(frozen=True)
class Bin:
    """Predictions of about one probability, and how often they came true."""

    predicted: float
    actual: float
    count: int


def groups(predicted: NDArray[np.float64], most: int = _BINS) -> list[NDArray[np.bool_]]:
    """The members of groups of about equal size, the lowest first. Equal predictions stay together."""
    count = int(np.clip(len(predicted) // _ANSWERS_IN_A_BIN, 1, most))
    group = np.searchsorted(np.quantile(predicted, np.arange(1, count) / count), predicted)
    return [group == each for each in np.unique(group)]


def binned(pairs: pa.Table | None) -> list[Bin]:
    if pairs is None or not len(pairs):
        return []
    predicted, actual = (pairs[name].to_numpy().astype(np.float64) for name in ("predicted", "actual"))
    return [Bin(float(predicted[at].mean()), float(actual[at].mean()), int(at.sum())) for at in groups(predicted)]


#: The table has a threshold that flags about each of these shares, and the usual one half.
_SHARES = (0.01, 0.02, 0.05, 0.1, 0.2, 0.3, 0.5, 0.75)
#: A threshold is rounded before it is scored, so the figures are those of the number that a reader types.
_DIGITS = 3


@dataclass(frozen=True)
class Threshold:
    """Saying yes from this probability up flags the share `flagged`. `lift` is `precision` over the base rate."""

    threshold: float
    flagged: float
    precision: float
    recall: float
    lift: float


def table(pairs: pa.Table | None) -> list[Threshold]:
    """A few round thresholds, the strictest first."""
    if pairs is None or not len(pairs):
        return []
    near = np.quantile(pairs["predicted"].to_numpy(), 1 - np.array(_SHARES))
    return _scored(pairs, np.array([0.5, *(float(f"{each:.{_DIGITS}g}") for each in near)]))


def curve(pairs: pa.Table, points: int) -> list[Threshold]:
    """Thresholds that flag evenly growing shares, up to all."""
    return _scored(pairs, np.quantile(pairs["predicted"].to_numpy(), np.arange(points) / points, method="higher"))


def _scored(pairs: pa.Table, thresholds: NDArray[np.float64]) -> list[Threshold]:
    """Without those that flag nothing. Answers that are all alike have nothing to tell apart, and get none."""
    predicted, actual = pairs["predicted"].to_numpy(), pairs["actual"].to_numpy().astype(np.bool_)
    if actual.all() or not actual.any():
        return []
    thresholds = np.unique(thresholds)[::-1]
    # In single precision, as `predict --threshold` compares a model's chances.
    predicted, limits = predicted.astype(np.float32), thresholds.astype(np.float32)
    flagged, caught = (len(each) - np.searchsorted(np.sort(each), limits) for each in (predicted, predicted[actual]))
    total, true = len(actual), int(actual.sum())
    return [
        Threshold(threshold, count / total, right / count, right / true, right / count * total / true)
        for threshold, count, right in zip(thresholds.tolist(), flagged.tolist(), caught.tolist(), strict=True)
        if count
    ]
