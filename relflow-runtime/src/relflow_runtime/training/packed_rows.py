"""Lets a short fit of a large table use memory only for the rows that it meets."""

import numpy as np
import torch
from torch import Tensor

from relflow.growth.table import zeros_like


class PackedRows:
    """Gives a table's rows places from zero up, in the order met.

    An array of zeros takes memory only where it is written, a page at a time, and scattered rows soon touch every page.
    """

    def __init__(self) -> None:
        self._places = np.zeros(0, np.int64)  # by slot: one more than the place, or zero for none
        self._count = 0

    def places(self, slots: Tensor, capacity: int) -> Tensor:
        """For distinct slots, on the CPU."""
        if len(self._places) < capacity:
            self._places = np.pad(self._places, (0, capacity - len(self._places)))
        given = slots.numpy()
        new = given[self._places[given] == 0]
        self._places[new] = np.arange(self._count + 1, self._count + 1 + len(new))
        self._count += len(new)
        return torch.from_numpy(self._places[given] - 1)

    def unpacked(self, rows: Tensor) -> Tensor:
        """Packed `rows`, each at its slot."""
        (slots,) = self._places.nonzero()
        met = rows.index_select(0, torch.from_numpy(self._places[slots] - 1))
        return zeros_like(rows).index_copy_(0, torch.from_numpy(slots), met)
