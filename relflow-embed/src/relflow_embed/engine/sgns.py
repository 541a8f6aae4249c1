"""Skip-gram with negative sampling on one table, whose rows serve as both centres and contexts."""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from relflow_embed.engine import simd
from relflow_embed.engine.jit import compiled
from relflow_embed.engine.simd import EACH, LANES, fma, load, prefetch, splat, store

#: A run is up to this many pairs in a row with one centre, which is scored and moved once for them all.
RUN = EACH

#: The runs that start within this many pairs share this many negatives, which then stay in the nearest cache.
GROUP, SHARED = 64, EACH

#: The floats in a cache line. Tables are laid out by it and not by LANES, so that unlike CPUs can share one.
LINE = 16

#: `(tokens, width)`, contiguous. The width is a multiple of LINE, and columns past the dimension stay zero.
Table = NDArray[np.float32]
Rows = NDArray[np.int32]

#: A run's steps are taken at once, so none sees that another went far enough. Their sizes may sum to this much.
_LONGEST_STRIDE = 0.5

#: Shorter first vectors all fall into a few directions at a low rate. Held-out analogies: .055 at .03, .081 at .4 and
#: .070 at .8.
_FIRST_LENGTH = 0.35

_MEASURED = 4  # One group in this many has its first pair's loss worked out.


@dataclass(frozen=True)
class Tally:
    """Sums over some training. The scores and the loss are summed over a sample of `scored` pairs."""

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
    offset: float = 0.0  # taken from every score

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
    table *= _FIRST_LENGTH * math.sqrt(12 / dim)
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
    # The kernel looks two runs ahead. The pairs that it finds past the end belong to no run.
    pairs = np.concatenate([batch.pairs, [(-1, 0)] * 2 * RUN], dtype=np.int32, casting="same_kind").ravel()
    negatives = np.require(batch.negatives, np.int32, ["C", "W"]).ravel()
    # For each size of run, how many of its pairs each score counts for. Row 0 is for runs that need their own.
    times, sizes = aligned(RUN + 1, LINE), np.arange(RUN + 1)[:, None]
    times[:, :RUN], times[:, RUN:] = np.arange(RUN) < sizes, sizes * batch.weight
    shared, changes, (steps, wanted) = *aligned(2, SHARED * table.shape[1]), aligned(2, LINE)
    wanted[:], sums = np.arange(LINE) < RUN, np.zeros(4)
    # Numba would compile the kernel again for each mix of integers and floats.
    weight, offset, first, last = map(float, (batch.weight, batch.offset, *batch.rates))
    _train(table, pairs, negatives, weight, offset, first, last, shared, changes, times, steps, wanted, sums)
    return Tally(len(batch), int(sums[0]), *sums[1:].tolist())


@compiled(error_model="numpy")
def _measure(steps: Any, centre: int, context: int, negatives: Any, weight: float, offset: float, sums: Any) -> None:
    """Add a run's first pair to `sums`, which are those of a `Tally`."""
    odds = 1.0
    for k in range(SHARED):
        if negatives[k] != centre and negatives[k] != context:
            score = steps[RUN + k] - offset
            # One logarithm serves all the negatives, and this form cannot overflow.
            sums[1] += weight * score * (score > 0)
            odds *= 1 + math.exp(-abs(score))
            sums[3] += steps[RUN + k] / SHARED
    short = offset - steps[0]
    sums[0] += 1
    sums[1] += weight * math.log(odds) + short * (short > 0) + math.log1p(math.exp(-abs(short)))
    sums[2] += steps[0]


@compiled(nogil=True, error_model="numpy")
def _train(
    table: Any,
    pairs: Any,  # flat: a centre, its context, the next centre...
    negatives: Any,
    weight: float,
    offset: float,
    first: float,
    last: float,
    shared: Any,  # the group's negatives, as (bands of columns, SHARED, LANES)
    changes: Any,  # what the group will add to them
    times: Any,
    steps: Any,  # a number for each context and then for each negative
    wanted: Any,  # the chance that each should get
    sums: Any,
) -> None:
    width, count, groups, start = table.shape[1], len(pairs) // 2 - 2 * RUN, len(negatives) // SHARED, 0
    zero, one, minus = splat(np.float32(0)), splat(np.float32(1)), splat(np.float32(-1))
    zeros, lowered = (zero, zero, zero, zero, zero, zero, zero, zero), splat(np.float32(-offset))
    for group in range(groups):
        rate, drawn = splat(np.float32(first + (last - first) * group * GROUP / count)), group * SHARED
        for k in range(SHARED):
            row = negatives[drawn + k] * width
            for at in range(0, width, LANES):
                store(shared, at * SHARED + k * LANES, load(table, row + at))
                store(changes, at * SHARED + k * LANES, zero)

        runs = 0
        while start < count and start < (group + 1) * GROUP:
            # A short run takes steps of zero with the contexts that follow it.
            size = kind = simd.run_length(pairs, 2 * start)
            centre, rows = pairs[np.uint64(2 * start)] * width, simd.seconds_times(pairs, 2 * start, width)
            if simd.any_equal(pairs, 2 * start, negatives, drawn):
                kind = 0
                for k in range(SHARED):
                    # A pair's own tokens are no negatives of it.
                    times[0, k], times[0, RUN + k] = k < size, 0
                    for place in range(2 * start, 2 * (start + size), 2):
                        if negatives[drawn + k] != pairs[place] and negatives[drawn + k] != pairs[place + 1]:
                            times[0, RUN + k] += weight

            # While the scores are summed, fetch what the next run and the next group will need.
            soon = pairs[np.uint64(2 * (start + size))] * width
            upcoming = negatives[np.uint64(drawn + SHARED * (group + 1 < groups) + (runs & (SHARED - 1)))] * width
            totals = zeros
            for at in range(0, width, LANES):
                prefetch(table, soon + at)
                prefetch(table, upcoming + at)
                totals = simd.fma_each(simd.gather_each(table, rows, at), load(table, centre + at), totals)
            simd.total_each(steps, 0, totals)
            totals, following = zeros, simd.seconds_times(pairs, 2 * (start + size), width)
            for at in range(0, width, LANES):
                simd.prefetch_each(table, following, at)
                totals = simd.fma_each(simd.load_each(shared, at * SHARED), load(table, centre + at), totals)
            simd.total_each(steps, RUN, totals)
            if runs == 0 and group % _MEASURED == 0:
                _measure(steps, pairs[2 * start], pairs[2 * start + 1], negatives[drawn:], weight, offset, sums)

            # Scores become steps.
            for at in range(0, LINE, LANES):
                missing = fma(minus, simd.sigmoid(fma(one, load(steps, at), lowered)), load(wanted, at))
                store(steps, at, fma(fma(rate, load(times, kind * LINE + at), zero), missing, zero))
            simd.shorten(steps, 0, np.float32(_LONGEST_STRIDE))

            # Every row is loaded again just before it is stored, since a run may name it twice.
            pulls, pushes = simd.splat_each(steps, 0), simd.splat_each(steps, RUN)
            for at in range(0, width, LANES):
                c, band = load(table, centre + at), at * SHARED
                moved = simd.dot_each(pulls, simd.gather_each(table, rows, at), zero)
                moved = simd.dot_each(pushes, simd.load_each(shared, band), moved)
                simd.store_each(changes, band, simd.fma_each(pushes, c, simd.load_each(changes, band)))
                simd.scatter_each(table, rows, at, pulls, c)
                store(table, centre + at, fma(one, moved, load(table, centre + at)))
            start, runs = start + size, runs + 1

        for k in range(SHARED):
            row = negatives[drawn + k] * width
            for at in range(0, width, LANES):
                store(table, row + at, fma(one, load(changes, at * SHARED + k * LANES), load(table, row + at)))
