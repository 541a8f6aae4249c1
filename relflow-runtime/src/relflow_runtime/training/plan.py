"""The arguments of `Model.fit`, checked, and what they mean for Lightning's Trainer."""

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import Any

from lightning import Callback, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint, ProgressBar

from relflow.errors import ModelFileError, SchemaError, closest, logger
from relflow_runtime.training import accelerators, checkpoints
from relflow_runtime.training.datamodule import ArrowDataModule
from relflow_runtime.training.early_stopping import EarlyStopping, Monitor
from relflow_runtime.training.progress import FitProgress

_MAX_EPOCHS = 500
_UNVALIDATED_EPOCHS = 10
_UNVALIDATED_STEPS = 300
_RANGES: dict[str, tuple[Callable[[Any], bool], str]] = {
    "learning_rate": (lambda value: 0 < value < math.inf, "a number above 0"),
    "weight_decay": (lambda value: 0 <= value < math.inf, "a number from 0 up"),
    "dropout": (lambda value: 0 <= value < 1, "a share from 0 to below 1"),
    "minutes": (lambda value: 0 < value < math.inf, "a number above 0"),
}
#: Whoever gives one of these has decided when to validate.
_VALIDATION_OPTIONS = {
    "val_check_interval",
    "check_val_every_n_epoch",
    "limit_train_batches",
    "limit_val_batches",
    "accumulate_grad_batches",
    "overfit_batches",
    "fast_dev_run",
}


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
    learning_rate: float | None
    weight_decay: float | None
    dropout: float | None
    monitor: str | None
    minutes: float | None
    trees: bool

    def __post_init__(self) -> None:
        for name in _RANGES:
            check_range(name, getattr(self, name))
        if self.optimizer is not None and (self.learning_rate, self.weight_decay) != (None, None):
            raise SchemaError(
                "learning_rate= and weight_decay= set the default optimizer. With optimizer=, set them there."
            )
        if not 0 <= (self.average or 0) < 1:
            raise SchemaError.of_option(
                "average", "is not a decay. Pass a number from 0 to below 1, or None.", self.average
            )
        if self.patience is not None and self.patience < 0:
            raise SchemaError.of_option("patience", "is negative. Pass how many validations to wait.", self.patience)
        if self.optimizer is not None and not callable(self.optimizer):
            raise SchemaError.of_option(
                "optimizer", "takes a factory, such as lambda parameters: torch.optim.SGD(parameters, lr=0.1)."
            )


def check_range(name: str, value: Any) -> None:
    fits, wanted = _RANGES[name]
    if value is not None and (isinstance(value, bool) or not isinstance(value, Real) or not fits(value)):
        raise SchemaError.of_option(name, f"is not {wanted}. Pass one, or leave it out.", value)


def trainer_options(
    data: ArrowDataModule, plan: Plan, given: dict[str, Any], monitor: Monitor | None
) -> dict[str, Any]:
    known = inspect.signature(Trainer).parameters
    for name in given.keys() - known.keys():
        raise SchemaError(f"{name!r} is an argument of neither fit nor Lightning's Trainer.{closest(name, known)}")
    if str(given.get("precision")).endswith("16-true"):
        raise SchemaError("Half-precision weights would round the learned scales. Pass precision='bf16-mixed'.")
    own = given.get("callbacks") or []
    callbacks = [
        EarlyStopping(plan.patience, plan.restore_best, plan.average or 0.0, None if monitor is None else str(monitor)),
        checkpoints.ExactResume(),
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
    defaults: dict[str, Any] = {
        "devices": 1,
        "max_epochs": -1 if {"max_steps", "max_time"} & given.keys() else _epochs(data, given.get("limit_val_batches")),
        "logger": False,
        "enable_checkpointing": any(isinstance(each, ModelCheckpoint) or plan.checkpoint for each in callbacks),
        "enable_model_summary": False,
        "num_sanity_val_steps": 0,
    }
    if plan.patience is None and not _VALIDATION_OPTIONS & given.keys() and data.val_dataloader():
        ranks = ranks_in(given)
        if steps := ranks and data._pace(ranks):
            defaults["val_check_interval"] = steps
        interval = f"{steps:,} steps" if steps else "epoch"
        logger.info(f"Validating every {interval}, until {monitor or 'the loss'} stops improving.")
    if ranks_in(given) != 1:
        data._keep_holdout()
    return {**defaults, **given, "accelerator": accelerator, "callbacks": callbacks}


def ranks_in(given: dict[str, Any]) -> int | None:
    """How many ranks will train, unless Lightning is left to decide."""
    devices = given.get("devices", 1)
    count = len(devices) if isinstance(devices, list) else devices
    return count * int(given.get("num_nodes", 1)) if isinstance(count, int) and count > 0 else None


def _epochs(data: ArrowDataModule, validated_batches: float | None) -> int:
    if data.val_dataloader() and validated_batches != 0:
        return _MAX_EPOCHS
    return max(_UNVALIDATED_EPOCHS, math.ceil(_UNVALIDATED_STEPS / len(data.train_dataloader())))
