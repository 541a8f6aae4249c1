"""Summarises the inputs of a sample of records, and warns when they are unlike those of training."""

import itertools
import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa

from relflow.arrow.summary import FEWEST_RECORDS, Summary
from relflow.errors import RelflowWarning
from relflow.masking.selection import select
from relflow.runtime.batching.pipeline import Feed
from relflow.runtime.data.rows import Rows
from relflow.runtime.data.stream import Split
from relflow.schema.tree import Schema
from relflow.tokens import Strata

#: A share is then known to within 1%. Large records end the sample at the bytes instead.
_ROWS, _BYTES = 4_096, 2**25
_ROWS_AT_ONCE = 256
_MOST_BATCHES = 16
_MOST_WARNINGS = 10


def of_split(split: Split, feed: Feed, strata: Strata) -> dict[str, Summary]:
    """By address, from rows drawn at random."""
    parts, rows, size = [], 0, 0
    for dealt in split.dealt(feed.schema.batch_size if feed.steps else _ROWS_AT_ONCE, seed=0):
        parts.append(feed.prepared(dealt, strata).compact())
        rows, size = rows + len(dealt), size + parts[-1].records.nbytes
        if rows >= _ROWS or size >= _BYTES:
            break
    return _summaries(parts, feed.schema, strata)


class Watch:
    """Keeps an even spread of the batches that pass, however many there turn out to be."""

    def __init__(self, training: Mapping[str, Summary]) -> None:
        self.training = training
        self._kept: list[Rows] = []
        self._seen, self._stride = 0, 1

    def add(self, prepared: Rows) -> None:
        if self.training and not self._seen % self._stride:
            # A copy holds on to no buffer of a stream. The first batch is often the only one.
            self._kept.append(prepared.compact() if self._seen else prepared)
            if len(self._kept) == _MOST_BATCHES:
                self._kept, self._stride = self._kept[::2], 2 * self._stride
        self._seen += 1

    def warn(self, schema: Schema, strata: Strata) -> None:
        if sum(map(len, self._kept)) < FEWEST_RECORDS:
            return
        found = _summaries([part.compact() for part in self._kept], schema, strata)
        notes = [
            f"{address}: {how}"
            for address, summary in found.items()
            if address in self.training and (how := summary.unlike(self.training[address]))
        ]
        if len(notes) > _MOST_WARNINGS:
            notes[_MOST_WARNINGS - 1 :] = [f"{len(notes) - _MOST_WARNINGS + 1:,} more fields are unlike training's."]
        for note in notes:
            warnings.warn(note, RelflowWarning, stacklevel=2)


def _summaries(parts: Sequence[Rows], schema: Schema, strata: Strata) -> dict[str, Summary]:
    """`parts` are compact. Hidden values are left out, since data to predict need not have them."""
    columns: dict[str, list[pa.Array]] = defaultdict(list)
    for _, alike in itertools.groupby((part for part in parts if len(part)), lambda part: part.records.type):
        same = list(alike)
        numbers = np.concatenate([part.numbers for part in same])
        rows = Rows(pa.concat_arrays([part.records for part in same]), np.arange(len(numbers)), numbers)
        for branch, level, selection in select(schema.root, rows.level(), strata, seed=0):
            if branch.length is not None and not any(mask.always for mask in branch.reaching_masks):
                columns[branch.address].append(pa.array(level.sizes, mask=level.sizes < 0))
            for leaf in branch.leaves:
                if not leaf.always_hidden and (shown := ~selection.masked(leaf, level, strata, seed=0).hidden).any():
                    columns[leaf.address].append(level.column(leaf.source_keys, leaf.address).filter(shown))
    records = sum(map(len, parts))
    return {
        str(address): Summary.of(_joined(arrays), records, lengths=address in schema.branches)
        for address, arrays in columns.items()
    }


def _joined(arrays: Sequence[pa.Array]) -> pa.Array:
    """Steps may give a column another type in each batch. Those that do not agree with the first are left out."""
    kind = next((array.type for array in arrays if array.null_count < len(array)), arrays[0].type)
    empty = [pa.nulls(len(array), kind) for array in arrays if array.type != kind and array.null_count == len(array)]
    return pa.concat_arrays([*(array for array in arrays if array.type == kind), *empty])
