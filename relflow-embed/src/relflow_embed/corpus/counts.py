"""Which tokens meet in windows or baskets, and how often, written as a Parquet file of pairs."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from relflow_embed.corpus.pair_sums import Meetings, summed
from relflow_embed.corpus.passages import BREAK, Numbers
from relflow_embed.sinks.output_kinds import MARK

#: A basket's weights give an item about this many updates in an epoch, within these bounds for each time it is bought.
#: On retail's October, hit rates stopped rising at about 3,000.
_UPDATES_OF_AN_ITEM, _UPDATES_OF_A_PURCHASE = 3000, (5, 30)
_PARTS_PER_SHARE = 2**24  # Shares are summed as whole numbers of this many parts, which is exact in any order.


@dataclass(frozen=True, eq=False)
class Corpus:
    """Passages or baskets that can be read more than once."""

    kind: str
    chunks: Callable[[], Iterator[Numbers]]
    tokens: pa.Array
    counts: NDArray[np.int64]
    min_count: int


def count_windows(
    corpus: Corpus, path: Path, scratch: Path, *, window: int, subsample: float, passes: int, seed: int
) -> int:
    """Write how often tokens are within `window` of each other, the nearer the more. Return the number of rows."""
    kept, chunks = _frequent(corpus)
    ratio = subsample * corpus.counts[kept].sum() / corpus.counts[kept] if subsample else np.ones(len(kept))
    keep = np.append(np.sqrt(ratio) + ratio, 1.0).astype(np.float32)  # `BREAK` indexes the last
    rng, passes = np.random.default_rng(seed), passes if subsample else 1
    meetings = (part for _ in range(passes) for part in _windows(chunks(), keep, window, rng))
    return _write(meetings, corpus, kept, {"count": (np.arange(window + 1), window * passes)}, path, scratch)


def count_baskets(corpus: Corpus, path: Path, scratch: Path, *, max_partners: int, seed: int) -> int:
    """Write how many baskets hold each two items, and a weight to train on. Return the number of rows.

    In the weight, a purchase has one share to divide among its partners, so a large basket does not drown the rest.
    """
    kept, chunks = _frequent(corpus)
    updates = float(np.clip(_UPDATES_OF_AN_ITEM / corpus.counts[kept].mean(), *_UPDATES_OF_A_PURCHASE))
    partners = np.arange(max_partners + 1).clip(1)
    columns = {
        "count": (np.ones_like(partners), 1.0),
        "weight": (_PARTS_PER_SHARE // partners, _PARTS_PER_SHARE / updates),
    }
    return _write(_partners(chunks(), max_partners, np.random.default_rng(seed)), corpus, kept, columns, path, scratch)


def _frequent(corpus: Corpus) -> tuple[NDArray[np.int64], Callable[[], Iterator[Numbers]]]:
    """The tokens that reach the minimum count, commonest first, and chunks that hold only them, by that rank."""
    kept = np.argsort(-corpus.counts, kind="stable")[: (corpus.counts >= corpus.min_count).sum()]
    ranks = np.full(len(corpus.counts) + 1, BREAK - 1, np.int32)
    ranks[kept], ranks[BREAK] = np.arange(len(kept)), BREAK

    def chunks() -> Iterator[Numbers]:
        for chunk in corpus.chunks():
            ranked = ranks.take(chunk)
            yield ranked.compress(ranked >= BREAK)

    return kept, chunks


def _windows(chunks: Iterator[Numbers], keep: NDArray[np.float32], window: int, rng: np.random.Generator) -> Meetings:
    """Drop tokens first, so that a window reaches across those that were dropped. A meeting's mark is its nearness."""
    tail = np.empty(0, np.int32)
    for chunk in chunks:
        numbers = np.concatenate([tail, chunk.compress(rng.random(len(chunk), np.float32) < keep.take(chunk))])
        together = words = numbers != BREAK
        for distance in range(1, min(window, len(numbers) - 1) + 1):
            together = together[:-1] & words[distance:]
            done = max(len(tail) - distance, 0)
            at = np.flatnonzero(together[done:]) + done
            yield numbers.take(at), numbers[distance:].take(at), window + 1 - distance
        tail = numbers[-window:]


def _partners(chunks: Iterator[Numbers], limit: int, rng: np.random.Generator) -> Meetings:
    """Shuffle each basket into a ring, and pair an item with the `limit` nearest there. In a small one, that is all.

    A meeting's mark is how many partners each of its items has.
    """
    for chunk in chunks:
        owners = np.cumsum(chunk == BREAK)[chunk != BREAK]
        numbers = chunk[chunk != BREAK][np.lexsort((rng.random(len(owners)), owners))]
        size, first, at = np.bincount(owners)[owners], np.searchsorted(owners, owners), np.arange(len(owners))
        for distance in range(1, limit // 2 + 1):
            # Two items that face each other would meet twice, so only the first half of the ring reaches across.
            more = (size > 2 * distance) | ((size == 2 * distance) & (at - first < distance))
            size, first, at = size[more], first[more], at[more]
            if not len(at):
                break
            yield numbers[at], numbers[first + (at - first + distance) % size], np.minimum(size - 1, limit // 2 * 2)


def _write(
    meetings: Meetings,
    corpus: Corpus,
    kept: NDArray[np.int64],
    columns: Mapping[str, tuple[NDArray[np.int64], float]],
    path: Path,
    scratch: Path,
) -> int:
    """Each of `columns` sums what a meeting's mark is worth, and divides that by a unit."""
    tokens, rows = corpus.tokens.take(kept), 0
    coded = pa.dictionary(pa.int32(), tokens.type)
    ids = {"kind": pa.dictionary(pa.int8(), pa.string()), "center_token_id": coded, "context_token_id": coded}
    schema = pa.schema(ids | dict.fromkeys(columns, pa.float64()))
    worths = np.stack([worth for worth, _ in columns.values()])
    # Without Arrow's schema in the file, readers see plain strings or integers.
    with pq.ParquetWriter(path, schema, store_schema=False, write_statistics=False) as writer:
        writer.add_key_value_metadata(MARK)
        for low, high, sums in summed(meetings, len(tokens), worths, scratch):
            apart = np.flatnonzero(low != high)
            # A token beside itself has one row, which holds both directions.
            sums[:, low == high] *= 2
            used = np.zeros(len(tokens), np.bool_)
            used[low] = used[high] = True
            codes, names = np.cumsum(used, dtype=np.int32) - 1, tokens.filter(used)
            both, size = (codes.take(low), codes.take(high)), len(low) + len(apart)
            arrays = [pa.DictionaryArray.from_arrays(np.zeros(size, np.int8), [corpus.kind])]
            for one, other in (both, both[::-1]):
                arrays.append(pa.DictionaryArray.from_arrays(np.append(one, other.take(apart)), names, safe=False))
            for each, (_, unit) in zip(sums, columns.values(), strict=True):
                arrays.append(pa.array(np.append(each, each.take(apart)) / unit))
            writer.write_table(pa.table(arrays, schema=schema), row_group_size=size)
            rows += size
    return rows
