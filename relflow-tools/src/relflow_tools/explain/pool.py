"""Values to put in the place of a field's own."""

from typing import Any

import numpy as np
import pyarrow as pa

from relflow_data.nested_paths import Indices


class Pool:
    """Values in a random order. With `labels`, one for each value, those of a label lie together.

    Attributes:
        sizes: How many values each group has. The last group is empty, and stands for every unknown label.
    """

    def __init__(self, values: pa.Array, labels: pa.Array | None, seed: int) -> None:
        coded = None if labels is None else labels.dictionary_encode("encode")
        self._labels = None if coded is None else coded.dictionary
        groups = np.zeros(len(values), np.int64) if coded is None else np.asarray(coded.indices.fill_null(0))
        self.sizes = np.append(np.bincount(groups, minlength=1), 0)
        self._values = values.take(np.lexsort((np.random.default_rng(seed).random(len(values)), groups)))

    def groups(self, labels: pa.Array) -> Indices:
        """The group of each label."""
        coded = joined(self._labels, labels).dictionary_encode("encode").indices.fill_null(0)
        groups = np.asarray(coded, np.int64)[len(coded) - len(labels) :]
        return np.asarray(np.minimum(groups, len(self.sizes) - 1))

    def take(self, groups: Indices, turns: Indices) -> pa.Array:
        """A value of each of these groups, which are not empty. Turns past a group's end start again."""
        return self._values.take((np.cumsum(self.sizes) - self.sizes)[groups] + turns % self.sizes[groups])


def joined(*arrays: Any) -> pa.Array:
    """One array, of a type that holds them all."""
    tables = [pa.table({"value": each}) for each in arrays]
    return pa.concat_tables(tables, promote_options="permissive")["value"].combine_chunks()
