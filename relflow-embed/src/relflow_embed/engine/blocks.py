"""The run's epochs, as a shuffled sequence of blocks that each fit in memory."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from relflow_embed.engine import draws
from relflow_embed.engine.sgns import GROUP, RUN, SHARED, PairBatch
from relflow_embed.engine.spool import RECORD, Spool
from relflow_embed.engine.vocabulary import Vocabulary
from relflow_embed.manifest.spec import Compute

_PAIRS_IN_A_BLOCK = 2**22  # in the largest; most are far smaller
_FINAL_RATE_FACTOR = 1e-3


@dataclass(frozen=True)
class SpooledBlock:
    shares: tuple[tuple[Path, float], ...]  # files of records, each with the share of its weight to take
    negatives: Path
    weight: float
    offset: float
    rates: tuple[float, float]
    seed: tuple[int, ...]

    def batch(self) -> PairBatch:
        seeds = iter(np.random.default_rng(self.seed).integers(2**62, size=len(self.shares) + 2).tolist())
        table = np.asarray(np.load(self.negatives, mmap_mode="r"))
        sizes, taken = np.zeros(len(table), np.int64), []
        for file, share in self.shares:
            records = np.asarray(np.memmap(file, RECORD, "c")) if file.stat().st_size else np.empty(0, RECORD)
            taken.append((records, times := np.empty(len(records), np.uint32)))
            draws.repeat(records, share, next(seeds), times, sizes)
        ends = np.cumsum(sizes + 2)
        starts, contexts = ends - sizes - 2, np.empty(ends[-1], np.int32)
        places = starts.astype(np.uint32)
        for records, times in taken:
            draws.collect(records, times, places, contexts)
        keys, runs = np.empty(sizes.sum(), np.uint64), -(-sizes // RUN)
        draws.shuffle_runs(contexts, starts, sizes, runs, next(seeds), np.empty((2, runs.sum()), np.uint32), keys)
        pairs = keys.view(np.int32).reshape(-1, 2)
        negatives = np.empty((math.ceil(len(pairs) / GROUP), SHARED), np.int32)
        draws.draw(table, next(seeds), negatives.ravel())
        return PairBatch(pairs, negatives, self.weight, self.rates, self.offset)


def plan(spool: Spool, vocabulary: Vocabulary, compute: Compute, scale: float = 1.0) -> Iterator[SpooledBlock]:
    """Each epoch visits every part in the same number of rounds, and spreads a band's heavy pairs over its visits."""
    negatives, counts = spool.bands[0].heavy.with_name("negatives.npy"), vocabulary.counts
    np.save(negatives, _alias_table(np.power(counts, compute.negative_power, np.zeros(len(counts)), where=counts > 0)))
    parts = [
        (file, band, weight + band.heavy_weight / len(band.parts))
        for band in spool.bands
        for file, weight in band.parts.items()
    ]
    rounds = math.ceil(scale * max(weight for _, _, weight in parts) / _PAIRS_IN_A_BLOCK)
    done = 0.0
    for turn in range(compute.epochs * rounds):
        for number in np.random.default_rng([compute.seed, 1, turn]).permutation(len(parts)).tolist():
            file, band, weight = parts[number]
            before, done = done, done + weight / rounds
            first, last = (max(_FINAL_RATE_FACTOR, 1 - at / spool.weight / compute.epochs) for at in (before, done))
            yield SpooledBlock(
                shares=((file, scale / rounds), (band.heavy, scale / rounds / len(band.parts))),
                negatives=negatives,
                weight=compute.negatives / SHARED,
                offset=compute.score_offset,
                rates=(first * compute.learning_rate, last * compute.learning_rate),
                seed=(compute.seed, 2, turn, number),
            )


def _alias_table(weights: NDArray[np.float64]) -> NDArray[np.float64]:
    table = np.column_stack([weights * (len(weights) / weights.sum()), np.arange(len(weights))])
    large = table[:, 0] >= 1
    draws.alias(table, np.argsort(large, kind="stable"), int((~large).sum()))
    return table
