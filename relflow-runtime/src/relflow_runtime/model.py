"""The model as its user sees it."""

import copy
import math
import os
import time
from collections.abc import Callable, Iterator
from typing import Any, Literal, Self, cast

import pyarrow as pa

from relflow.arrow.summary import Summary
from relflow.errors import DataError, ModelFileError, SchemaError
from relflow.schema.selection import Selector
from relflow.schema.tree import Schema, preset
from relflow.tokens import Strata
from relflow_data.in_memory import take
from relflow_data.locations import asking_once, local_only, location
from relflow_data.opener import SplitName
from relflow_data.predictions import Retain
from relflow_data.provenance import data_for
from relflow_data.source import Data, Source
from relflow_data.steps import Steps, StepsOrDone, stage
from relflow_runtime.batching import summaries
from relflow_runtime.batching.batch import Batch
from relflow_runtime.batching.encoder import Draw, Encoder
from relflow_runtime.batching.pipeline import Feed
from relflow_runtime.blend.validation import checked_members
from relflow_runtime.inference import baseline, evaluation, prediction
from relflow_runtime.inference.input_schema import input_schema
from relflow_runtime.inference.output_summaries import of_predictions
from relflow_runtime.inference.prediction import Predictions
from relflow_runtime.metrics.diagnostics import broken_weights
from relflow_runtime.mutation.changes import Mutable
from relflow_runtime.mutation.shelf import Shelf
from relflow_runtime.mutation.transplant import open_gates
from relflow_runtime.network.description import as_html, describe
from relflow_runtime.onnx.file import to_onnx
from relflow_runtime.splits.holdout import Holdout
from relflow_runtime.splits.in_memory import Rows
from relflow_runtime.splits.streamed import BUFFER_MB, open_split, sample
from relflow_runtime.storage import archive, saving
from relflow_runtime.training import checkpoints
from relflow_runtime.training import fit as fitting
from relflow_runtime.training.datamodule import ArrowDataModule
from relflow_runtime.training.module import Module
from relflow_runtime.training.plan import Plan
from relflow_runtime.training.training_rows import TrainingRows


class Model(Module, Mutable):
    """A neural network that reads nested records, and predicts the fields that are marked as targets.

    Declare it with keywords. One whose value is a datatype or a `Branch` is a field of the records, and `mask=True`
    makes a field a target. Any other keyword is an option of `Schema`, such as `batch_size`. Or pass a whole `Schema`.
    `Model.xs` to `Model.xl` take the same keywords, and choose a size.
    """

    def __init__(self, schema: Schema | None = None, /, **declared: Any) -> None:
        if schema is not None and (declared or not isinstance(schema, Schema)):
            raise SchemaError("Model takes either one Schema, or fields and options as keywords.")
        super().__init__(schema or Schema(**declared))
        self.shelf = Shelf()
        self._encoded = 0

    @classmethod
    def xs(cls, /, **declared: Any) -> Self:
        """The smallest size, and the one to start with: width 64, and no self-attention among a list's items."""
        return cls(preset("xs", declared))

    @classmethod
    def sm(cls, /, **declared: Any) -> Self:
        """A model of width 128, with one layer of self-attention among a list's items."""
        return cls(preset("sm", declared))

    @classmethod
    def md(cls, /, **declared: Any) -> Self:
        """A model of width 256, with two layers of self-attention."""
        return cls(preset("md", declared))

    @classmethod
    def lg(cls, /, **declared: Any) -> Self:
        """A model of width 384, with three layers of self-attention."""
        return cls(preset("lg", declared))

    @classmethod
    def xl(cls, /, **declared: Any) -> Self:
        """A model of width 512, with four layers of self-attention."""
        return cls(preset("xl", declared))

    def __repr__(self) -> str:
        return describe(self.network, self.members)

    def _repr_html_(self) -> str:
        return as_html(self.network, self.members)

    @asking_once()
    def fit(
        self,
        train: Data,
        validate: Data | Holdout | float | None = "auto",
        *,
        preprocess: Steps = None,
        sample_weight: str | None = None,
        learning_rate: float | None = None,
        weight_decay: float | None = None,
        dropout: float | None = None,
        monitor: str | None = None,
        minutes: float | None = None,
        patience: int | None = None,
        restore_best: bool = True,
        average: float | None = 0.99,
        optimizer: Callable[..., Any] | None = None,
        checkpoint: str | os.PathLike[str] | None = None,
        checkpoint_steps: int = 500,
        resume: bool | str | os.PathLike[str] | None = None,
        seed: int | None = None,
        shuffle: bool = True,
        buffer_mb: float = BUFFER_MB,
        num_workers: int = 0,
        trees: bool = False,
        **trainer: Any,
    ) -> Self:
        """Train, from the present weights and with a new optimizer, and return the model.

        Args:
            train: A pyarrow Table, RecordBatch, reader or Dataset, a pandas or polars frame, a list of dicts or a path.
                Of a folder that `nest` wrote, the training split is read. The model keeps the records' spec.
            validate: Data, a `Holdout`, the fraction of `train` to hold out, or None for no early stopping. By default,
                the folder's own split, or else a tenth. `nest`'s records are held out by time or by entity, and by
                time, training uses only the answers that were known before validation begins.
            preprocess: Functions marked with `rf.preprocess`, to run on each batch. Later calls need the same ones.
            sample_weight: The column that has each row's weight, in training and in validation.
            learning_rate: For the default optimizer, AdamW: 0.004, times √(64 / `d_model`) in a wider model, and up
                to √2 for a `batch_size` over 256.
            weight_decay: For the default optimizer: 0.01.
            dropout: The dropout rate just before each target is predicted. By default, the schema's.
            monitor: The metric to stop on, such as "auc", or "/churns/auc" with several targets. By default, the loss.
            minutes: End within this time, with the best model so far.
            patience: Epochs to wait for an improvement. By default, it and how often to validate suit the data's size.
            restore_best: End with the state that validated best, and not the last.
            average: The decay of the moving average of the weights, which is what is validated and kept. It
                forgets faster in the first steps. None turns it off.
            optimizer: A factory from parameters to anything that `configure_optimizers` may return.
            checkpoint: A folder to keep the latest checkpoint in. Ctrl-C brings that up to date.
            checkpoint_steps: Optimizer steps between checkpoints within an epoch.
            resume: A checkpoint or its folder; or True, to go on from `checkpoint` if it holds one.
            seed: Decides the split, the order and the masks. By default, the model's seed.
            shuffle: Whether rows come in a new order every epoch.
            buffer_mb: Files with more data than this are streamed, and shuffled this much at a time.
            num_workers: Processes that encode batches ahead of the model.
            trees: End with `fit_trees` on the same rows, within the same `minutes`.
            **trainer: Arguments for Lightning's Trainer, such as `max_epochs` and `devices`. `max_epochs` is 500, and
                without validation 10 epochs or 300 steps, whichever is longer. `max_steps` and `max_time` lift that.
        """
        began, folder = time.time(), None if checkpoint is None else local_only(checkpoint, "a checkpoint")
        start = checkpoints.to_resume(folder, resume)
        plan = Plan(
            patience,
            restore_best,
            average,
            optimizer,
            folder,
            checkpoint_steps,
            start,
            learning_rate,
            weight_decay,
            dropout,
            monitor,
            minutes,
            trees,
        )
        data = ArrowDataModule(
            self,
            train,
            validate,
            preprocess=preprocess,
            sample_weight=sample_weight,
            seed=seed,
            shuffle=shuffle,
            buffer_mb=buffer_mb,
            num_workers=num_workers,
        )
        fed = {
            "validate": data.validated_on,
            "sample_weight": sample_weight,
            "data_seed": self.schema.seed if seed is None else seed,
            "shuffle": shuffle,
        }
        fitting.fit(self, data, plan, trainer, began, fed)
        return self

    def fit_trees(
        self,
        train: Data,
        validate: Data | Holdout | float = "auto",
        *,
        preprocess: Steps = None,
        sample_weight: str | None = None,
        seed: int | None = None,
        minutes: float | None = None,
        enable_progress_bar: bool = True,
    ) -> Self:
        """Blend the trained network with boosted trees and linear models, and return the model.

        Give it the arguments that `fit` had, so that the network has not learned from the validation rows. The
        members' weights are chosen on those, and the members are then fitted again with them. Judge the model by
        other rows. Further training drops the members, and so does a change to the fields that they read.
        """
        began, steps = time.time(), self.trained_with.resolve(preprocess)
        self._require_no_override("fit_trees")
        self.trained_with.require(Feed.of(self.schema, steps).steps)
        data = ArrowDataModule(self, train, validate, preprocess=steps, sample_weight=sample_weight, seed=seed)
        fitting.fit_trees(self, data, self.schema.seed if seed is None else seed, began, minutes, enable_progress_bar)
        return self

    @property
    def members(self) -> dict[str, Any]:
        """By address, for each target that is a blend: the members' `weights`, and how it validated.

        `network` has the metrics of the network alone. `blend` has the whole model's, from before the members were
        `refitted` with the validation rows, and with each row's weights chosen on other rows.
        """
        return {} if self.blend.members is None else checked_members(self.blend.members.validation)

    def without_trees(self) -> Self:
        """A copy in which the network predicts alone. This model does not change."""
        alone = copy.deepcopy(self, {id(self.blend.members): None})
        alone._overrides = 0
        return alone

    def refitted_on(self, data: Data, *, preprocess: StepsOrDone = None) -> bool:
        """Whether `data` is all or part of the validation rows that the trees were fitted again with.

        Figures on those flatter the model, and `evaluate` warns of it. A few rows, or rows that are nearly all alike,
        cannot be told from others.
        """
        return evaluation.was_refitted_on(self, self._opened(data, Strata.test), self._feed(preprocess))

    def split(
        self,
        data: Data,
        validate: Holdout | float | Literal["auto"] = "auto",
        *,
        preprocess: Steps = None,
        sample_weight: str | None = None,
        seed: int | None = None,
    ) -> tuple[pa.Table, pa.Table]:
        """The rows that `fit` would train on and validate on, given the same arguments, with all their columns."""
        opened = TrainingRows.of(self, Feed.of(self.schema, preprocess, sample_weight), data, validate)
        whole = opened.train.select(None).read()
        if isinstance(opened.validate, Source):
            return whole, opened.validate.select(None).read()
        rows, held = opened.split(self, self.schema.seed if seed is None else seed, math.inf)
        train, validation = (take(whole, cast(Rows, each).numbers) for each in (rows, held or Rows.none()))
        return train, validation

    def evaluate(
        self, data: Data, *, preprocess: StepsOrDone = None, sample_weight: str | None = None, warn: bool = True
    ) -> dict[str, dict[str, float]]:
        """Each target's metrics under its address, as in `model.evaluate(test)["/churns"]["auc"]`.

        Args:
            data: Records with their answers, in any form that `fit` takes. Of `nest`'s folder, the test split.
            preprocess: The steps that the model was trained with, or False if they have already run.
            sample_weight: The column that has each row's weight.
            warn: Give a `RelflowWarning` for each field that is very different from the training data.
        """
        feed = Feed.of(self.schema, self.trained_with.resolve(preprocess), sample_weight)
        return evaluation.evaluate(self, data_for(self, data, targets=True, weight=sample_weight), feed, warn)

    def baseline(
        self,
        data: Data,
        *,
        train: Data | None = None,
        preprocess: StepsOrDone = None,
        sample_weight: str | None = None,
    ) -> dict[str, dict[str, float]]:
        """What `evaluate` gives for a prediction that ignores the record. It never learns from the answers of `data`.

        It has this model's vocabularies and scales, so its losses are in the same units and over the same answers.

        Args:
            data: Records with their answers, in any form that `fit` takes.
            train: Rows to fit the best such prediction on. Without them, it is what the model knows of its own.
            preprocess: The steps that the model was trained with, or False if they have already run.
            sample_weight: The column of each row's weight, in either or both. By default, the last fit's, in `train`.
        """
        table = self.prepare(data, Strata.test, preprocess=preprocess, sample_weight=sample_weight)
        weight, rows = sample_weight or self.provenance.get("sample_weight"), table
        if train is not None:
            rows = self.prepare(
                self._opened(train, Strata.train, weight), Strata.test, preprocess=preprocess, sample_weight=weight
            )
        if not self.schema.targets:
            raise SchemaError("The model has no target to fit a baseline for. Give a field mask=True.")
        if not len(rows):
            raise DataError("There are no rows to fit a baseline on. Check the path, and the filters of any steps.")
        blind = copy.deepcopy(self)
        baseline.make_constant(blind, blind._become, rows, weight, from_rows=train is not None)
        if sample_weight in rows.column_names and sample_weight not in table.column_names:
            sample_weight = None
        return blind.evaluate(table, preprocess=False, sample_weight=sample_weight, warn=False)

    def predict(
        self,
        data: Data,
        *,
        retain: Retain = (),
        preprocess: StepsOrDone = None,
        postprocess: Steps = None,
        warn: bool = True,
    ) -> pa.Table:
        """A table with one row for each record, in order. Each target is a struct, which `flatten()` spreads out.

        Args:
            data: Records in any form that `fit` takes. They need no answers.
            retain: Columns of `data` to copy to the front of the table, or a dict from new names to such columns.
            preprocess: The steps that the model was trained with, or False if they have already run.
            postprocess: Functions marked with `rf.postprocess`, to run on each batch of predictions.
            warn: Give a `RelflowWarning` for each field that is very different from the training data.
        """
        return Predictions(self, data, retain, self.trained_with.resolve(preprocess), postprocess, warn).table()

    def predict_batches(
        self, data: Data, *, retain: Retain = (), preprocess: StepsOrDone = None, postprocess: Steps = None
    ) -> Iterator[pa.Table]:
        """The rows of `predict`, `batch_size` at a time. Files, datasets and readers are read only as needed."""
        return iter(Predictions(self, data, retain, self.trained_with.resolve(preprocess), postprocess))

    def write_predictions(
        self,
        data: Data,
        path: str | os.PathLike[str],
        *,
        retain: Retain = (),
        preprocess: StepsOrDone = None,
        postprocess: Steps = None,
    ) -> None:
        """Write the rows of `predict` to a file as they come. It appears only once it is whole.

        It is Parquet, unless `path` ends in .jsonl, .ndjson, .csv or .tsv.
        """
        Predictions(self, data, retain, self.trained_with.resolve(preprocess), postprocess).write(path)

    def encode(
        self, data: Data, strata: Strata | str = Strata.predict, *, preprocess: StepsOrDone = None
    ) -> Batch[Any]:
        """All of `data` as one batch of tensors. With `strata="train"`, the model learns and counts its labels."""
        strata, draw, feed = stage(strata), Draw.fixed(self.schema), self._feed(preprocess)
        if strata == Strata.train:
            draw = Draw.training(self.schema.seed, self._encoded, step=0)
            self._encoded += 1
        rows = Rows.read(self._opened(data, strata), feed.columns)
        return self._bound(
            feed.encoded(rows, feed.prepared(rows, strata), Encoder.of(self.network), strata, draw, whole=True)
        )

    def prepare(
        self,
        data: Data,
        strata: Strata | str = Strata.predict,
        *,
        preprocess: StepsOrDone = None,
        sample_weight: str | None = None,
        in_order: bool = False,
    ) -> pa.Table:
        """The columns that the model reads, as the steps leave them. Pass the result on with `preprocess=False`.

        The column that `sample_weight` names is kept too, if there is one. With `in_order`, rows that the steps sort
        come back in the order of the data, as their predictions do.
        """
        source = self._opened(data, stage(strata), sample_weight)
        return prediction.prepare(source, self._feed(preprocess, sample_weight), stage(strata), in_order)

    def _opened(self, data: Data, strata: Strata, weight: str | None = None) -> Source:
        split: SplitName = "train" if strata == Strata.train else "validate" if strata == Strata.validate else "test"
        return data_for(self, data, targets=strata != Strata.predict, weight=weight, split=split)

    def _feed(self, preprocess: StepsOrDone, weight: str | None = None) -> Feed:
        feed = Feed.of(self.schema, self.trained_with.resolve(preprocess), weight).knowing(self.network)
        self.trained_with.require(feed.steps)
        return feed

    def freeze(self, *selectors: Selector) -> Self:
        """Stop training the weights of the selected nodes, and of everything in them. With no selector, all.

        Weights that appear later, as a new or reset field's do, still train. The vectors of a shared vocabulary are
        frozen while any of its active fields is. With no selector, the model also goes into evaluation mode.
        """
        if not selectors:
            super().freeze()
        return self._freeze(selectors, frozen=True)

    def unfreeze(self, *selectors: Selector) -> Self:
        """Train the weights of the selected nodes again, and of everything in them. With no selector, all."""
        if not selectors:
            super().unfreeze()
        return self._freeze(selectors, frozen=False)

    def on_train_start(self) -> None:
        super().on_train_start()
        open_gates(self.network)

    def input_schema(self, *, targets: bool = False) -> pa.Schema:
        """The columns that `predict` reads, or with `targets` those of `evaluate`, in the types that were trained on.

        With preprocess steps, they are the columns that the steps were given. A type that is not known is null.
        """
        return input_schema(self.network, self.trained_with, targets)

    @property
    def preprocess_names(self) -> tuple[str, ...]:
        """The names of the preprocess steps that the model was last trained with."""
        return self.trained_with.names

    @property
    def training_summary(self) -> dict[str, Summary]:
        """What the last fit's inputs, lengths of lists and predictions on validation rows looked like, by address."""
        return summaries.of_training(self)

    def summarize(self, data: Data, *, preprocess: StepsOrDone = None, predictions: bool = False) -> dict[str, Summary]:
        """As `training_summary`, for other data. It needs no answers, and runs the model only for `predictions`."""
        feed = self._feed(preprocess)
        split = open_split(self._opened(data, Strata.predict), feed.columns)
        inputs = summaries.of_split(sample(split), feed, Strata.predict, self.network)
        return inputs | of_predictions(self, split, feed) if predictions else inputs

    @property
    def provenance(self) -> dict[str, Any]:
        """JSON values that are saved with the model, such as where its data came from. Add keys of your own."""
        return self.trained_with.provenance

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the schema, the learned state and the history to one file."""
        if problem := broken_weights(self.network):
            raise ModelFileError(f"{path} was not written. {problem}")
        self._warn_if_unfitted("the file holds nothing learned")
        columns = input_schema(self.network, self.trained_with.as_stored(), targets=False)
        saving.write(
            location(path),
            self.state_dict(),
            self.network,
            self.trained_with,
            self.history,
            columns,
            self.members,
        )

    def to_onnx(self) -> bytes:  # type: ignore[override]
        """The contents of an ONNX file that predicts as this model does. `relflow export` also checks that it does."""
        self._warn_if_unfitted("the file holds nothing learned")
        return to_onnx(self)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """The model that `save` wrote, on the CPU. No code from the file is run."""
        file = location(path)
        with archive.blaming(file):
            return cls._restored(saving.read(file))

    @classmethod
    def load_from_checkpoint(cls, checkpoint_path: str | os.PathLike[str]) -> Self:  # type: ignore[override]
        """The model at the last step of a checkpoint, on the CPU, with its weights not averaged."""
        return cls._restored(saving.from_checkpoint(checkpoints.read(checkpoint_path)))

    @classmethod
    def _restored(cls, saved: saving.Contents) -> Self:
        model = cls(saved.schema)
        model._restore(saved)
        return model
