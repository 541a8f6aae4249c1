"""Arrow data for a Lightning Trainer."""

from typing import TYPE_CHECKING

from lightning import LightningDataModule

from relflow.arrow.sources import Data
from relflow.errors import DataError, SchemaError, logger
from relflow.runtime.loader import Loader, Loading
from relflow.runtime.rows import Rows
from relflow.runtime.survey import check_splits
from relflow.tokens import Strata

if TYPE_CHECKING:
    from relflow.runtime.module import Module


class ArrowDataModule(LightningDataModule):
    """Batches for `Trainer.fit`, `validate`, `test` and `predict`.

    Args:
        model: Gives the schema and the batch size.
        train: Data in any form that `Model.fit` takes; so are `test` and `predict`.
        validate: Data, or the fraction of `train` to hold out.
        seed: Decides the split, the order and the masks. By default, the model's seed.
        shuffle: Whether training rows come in a new order every epoch.
        num_workers: Processes that encode batches ahead of the model.
        multiprocessing_context: How workers start: "fork", "spawn" or "forkserver".
    """

    def __init__(
        self,
        model: "Module",
        train: Data | None = None,
        validate: Data | float | None = None,
        test: Data | None = None,
        predict: Data | None = None,
        *,
        seed: int | None = None,
        shuffle: bool = True,
        num_workers: int = 0,
        multiprocessing_context: str | None = None,
    ) -> None:
        super().__init__()
        schema = model.schema
        self.model = model
        seed = schema.seed if seed is None else seed
        self._loading = Loading(schema.batch_size, seed, shuffle, num_workers, multiprocessing_context)
        fraction = validate if isinstance(validate, float | int) else None
        given = zip(Strata, (train, validate if fraction is None else None, test, predict), strict=True)
        self._splits = {strata: Rows.read(data, schema) for strata, data in given if data is not None}
        if fraction is not None:
            if train is None:
                raise SchemaError(f"validate={fraction!r} is a fraction of the training data. Pass train= too.")
            self._splits[Strata.train], self._splits[Strata.validate] = self._splits[Strata.train].split(fraction, seed)
            held, kept = len(self._splits[Strata.validate]), len(self._splits[Strata.train])
            logger.info(
                f"Holding out {held:,} of {held + kept:,} rows for validation, picked by a hash of their index."
            )
        for strata in (Strata.validate, Strata.test):
            if strata in self._splits and not len(self._splits[strata]):
                raise DataError(f"The data to {strata} has no rows. Check the path or the filter that produced it.")
        if Strata.train in self._splits:
            check_splits(schema, self._splits[Strata.train], self._splits.get(Strata.validate))

    def _loader(self, strata: Strata) -> Loader:
        if strata not in self._splits:
            raise DataError(f"This ArrowDataModule has no data to {strata}. Pass {strata}= when you create it.")
        return Loader(self.model, self._splits[strata], strata, self._loading, self.trainer)

    def train_dataloader(self) -> Loader:
        return self._loader(Strata.train)

    def val_dataloader(self) -> Loader | list[Loader]:
        return self._loader(Strata.validate) if Strata.validate in self._splits else []

    def test_dataloader(self) -> Loader:
        return self._loader(Strata.test)

    def predict_dataloader(self) -> Loader:
        return self._loader(Strata.predict)
