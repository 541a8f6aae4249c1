"""Arrow data for a Lightning Trainer."""

import math
from dataclasses import replace
from typing import Any, cast
from weakref import WeakSet

import numpy as np
from lightning import LightningDataModule

from relflow.arrow.summary import Summary
from relflow.errors import DataError, SchemaError, logger
from relflow.tokens import Strata
from relflow_data.dialect import Dialect
from relflow_data.opener import SplitName
from relflow_data.provenance import data_for, remember
from relflow_data.roles import Roles
from relflow_data.source import Data, Source
from relflow_data.steps import Steps
from relflow_runtime.batching import summaries
from relflow_runtime.batching.checks import check_splits
from relflow_runtime.batching.loader import Loader, Loading
from relflow_runtime.batching.pipeline import Feed
from relflow_runtime.splits.holdout import Holdout
from relflow_runtime.splits.streamed import BUFFER_MB, Split, Stream, open_split, sample
from relflow_runtime.training.module import Module
from relflow_runtime.training.training_rows import TrainingRows

#: Between validations, a fit takes at least this many steps, and trains on this many rows for each that it validates.
#: Validation then takes about a sixth of the time.
_FEWEST_STEPS, _ROWS_BETWEEN = 50, 2
_MOST_VALIDATED = 20_000
#: A fit that sets its own pace validates in batches this many times as large, which spares most of their overhead.
_WIDER = 4


class ArrowDataModule(LightningDataModule):
    """Batches for `Trainer.fit`, `validate`, `test` and `predict`.

    Args:
        model: Gives the schema and the batch size.
        train: Data in any form that `Model.fit` takes; so are `test` and `predict`.
        validate: As for `Model.fit`, but by default there is none.
        preprocess: A step or a list of them, which run on each batch of every split.
        sample_weight: The column that has each row's weight, in every split but `predict`.
        seed: Decides the split, the order and the masks. By default, the model's seed.
        shuffle: Whether training rows come in a new order every epoch.
        buffer_mb: Files with more data than this are streamed, and shuffled this much at a time.
        num_workers: Processes that encode batches ahead of the model.
        multiprocessing_context: How workers start: "fork", "spawn" or "forkserver".
    """

    def __init__(
        self,
        model: Module,
        train: Data | None = None,
        validate: Data | Holdout | float | None = None,
        test: Data | None = None,
        predict: Data | None = None,
        *,
        preprocess: Steps = None,
        sample_weight: str | None = None,
        seed: int | None = None,
        shuffle: bool = True,
        buffer_mb: float = BUFFER_MB,
        num_workers: int = 0,
        multiprocessing_context: str | None = None,
    ) -> None:
        super().__init__()
        schema = model.schema
        self.model, self._paced = model, False
        seed = schema.seed if seed is None else seed
        self._loading = Loading(schema.batch_size, seed, shuffle, num_workers, multiprocessing_context)
        self._loaders: WeakSet[Loader] = WeakSet()
        self._summary: dict[str, Summary] = {}
        if not isinstance(buffer_mb, int | float) or not buffer_mb > 0:
            raise SchemaError(f"buffer_mb={buffer_mb!r} leaves no room for a batch. Pass a size in megabytes.")
        self._feed, self._splits = Feed.of(schema, preprocess, sample_weight), dict[Strata, Split]()
        self._origin: tuple[Roles | None, Dialect | None] = None, None
        #: What loggers are told of `validate`.
        self.validated_on: Holdout | str | None = None
        #: All the rows to validate on, of which a fit may take only a spread.
        self.held_out: Split | None = None
        others = {Strata.test: test, Strata.predict: predict}
        if train is not None:
            opened = TrainingRows.of(model, self._feed, train, validate)
            self._feed, self._origin = opened.feed, (opened.train.roles, opened.train.dialect)
            self.validated_on = "given data" if isinstance(opened.validate, Source) else opened.validate
            self._splits[Strata.train], held = opened.split(model, seed, buffer_mb)
            if held is not None:
                self._splits[Strata.validate] = self.held_out = held
        elif isinstance(validate, Holdout | float | int):
            raise SchemaError(f"validate={validate!r} is a fraction of the training data. Pass train= too.")
        else:
            others[Strata.validate] = validate
        for strata, data in others.items():
            if data is not None:
                split: SplitName = "validate" if strata == Strata.validate else "test"
                targets = strata != Strata.predict
                source = data_for(cast(Any, model), data, targets=targets, weight=sample_weight, split=split)
                self._splits[strata] = open_split(source, self._feed.columns, buffer_mb)
        for strata in (Strata.validate, Strata.test):
            if strata in self._splits and not len(self._splits[strata]):
                raise DataError(f"The data to {strata} has no rows. Check the path or the filter that produced it.")
        if Strata.train in self._splits:
            feed = self._feed.knowing(model.network)
            mean = check_splits(feed, self._splits[Strata.train], self._splits.get(Strata.validate))
            self._feed = replace(self._feed, mean_weight=mean)
            rows = self._splits[Strata.train]
            # To shuffle a sorted stream is to copy all of it, and a rank needs only its share.
            random = shuffle and not (isinstance(rows, Stream) and rows.spills)
            self._summary = summaries.of_split(rows if random else sample(rows), feed, Strata.train, model.network)
            if model.trained_with.lacking(feed.steps):
                logger.warning(
                    f"The model was trained with the preprocess steps {list(model.trained_with.names)}. This fit has "
                    f"{[step.name for step in feed.steps] or 'none'}, and the model will ask for those from now on."
                )

    def __getstate__(self) -> dict[str, Any]:
        # A spawned rank makes its own loaders.
        return {name: value for name, value in vars(self).items() if name != "_loaders"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _loaders=WeakSet())

    def setup(self, stage: str) -> None:
        if stage == "fit":
            self.model.trained_with.summary = self._summary
            remember(self.model.trained_with, *self._origin)
            self.model.trained_with.provenance.pop("sample_weight", None)
            if self._feed.weight is not None:
                self.model.trained_with.provenance["sample_weight"] = self._feed.weight

    def _loader(self, strata: Strata) -> Loader:
        if strata not in self._splits:
            raise DataError(f"This ArrowDataModule has no data to {strata}. Pass {strata}= when you create it.")
        for name in self.model.schema.columns - self._feed.schema.columns:
            raise SchemaError(f"The model now reads {name!r}, which this ArrowDataModule has not. Make a new one.")
        if strata != Strata.train and self.trainer is not None and self.trainer.state.fn != "fit":
            self.model.trained_with.require(self._feed.steps)
        feed = replace(self._feed, schema=self.model.schema, weight=None if strata == "predict" else self._feed.weight)
        loading = self._loading
        if strata == Strata.validate and self._paced:
            loading = replace(loading, batch_size=_WIDER * loading.batch_size)
        loader = Loader(self.model.network, self._splits[strata], feed, strata, loading, self.trainer)
        self._loaders.add(loader)
        return loader

    def _pace(self, ranks: int) -> int | None:
        """The steps between validations, if they should come more often than once an epoch.

        Validation then takes a spread of its rows, in memory, so that it costs little however large the data is.
        """
        validate, size = self._splits.get(Strata.validate), self._loading.batch_size * ranks
        if validate is None:
            return None
        self._paced = True
        rows, steps = min(len(validate), _MOST_VALIDATED), math.ceil(len(self._splits[Strata.train]) / size)
        if (times := int(steps / max(_FEWEST_STEPS, _ROWS_BETWEEN * rows / size))) < 2:
            return None
        if isinstance(validate, Stream):
            rows = min(rows, max(size, validate.rows_in_buffer(size)))
        if rows < len(validate):
            logger.info(f"Validating on an even spread of {rows:,} of the {len(validate):,} rows.")
            spread = np.zeros(len(validate), dtype=np.bool_)
            spread[np.linspace(0, len(validate) - 1, rows).astype(np.int64)] = True
            validate = validate.only(spread)
        self._splits[Strata.validate] = validate.whole() if isinstance(validate, Stream) else validate
        return steps // times

    def _keep_holdout(self) -> None:
        """Reads a holdout into memory if it fits. Its rows lie all over the files, so ranks would read those twice."""
        held = self._splits.get(Strata.validate)
        if not isinstance(held, Stream) or not isinstance(self.validated_on, Holdout):
            return
        if len(held) <= held.rows_in_buffer(self._loading.batch_size):
            self._splits[Strata.validate] = held.whole()

    def train_dataloader(self) -> Loader:
        return self._loader(Strata.train)

    def val_dataloader(self) -> Loader | list[Loader]:
        return self._loader(Strata.validate) if Strata.validate in self._splits else []

    def test_dataloader(self) -> Loader:
        return self._loader(Strata.test)

    def predict_dataloader(self) -> Loader:
        return self._loader(Strata.predict)

    def teardown(self, stage: str) -> None:
        for loader in self._loaders:
            loader.stop_workers()
        if isinstance(train := self._splits.get(Strata.train), Stream):
            train.release()

    def on_exception(self, exception: BaseException) -> None:
        self.teardown("")
