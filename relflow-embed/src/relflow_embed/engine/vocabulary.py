"""The tokens that get a row."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

import relflow as rf
from relflow_embed.engine.inputs import Input
from relflow_embed.engine.text_index import TextIndex
from relflow_embed.manifest.spec import CountsInput


@dataclass(frozen=True, eq=False)
class Vocabulary:
    """Rows are in order of falling count, so the busiest lie together, whatever the ids are."""

    ids: pa.Array
    counts: NDArray[np.float64]
    tokens_read: int
    coverage: float  # the share of all occurrences that these tokens make up

    @classmethod
    def read(cls, source: CountsInput, minimum: int, old: Callable[[pa.DataType], pa.Array] | None = None) -> Self:
        """`old` gives, in a type, tokens that have a row whatever their count. Those that never occur come last."""
        parts = []
        for chunk in Input(source.path, source.columns).chunks([source.token_column, source.count_column]):
            ids = chunk.tokens(source.token_column)
            ids = ids.dictionary_decode() if pa.types.is_dictionary(ids.type) else ids
            parts.append(pa.table({"id": ids, "count": chunk.counts(source.count_column)}))
        summed = pa.concat_tables(parts).group_by("id", use_threads=False).aggregate([("count", "sum")])
        summed = summed.sort_by([("count_sum", "descending"), ("id", "ascending")])
        counts = summed["count_sum"].to_numpy()
        ids = summed["id"].combine_chunks()
        known = ids[:0] if old is None else old(ids.type)
        kept = ((counts >= minimum) | np.asarray(pc.is_in(ids, known))) & (counts > 0)
        if not kept.any():
            raise rf.DataError(
                f"No token reaches the minimum count of {minimum:,}: the {len(counts):,} in {source.path} have counts "
                f"from {counts[-1]:g} to {counts[0]:g}. Lower params.compute.embed_min_token_count."
            )
        ids = ids.filter(kept)
        absent = known.filter(pc.invert(pc.is_in(known, ids)))
        coverage = float(counts[kept].sum() / counts.sum())
        return cls(pa.concat_arrays([ids, absent]), np.pad(counts[kept], (0, len(absent))), len(counts), coverage)

    def __len__(self) -> int:
        return len(self.ids)

    def for_negatives(self, minimum: int) -> Self:
        """With a count of zero, and so never drawn, for old tokens below the minimum, unless all are.

        Counting leaves such tokens out of the pairs, so as negatives they would be pushed away and never pulled back.
        """
        common = self.counts >= minimum
        return replace(self, counts=self.counts * common) if common.any() else self

    def rows(self, ids: pa.Array) -> NDArray[np.int32]:
        """The row of each id, or -1."""
        if pa.types.is_dictionary(ids.type):
            return np.asarray(np.append(self.rows(ids.dictionary), np.int32(-1))[np.asarray(ids.indices.fill_null(-1))])
        if ids.type != self.ids.type:
            raise rf.DataError(f"The pairs' tokens are {ids.type}, and the counts' are {self.ids.type}. Cast one.")
        if pa.types.is_large_string(ids.type) and len(ids) and not ids.null_count:
            return self._index.find(ids)
        return np.asarray(pc.index_in(ids, self.ids).fill_null(-1))

    @cached_property
    def _index(self) -> TextIndex:
        return TextIndex(self.ids)

    def survival(self, threshold: float) -> NDArray[np.float64]:
        """The chance that subsampling keeps an occurrence of each token, by word2vec's rule."""
        if not threshold:
            return np.ones(len(self))
        ratio = np.divide(threshold * self.counts.sum(), self.counts, out=np.ones(len(self)), where=self.counts > 0)
        return np.asarray(np.minimum(1, np.sqrt(ratio) + ratio))
