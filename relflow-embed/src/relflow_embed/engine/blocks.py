"""The run's epochs, as a shuffled sequence of blocks that each fit in memory."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from relflow_embed.engine import draws
from relflow_embed.engine.sgns import GROUP, SHARED, PairBatch
from relflow_embed.engine.spool import RECORD, Spool
from relflow_embed.engine.vocabulary import Vocabulary
from relflow_embed.spec import Compute

_PAIRS_IN_A_BLOCK = 2**20
_LAST_RATE = 1e-3


@dataclass(frozen=True)
class SpooledBlock:
    shares: tuple[tuple[Path, float], ...]  # files of records, each with the share of its weight to take
    negatives: Path
    weight: float
    rates: tuple[float, float]
    seed: tuple[int, ...]

    def batch(self) -> PairBatch:
        seeds = iter(np.random.default_rng(self.seed).integers(2**62, size=len(self.shares) + 2).tolist())
        repeats = []
        for file, share in self.shares:
            records = np.fromfile(file, RECORD)
            repeats.append(draws.repeat(records["key"], records["weight"], share, next(seeds)))
        keys = np.concatenate(repeats)
        draws.shuffle(keys, next(seeds))
        table = np.asarray(np.load(self.negatives, mmap_mode="r"))
        negatives = draws.draw(table, math.ceil(len(keys) / GROUP) * SHARED, next(seeds))
        return PairBatch(keys.view(np.int32).reshape(-1, 2), negatives.reshape(-1, SHARED), self.weight, self.rates)


def plan(spool: Spool, vocabulary: Vocabulary, compute: Compute, scale: float = 1.0) -> Iterator[SpooledBlock]:
    """Each epoch visits every part in the same number of rounds, and spreads the heavy pairs over all visits."""
    negatives = spool.heavy.with_name("negatives.npy")
    np.save(negatives, draws.alias_table(vocabulary.counts**0.75))
    parts = list(spool.parts)
    rounds = math.ceil(scale * spool.weight / len(parts) / _PAIRS_IN_A_BLOCK)
    heavy_share = 1 / rounds / len(parts)
    done = 0.0
    for turn in range(compute.epochs * rounds):
        for number in np.random.default_rng([compute.seed, 1, turn]).permutation(len(parts)).tolist():
            before, done = done, done + spool.parts[parts[number]] / rounds + spool.heavy_weight * heavy_share
            first, last = (max(_LAST_RATE, 1 - at / spool.weight / compute.epochs) for at in (before, done))
            yield SpooledBlock(
                shares=((parts[number], scale / rounds), (spool.heavy, scale * heavy_share)),
                negatives=negatives,
                weight=compute.negatives / SHARED,
                rates=(first * compute.learning_rate, last * compute.learning_rate),
                seed=(compute.seed, 2, turn, number),
            )
