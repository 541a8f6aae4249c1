"""Deals a split's rows into batches, as a function of the seed, the epoch and the rank."""

import itertools
import math
import pickle
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from lightning import Trainer
from torch.utils.data import DataLoader, Dataset

from relflow.draws import derive
from relflow.errors import PluginError, RelflowError, TrainingError
from relflow.runtime.batching.batch import Batch
from relflow.runtime.batching.encoder import Draw, Encoder
from relflow.runtime.batching.pipeline import Feed
from relflow.runtime.data.rows import Rows
from relflow.runtime.data.stream import Split, Stream
from relflow.tokens import Strata

if TYPE_CHECKING:
    from relflow.runtime.training.module import Module


@dataclass(frozen=True)
class Loading:
    batch_size: int
    seed: int
    shuffle: bool
    num_workers: int
    multiprocessing_context: str | None


@dataclass(frozen=True, eq=False)
class _Epoch(Dataset[bytes | RelflowError]):
    """Encodes one rank's share of each step."""

    encoder: Encoder
    feed: Feed
    strata: Strata
    seed: int
    number: int
    rank: int

    def batch(self, step: int, rows: Rows, encoder: Encoder) -> Batch:
        training = self.strata == Strata.train
        draw = Draw.training(self.seed, self.number, step, self.rank) if training else Draw.fixed(encoder.schema)
        return self.feed.batch(rows, encoder, self.strata, draw)

    def __getitem__(self, share: tuple[int, Rows]) -> bytes | RelflowError:
        try:
            return _pickled(self.batch(*share, self.encoder))
        except RelflowError as error:
            # Raised here, it would reach the user wrapped in a worker's traceback.
            return error


def _pickled(batch: Batch) -> bytes:
    """A worker's queue would pickle in a thread, where a failure loses the batch and the fit waits for ever."""
    try:
        return pickle.dumps(batch)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise PluginError(
            f"A data worker cannot send its batch ({error}). Define each datatype's TensorField at the top level of "
            "a module and keep only data in it, or pass num_workers=0."
        ) from error


def _unchanged(batch: Any) -> Any:
    return batch


class Loader:
    """An iterable for Lightning, which saves its position in checkpoints.

    Every rank deals all the rows in the same order, and takes its share of each step. So ranks have equally many
    batches, though one may be empty, and no row comes twice, however the files are laid out.
    """

    def __init__(
        self, model: "Module", split: Split, feed: Feed, strata: Strata, loading: Loading, trainer: Trainer | None
    ) -> None:
        self.model = model
        self.split = split
        self.feed = feed
        self.strata = strata
        self.loading = loading
        self.trainer = trainer
        self.rank, self.world = (trainer.global_rank, trainer.world_size) if trainer else (0, 1)
        self._epoch, self._consumed, self._resuming = -1, 0, False
        self._known: dict[str, int] = {}  # how many labels the steps are shown in this epoch

    def __len__(self) -> int:
        # No rows make one empty batch, which gives a prediction its schema.
        return max(1, math.ceil(len(self.split) / (self.loading.batch_size * self.world)))

    def __iter__(self) -> Iterator[Batch]:
        # A generator: Lightning calls iter() before it has restored the epoch, and next() after.
        number = self.trainer.current_epoch if self.trainer else self._epoch + 1
        first = self._consumed if self._resuming and number == self._epoch else 0
        self._epoch, self._consumed, self._resuming = number, first, False
        feed = self.feed.knowing(self.model.network, self._known if first else None)
        self._known = {str(address): len(labels) for address, labels in feed.known.items()}
        epoch = _Epoch(Encoder.of(self.model.network), feed, self.strata, self.loading.seed, number, self.rank)
        for batch in self._batches(epoch, self._shares(number, first)):
            self._consumed += 1
            yield batch

    def _shares(self, epoch: int, first: int) -> Iterator[tuple[int, Rows]]:
        shuffled = self.strata == Strata.train and self.loading.shuffle
        seed = derive(self.loading.seed, "order", epoch) if shuffled else None
        steps = enumerate(self.split.dealt(self.loading.batch_size * self.world, seed))
        for step, rows in itertools.islice(steps, first, None):
            yield step, rows.only(np.array_split(np.arange(len(rows)), self.world)[self.rank])

    def _batches(self, epoch: _Epoch, shares: Iterator[tuple[int, Rows]]) -> Iterator[Batch]:
        if not self.loading.num_workers:
            yield from (epoch.batch(*share, Encoder.of(self.model.network)) for share in shares)
            return
        for sent in DataLoader(
            epoch,
            batch_size=None,
            sampler=((step, rows.compact()) for step, rows in shares),
            collate_fn=_unchanged,
            num_workers=self.loading.num_workers,
            multiprocessing_context=self.loading.multiprocessing_context,
            generator=torch.Generator().manual_seed(derive(self.loading.seed, "workers", epoch.number)),
        ):
            if isinstance(sent, RelflowError):
                raise sent
            yield pickle.loads(sent)

    def _plan(self) -> dict[str, int]:
        return {
            **self.split.fingerprint(),
            "shuffle": self.loading.shuffle,
            "batch_size": self.loading.batch_size,
            "seed": self.loading.seed,
            "ranks": self.world,
        }

    def state_dict(self) -> dict[str, Any]:
        position = {"epoch": self._epoch, "consumed": self._consumed, "steps": len(self)}
        return {**position, "plan": self._plan(), "known": self._known}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        inside = state["consumed"] < state["steps"]
        if inside and isinstance(self.split, Stream) and "buffer" not in state["plan"]:
            self.split = self.split.whole()  # The epoch began in memory, and has that order.
        if inside and state["plan"] != self._plan():
            raise TrainingError(
                f"The checkpoint stopped inside an epoch of {state['plan']}, but this fit has {self._plan()}. "
                "Resume with the same data and settings, or start a new fit from Model.load_from_checkpoint()."
            )
        self._epoch, self._consumed, self._resuming = state["epoch"], state["consumed"], True
        self._known = state.get("known", {})
