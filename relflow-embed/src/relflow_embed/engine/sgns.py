"""Skip-gram with negative sampling on one table, whose rows serve as both centres and contexts."""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

import numba
import numpy as np
from numpy.typing import NDArray

from relflow_embed.engine.simd import LANES, fma, load, prefetch, splat, store, total

#: This many pairs in a row share this many negatives, which then stay in the nearest cache.
GROUP, SHARED = 32, 8

#: `(tokens, width)`, contiguous. The width is a multiple of LANES, and columns past the dimension stay zero.
Table = NDArray[np.float32]
Rows = NDArray[np.int32]

_STEPS, _REACH, _AHEAD = 4096, 16.0, 6
_SIGMOID = (1 / (1 + np.exp(-np.linspace(-_REACH, _REACH, _STEPS + 1)))).astype(np.float32)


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
    table = aligned(tokens, math.ceil(dim / LANES) * LANES)
    np.random.default_rng([seed, 0]).random(dtype=np.float32, out=table)
    table -= 0.5
    table /= dim
    table[:, dim:] = 0
    return table


def aligned(tokens: int, width: int) -> Table:
    """An empty table whose rows start on cache lines, which a load then never straddles."""
    memory = np.empty(tokens * width + LANES, dtype=np.float32)
    start = -memory.ctypes.data // 4 % LANES
    return memory[start : start + tokens * width].reshape(tokens, width)


def step(table: Table, batch: PairBatch) -> Tally:
    """Train `table` in place. Several processes may do so at once on shared memory, without locks."""
    if table.dtype != np.float32 or table.shape[1] % LANES or not table.flags.c_contiguous:
        raise ValueError(f"A table is contiguous float32, with a width that is a multiple of {LANES}.")
    indices = (np.require(rows, np.int32, ["C", "W"]) for rows in (batch.pairs, batch.negatives))
    scratch = aligned(2 * SHARED, table.shape[1])
    sums = _train(table, *indices, batch.weight, *batch.rates, scratch, _SIGMOID)
    return Tally(len(batch), math.ceil(len(batch) / GROUP), *sums)


@numba.njit(inline="always")
def _sigmoid(values: Any, score: Any) -> Any:
    # Written so that NaN, too, lands inside the table.
    place = score * np.float32(_STEPS / 2 / _REACH) + np.float32(_STEPS / 2 + 0.5)
    return values[np.uint32(min(place, np.float32(_STEPS)) if place > 0 else np.float32(0))]


@numba.njit(cache=True, nogil=True)
def _train(
    table: Any, pairs: Any, negatives: Any, weight: float, first: float, last: float, scratch: Any, values: Any
) -> tuple[float, float, float]:
    width = table.shape[1]
    changes = SHARED * width  # `scratch` holds the group's negatives, and then what it will add to them
    scores = np.empty(SHARED, dtype=np.float32)
    loss = positive = negative = 0.0
    zero = splat(np.float32(0))
    for group in range((len(pairs) + GROUP - 1) // GROUP):
        rate = np.float32(first + (last - first) * group * GROUP / len(pairs))
        for k in range(SHARED):
            for at in range(0, width, LANES):
                store(scratch, k * width + at, load(table, negatives[group, k] * width + at))
                store(scratch, changes + k * width + at, zero)

        for pair in range(group * GROUP, min(len(pairs), (group + 1) * GROUP)):
            centre, context = pairs[pair, 0], pairs[pair, 1]
            soon, upcoming = (
                min(pair + _AHEAD, len(pairs) - 1),
                negatives[min(group + 1, len(negatives) - 1), pair % SHARED],
            )
            s = s0 = s1 = s2 = s3 = s4 = s5 = s6 = s7 = zero
            for at in range(0, width, LANES):
                prefetch(table, pairs[soon, 0] * width + at)
                prefetch(table, pairs[soon, 1] * width + at)
                prefetch(table, upcoming * width + at)
                c = load(table, centre * width + at)
                s = fma(c, load(table, context * width + at), s)
                s0, s1 = fma(c, load(scratch, at), s0), fma(c, load(scratch, width + at), s1)
                s2, s3 = fma(c, load(scratch, 2 * width + at), s2), fma(c, load(scratch, 3 * width + at), s3)
                s4, s5 = fma(c, load(scratch, 4 * width + at), s4), fma(c, load(scratch, 5 * width + at), s5)
                s6, s7 = fma(c, load(scratch, 6 * width + at), s6), fma(c, load(scratch, 7 * width + at), s7)
            score = total(s)
            scores[0], scores[1], scores[2], scores[3] = total(s0), total(s1), total(s2), total(s3)
            scores[4], scores[5], scores[6], scores[7] = total(s4), total(s5), total(s6), total(s7)

            if pair == group * GROUP:
                positive += score
                loss += np.logaddexp(0.0, -score)
                for k in range(SHARED):
                    if negatives[group, k] != centre and negatives[group, k] != context:
                        negative += scores[k] / SHARED
                        loss += weight * np.logaddexp(0.0, scores[k])

            # From here on, `scores` are the steps along each negative. A pair's own tokens are no negatives of it.
            pull, push = splat(rate * (np.float32(1) - _sigmoid(values, score))), np.float32(-rate * weight)
            for k in range(SHARED):
                other = (negatives[group, k] != centre) & (negatives[group, k] != context)
                scores[k] = push * _sigmoid(values, scores[k]) * np.float32(other)
            steps = (splat(scores[0]), splat(scores[1]), splat(scores[2]), splat(scores[3]))
            steps_after = (splat(scores[4]), splat(scores[5]), splat(scores[6]), splat(scores[7]))
            for at in range(0, width, LANES):
                c, x = load(table, centre * width + at), load(table, context * width + at)
                store(table, context * width + at, fma(pull, c, x))
                moved = fma(pull, x, load(table, centre * width + at))
                for k in range(SHARED):
                    along, row = steps[k] if k < 4 else steps_after[k - 4], k * width + at
                    moved = fma(along, load(scratch, row), moved)
                    store(scratch, changes + row, fma(along, c, load(scratch, changes + row)))
                store(table, centre * width + at, moved)

        for k in range(SHARED):
            for at in range(0, width, LANES):
                row = negatives[group, k] * width + at
                store(table, row, fma(splat(np.float32(1)), load(scratch, changes + k * width + at), load(table, row)))
    return loss, positive, negative
