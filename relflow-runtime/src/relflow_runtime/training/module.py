"""The model as Lightning sees it: its steps and its hooks."""

from collections.abc import Callable
from typing import Any, Self

import pyarrow as pa
from lightning import Callback, LightningModule, Trainer
from torch import Tensor

from relflow.errors import TrainingError
from relflow.growth import ranks
from relflow.growth.table import Table, tables_in
from relflow.schema.tree import Schema
from relflow.tokens import Strata
from relflow_runtime.batching.batch import Batch, Bound
from relflow_runtime.batching.pipeline import padded_across_ranks
from relflow_runtime.inference.executor import Executor
from relflow_runtime.inference.output import Writer
from relflow_runtime.metrics import diagnostics
from relflow_runtime.metrics.collector import Scores, Tracker, total_loss
from relflow_runtime.network.network import Network
from relflow_runtime.storage import saving
from relflow_runtime.training import accelerators, distributed, lightning_internals, loggers
from relflow_runtime.training.early_stopping import Monitor
from relflow_runtime.training.optimizer import clip_gradients, default_optimizer, extend_history

_LOGGED_AS = {Strata.train: "train", Strata.validate: "val", Strata.test: "test"}


class Module(Executor, LightningModule):
    def __init__(self, schema: Schema) -> None:
        super().__init__(schema)
        self._optimizer_factory: Callable[..., Any] | None = None
        #: False while no logger, callback or scheduler could read logged values, which are slow to log.
        self._logging_wanted = True
        self._settings: dict[str, float] = {}  # of the default optimizer
        self._fit_arguments: dict[str, Any] = {}  # what loggers are told of `Model.fit`'s arguments
        self._monitor: Monitor | None = None
        self._monitored_value: float | None = None  # the last validation, by the monitor or else by its loss
        self._tables: list[Table] = []
        self._last_validation: dict[str, Any] = {}
        self._epoch: dict[str, Any] = {}  # this epoch's best validation, for the history
        self._loss_scales: dict[str, Tensor] = {}  # by address, as this fit's first validation found them
        self._writer: Writer | None = None
        self._step: tuple[Batch[Any], Batch[Bound]] | None = None

    def __setattr__(self, name: str, value: Any) -> None:
        # Lightning sets a string attribute for every hook that it calls, and torch's own `__setattr__` is slow.
        if (value is None or isinstance(value, str)) and name in self.__dict__:
            self.__dict__[name] = value
        else:
            super().__setattr__(name, value)

    def cpu(self) -> Self:
        """Lightning calls this as a fit ends. Even a move in vain would have a large table's best state copied."""
        there = self.device.type == "cpu" and all(each.is_cpu for each in (*self.parameters(), *self.buffers()))
        return self if there else super().cpu()

    @property
    def idle(self) -> bool:
        """Whether no Trainer is running this model."""
        return not lightning_internals.is_running(self)

    def loss_scale(self, address: str, strata: Strata, learned: Tensor) -> Tensor:
        if strata == Strata.train or self.idle or self.trainer.state.fn != "fit" or self.trainer.sanity_checking:
            return learned
        return self._loss_scales.setdefault(str(address), learned.clone()).to(learned.device)

    def _close(self, strata: Strata) -> tuple[float | None, Scores]:
        scores = self.tracker.close(strata)
        return total_loss(self.schema, scores), scores

    def _log(self, strata: Strata, loss: float | None, scores: Scores) -> None:
        stage = _LOGGED_AS[strata]
        values = {f"{stage}{address}/{name}": value for address in scores for name, value in scores[address].items()}
        if loss is not None and self._logging_wanted:
            values = {name: float(value) for name, value in {f"{stage}_loss": loss, **values}.items()}
            respelled = loggers.respelled(self.trainer, values)
            # Already reduced; saying so with sync_dist spares the user Lightning's advice to do it.
            self.log_dict({respelled.get(name, name): value for name, value in values.items()}, sync_dist=True)
            for name in respelled:  # Callbacks still find a metric by its own name.
                self.log(name, values[name], logger=False, sync_dist=True)

    # Lightning's steps.

    def on_train_batch_start(self, batch: Batch[Any], batch_idx: int) -> None:
        """Binds the batch here, so that it teaches once however often an optimizer evaluates it."""
        if batch.origin.columns is not None:
            self.trained_with.names, self.trained_with.columns = batch.origin.steps, batch.origin.columns
        self._step = batch, self._bound(padded_across_ranks(self.network, batch))
        extend_history(self.trainer.optimizers, self._tables)

    def training_step(self, batch: Batch[Any], batch_idx: int = 0) -> Tensor:
        loss = self._loss(self._step[1] if self._step and self._step[0] is batch else batch)
        if ranks.size() > 1 or not loss.requires_grad:
            return distributed.with_all_parameters(loss, self.parameters())
        return loss

    def on_after_backward(self) -> None:
        if (
            ranks.size() > 1
            and self._tables
            and getattr(self.trainer.strategy.model, "require_backward_grad_sync", False)
        ):
            distributed.reduce_tables(self._tables)

    def validation_step(self, batch: Batch[Any], batch_idx: int = 0) -> Tensor:
        return self._loss(batch)

    def test_step(self, batch: Batch[Any], batch_idx: int = 0) -> Tensor:
        return self._loss(batch)

    def predict_step(self, batch: Batch[Any], batch_idx: int = 0) -> pa.Table:
        return self._written(batch, self._writer or Writer(self))

    # Lightning's loops.

    def configure_callbacks(self) -> list[Callback]:
        # The first hook that Lightning calls, before a strategy can fail in a way of its own.
        accelerators.check(self.trainer)
        if self.trainer.state.fn == "fit":
            distributed.refuse_what_cannot_grow(self.trainer, self)
        extensions = dict.fromkeys(leaf.extension for leaf in self.schema.leaves)
        return [_Cleanup(), *(factory() for extension in extensions for factory in extension.callbacks)]

    def setup(self, stage: str) -> None:
        self._tables, self._epoch, self._loss_scales, self.tracker = tables_in(self), {}, {}, Tracker()
        ranks.join(self.trainer.world_size)
        distributed.unshare(self)
        distributed.exempt_from_ddp(self)

    def on_fit_start(self) -> None:
        loggers.log_hyperparameters(self.trainer, self.schema, self._fit_arguments)

    def configure_optimizers(self) -> Any:
        if self._optimizer_factory is None:
            return default_optimizer(self, self.schema.d_model, self.schema.batch_size, **self._settings)
        return self._optimizer_factory(list(self.parameters()))

    def configure_gradient_clipping(
        self, optimizer: Any, gradient_clip_val: float | None = None, gradient_clip_algorithm: str | None = None
    ) -> None:
        if gradient_clip_val:
            clip_gradients(self.parameters(), gradient_clip_val, gradient_clip_algorithm == "value")

    def _warn_of_rare_labels(self) -> None:
        if self.trainer.is_global_zero:
            diagnostics.warn_of_rare_labels(self.network)

    def on_validation_start(self) -> None:
        # A datatype may update one Metric in every stage, so training's share is taken out first.
        self.tracker.set_aside(Strata.train)
        if self.trainer.state.fn != "fit":
            self._warn_of_rare_labels()

    def on_fit_end(self) -> None:
        if self.trainer.enable_validation:
            self._warn_of_rare_labels()

    def on_test_start(self) -> None:
        self._warn_of_rare_labels()

    def on_predict_start(self) -> None:
        self._warn_of_rare_labels()
        self._writer = Writer(self)

    def on_validation_epoch_end(self) -> None:
        loss, scores = self._close(Strata.validate)
        if self.trainer.state.fn == "fit" and (problem := diagnostics.nonfinite_validation(self.network, scores)):
            raise TrainingError(problem)
        self._log(Strata.validate, loss, scores)
        if self.trainer.sanity_checking:
            return
        self._monitored_value = loss if self._monitor is None else self._monitor(scores)
        self._last_validation = {"validate_loss": loss, "validate": scores}
        if self._monitor is not None:
            self._last_validation["monitored"] = self._monitored_value
        # Of an epoch's validations, its history has the best.
        best = self._epoch.get("monitored", self._epoch.get("validate_loss"))
        if (
            self.trainer.state.fn != "fit"
            or best is None
            or (self._monitored_value is not None and self._monitored_value < best)
        ):
            self._epoch = self._last_validation

    def on_test_epoch_end(self) -> None:
        self._log(Strata.test, *self._close(Strata.test))

    def on_train_epoch_end(self) -> None:
        if problem := diagnostics.broken_weights(self.network):
            raise TrainingError(problem)
        loss, scores = self._close(Strata.train)
        self._log(Strata.train, loss, scores)
        self.history.append({"epoch": len(self.history), "train_loss": loss, "train": scores, **self._epoch})
        self._epoch = {}

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        header = saving.header_of(self.network, self.trained_with, self.history)
        checkpoint["relflow"] = {"header": header, "tracker": self.tracker.state(), "epoch": self._epoch}
        checkpoint["relflow"]["loss_scales"] = self._loss_scales

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        saved = saving.from_checkpoint(checkpoint)
        checkpoint["state_dict"], self.history = saved.state, saved.history
        self.trained_with.provenance = saved.provenance | self.trained_with.provenance
        if self._resume_as(saved.schema):
            self.setup("fit")
        self._epoch, self._loss_scales = checkpoint["relflow"]["epoch"], checkpoint["relflow"].get("loss_scales", {})
        if self.global_rank == 0:
            self.tracker.restore(checkpoint["relflow"]["tracker"])

    def _restore(self, saved: saving.Contents) -> None:
        """Become a stored model of the same schema."""
        self.load_state_dict(saved.state)
        self.blend.check_against(self.network)
        self.history, self.trained_with.summary = saved.history, saved.summary
        self.trained_with.provenance = saved.provenance | self.trained_with.provenance

    def _resume_as(self, saved: Schema) -> bool:
        """Refuse a checkpoint of another schema. For one of an earlier edition, become that, and say so."""
        earlier = saved.edition != self.schema.edition
        saving.require_same_schema(
            saved, Schema(**self.schema.model_dump() | {"edition": saved.edition}) if earlier else self.schema
        )
        if earlier:
            built = Network(saved).to(self.network.device)
            self.network.assemble(saved, built.branches, built.leaves)
        return earlier

    def teardown(self, stage: str) -> None:
        ranks.leave()
        self._writer = self._step = None
        for table in self._tables:
            table.lazy = False
        self.zero_grad()


class _Cleanup(Callback):
    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        pl_module.teardown("")
