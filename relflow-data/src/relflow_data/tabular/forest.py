"""Fitted trees as plain arrays, which predict without the library that grew them."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

#: Splits times rows that are decided at once. So many stay in the processor's cache.
_DECISIONS = 2**19


@dataclass(frozen=True, eq=False)
class Forest:
    """Trees that take turns to add to each of `outputs` scores. All are padded to the same number of splits.

    Attributes:
        outputs: How many scores there are.
        features: `(splits, trees)` the feature that each split reads.
        thresholds: `(splits, trees)` singles. A value above its threshold goes right.
        missing_right: `(splits, trees)` whether NaN goes right.
        children: `(2, splits, trees)` what is left and right of each split: a later split, or `~leaf`. Split 0 is the
            root, and one that only pads has itself as both children.
        leaves: `(splits + 1, trees)` scores.
        subsets: `(splits, trees)` for a split on codes of labels, its row of `members`. Otherwise -1.
        members: `(subsets, bytes)` bits, the lowest first, for the codes that go left. All else goes right.
    """

    outputs: int
    features: np.ndarray
    thresholds: np.ndarray
    missing_right: np.ndarray
    children: np.ndarray
    leaves: np.ndarray
    subsets: np.ndarray
    members: np.ndarray

    @property
    def rounds(self) -> int:
        return int(self.leaves.shape[1] // self.outputs)

    @property
    def real(self) -> np.ndarray:
        """`(splits, trees)`: which splits do more than pad."""
        return np.asarray(self.children[0] != self.children[1])

    def used(self) -> np.ndarray:
        """The features that some split reads, ascending."""
        return np.unique(self.features[self.real])

    def renumbered(self, places: np.ndarray) -> Self:
        """The same trees, for a matrix that has feature `n` in row `places[n]`."""
        return replace(self, features=np.where(self.real, places[self.features], 0).astype(np.int32))

    def scores(self, matrix: np.ndarray) -> np.ndarray:
        """`(outputs, rows)` for `(features, rows)` singles."""
        step = max(1, _DECISIONS // self.features.size)
        parts = [self._scores(matrix[:, start : start + step]) for start in range(0, matrix.shape[1], step)]
        return np.concatenate([np.zeros((self.outputs, 0), np.float32), *parts], axis=1)

    def _scores(self, matrix: np.ndarray) -> np.ndarray:
        """Every split is decided, and rules out the leaves on its other side. In NumPy that beats walking down."""
        (splits, trees), missing, ready = self.features.shape, np.isnan(matrix), self._ready
        filled = np.concatenate([np.where(missing, -np.inf, matrix), np.where(missing, np.inf, matrix)])
        right = filled.take(ready.features + len(matrix) * ready.missing_right, axis=0) > ready.thresholds
        if len(ready.on_labels):
            most = ready.outside.shape[1] - 1
            codes = np.where(missing, most, matrix).clip(0, most).astype(np.int32)
            right[ready.on_labels] = ready.outside.take(codes[ready.features[ready.on_labels]] + ready.subset_starts)
        ruled_out = (right * ready.both_sides) ^ ready.right_side
        left_over = ready.all_leaves ^ np.bitwise_or.reduce(ruled_out.reshape(splits, trees, -1))
        leaves = np.frexp(left_over.astype(np.float32))[1] - 1
        scores = self.leaves.take(leaves * trees + np.arange(trees, dtype=np.int32)[:, None])
        return np.asarray(scores.reshape(self.rounds, self.outputs, -1).sum(0, dtype=np.float64), np.float32)

    @cached_property
    def _ready(self) -> "_Ready":
        return _Ready(self)


class _Ready:
    """What `Forest._scores` works out once. Splits are flat, and a set of a tree's leaves has a bit for each."""

    def __init__(self, forest: Forest) -> None:
        (splits, trees), kind = forest.features.shape, np.min_scalar_type(2 ** len(forest.leaves) - 1)
        sides: Any = np.zeros((2, splits, trees), np.int64)
        for split in reversed(range(splits)):
            children = forest.children[:, split].astype(np.int64)
            beneath = sides[:, children.clip(0), np.arange(trees)].sum(0)
            sides[:, split] = np.where(children < 0, 1 << (~children).clip(0), beneath) * forest.real[split]
        both = sides.sum(0)
        self.all_leaves = both[0].clip(1).astype(kind)[:, None]
        self.both_sides, self.right_side = (each.astype(kind).reshape(-1, 1) for each in (both, sides[1]))
        self.features, self.missing_right = forest.features.ravel(), forest.missing_right.ravel()
        self.thresholds = forest.thresholds.reshape(-1, 1)
        (self.on_labels,) = (forest.subsets.ravel() >= 0).nonzero()
        self.outside = np.unpackbits(np.pad(forest.members, ((0, 0), (0, 1))), axis=1, bitorder="little") == 0
        self.subset_starts = forest.subsets.ravel()[self.on_labels, None] * self.outside.shape[1]
