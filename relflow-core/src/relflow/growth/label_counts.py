"""How often training has met each label, in a form that can be sampled without reading it all."""

import numpy as np
from numpy.typing import NDArray

from relflow.arrow.layouts import Indices

_BLOCK = 64


class Exposures:
    def __init__(self) -> None:
        self.counts: Indices = np.zeros(0, dtype=np.int64)  # a whole number of blocks
        self._blocks: Indices = np.zeros(0, dtype=np.int64)
        self.total = 0

    def reserve(self, capacity: int) -> None:
        more = -(-capacity // _BLOCK) - len(self._blocks)
        if more > 0:
            self.counts = np.pad(self.counts, (0, more * _BLOCK))
            self._blocks = np.pad(self._blocks, (0, more))

    def add(self, slots: Indices, exposures: Indices) -> None:
        """`slots` are distinct."""
        self.counts[slots] += exposures
        np.add.at(self._blocks, slots // _BLOCK, exposures)
        self.total += int(exposures.sum())

    def quantiles(self, fractions: NDArray[np.float64]) -> Indices:
        """The slot at each fraction of all exposures, so uniform fractions give slots by frequency."""
        wanted = (fractions * self.total).astype(np.int64)
        ends = np.cumsum(self._blocks)
        block = np.searchsorted(ends, wanted, side="right")
        left = wanted - (ends[block] - self._blocks[block])
        within = (np.cumsum(self.counts.reshape(-1, _BLOCK)[block], axis=1) <= left[:, None]).sum(axis=1)
        slots: Indices = block * _BLOCK + within
        return slots
