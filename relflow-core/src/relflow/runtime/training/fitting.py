"""`Model.fit`: a Lightning Trainer with defaults that need no tuning."""

import inspect
import logging
import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lightning import Callback, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint, ProgressBar

from relflow.errors import ModelFileError, SchemaError, closest
from relflow.runtime.inference.evaluation import calibrate
from relflow.runtime.training import accelerators, checkpoints
from relflow.runtime.training.datamodule import ArrowDataModule
from relflow.runtime.training.distributed import refuse_what_cannot_grow
from relflow.runtime.training.early_stopping import EarlyStopping
from relflow.runtime.training.launch import launching
from relflow.runtime.training.module import Module
from relflow.runtime.training.progress import FitProgress

_MOST_EPOCHS = 500
_UNVALIDATED_EPOCHS = 10
_UNVALIDATED_STEPS = 300


@dataclass(frozen=True)
class Plan:
    """The arguments of `fit` that are neither about the data nor for the Trainer."""

    patience: int | None
    restore_best: bool
    average: float | None
    optimizer: Callable[..., Any] | None
    checkpoint: Path | None
    checkpoint_steps: int
    resume: Path | None

    def __post_init__(self) -> None:
        if not 0 <= (self.average or 0) < 1:
            raise SchemaError(f"average={self.average!r} is not a decay. Pass a number from 0 to below 1, or None.")
        if self.patience is not None and self.patience < 0:
            raise SchemaError(f"patience={self.patience!r} is negative. Pass how many validations to wait.")
        if self.optimizer is not None and not callable(self.optimizer):
            raise SchemaError(
                "optimizer= takes a factory, such as lambda parameters: torch.optim.SGD(parameters, lr=0.1)."
            )


def fit(model: Module, data: ArrowDataModule, plan: Plan, given: dict[str, Any]) -> None:
    if plan.resume is not None:
        checkpoints.read(plan.resume)
    options = _trainer_options(data, plan, given)
    model._optimizer_factory = plan.optimizer
    model._watched = bool(given.get("callbacks") or given.get("logger") or plan.optimizer)
    try:
        with _quietly(), checkpoints.restoring_ctrl_c(), launching(model, options) as completed:
            trainer = Trainer(**completed)
            refuse_what_cannot_grow(trainer, model)
            trainer.fit(model.train(), datamodule=data, ckpt_path=plan.resume, weights_only=True)
    except SystemExit as stop:
        # Lightning turns Ctrl-C into an exit, which a program or a notebook cannot tell from any other.
        if isinstance(stop.__context__, KeyboardInterrupt):
            raise stop.__context__ from None
        raise
    finally:
        model._optimizer_factory, model._watched = None, True
    loader = data.train_dataloader()
    calibrate(model, loader.split, loader.feed)


def _trainer_options(data: ArrowDataModule, plan: Plan, given: dict[str, Any]) -> dict[str, Any]:
    known = inspect.signature(Trainer).parameters
    for name in given.keys() - known.keys():
        raise SchemaError(f"{name!r} is an argument of neither fit nor Lightning's Trainer.{closest(name, known)}")
    if str(given.get("precision")).endswith("16-true"):
        raise SchemaError("Half-precision weights would round the learned scales. Pass precision='bf16-mixed'.")
    own = given.get("callbacks") or []
    callbacks = [
        EarlyStopping(plan.patience, plan.restore_best, plan.average or 0.0),
        checkpoints.Bookmark(),
        *([own] if isinstance(own, Callback) else own),
    ]
    if given.get("enable_progress_bar") is not False and not any(isinstance(each, ProgressBar) for each in callbacks):
        callbacks.append(FitProgress())
    if plan.checkpoint is not None:
        try:
            plan.checkpoint.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise ModelFileError(
                f"checkpoint= names a folder, and {plan.checkpoint} cannot be one: {error}."
            ) from error
        callbacks.append(checkpoints.Checkpointer(plan.checkpoint, plan.checkpoint_steps))
    accelerator = accelerators.for_trainer(given.get("accelerator", "auto"), given.get("devices", 1))
    defaults = {
        "devices": 1,
        "max_epochs": -1 if {"max_steps", "max_time"} & given.keys() else _epochs(data, given.get("limit_val_batches")),
        "logger": False,
        "enable_checkpointing": any(isinstance(each, ModelCheckpoint) or plan.checkpoint for each in callbacks),
        "enable_model_summary": False,
        "num_sanity_val_steps": 0,
    }
    return {**defaults, **given, "accelerator": accelerator, "callbacks": callbacks}


def _epochs(data: ArrowDataModule, validated_batches: float | None) -> int:
    if data.val_dataloader() and validated_batches != 0:
        return _MOST_EPOCHS
    return max(_UNVALIDATED_EPOCHS, math.ceil(_UNVALIDATED_STEPS / len(data.train_dataloader())))


@contextmanager
def _quietly() -> Iterator[None]:
    """Without Lightning's notes on hardware, its tips, and its advice on what `fit` has chosen on purpose."""
    loggers = [logging.getLogger(name) for name in ("lightning.pytorch", "lightning.fabric")]
    levels = [each.level for each in loggers]
    try:
        for each in loggers:
            each.setLevel(max(each.level, logging.WARNING))
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*(LeafSpec|GPU available but not used|Total length of `list`).*")
            yield
    finally:
        for each, level in zip(loggers, levels, strict=True):
            each.setLevel(level)
