"""Processes that encode batches ahead of the model, and last from one epoch to the next."""

import multiprocessing
import pickle
import random
import signal
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from relflow import signals
from relflow.errors import PluginError, RelflowError, SchemaError
from relflow.random_draws import derive
from relflow.tokens import Strata
from relflow_runtime.batching.batch import Batch
from relflow_runtime.batching.encoder import Draw, Encoder
from relflow_runtime.batching.pipeline import Feed
from relflow_runtime.splits.in_memory import Rows

#: A step's number, and one rank's rows of it.
Share = tuple[int, Rows]
#: A share, and for a worker's first of an epoch, what has changed since the worker started.
_Task = tuple[Share, bytes | None]

_UNPICKLABLE = (pickle.PicklingError, AttributeError, TypeError)


@dataclass(frozen=True, eq=False)
class Epoch:
    """All that it takes to encode one rank's share of each step."""

    encoder: Encoder
    feed: Feed
    strata: Strata
    seed: int
    number: int
    rank: int

    def batch(self, step: int, rows: Rows, encoder: Encoder) -> Batch[Any]:
        training = self.strata == Strata.train
        draw = Draw.training(self.seed, self.number, step, self.rank) if training else Draw.fixed(encoder.schema)
        return self.feed.batch(rows, encoder, self.strata, draw)


class Workers:
    """A spawned worker takes seconds to start. So they stay until `stop`, or until this object goes."""

    def __init__(self, count: int, start_method: str | None) -> None:
        self.count = count
        self.start_method = start_method
        self.busy = False
        self._tasks = _Tasks()
        self._loader: DataLoader[bytes | RelflowError] | None = None
        self._results: Iterator[bytes | RelflowError] = iter(())

    def batches(self, epoch: Epoch, shares: Iterator[Share]) -> Iterator[Batch[Any]]:
        """The batch of each share, in order. Every epoch must have the feed's steps and the seed of the first."""
        try:
            update = pickle.dumps((epoch.encoder, epoch.feed.known, epoch.number))
        except _UNPICKLABLE:
            update = None  # A datatype's context that only a fork can hand over.
            self.stop()
        if self._loader is None:
            update, self._loader = None, self._started(epoch)
        # Tasks go to the workers in turn, so each gets one of the first few.
        self._tasks.coming = (
            ((step, rows.compact()), update if turn < self.count else None) for turn, (step, rows) in enumerate(shares)
        )
        self.busy = True
        try:
            self._results = iter(self._loader)
            # Not a for loop, which would hold on to the processes after `stop`.
            while (sent := next(self._results, None)) is not None:
                if isinstance(sent, RelflowError):
                    raise sent
                yield pickle.loads(sent)
        finally:
            self.busy = False

    def stop(self) -> None:
        self._loader, self._results = None, iter(())

    def _started(self, epoch: Epoch) -> DataLoader[bytes | RelflowError]:
        if multiprocessing.get_context(self.start_method).get_start_method() != "fork":
            try:
                pickle.dumps(epoch.feed.steps)
            except _UNPICKLABLE as error:
                raise SchemaError(
                    f"A preprocess step cannot be sent to the data workers ({error}). Define its function at the top "
                    "level of a module, or pass num_workers=0."
                ) from error
        return DataLoader(
            _Encoding(epoch),
            batch_size=None,
            sampler=self._tasks,
            collate_fn=_unchanged,
            num_workers=self.count,
            multiprocessing_context=self.start_method,
            persistent_workers=True,
            worker_init_fn=_ignore_ctrl_c,
            generator=torch.Generator(),  # Without one, it would draw from the model's.
        )


class _Tasks:
    """A DataLoader keeps one sampler for life. This one gives the present epoch's tasks."""

    def __init__(self) -> None:
        self.coming: Iterator[_Task] = iter(())

    def __iter__(self) -> Iterator[_Task]:
        return self.coming


class _Encoding(Dataset[bytes | RelflowError]):
    """What runs in a worker."""

    def __init__(self, epoch: Epoch) -> None:
        self.epoch = epoch

    def __getitem__(self, task: _Task) -> bytes | RelflowError:
        (step, rows), update = task
        if update is not None:
            encoder, known, number = pickle.loads(update)
            self.epoch = replace(self.epoch, encoder=encoder, feed=replace(self.epoch.feed, known=known), number=number)
        _seed(derive(self.epoch.seed, "workers", self.epoch.number, step, self.epoch.rank))
        try:
            return _pickled(self.epoch.batch(step, rows, self.epoch.encoder))
        except RelflowError as error:
            # Raised here, it would reach the user wrapped in a worker's traceback.
            return error


def _seed(seed: int) -> None:
    """What a preprocess step draws must not depend on the worker's past, which a resumed fit does not have."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)


def _pickled(batch: Batch[Any]) -> bytes:
    """A worker's queue would pickle in a thread, where a failure loses the batch and the fit waits for ever."""
    try:
        return pickle.dumps(batch)
    except _UNPICKLABLE as error:
        raise PluginError(
            f"A data worker cannot send its batch ({error}). Define each datatype's TensorField at the top level of "
            "a module and keep only data in it, or pass num_workers=0."
        ) from error


def _ignore_ctrl_c(worker: int) -> None:
    """A terminal sends it to every process, and the model's may still need a batch to finish its step."""
    signals.handle(signal.SIGINT, signal.SIG_IGN)


def _unchanged(batch: Any) -> Any:
    return batch
