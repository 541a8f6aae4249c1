"""Deals a split's rows into batches, as a function of the seed, the epoch and the rank."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Protocol

import numpy as np

from relflow.errors import TrainingError
from relflow.random_draws import derive
from relflow.tokens import Strata
from relflow_runtime.batching.batch import Batch
from relflow_runtime.batching.encoder import Encoder
from relflow_runtime.batching.kept_batches import KeptBatches
from relflow_runtime.batching.pipeline import Feed
from relflow_runtime.batching.workers import Epoch, Share, Workers
from relflow_runtime.network.network import Network
from relflow_runtime.splits.streamed import Split, Stream


@dataclass(frozen=True)
class Loading:
    batch_size: int
    seed: int
    shuffle: bool
    num_workers: int
    multiprocessing_context: str | None


class Run(Protocol):
    """What a loader needs to know of the Trainer that reads it."""

    @property
    def current_epoch(self) -> int: ...
    @property
    def global_rank(self) -> int: ...
    @property
    def world_size(self) -> int: ...


class Loader:
    """An iterable for Lightning, which saves its position in checkpoints.

    Ranks have equally many batches, though one may be empty, and no row comes twice. Each reads only its own part of a
    stream. Of rows in memory, and where their order must be kept, each deals them all and takes its share of each step.
    """

    def __init__(
        self, network: Network, split: Split, feed: Feed, strata: Strata, loading: Loading, run: Run | None
    ) -> None:
        self.network = network
        self.split = split
        self.feed = feed
        self.strata = strata
        self.loading = loading
        self.run = run
        self.rank, self.world = (run.global_rank, run.world_size) if run else (0, 1)
        self._epoch, self._consumed, self._resuming = -1, 0, False
        self._known: dict[str, int] = {}  # how many labels the steps are shown in this epoch
        self._reads_all = False  # whether this epoch began with every rank reading all of a stream
        self._workers: Workers | None = None
        self._kept = KeptBatches()

    def __len__(self) -> int:
        # No rows make one empty batch, which gives a prediction its schema.
        return max(1, math.ceil(len(self.split) / (self.loading.batch_size * self.world)))

    def __iter__(self) -> Iterator[Batch[Any]]:
        # A generator: Lightning calls iter() before it has restored the epoch, and next() after.
        number = self.run.current_epoch if self.run else self._epoch + 1
        first = self._consumed if self._resuming and number == self._epoch else 0
        self._epoch, self._consumed, self._resuming = number, first, False
        self._reads_all &= first > 0
        feed = self.feed.knowing(self.network, self._known if first else None)
        self._known = {str(address): len(labels) for address, labels in feed.known.items()}
        epoch = Epoch(Encoder.of(self.network), feed, self.strata, self.loading.seed, number, self.rank)
        encode = partial(self._batches, epoch, self._shares(number, first))
        # Steps may be random, or read the labels that are known so far.
        alike = self.strata == Strata.validate and not first and not feed.steps and not isinstance(self.split, Stream)
        for batch in self._kept.replayed(epoch.encoder, encode, len(self)) if alike else encode():
            self._consumed += 1
            yield batch

    def _shares(self, epoch: int, first: int) -> Iterator[Share]:
        shuffled = self.strata == Strata.train and self.loading.shuffle
        seed = derive(self.loading.seed, "order", epoch) if shuffled else None
        if stream := self._divided():
            batches = stream.dealt_to(self.rank, self.world, self.loading.batch_size, seed)
            yield from itertools.islice(enumerate(batches), first, None)
            return
        steps = enumerate(self.split.dealt(self.loading.batch_size * self.world, seed))
        for step, rows in itertools.islice(steps, first, None):
            yield (
                step,
                rows.only(np.array_split(np.arange(len(rows)), self.world)[self.rank]) if self.world > 1 else rows,
            )

    def _divided(self) -> Stream | None:
        """The split, if each rank reads its own part of it."""
        ordered = self.strata == Strata.predict or (self.strata == Strata.train and not self.loading.shuffle)
        apart = self.world > 1 and not ordered and not self._reads_all
        return self.split if apart and isinstance(self.split, Stream) else None

    def _batches(self, epoch: Epoch, shares: Iterator[Share]) -> Iterator[Batch[Any]]:
        if not self.loading.num_workers:
            return (epoch.batch(*share, Encoder.of(self.network)) for share in shares)
        if self._workers is None or self._workers.busy:  # Two passes at once cannot share them.
            self._workers = Workers(self.loading.num_workers, self.loading.multiprocessing_context)
        return self._workers.batches(epoch, shares)

    def stop_workers(self) -> None:
        """End the worker processes, which otherwise wait for the next epoch as long as the loader lives."""
        if self._workers is not None:
            self._workers.stop()

    def _plan(self) -> dict[str, int]:
        return {
            **self.split.fingerprint(),
            "shuffle": self.loading.shuffle,
            "batch_size": self.loading.batch_size,
            "seed": self.loading.seed,
            "ranks": self.world,
            **({"divided": 1} if self._divided() else {}),
        }

    def state_dict(self) -> dict[str, Any]:
        position = {"epoch": self._epoch, "consumed": self._consumed, "steps": len(self)}
        return {**position, "plan": self._plan(), "known": self._known}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        inside = state["consumed"] < state["steps"]
        if inside and isinstance(self.split, Stream) and "buffer" not in state["plan"]:
            self.split = self.split.whole()  # The epoch began in memory, and has that order.
        if inside and isinstance(self.split, Stream) and "mixed" in self._plan().keys() - state["plan"].keys():
            self.split = replace(self.split, mixes=False)  # The epoch began in the order of the files' pieces.
        self._reads_all = inside and "divided" not in state["plan"]
        if inside and state["plan"] != self._plan():
            raise TrainingError(
                f"The checkpoint stopped inside an epoch of {state['plan']}, but this fit has {self._plan()}. "
                "Resume with the same data and settings, or start a new fit from Model.load_from_checkpoint()."
            )
        self._epoch, self._consumed, self._resuming = state["epoch"], state["consumed"], True
        self._known = state.get("known", {})
