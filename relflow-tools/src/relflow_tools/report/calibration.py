"""Predicted chances, in groups, beside how often they came true."""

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
