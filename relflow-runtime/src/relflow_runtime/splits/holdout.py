"""Which training rows are kept aside for validation."""

from collections.abc import Callable
from typing import Annotated, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pydantic

from relflow.arrow.layouts import Flags, Indices, flags
from relflow.errors import DataError, closest, logger
from relflow.random_draws import derive, scramble
from relflow.schema.options import Options
from relflow_runtime.splits.entities import Groups
from relflow_runtime.splits.streamed import Split

#: How often to choose again when over half of the held rows had to go back for their classes.
_ROUNDS = 4
#: If more of the latest rows than this have a class of their own, new labels keep coming, and validation should see so.
_MOST_MOVED_IN_TIME = 0.1


class Holdout(Options):
    """Holds out a part of the training data. Training keeps a row of every class of a target.

    With neither `by` nor `time`, it picks at random, and keeps together the rows of an entity and copies of a row.

    Attributes:
        by: A column that identifies an entity. All rows of an entity stay on one side.
        time: A column of times. The latest rows are held out, and rows of one time stay on one side.
        fraction: The share of the rows to come nearest to.
        together: False picks single rows, without looking for entities or copies.
    """

    by: str | None = None
    time: str | None = None
    fraction: Annotated[float, pydantic.Field(gt=0.0, lt=1.0)] = 0.1
    together: bool = True

    @pydantic.model_validator(mode="after")
    def check_one_column(self) -> Self:
        if self.by is not None and self.time is not None:
            raise ValueError("give by= or time=, not both. For a split by both, make it and pass it as validate=.")
        return self

    @property
    def columns(self) -> set[str]:
        return {name for name in (self.by, self.time) if name is not None}

    def split(
        self, rows: Split, seed: int, find_groups: Callable[[], Groups | None], lost: Callable[[Split, Split], Indices]
    ) -> tuple[Split, Split | None]:
        """The rows to train on, and those to validate on, if any can be spared.

        `lost` gives the numbers of the rows in its second argument whose classes the first lacks.
        """
        if len(rows) < 2:
            problem = f"{len(rows)} rows cannot be split for validation. Bring more"
            raise DataError(f"{problem}, or pass validate=None.", option="validate", command_message=f"{problem}.")
        if self.time is not None:
            held, how = self._latest(self._column(rows, self.time))
            moved = lost(rows.only(~held), rows.only(held))
            if 0 < len(moved) <= min(max(1, _MOST_MOVED_IN_TIME * held.sum()), held.sum() - 1):
                held[moved], how = False, f"{how}, but for {len(moved):,} whose class no earlier row has"
            elif len(moved):
                how = f"{how}. At least {len(moved):,} have a class that no earlier row has"
        else:
            # Ranks, and not the order met, so that the same entities are held however the rows are sorted.
            named = None if self.by is None else _ranks(self._column(rows, self.by), self.by)
            found = find_groups() if named is None and self.together else None
            groups = named if named is not None else np.arange(len(rows)) if found is None else found.numbers
            held = self._at_random(rows, groups, seed, lost)
            how = "picked at random" + ("" if found is None else f", {found.description}")
            if named is not None:
                how = f"all those of {len(np.unique(named[held])):,} values of {self.by!r}"
        if not held.any():
            logger.warning("Training on all rows, with no validation: each held row has a class of its own.")
            return rows, None
        logger.info(f"Holding out {held.sum():,} of {len(rows):,} rows for validation, {how}.")
        return rows.only(~held), rows.only(held)

    def _at_random(self, rows: Split, groups: Indices, seed: int, lost: Callable[[Split, Split], Indices]) -> Flags:
        """The rows of some groups. A group goes back to training if that needs one of its classes."""
        order = np.argsort(scramble(np.arange(groups.max() + 1), derive(seed, "split")))
        if self.by is None:  # A group that is larger than the whole holdout comes last.
            order = order[np.argsort(np.bincount(groups)[order] > max(self.fraction * len(rows), 1), kind="stable")]
        places = (np.argsort(order) if self.by is None else order)[groups]
        held, count = self._first(places, self.by)
        wanted, step = held.sum(), count
        for _ in range(_ROUNDS):
            held |= (places >= count - step) & (places < min(count, len(order) - 1))
            held &= ~np.isin(places, places[lost(rows.only(~held), rows.only(held))])
            if 2 * held.sum() >= wanted or count >= len(order):
                break
            count += step
        return held

    def _latest(self, times: pa.Array) -> tuple[Flags, str]:
        if pa.types.is_string(times.type) or pa.types.is_large_string(times.type):
            zoned = pc.match_substring_regex(times[:1], r"\d:\d\d.*(Z|[+-]\d\d(:?\d\d)?)$").true_count
            # Only where they are written, since nanoseconds span only the years 1677 to 2262.
            fine = pc.match_substring_regex(times, r"\.\d{7}").true_count
            try:
                times = times.cast(pa.timestamp("ns" if fine else "us", "UTC" if zoned else None))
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
                "Fill it in, or drop such rows.",
                row=int(missing.argmax()),
            )
        return column.storage if isinstance(column, pa.ExtensionArray) else column


def _ranks(values: pa.Array, name: str | None) -> Indices:
    """Each value's place among the distinct ones, in ascending order."""
    try:
        return np.asarray(pc.rank(values, tiebreaker="dense").to_numpy(), dtype=np.int64) - 1
    except pa.ArrowException as error:
        raise DataError(f"Holdout: {name!r} is of type {values.type}. Name a column of single values.") from error
