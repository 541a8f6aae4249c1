"""Harrell's concordance, shared out among the answers so that it can be resampled as a mean is."""

from dataclasses import dataclass

import numpy as np

from relflow_tools.explaining.paths import Indices
from relflow_tools.rivals.levels import Flags, Numbers


@dataclass(frozen=True)
class Waits:
    """How long each lasted, and whether it ended in the event.

    Two can be compared if one ended in the event before the other ended, or just as the other was cut off.
    """

    durations: Numbers
    observed: Flags

    def __getitem__(self, rows: Indices | Flags) -> "Waits":
        return Waits(self.durations[rows], self.observed[rows])

    @property
    def comparable(self) -> bool:
        order = self._order
        return bool((order[self.observed] < order.max(initial=0)).any())

    @property
    def _order(self) -> Indices:
        return 2 * np.unique(self.durations, return_inverse=True)[1] + ~self.observed

    def scores(self, predicted: Numbers) -> Numbers:
        """Scores whose mean is the share of comparable pairs that the `predicted` waits put in order.

        Each is that share plus the answer's influence on it. Resampling them is then, to first order, resampling the
        answers and pairing them anew, at none of the cost.
        """
        order, ranks, events = self._order, np.unique(predicted, return_inverse=True)[1], self.observed
        later, longer = _beyond(order, ranks, np.ones_like(events))
        earlier, shorter = _beyond(-order, ranks.max() - ranks, events)
        pairs, right = events * later + earlier, events * longer + shorter
        share = right.sum() / pairs.sum()
        return np.asarray(share + 2 * (right - share * pairs) / pairs.mean())

    def exposures(self, trained: Indices) -> Numbers:
        """The events to be expected in each duration at the `trained` rows' hazard, by Nelson and Aalen's estimate."""
        times, places = np.unique(self.durations[trained], return_inverse=True)
        at_risk = np.bincount(places)[::-1].cumsum()[::-1]
        hazard = np.append(0, np.cumsum(np.bincount(places, self.observed[trained]) / at_risk))
        # An event that comes before any of training's would be infinitely surprising.
        return np.asarray(hazard[np.searchsorted(times, self.durations, "right")].clip(min=0.5 / len(trained)))


def _beyond(order: Indices, ranks: Indices, counted: Flags) -> tuple[Indices, Numbers]:
    """For each row, how many `counted` ones are later in `order`, and how many of those rank higher. A tie is half."""
    latest_first = np.flatnonzero(counted)[np.argsort(-order[counted])]
    later, higher = np.searchsorted(-order[latest_first], -order), np.zeros(len(order))
    # The first `later` rows make one block for each bit of that number, and each block is searched in order of rank.
    for bit in range(len(latest_first).bit_length()):
        keys = np.sort((np.arange(len(latest_first)) >> bit) * len(ranks) + ranks[latest_first])
        rows = np.flatnonzero(later >> bit & 1)
        block = (later[rows] >> bit) - 1
        sought = block * len(ranks) + ranks[rows]
        higher[rows] += ((block + 1) << bit) - (np.searchsorted(keys, sought) + np.searchsorted(keys, sought + 1)) / 2
    return later, higher
