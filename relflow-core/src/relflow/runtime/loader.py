"""Deals a split's rows into batches, as a function of the seed, the epoch and the rank."""

import math
import pickle
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from lightning import Trainer
from torch.utils.data import DataLoader, Dataset

from relflow.draws import derive
from relflow.errors import PluginError, RelflowError, TrainingError
from relflow.runtime.batch import Batch
from relflow.runtime.encoder import Draw, Encoder
from relflow.runtime.rows import Rows
from relflow.tokens import Strata

if TYPE_CHECKING:
    from relflow.runtime.module import Module


@dataclass(frozen=True)
class Loading:
    batch_size: int
    seed: int
    shuffle: bool
    num_workers: int
    multiprocessing_context: str | None


@dataclass(frozen=True, eq=False)
class _Epoch(Dataset[bytes | RelflowError]):
    """One rank's batches. Every rank has as many, though one may be empty, and no row is dealt twice."""

    encoder: Encoder
    rows: Rows
    strata: Strata
    loading: Loading
    number: int
    rank: int
    world: int

    def batch(self, step: int, encoder: Encoder) -> Batch:
        size = self.loading.batch_size * self.world
        share = np.array_split(self.rows.index[step * size : (step + 1) * size], self.world)[self.rank]
        training = self.strata == Strata.train
        draw = (
            Draw.training(self.loading.seed, self.number, step, self.rank) if training else Draw.fixed(encoder.schema)
        )
        return encoder(self.rows.subset(share).level(), self.strata, draw)

    def __getitem__(self, step: int) -> bytes | RelflowError:
        try:
            return _pickled(self.batch(step, self.encoder))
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
    """An iterable for Lightning, which saves its position in checkpoints."""

    def __init__(self, model: "Module", rows: Rows, strata: Strata, loading: Loading, trainer: Trainer | None) -> None:
        self.model = model
        self.rows = rows
        self.strata = strata
        self.loading = loading
        self.trainer = trainer
        self.rank, self.world = (trainer.global_rank, trainer.world_size) if trainer else (0, 1)
        self._epoch, self._consumed, self._resuming = -1, 0, False

    def __len__(self) -> int:
        # No rows make one empty batch, which gives a prediction its schema.
        return max(1, math.ceil(len(self.rows) / (self.loading.batch_size * self.world)))

    def __iter__(self) -> Iterator[Batch]:
        # A generator: Lightning calls iter() before it has restored the epoch, and next() after.
        number = self.trainer.current_epoch if self.trainer else self._epoch + 1
        first = self._consumed if self._resuming and number == self._epoch else 0
        self._epoch, self._consumed, self._resuming = number, first, False
        rows = self.rows
        if self.strata == Strata.train and self.loading.shuffle:
            rows = rows.subset(
                np.random.default_rng(derive(self.loading.seed, "order", number)).permutation(rows.index)
            )
        epoch = _Epoch(Encoder.of(self.model.network), rows, self.strata, self.loading, number, self.rank, self.world)
        for batch in self._batches(epoch, range(first, len(self))):
            self._consumed += 1
            yield batch

    def _batches(self, epoch: _Epoch, steps: range) -> Iterator[Batch]:
        if not self.loading.num_workers:
            yield from (epoch.batch(step, Encoder.of(self.model.network)) for step in steps)
            return
        for sent in DataLoader(
            epoch,
            batch_size=None,
            sampler=steps,
            collate_fn=_unchanged,
            num_workers=self.loading.num_workers,
            multiprocessing_context=self.loading.multiprocessing_context,
            generator=torch.Generator().manual_seed(derive(self.loading.seed, "workers", epoch.number)),
        ):
            if isinstance(sent, RelflowError):
                raise sent
            yield pickle.loads(sent)

    def _plan(self) -> dict[str, int]:
        spread = self.rows.index[:: len(self.rows) // 16 + 1].tolist()
        return {
            "rows": len(self.rows),
            "checksum": zlib.crc32("".join(self.rows.records.slice(row, 1).to_string() for row in spread).encode()),
            "shuffle": self.loading.shuffle,
            "batch_size": self.loading.batch_size,
            "seed": self.loading.seed,
            "ranks": self.world,
        }

    def state_dict(self) -> dict[str, Any]:
        return {"epoch": self._epoch, "consumed": self._consumed, "steps": len(self), "plan": self._plan()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["consumed"] < state["steps"] and state["plan"] != self._plan():
            raise TrainingError(
                f"The checkpoint stopped inside an epoch of {state['plan']}, but this fit has {self._plan()}. "
                "Resume with the same data and settings, or start a new fit from Model.load_from_checkpoint()."
            )
        self._epoch, self._consumed, self._resuming = state["epoch"], state["consumed"], True
