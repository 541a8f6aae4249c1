"""What Lightning's loggers are told of a fit, under names that they accept."""

import posixpath
import re
import zlib
from collections import Counter
from collections.abc import Collection, Mapping
from numbers import Integral, Real
from typing import Any

from lightning import Trainer
from lightning.pytorch.loggers import MLFlowLogger

from relflow.errors import logger
from relflow.schema.tree import Schema
from relflow_runtime.network.description import declaration

#: MLflow's limit is 250, and a logger may add a prefix.
_LONGEST_NAME = 200
#: What Lightning deletes from a metric's name before MLflow sees it.
_DROPPED_CHARACTERS = re.compile(r"[^a-zA-Z0-9_/. -]")
_TRAINER_OPTIONS = ("max_epochs", "max_steps", "precision", "accumulate_grad_batches", "gradient_clip_val")


def log_hyperparameters(trainer: Trainer, schema: Schema, of_fit: Mapping[str, Any]) -> None:
    """Not through `save_hyperparameters`, which would also put them into every checkpoint."""
    if not trainer.loggers:
        return
    settings = schema.model_dump(exclude={"fields"}) | {name: getattr(trainer, name) for name in _TRAINER_OPTIONS}
    for optimizer in trainer.optimizers[:1]:
        group = optimizer.param_groups[0]
        settings["optimizer"] = type(optimizer).__name__
        settings["learning_rate"] = group.get("initial_lr", group.get("lr"))
        settings["weight_decay"] = group.get("weight_decay")
    settings |= of_fit
    for node in (node for node in schema.root.walk() if node is not schema.root):
        # Joined by dots, since a store of files cannot have both `orders` and `orders/total`.
        names = (_escaped(name, r"[^\w -]") for name in node.address.names)
        settings[_shortened(".".join(["fields", *names]))] = declaration(node)
    for each in trainer.loggers:
        try:
            each.log_hyperparams({name: _plain(value) for name, value in settings.items()})
        except Exception as error:  # MLflow lets no value change within a run, which is no reason to lose a fit.
            logger.warning(
                f"{type(each).__name__} did not take the hyper-parameters ({error!s:.300}). "
                "If an earlier fit used this logger, give each fit its own."
            )


def respelled(trainer: Trainer, metrics: Collection[str]) -> dict[str, str]:
    """Another name for each metric that MLflow, if it listens, would refuse or would merge with another."""
    if not any(isinstance(each, MLFlowLogger) for each in trainer.loggers):
        return {}
    arriving = {name: _DROPPED_CHARACTERS.sub("", name) for name in metrics}
    counts = Counter(arriving.values())
    return {
        name: _shortened(_escaped(name, r"[^a-zA-Z0-9_/ -]"))
        for name, left in arriving.items()
        if posixpath.normpath(left) != left or len(left) > _LONGEST_NAME or (left != name and counts[left] > 1)
    }


def _escaped(name: str, unwanted: str) -> str:
    return re.sub(unwanted, lambda match: f"_u{ord(match[0]):04x}", name)


def _shortened(name: str) -> str:
    if len(name) <= _LONGEST_NAME:
        return name
    half = _LONGEST_NAME // 2 - 5
    return f"{name[:half]}-{zlib.crc32(name.encode()):08x}-{name[-half:]}"


def _plain(value: Any) -> bool | int | float | str | None:
    if value is None or isinstance(value, bool):
        return value
    return int(value) if isinstance(value, Integral) else float(value) if isinstance(value, Real) else str(value)
