"""Blocks that need no files, for testing a backend on its own."""

import os
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from relflow_embed.engine.sgns import GROUP, SHARED, PairBatch, initial_table
from relflow_embed.manifest.spec import Compute, CountsInput, EmbedTrainModeSpec, PairsInput, ParquetOutput, Runtime

TOKENS, TOPICS = 203, 7


@dataclass(frozen=True)
class TopicBlock:
    """Pairs of tokens that are equal modulo TOPICS."""

    seed: int
    size: int = 10_000
    seconds: float = 0.0
    sign_in: Path | None = None  # a folder, in which the process that makes the batch leaves its id

    def batch(self):
        if self.sign_in:
            (self.sign_in / str(os.getpid())).touch()
        time.sleep(self.seconds)
        random = np.random.default_rng(self.seed)
        pairs = random.integers(TOKENS // TOPICS, size=(self.size, 2)) * TOPICS
        pairs += random.integers(TOPICS, size=(self.size, 1))
        negatives = random.integers(TOKENS, size=(-(-self.size // GROUP), SHARED))
        return PairBatch(pairs.astype(np.int32), negatives.astype(np.int32), 5 / SHARED, (0.025, 0.025))


class Meter:
    """Supplies blocks and takes reports, and records how far the first ran ahead of the second."""

    def __init__(self):
        self.drawn, self.lead, self.tallies = 0, 0, []

    def blocks(self, count, **block):
        for seed in range(count):
            self.drawn += 1
            self.lead = max(self.lead, self.drawn - len(self.tallies))
            yield TopicBlock(seed, **block)

    def report(self, tally):
        self.tallies.append(tally)

    @property
    def pairs(self):
        return sum(tally.pairs for tally in self.tallies)


def spec_for(backend, workers, ray_max_inflight=4, **runtime):
    return EmbedTrainModeSpec(
        "embed",
        PairsInput(Path(), {}),
        CountsInput(Path(), {}),
        ParquetOutput("token_id", Path()),
        Compute(("word",), ray_max_inflight=ray_max_inflight),
        Runtime("run", backend, workers, **runtime),
    )


def fresh_table():
    return initial_table(TOKENS, 24, seed=0)


def topic_purity(table):
    unit = table / np.linalg.norm(table, axis=1, keepdims=True)
    nearest = (unit @ unit.T - 2 * np.eye(TOKENS)).argmax(axis=1)
    return np.mean(nearest % TOPICS == np.arange(TOKENS) % TOPICS)


def running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def eventually(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
    return condition()
