"""Which training rows are kept aside for validation."""

from typing import Annotated, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pydantic

from relflow.arrow.layouts import Flags, Indices, flags
from relflow.draws import derive, scramble
from relflow.errors import DataError, closest, logger
from relflow.runtime.data.stream import Split
from relflow.schema.options import Options


class Holdout(Options):
    """Holds out a part of the training data. With neither `by` nor `time`, its rows are picked at random.

    Attributes:
        by: A column that identifies an entity. All rows of an entity stay on one side.
        time: A column of times. The latest rows are held out, and rows of one time stay on one side.
        fraction: The share of the rows to come nearest to.
    """

    by: str | None = None
    time: str | None = None
    fraction: Annotated[float, pydantic.Field(gt=0.0, lt=1.0)] = 0.1

    @pydantic.model_validator(mode="after")
    def check_one_column(self) -> Self:
        if self.by is not None and self.time is not None:
            raise ValueError("give by= or time=, not both. For a split by both, make it and pass it as validate=.")
        return self

    @property
    def columns(self) -> set[str]:
        return {name for name in (self.by, self.time) if name is not None}

    def split(self, rows: Split, seed: int) -> tuple[Split, Split]:
        """The rows to train on, and those to validate on."""
        if len(rows) < 2:
            raise DataError(f"{len(rows)} rows cannot be split for validation. Bring more, or pass validate=None.")
        if self.by is not None:
            held, how = self._entities(self._column(rows, self.by), seed)
        elif self.time is not None:
            held, how = self._latest(self._column(rows, self.time))
        else:
            count = min(max(round(self.fraction * len(rows)), 1), len(rows) - 1)
            held, how = np.zeros(len(rows), dtype=np.bool_), "picked by a hash of their index"
            held[np.argpartition(scramble(np.arange(len(rows)), derive(seed, "split")), count)[:count]] = True
        logger.info(f"Holding out {held.sum():,} of {len(rows):,} rows for validation, {how}.")
        return rows.only(~held), rows.only(held)

    def _entities(self, keys: pa.Array, seed: int) -> tuple[Flags, str]:
        # Ranks, and not the order met, so that the same entities are held however the rows are sorted.
        groups = _ranks(keys, self.by)
        places = np.argsort(scramble(np.arange(groups.max() + 1), derive(seed, "split")))[groups]
        held, count = self._first(places, self.by)
        return held, f"all those of {count:,} values of {self.by!r}"

    def _latest(self, times: pa.Array) -> tuple[Flags, str]:
        if pa.types.is_string(times.type) or pa.types.is_large_string(times.type):
            zoned = pc.match_substring_regex(times[:1], r"\d:\d\d.*(Z|[+-]\d\d(:?\d\d)?)$").true_count
            try:
                times = times.cast(pa.timestamp("us", "UTC" if zoned else None))
            except pa.ArrowInvalid as error:
                raise DataError(
                    f"Holdout: {self.time!r} is text that does not sort as time ({error}). Cast it to a timestamp."
                ) from error
        groups = _ranks(times, self.time)
        held, _ = self._first(groups.max() - groups, self.time)
        return held, f"those with {self.time!r} from {times[int(np.where(held, groups, len(groups)).argmin())]} on"

    def _first(self, places: Indices, name: str | None) -> tuple[Flags, int]:
        """The rows of the first groups, as many as come nearest to the fraction; at least one, and never all."""
        totals = np.bincount(places).cumsum()[:-1]
        if not len(totals):
            raise DataError(f"Holdout: every row has the same {name!r}, so none can be held out. Name another column.")
        count = int(np.abs(totals - self.fraction * len(places)).argmin()) + 1
        return places < count, count

    @staticmethod
    def _column(rows: Split, name: str) -> pa.Array:
        if name not in rows.names:
            raise DataError(
                f"Holdout: the data has no column {name!r}.{closest(name, rows.names)} "
                "Name a column that it has before any preprocessing."
            )
        column = rows.column(name)
        if (missing := flags(column.is_null(nan_is_null=True))).any():
            raise DataError(
                f"Holdout: row {missing.argmax():,} has no {name!r}, so it belongs to neither side. "
                "Fill it in, or drop such rows."
            )
        return column.storage if isinstance(column, pa.ExtensionArray) else column


def _ranks(values: pa.Array, name: str | None) -> Indices:
    """Each value's place among the distinct ones, in ascending order."""
    try:
        return np.asarray(pc.rank(values, tiebreaker="dense").to_numpy(), dtype=np.int64) - 1
    except pa.ArrowException as error:
        raise DataError(f"Holdout: {name!r} is of type {values.type}. Name a column of single values.") from error
