"""Rules on the process modes and the devices that a datatype claims."""

import json
import multiprocessing
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from lightning import Callback, LightningModule, Trainer

from relflow.schema.tree import Schema
from relflow_conformance.cases import SHAPES, Case
from relflow_conformance.differences import close, fingerprints, require, same_output, same_state
from relflow_conformance.rule import rule
from relflow_conformance.subject import Subject
from relflow_runtime.model import Model
from relflow_runtime.training.datamodule import ArrowDataModule


def _nested(subject: Subject) -> list[Case]:
    return [subject.varied(SHAPES[1])]


def _in_small_batches(subject: Subject, case: Case) -> Model:
    return Model(Schema(**json.loads(subject.schema(case.shape).to_json()) | {"batch_size": 6}))


def _workers_change_nothing(subject: Subject, case: Case, start: str) -> None:
    def epoch(workers: int) -> tuple[dict[str, int], torch.Tensor]:
        model, context = _in_small_batches(subject, case), start if workers else None
        data = ArrowDataModule(model, subject.table(case), num_workers=workers, multiprocessing_context=context)
        with torch.no_grad():
            losses = torch.stack([model.training_step(batch) for batch in data.train_dataloader()])
        return fingerprints(model), losses

    (state, losses), (worker_state, worker_losses) = epoch(0), epoch(1)
    same_state(worker_state, state, "With a worker")
    require(close(worker_losses, losses), f"With a worker the losses are {worker_losses}, not {losses}.")


@rule(applies=lambda subject: "fork" in subject.claims, cases=_nested, shrinks=6)
def forked_workers_change_nothing(subject: Subject, case: Case) -> None:
    """Batches from a forked data worker give the state and the losses of batches from the model's process."""
    _workers_change_nothing(subject, case, "fork")


@rule(applies=lambda subject: "spawn" in subject.claims, cases=_nested, shrinks=0)
def spawned_workers_change_nothing(subject: Subject, case: Case) -> None:
    """A spawned data worker can import the datatype and unpickle its context, and its batches are the same."""
    _workers_change_nothing(subject, case, "spawn")


class _Witness(Callback):
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        (self.folder / str(trainer.global_rank)).write_text(json.dumps(fingerprints(pl_module)))


@contextmanager
def _ending_ranks_after(seconds: float) -> Iterator[None]:
    """A rank that waits for another cannot be interrupted. It is killed, which makes the fit raise."""
    others, done, late = set(multiprocessing.active_children()), threading.Event(), threading.Event()

    def watch() -> None:
        while not done.wait(0.1 if late.is_set() else seconds):
            late.set()
            for rank in set(multiprocessing.active_children()) - others:
                rank.kill()

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield
    except Exception:
        if not late.is_set():
            raise
        raise AssertionError(
            f"The ranks had not finished after {seconds:g} seconds. Every rank must call rf.gather equally often, "
            "whatever its rows hold. If they are only slow, raise ranks_timeout."
        ) from None
    finally:
        done.set()
        watcher.join()


@rule(applies=lambda subject: "ddp" in subject.claims, cases=_nested, shrinks=0)
def ranks_learn_the_same_state(subject: Subject, case: Case) -> None:
    """Two ranks that train on different rows end with the same learned state."""
    table = subject.table(case)
    with tempfile.TemporaryDirectory() as folder, _ending_ranks_after(subject.ranks_timeout):
        _in_small_batches(subject, case).fit(
            table,
            table,
            accelerator="cpu",
            devices=2,
            max_epochs=1,
            enable_progress_bar=False,
            callbacks=[_Witness(Path(folder))],
        )
        first, second = (json.loads((Path(folder) / rank).read_text()) for rank in "01")
    same_state(second, first, "Between the ranks")


@rule(applies=lambda subject: "cuda" in subject.claims and torch.cuda.is_available(), cases=_nested, shrinks=20)
def cuda_equals_cpu(subject: Subject, case: Case) -> None:
    """On a GPU the datatype gives the CPU's output, and it trains and evaluates there."""
    model, table = subject.model_for(subject.varied(case.shape)), subject.table(case)
    expected = model.predict(table)
    same_output(model.to("cuda").predict(table), expected, subject.reference(case.shape), "On the GPU")
    model.train().training_step(model.encode(table, "train")).backward()
    model.evaluate(table)
