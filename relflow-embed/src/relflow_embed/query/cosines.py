"""A snapshot in memory: finding tokens' rows, and the rows nearest to a direction."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

import relflow as rf
from relflow_embed.sinks.snapshot import Source, read_snapshot

#: A snapshot, or tokens with a row of a matrix for each, as `read_snapshot` gives them.
Vectors = Source | tuple[Any, Any]

SCORES = 2**22  # cosines in memory at a time
QUERIES = 256  # fewer at a time would leave the product waiting for memory


def unit(vectors: NDArray[np.float32]) -> NDArray[np.float32]:
    return np.asarray(vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12))


@dataclass(frozen=True, eq=False)
class Space:
    ids: pa.Array
    vectors: NDArray[np.float32]  # (tokens, dim)

    @classmethod
    def of(cls, source: Vectors) -> Self:
        ids, vectors = source if isinstance(source, tuple) else read_snapshot(source)
        ids, vectors = ids if isinstance(ids, pa.Array) else pa.array(ids), np.asarray(vectors, np.float32)
        if vectors.ndim != 2 or len(ids) != len(vectors) or not np.isfinite(vectors).all():
            raise rf.DataError(f"{len(ids)} tokens have vectors of shape {vectors.shape}. Give each a finite row.")
        return cls(ids.dictionary_decode() if pa.types.is_dictionary(ids.type) else ids, vectors)

    @cached_property
    def texts(self) -> pa.Array:
        return self.ids.cast(pa.string())

    def rows(self, tokens: pa.Array) -> NDArray[np.int32]:
        """Each token's row, or -1. They are compared as text, so a CSV's 7 is the integer 7, and its 007 is not."""
        return np.asarray(pc.index_in(tokens.cast(pa.string()), self.texts).fill_null(-1))


def nearest(
    units: NDArray[np.float32], asked: NDArray[Any], top: int, signs: tuple[int, ...] = (1,)
) -> Iterator[tuple[NDArray[np.int64], NDArray[np.float32]]]:
    """The `top` nearest rows and their cosines, for some queries at a time. Of equals, the earlier row is first.

    A query is a row of `asked` (queries, terms): the sum of those rows of `units` times `signs`. They are no answers.
    """
    width = max(top, SCORES // QUERIES)
    step = max(1, SCORES // width)
    for start in range(0, len(asked), step):
        terms = asked[start : start + step]
        queries = unit(np.einsum("qtd,t->qd", units[terms], np.array(signs, np.float32)))
        rows, best = np.empty((len(terms), 0), np.int64), np.empty((len(terms), 0), np.float32)
        for first in range(0, len(units), width):
            scores = queries @ units[first : first + width].T  # (queries, width)
            query, term = np.nonzero((terms >= first) & (terms < first + width))
            scores[query, terms[query, term] - first] = -np.inf
            chosen = _highest(scores, top)
            rows, best = np.hstack([rows, chosen + first]), np.hstack([best, np.take_along_axis(scores, chosen, 1)])
            order = np.argsort(-best, axis=1, kind="stable")[:, :top]
            rows, best = np.take_along_axis(rows, order, 1), np.take_along_axis(best, order, 1)
        yield rows, best


def _highest(scores: NDArray[np.float32], top: int) -> NDArray[np.int64]:
    """The columns of each row's `top` scores, in rising order of column."""
    top = min(top, scores.shape[1])
    if top == 1:
        return np.asarray(scores.argmax(axis=1, keepdims=True))
    bar = np.partition(scores, -top, axis=1)[:, -top, None]
    chosen = scores >= bar
    for row in np.flatnonzero((extra := chosen.sum(axis=1) - top) > 0):
        chosen[row, np.flatnonzero(scores[row] == bar[row])[-extra[row] :]] = False
    return np.asarray(np.flatnonzero(chosen).reshape(-1, top) % scores.shape[1])
