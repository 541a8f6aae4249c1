"""`Model.fit`: a Lightning Trainer with defaults that need no tuning."""

import logging
import math
import signal
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import torch
from lightning import Trainer

from relflow import signals
from relflow.errors import RelflowError, SchemaError, TrainingError, logger
from relflow_runtime.batching.loader import Loader
from relflow_runtime.batching.summaries import with_held_out_labels
from relflow_runtime.blend import second_process
from relflow_runtime.inference.evaluation import calibrate
from relflow_runtime.inference.output_summaries import of_predictions
from relflow_runtime.storage import saving
from relflow_runtime.training import checkpoints
from relflow_runtime.training.blending import Blending
from relflow_runtime.training.datamodule import ArrowDataModule
from relflow_runtime.training.deadline import Deadline
from relflow_runtime.training.distributed import refuse_what_cannot_grow
from relflow_runtime.training.early_stopping import Monitor
from relflow_runtime.training.launch import launching
from relflow_runtime.training.module import Module
from relflow_runtime.training.plan import Plan, check_range, ranks_in, trainer_options
from relflow_runtime.training.progress import activity

#: Under a time limit, the network's share of it, if trees follow.
_NETWORK_TIME_SHARE = 0.6
#: The learning rate and the weight decay are logged as the optimizer has them.
_LOGGED_OPTIONS = ("patience", "restore_best", "average", "monitor", "minutes")


def fit(
    model: Module, data: ArrowDataModule, plan: Plan, given: dict[str, Any], began: float, fed: dict[str, Any]
) -> None:
    """`began` is when the call of `Model.fit` did, by `time.time`. `fed` is what loggers are told of the data."""
    end = math.inf if plan.minutes is None else began + 60 * plan.minutes
    last, trained = None if plan.checkpoint is None else plan.checkpoint / checkpoints.NAME, None
    if plan.resume is not None:
        checkpoint = checkpoints.read(plan.resume)
        model._resume_as(saving.from_checkpoint(checkpoint).schema)
        trained = checkpoints.trained_network(checkpoint)
        del checkpoint  # It maps a file that will be replaced.
    with _blending(model, data, fed["data_seed"], end) as blending:
        if trained is None:
            blended = plan.trees and end < math.inf and None in blending.obstacles().values()
            beside = blending if _may_learn_beside(data, plan, given) else None
            _train_network(model, data, plan, given, began, fed, _NETWORK_TIME_SHARE if blended else 1, beside)
            source = last
        else:
            logger.info("The checkpoint's network has finished its training.")
            model._restore(trained)
            source = plan.resume
        try:
            if plan.trees:
                summarised = trained is not None or plan.minutes is not None
                _add_trees(model, data, blending, given.get("enable_progress_bar") is not False, summarised)
        except BaseException:
            if last is not None and source is not None and source.exists():
                checkpoints.record_trained(source, last, model)
            raise
    if last is not None and source is not None and trained is not None:
        # As after any finished fit, resuming with a higher limit trains the network further.
        checkpoints.record_trained(source, last, None)


def _may_learn_beside(data: ArrowDataModule, plan: Plan, given: dict[str, Any]) -> bool:
    """Whether the members may learn while the network does."""
    loader = data.train_dataloader()
    # Ranks and workers have the other cores.
    alone = ranks_in(given) == 1 and "strategy" not in given and not loader.loading.num_workers
    spare = second_process.AVAILABLE and torch.get_num_threads() > 1 and alone
    needs_network = any("encoding_context" in step.asks for step in loader.feed.steps)
    return plan.trees and plan.minutes is None and spare and not needs_network


def _train_network(
    model: Module,
    data: ArrowDataModule,
    plan: Plan,
    given: dict[str, Any],
    began: float,
    fed: dict[str, Any],
    time_share: float,
    beside: Blending | None,
) -> None:
    monitor = None if plan.monitor is None else Monitor.of(model.schema, plan.monitor)
    if monitor is not None and not data.val_dataloader():
        raise SchemaError.of_option("monitor", "compares validations, and there are none. Give data to validate on.")
    options = trainer_options(data, plan, given, monitor)
    deadline = None
    if plan.minutes is not None:
        validation = data.val_dataloader()
        rows = len(validation) * validation.loading.batch_size if isinstance(validation, Loader) else 0
        deadline = Deadline(began, time_share * plan.minutes, rows // model.schema.batch_size)
        options["callbacks"].insert(0, deadline)
    settings = {"lr": plan.learning_rate, "weight_decay": plan.weight_decay}
    model._settings = {name: value for name, value in settings.items() if value is not None}
    model._optimizer_factory, model._monitor = plan.optimizer, monitor
    model.network.dropout = plan.dropout
    model._fit_arguments = fed | {name: getattr(plan, name) for name in _LOGGED_OPTIONS}
    model._fit_arguments["dropout"] = model.schema.dropout if plan.dropout is None else plan.dropout
    model._logging_wanted = bool(given.get("callbacks") or given.get("logger") or plan.optimizer)
    _keep_freed_memory()
    try:
        # After one Ctrl-C, Lightning leaves all later ones ignored.
        with _quietly(), signals.handled(None, (signal.SIGINT,)), launching(model, options) as completed:
            trainer = Trainer(**completed)
            refuse_what_cannot_grow(trainer, model)
            if beside is not None:
                beside.begin(given.get("enable_progress_bar") is not False)
            trainer.fit(model.train(), datamodule=data, ckpt_path=plan.resume, weights_only=True)
    except SystemExit as stop:
        # Lightning turns Ctrl-C into an exit, which a program or a notebook cannot tell from any other.
        if isinstance(stop.__context__, KeyboardInterrupt):
            raise stop.__context__ from None
        raise
    finally:
        model._optimizer_factory, model._monitor, model._logging_wanted = None, None, True
        model._settings, model._fit_arguments, model.network.dropout = {}, {}, None
    data.setup("fit")  # Spawned ranks did so for their own copies of the model.
    data.teardown("fit")
    loader = data.train_dataloader()
    calibrate(model, loader.split, loader.feed, None if deadline is None else deadline.spare_seconds)
    if isinstance(held := data.val_dataloader(), Loader) and (deadline is None or deadline.spare_seconds > 1):
        # Steps may refuse to predict rows that they let the model validate on.
        with suppress(RelflowError):
            model.trained_with.summary = with_held_out_labels(model, held.split, held.feed)
            # Otherwise `_add_trees` does this, once the predictions are final.
            if not plan.trees or deadline is not None:
                model.trained_with.summary = model.trained_with.summary | of_predictions(model, held.split, held.feed)


def _keep_freed_memory() -> None:
    """Have glibc's allocator keep a step's tensors for the next, which is up to 5% faster than fetching them anew.

    It raises its thresholds for returning memory to the size of the largest block that was freed, up to 32 MiB.
    """
    np.empty(2**25 - 2**16, np.uint8)


def fit_trees(
    model: Module, data: ArrowDataModule, seed: int, began: float, minutes: float | None, progress: bool
) -> None:
    """`began` is when the call of `Model.fit_trees` did, by `time.time`."""
    check_range("minutes", minutes)
    if data.held_out is None:
        raise SchemaError(
            "fit_trees() weighs the trees on validation rows, and there are none. Give some as validate=."
        )
    if not model._fitted:
        raise TrainingError("fit_trees() weighs the trees against a trained network. Call fit first.")
    end = math.inf if minutes is None else began + 60 * minutes
    with _blending(model, data, seed, end) as blending:
        _add_trees(model, data, blending, progress, summarised=True)


def _blending(model: Module, data: ArrowDataModule, seed: int, end: float) -> Blending:
    """`end` is when the work must be over, by `time.time`."""
    loader = data.train_dataloader()
    return Blending(model, loader.split, data.held_out, loader.feed, seed, end)


def _add_trees(model: Module, data: ArrowDataModule, blending: Blending, progress: bool, summarised: bool) -> None:
    """`summarised` says whether the model's summary has its predictions as they are now."""
    earlier = model.blend.members
    try:
        with activity(progress) as show:
            blending.add(show)
    finally:
        # Monitoring compares new predictions with these. Trees give many rows one score, and refitting moves it, so
        # only the final members will do, although they have seen the rows.
        if (model.blend.members is not earlier or not summarised) and isinstance(held := data.val_dataloader(), Loader):
            with suppress(RelflowError):
                model.trained_with.summary = model.trained_with.summary | of_predictions(model, held.split, held.feed)
        data.teardown("fit")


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
