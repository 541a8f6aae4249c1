"""The few array operations that features and scores are written in.

These are NumPy's. An export gives the same code a subclass that records a graph, so the arithmetic is written once.
A tree jumps at its thresholds, so both must round alike: features are singles, made only by + - * /, and sums are
taken in doubles, where their order makes no difference that a single could hold.

A matrix is `(columns, items)`, and NaN stands for no value.
"""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from relflow_data.tabular.forest import Forest

#: NumPy's, or a symbol in a graph. Both have arithmetic, `<`, `>`, `&`, `|`, `~`, `reshape`, and `[rows]`.
Array: TypeAlias = Any


class Groups:
    """Items that each belong to one of `count` groups, or to none if their `owner` is -1."""

    def __init__(self, owner: Array, count: Any) -> None:
        self.owner, self.count = owner, count
        # Runs of neighbours are reduced several times as fast as scattered items.
        self._in_runs = bool(len(owner) and owner[0] >= 0 and (owner[1:] >= owner[:-1]).all())
        self._starts = np.flatnonzero(np.diff(owner, prepend=-1)) if self._in_runs else None

    def sums(self, values: Array, weights: Array = None) -> Array:
        """`(columns, groups)`. With `(w, items)` weights, that for each of their rows, one beneath another."""
        if weights is not None:
            return np.concatenate([self.sums(values * each) for each in weights])
        return self._reduced(np.add, values.astype(np.float64), 0).astype(np.float32)

    def maxima(self, values: Array) -> Array:
        """`(columns, groups)`, passing over NaN and -inf. A group with no value has NaN."""
        found = self._reduced(np.fmax, values, -np.inf)
        return np.where(found > -np.inf, found, np.nan)

    def _reduced(self, how: np.ufunc, values: Array, empty: float) -> Array:
        found = np.full((len(values), self.count + 1), empty, values.dtype)
        if self._starts is not None:
            found[:, self.owner[self._starts]] = how.reduceat(values, self._starts, axis=1)
        else:
            for reduced, row in zip(found, values, strict=True):
                how.at(reduced, self.owner, row)
        return found[:, :-1]


class Arrays:
    def cat(self, matrices: Sequence[Array]) -> Array:
        """One beneath another."""
        return np.concatenate(matrices)

    def row(self, values: Array) -> Array:
        """`(items,)` numbers or flags as a matrix of singles."""
        return values.astype(np.float32)[None]

    def doubles(self, values: Array) -> Array:
        return values.astype(np.float64)

    def constant(self, values: np.ndarray) -> Array:
        return values

    def arange(self, count: Any) -> Array:
        return np.arange(count)

    def take(self, values: Array, items: Array) -> Array:
        """Along the last axis. A negative index counts from the end."""
        return values.take(items, axis=-1)

    def pick(self, values: Array, items: Array) -> Array:
        """From each row, the items that the same row of `items` names. Those are singles, and NaN gives NaN."""
        padded = np.concatenate([values, np.full((len(values), 1), np.nan, values.dtype)], axis=1)
        return np.take_along_axis(padded, np.where(np.isnan(items), -1, items).astype(np.int64), axis=1)

    def where(self, condition: Array, chosen: Any, otherwise: Any) -> Array:
        """One of the two is an array, whose type the result has."""
        return np.where(condition, chosen, otherwise)

    def equal(self, one: Array, other: Any) -> Array:
        return one == other

    def isnan(self, values: Array) -> Array:
        return np.isnan(values)

    def groups(self, owner: Array, count: Any) -> Groups:
        return Groups(owner, count)

    def unique(self, keys: Array) -> tuple[Array, Array]:
        """The distinct integers, ascending, and how often each comes."""
        return np.unique(keys, return_counts=True)

    def divmod(self, keys: Array, divisor: int) -> tuple[Array, Array]:
        """Of integers that are not negative."""
        return np.divmod(keys, divisor)

    # These round differently from one library to another, so no feature of a tree may come from them.

    def log(self, values: Array) -> Array:
        return np.log(values)

    def sqrt(self, values: Array) -> Array:
        return np.sqrt(values)

    def log_softmax(self, scores: Array) -> Array:
        """Across the rows."""
        return scores - np.logaddexp.reduce(scores)

    def forest(self, forest: Forest, features: Array) -> Array:
        """`(outputs, items)` scores."""
        return forest.scores(features)


NUMPY = Arrays()
