"""The file that lets a stopped fit go on."""

import os
import pickle
import signal
import zipfile
import zlib
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from lightning import Callback, Trainer
from lightning.pytorch.callbacks import Checkpoint

from relflow import signals
from relflow.errors import ModelFileError, SchemaError, logger
from relflow.files import replacing
from relflow_data.locations import local_only
from relflow_runtime.inference.executor import Executor
from relflow_runtime.metrics.diagnostics import broken_weights
from relflow_runtime.storage import saving
from relflow_runtime.storage.archive import refuse_exported
from relflow_runtime.training import lightning_internals

NAME = "last.ckpt"
#: Where a checkpoint holds the trained network, if the fit stopped after that, while the trees grew.
_TRAINED = "trained"
_UNREADABLE = (OSError, RuntimeError, EOFError, ValueError, pickle.UnpicklingError, zipfile.BadZipFile, zlib.error)


class Checkpointer(Checkpoint):
    """Replaces one file after every epoch, every `every` optimizer steps, and where a limit stops an epoch short.

    It also puts off the first Ctrl-C until the step has ended and is saved. A second one stops the fit at once.
    """

    def __init__(self, folder: Path, every: int) -> None:
        self.path = folder / NAME
        self.every = every
        self._saved_step = 0
        self._cut_short = False
        self._interrupted = False
        self._trainer: Trainer | None = None

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        self._saved_step = trainer.global_step
        # Ranks would have to agree on the step, and a program's own handler is its own business.
        if trainer.world_size == 1 and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            self._trainer = trainer
            signals.handle(signal.SIGINT, self._postpone_ctrl_c)

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        # Between the microbatches of one step there are gradients that a checkpoint does not hold.
        stepped = trainer.is_last_batch or (batch_idx + 1) % trainer.accumulate_grad_batches == 0
        self._cut_short = not trainer.is_last_batch
        stopping = trainer.should_stop or trainer.global_step == trainer.max_steps
        due = self._cut_short and (stopping or trainer.global_step >= self._saved_step + self.every)
        if stepped and (due or self._interrupted):
            self._save(trainer)
            self._stop_if_interrupted()

    def on_train_epoch_end(self, trainer: Trainer, pl_module: Any) -> None:
        if not self._cut_short:
            self._save(trainer)
        self._stop_if_interrupted()

    def on_train_end(self, trainer: Trainer, pl_module: Any) -> None:
        if signal.getsignal(signal.SIGINT) == self._postpone_ctrl_c:
            signals.handle(signal.SIGINT, signal.default_int_handler)
        self._stop_if_interrupted()

    def _postpone_ctrl_c(self, *_: object) -> None:
        self._stop_if_interrupted()
        self._interrupted = True
        # The command line passes SIGTERM on as Ctrl-C.
        if self._trainer is not None:
            lightning_internals.forget_sigterm(self._trainer)

    def _stop_if_interrupted(self) -> None:
        if self._interrupted:
            raise KeyboardInterrupt

    def _save(self, trainer: Any) -> None:
        if broken_weights(trainer.lightning_module.network):
            return
        self.path.parent.mkdir(parents=True, exist_ok=True)
        # Every rank takes part, and only the first writes.
        with replacing(self.path, ModelFileError) if trainer.is_global_zero else nullcontext(self.path) as partial:
            trainer.save_checkpoint(partial, weights_only=False)
        self._saved_step = trainer.global_step


class ExactResume(Callback):
    """Makes Lightning go on from any checkpoint just where it was written.

    Left alone, it drops the validation that was due after the last step, and an update of a plateau scheduler;
    and under `max_steps` it runs an epoch without batches.
    """

    def __init__(self) -> None:
        self._left: dict[str, Any] = {}

    def on_save_checkpoint(self, trainer: Trainer, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        closing = lightning_internals.settle_loops(trainer, checkpoint)
        metrics = dict(trainer.callback_metrics)
        checkpoint["bookmark"] = {"closing": closing, "metrics": metrics, "optimizers": _optimizers(trainer)}

    def on_load_checkpoint(self, trainer: Trainer, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        self._left = checkpoint.get("bookmark", {})

    def on_fit_start(self, trainer: Trainer, pl_module: Any) -> None:
        if self._left and self._left["optimizers"] != _optimizers(trainer):
            raise ModelFileError(
                f"The checkpoint was trained by {self._left['optimizers']}, and this fit has {_optimizers(trainer)}. "
                "Resume with the same optimizer=, or start a new fit from Model.load_from_checkpoint()."
            )

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        left, self._left = self._left, {}
        trainer.callback_metrics.update(left.get("metrics", {}))
        for config in trainer.lr_scheduler_configs:
            due = config.interval == "epoch" and trainer.current_epoch % config.frequency == 0
            if left.get("closing") and config.reduce_on_plateau and due and config.monitor in left["metrics"]:
                config.scheduler.step(left["metrics"][config.monitor])

    def on_train_epoch_end(self, trainer: Trainer, pl_module: Any) -> None:
        lightning_internals.end_restart(trainer)


def _optimizers(trainer: Trainer) -> str:
    parts = [*trainer.optimizers, *(config.scheduler for config in trainer.lr_scheduler_configs)]
    return " with ".join(type(part).__name__ for part in parts)


def trained_network(checkpoint: dict[str, Any]) -> saving.Contents | None:
    """What `record_trained` left in a checkpoint. A fit that resumes from it has only the trees left to do."""
    return saving.from_checkpoint(checkpoint[_TRAINED]) if _TRAINED in checkpoint else None


def record_trained(source: Path, path: Path, model: Executor | None) -> None:
    """Write the checkpoint `source` to `path`, with this model as its trained network, or with none."""
    checkpoint = read(source, mapped=False)
    checkpoint.pop(_TRAINED, None)
    if model is not None:
        header = saving.header_of(model.network, model.trained_with, model.history)
        checkpoint[_TRAINED] = {"relflow": {"header": header}, "state_dict": model.state_dict()}
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path, ModelFileError) as partial:
        torch.save(checkpoint, partial)


def to_resume(folder: Path | None, resume: bool | str | os.PathLike[str] | None) -> Path | None:
    """The checkpoint that `fit(checkpoint=folder, resume=resume)` goes on from, if any."""
    if resume is True:
        if folder is None:
            raise SchemaError("resume=True needs checkpoint=, the folder to look in. Or pass that folder as resume=.")
        return folder / NAME if (folder / NAME).exists() else None
    if not resume:
        if folder is not None and (folder / NAME).exists():
            logger.warning(f"This fit will replace {folder / NAME}. To go on from it instead, pass resume=True.")
        return None
    given = local_only(resume, "a checkpoint")
    path = given / NAME if given.is_dir() else given
    if not path.exists():
        raise ModelFileError(f"{path} does not exist. Pass the folder that checkpoint= named, or a file in it.")
    return path


def read(path: str | os.PathLike[str], mapped: bool = True) -> dict[str, Any]:
    """A checkpoint's contents. It may hold tensors and plain values, and nothing that runs."""
    refuse_exported(local_only(path, "a checkpoint"))
    try:
        # Torch writes checksums, and does not read them.
        with zipfile.ZipFile(path) as archive:
            if member := archive.testzip():
                raise ValueError(f"the checksum of {member} is wrong")
        checkpoint: dict[str, Any] = torch.load(path, map_location="cpu", weights_only=True, mmap=mapped)
        if not isinstance(checkpoint, dict) or "relflow" not in checkpoint:
            raise ValueError("it holds no relflow model")
    except _UNREADABLE as error:
        raise ModelFileError(
            f"{path} is missing, damaged or not a checkpoint ({(str(error) or repr(error)).splitlines()[0]:.200}). "
            "A saved model cannot be resumed, only opened with Model.load."
        ) from error
    return checkpoint
