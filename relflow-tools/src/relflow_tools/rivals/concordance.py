"""Harrell's concordance, shared out among the answers so that it can be resampled as a mean is."""

from dataclasses import dataclass

import numpy as np

from relflow_data.nested_paths import Indices
from relflow_tools.rivals.levels import Flags, Numbers


@dataclass(frozen=True)
class Waits:
    """How long each lasted, and whether it ended in the event.

    Two can be compared if one ended in the event before the other ended, or just as the other was cut off.
    """

    durations: Numbers
    observed: Flags
    weights: Numbers | None = None

    def __getitem__(self, rows: Indices | Flags) -> "Waits":
        return Waits(self.durations[rows], self.observed[rows], self.copies[rows])

    @property
    def copies(self) -> Numbers:
        return np.ones(len(self.durations)) if self.weights is None else self.weights

    @property
    def landmarks(self) -> Numbers:
        """The deciles of the times at which events came. A risk is the mean chance of the event by those."""
        times = np.unique(self.durations[self.observed & (self.durations > 0) & (self.copies > 0)])
        return np.asarray(np.unique(times[np.arange(1, 10) * len(times) // 10])) if len(times) else times

    @property
    def comparable(self) -> bool:
        order = self._order
        return bool((order[self.observed] < order.max(initial=0)).any())

    @property
    def _order(self) -> Indices:
        return 2 * np.unique(self.durations, return_inverse=True)[1] + ~self.observed

    def scores(self, predicted: Numbers) -> Numbers:
        """Scores whose weighted mean is the share of comparable pairs that the `predicted` waits put in order.

        Each is that share plus the answer's influence on it. Resampling them is then, to first order, resampling the
        answers and pairing them anew, at none of the cost.
        """
        order, ranks, events = self._order, np.unique(predicted, return_inverse=True)[1], self.observed
        later, longer = _beyond(order, ranks, self.copies)
        earlier, shorter = _beyond(-order, ranks.max() - ranks, events * self.copies)
        pairs, right = events * later + earlier, events * longer + shorter
        share = (self.copies @ right) / (self.copies @ pairs)
        return np.asarray(share + 2 * (right - share * pairs) / np.average(pairs, weights=self.copies))

    def exposures(self, trained: Indices) -> Numbers:
        """The events to be expected in each duration at the `trained` rows' hazard, by Nelson and Aalen's estimate."""
        times, places = np.unique(self.durations[trained], return_inverse=True)
        at_risk = np.bincount(places, self.copies[trained])[::-1].cumsum()[::-1]
        hazard = np.append(0, np.cumsum(np.bincount(places, (self.observed * self.copies)[trained]) / at_risk))
        # An event that comes before any of training's would be infinitely surprising.
        return np.asarray(hazard[np.searchsorted(times, self.durations, "right")].clip(min=0.5 / len(trained)))


def _beyond(order: Indices, ranks: Indices, weights: Numbers) -> tuple[Numbers, Numbers]:
    """For each row, the weight of those later in `order`, and of those that also rank higher. A tie is half."""
    latest_first = np.argsort(-order)
    later, higher = np.searchsorted(-order[latest_first], -order), np.zeros(len(order))
    # The first `later` rows make one block for each bit of that number, and each block is searched in order of rank.
    for bit in range(len(order).bit_length()):
        keys = (np.arange(len(order)) >> bit) * len(ranks) + ranks[latest_first]
        by_key = np.argsort(keys)
        keys, sums = keys[by_key], np.append(0, weights[latest_first][by_key].cumsum())
        rows = np.flatnonzero(later >> bit & 1)
        block = (later[rows] >> bit) - 1
        below, above = (sums[np.searchsorted(keys, block * len(ranks) + ranks[rows] + step)] for step in (0, 1))
        higher[rows] += sums[(block + 1) << bit] - (below + above) / 2
    return np.append(0, weights[latest_first].cumsum())[later], higher
