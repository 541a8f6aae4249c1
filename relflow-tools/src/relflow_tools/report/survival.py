"""What became of a target's waits, by Kaplan and Meier's estimate, which allows for those that were cut short."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from relflow_tools.report.chances import Bin, groups

_GROUPS, _POINTS = 4, 100
#: More lines than this cannot be told apart in one plot.
_MAX_HORIZONS = 5


@dataclass(frozen=True)
class Curve:
    """`count` answers with predicted waits from `shortest` to `longest`, and the share `waiting` after each time."""

    shortest: float
    longest: float
    count: int
    times: list[float]
    waiting: list[float]


@dataclass(frozen=True)
class Horizon:
    """The predicted chance of the event by a time, beside how often it came in the bins that were watched so long."""

    horizon: float
    calibration: list[Bin]


def curves(waits: pa.Table | None) -> list[Curve]:
    """Of groups of about equal size, the shortest predicted waits first. Each ends where its last wait does."""
    if waits is None or not len(waits):
        return []
    predicted, found = waits["predicted"].to_numpy(), []
    for members in groups(predicted, _GROUPS):
        own, some = predicted[members], waits.filter(members)
        times = np.linspace(0, some["actual"].to_numpy().max(), _POINTS)
        found.append(
            Curve(float(own.min()), float(own.max()), len(own), times.tolist(), _waiting(some, times).tolist())
        )
    return found


def horizons(chances: pa.Table | None) -> list[Horizon]:
    """Of many, a few that are spread evenly."""
    if chances is None or not len(chances):
        return []
    column = chances["horizon"].to_numpy()
    every = np.unique(column)
    chosen = every[np.linspace(0, len(every) - 1, min(len(every), _MAX_HORIZONS)).round().astype(np.int64)]
    return [Horizon(float(each), _binned(chances.filter(column == each), each)) for each in chosen]


def _binned(chances: pa.Table, horizon: float) -> list[Bin]:
    """A bin's `count` is of the answers that say whether the event came by then."""
    predicted, durations, observed = (chances[name].to_numpy() for name in ("predicted", "actual", "observed"))
    if durations.max() < horizon and not observed.all():
        return []
    bins = []
    for members in groups(predicted):
        waiting = float(_waiting(chances.filter(members), np.array([horizon]))[0])
        # Past a group's last wait, its curve is known only if it has come down to zero.
        if durations[members].max() >= horizon or not waiting:
            settled = int((observed | (durations >= horizon))[members].sum())
            bins.append(Bin(float(predicted[members].mean()), 1 - waiting, settled))
    return bins


def _waiting(waits: pa.Table, times: NDArray[np.float64]) -> NDArray[np.float64]:
    from scipy import stats  # It is slow to import.

    sample = stats.CensoredData.right_censored(waits["actual"].to_numpy(), ~waits["observed"].to_numpy())
    return np.asarray(stats.ecdf(sample).sf.evaluate(times), np.float64)
