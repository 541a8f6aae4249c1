"""Skip-gram with negative sampling on one table, whose rows serve as both centres and contexts."""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

import numba
import numpy as np
from numpy.typing import NDArray

from relflow_embed.engine import simd
from relflow_embed.engine.simd import EACH, LANES, fma, load, prefetch, splat, store

#: This many pairs in a row share this many negatives, which then stay in the nearest cache.
GROUP, SHARED = 32, EACH

#: The floats in a cache line. Tables are laid out by it and not by LANES, so that unlike CPUs can share one.
LINE = 16

#: `(tokens, width)`, contiguous. The width is a multiple of LINE, and columns past the dimension stay zero.
Table = NDArray[np.float32]
Rows = NDArray[np.int32]

#: This many pairs are scored together and then moved together, while the rows of as many more are fetched.
_TILE = EACH


@dataclass(frozen=True)
class Tally:
    """Sums over some training. The scores and the loss are summed over `scored` pairs, one from each group."""

    pairs: int = 0
    scored: int = 0
    loss: float = 0.0
    positive: float = 0.0
    negative: float = 0.0

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(*(mine + theirs for mine, theirs in zip(vars(self).values(), vars(other).values(), strict=True)))


@dataclass(frozen=True, eq=False)
class PairBatch:
    """Pairs in the order of training."""

    pairs: Rows  # (pairs, 2) a centre and a context
    negatives: Rows  # (ceil(pairs / GROUP), SHARED)
    weight: float  # of each negative, so that SHARED of them count as many as the manifest asks for
    rates: tuple[float, float]  # the learning rate at the first pair and after the last

    def __len__(self) -> int:
        return len(self.pairs)

    def part(self, start: int, stop: int) -> Self:
        """The pairs from `start`, a multiple of GROUP, to `stop`."""
        stop = min(stop, len(self))
        first, last = (float(np.interp(at, (0, len(self)), self.rates)) for at in (start, stop))
        negatives = self.negatives[start // GROUP : math.ceil(stop / GROUP)]
        return replace(self, pairs=self.pairs[start:stop], negatives=negatives, rates=(first, last))


def initial_table(tokens: int, dim: int, seed: int) -> Table:
    table = aligned(tokens, math.ceil(dim / LINE) * LINE)
    np.random.default_rng([seed, 0]).random(dtype=np.float32, out=table)
    table -= 0.5
    table /= dim
    table[:, dim:] = 0
    return table


def aligned(tokens: int, width: int) -> Table:
    """An empty table whose rows start on cache lines, which a load then never straddles."""
    memory = np.empty(tokens * width + LINE, dtype=np.float32)
    start = -memory.ctypes.data // 4 % LINE
    return memory[start : start + tokens * width].reshape(tokens, width)


def step(table: Table, batch: PairBatch) -> Tally:
    """Train `table` in place. Several processes may do so at once on shared memory, without locks."""
    if table.dtype != np.float32 or table.shape[1] % LINE or not table.flags.c_contiguous:
        raise ValueError(f"A table is contiguous float32, with a width that is a multiple of {LINE}.")
    if batch.negatives.shape != (math.ceil(len(batch) / GROUP), SHARED):
        raise ValueError(f"A batch has {SHARED} negatives for every {GROUP} pairs.")
    indices = (np.require(rows, np.int32, ["C", "W"]) for rows in (batch.pairs, batch.negatives))
    scratch = aligned(SHARED, table.shape[1]), aligned(SHARED, table.shape[1]), aligned(_TILE, LINE)
    sums = _train(table, *indices, batch.weight, *batch.rates, (*scratch, aligned(_TILE + 2, SHARED)))
    return Tally(len(batch), math.ceil(len(batch) / GROUP), *sums)


@numba.njit(inline="always")
def _score(table: Any, rows: Any, size: int, shared: Any, products: Any, steps: Any) -> None:
    """Fill a row of `steps` with each centre's scores for the negatives, and the next with those for the contexts."""
    zero = splat(np.float32(0))
    for pair in range(size):
        centre, context, soon = rows[pair, 0], rows[pair, 1], rows[pair + _TILE, 0]
        product, sums = zero, (zero, zero, zero, zero, zero, zero, zero, zero)
        for at in range(0, table.shape[1], LANES):
            prefetch(table, soon + at)
            c = load(table, centre + at)
            product = fma(c, load(table, context + at), product)
            sums = simd.fma_each(simd.load_each(shared, at * SHARED), c, sums)
        simd.total_each(steps, pair * SHARED, sums)
        store(products, pair * LANES, product)
    simd.total_each(steps, _TILE * SHARED, simd.load_each(products, 0))


@numba.njit(inline="always")
def _move_pair(table: Any, centre: int, context: int, pull: Any, pushes: Any, others: Any) -> Any:
    """Move one band of a centre and its context, and return the centre's as it was."""
    c, x = load(table, centre), load(table, context)
    store(table, context, fma(pull, c, x))
    # The centre is loaded again, since it may be its own context.
    store(table, centre, simd.dot_each(pushes, others, fma(pull, x, load(table, centre))))
    return c


@numba.njit(inline="always")
def _move_at_once(table: Any, rows: Any, size: int, shared: Any, changes: Any, steps: Any, upcoming: Any) -> None:
    """Take the steps a band of columns at a time, so that the negatives and their changes stay in registers."""
    for at in range(0, table.shape[1], LANES):
        prefetch(table, upcoming[0] + at)
        prefetch(table, upcoming[1] + at)
        others, sums = simd.load_each(shared, at * SHARED), simd.load_each(changes, at * SHARED)
        for pair in range(size):
            prefetch(table, rows[pair + _TILE, 1] + at)
            pull, pushes = splat(steps[_TILE, pair]), simd.splat_each(steps, pair * SHARED)
            c = _move_pair(table, rows[pair, 0] + at, rows[pair, 1] + at, pull, pushes, others)
            sums = simd.fma_each(pushes, c, sums)
        simd.store_each(changes, at * SHARED, sums)


@numba.njit(inline="always")
def _move_in_turn(table: Any, rows: Any, size: int, shared: Any, changes: Any, steps: Any, upcoming: Any) -> None:
    """Sum the negatives' changes and then move the pairs, which needs half as many registers."""
    for at in range(0, table.shape[1], LANES):
        prefetch(table, upcoming[0] + at)
        prefetch(table, upcoming[1] + at)
        sums = simd.load_each(changes, at * SHARED)
        for pair in range(size):
            sums = simd.fma_each(simd.splat_each(steps, pair * SHARED), load(table, rows[pair, 0] + at), sums)
        simd.store_each(changes, at * SHARED, sums)
    for pair in range(size):
        centre, context, soon = rows[pair, 0], rows[pair, 1], rows[pair + _TILE, 1]
        pull, pushes = splat(steps[_TILE, pair]), simd.splat_each(steps, pair * SHARED)
        for at in range(0, table.shape[1], LANES):
            prefetch(table, soon + at)
            _move_pair(table, centre + at, context + at, pull, pushes, simd.load_each(shared, at * SHARED))


# AVX-512 has 32 registers, and AVX2 has 16.
_move = _move_at_once if LANES == LINE else _move_in_turn


@numba.njit(cache=True, nogil=True, error_model="numpy")
def _train(
    table: Any, pairs: Any, negatives: Any, weight: float, first: float, last: float, scratch: Any
) -> tuple[float, float, float]:
    # `shared` holds the group's negatives and `changes` what it will add to them, both as (bands, SHARED, LANES).
    shared, changes, products, steps = scratch
    width, count = table.shape[1], len(pairs)
    rows = np.empty((2 * _TILE, 2), dtype=np.int64)  # where this tile's rows start in the table, and the next tile's
    products[:], steps[:] = 0, 0
    loss = positive = negative = 0.0
    zero, one = splat(np.float32(0)), splat(np.float32(1))
    for group in range(len(negatives)):
        rate = np.float32(first + (last - first) * group * GROUP / count)
        for k in range(SHARED):
            row = negatives[group, k] * width
            for at in range(0, width, LANES):
                store(shared, at * SHARED + k * LANES, load(table, row + at))
                store(changes, at * SHARED + k * LANES, zero)

        for start in range(group * GROUP, min(count, (group + 1) * GROUP), _TILE):
            size = min(_TILE, count - start)
            for pair in range(2 * _TILE):
                place = np.uint64(min(start + pair, count - 1))
                rows[pair, 0], rows[pair, 1] = pairs[place, 0] * width, pairs[place, 1] * width
            _score(table, rows, size, shared, products, steps)

            if start == group * GROUP:
                positive += steps[_TILE, 0]
                loss += np.logaddexp(0.0, -steps[_TILE, 0])
                odds = 1.0
                for k in range(SHARED):
                    if negatives[group, k] != pairs[start, 0] and negatives[group, k] != pairs[start, 1]:
                        negative += steps[0, k] / SHARED
                        # One logarithm serves all the negatives, and this form cannot overflow.
                        loss += weight * max(steps[0, k], 0)
                        odds *= 1 + np.exp(-abs(steps[0, k]))
                loss += weight * np.log(odds)

            # Scores become steps. A pair's own tokens are no negatives of it.
            for at in range(0, _TILE * SHARED, LANES):
                store(steps, at, fma(splat(np.float32(-rate * weight)), simd.sigmoid(load(steps, at)), zero))
            store(steps, _TILE * SHARED, fma(splat(-rate), simd.sigmoid(load(steps, _TILE * SHARED)), splat(rate)))
            for pair in range(size):
                centre, context = pairs[np.uint64(start + pair), 0], pairs[np.uint64(start + pair), 1]
                simd.clear_each(steps, pair * SHARED, negatives, group * SHARED, centre, context)

            following, k = min(group + 1, len(negatives) - 1), start // _TILE * 2 % SHARED
            upcoming = negatives[following, k] * width, negatives[following, k + 1] * width
            _move(table, rows, size, shared, changes, steps, upcoming)

        for k in range(SHARED):
            row = negatives[group, k] * width
            for at in range(0, width, LANES):
                store(table, row + at, fma(one, load(changes, at * SHARED + k * LANES), load(table, row + at)))
    return loss, positive, negative
