"""The rows of one split."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pyarrow as pa

from relflow.arrow import sources
from relflow.arrow.layouts import Indices
from relflow.arrow.levels import Level
from relflow.draws import derive, scramble
from relflow.errors import DataError, SchemaError
from relflow.schema.tree import Schema


@dataclass(frozen=True, eq=False)
class Rows:
    """Some rows of the user's data. They keep their numbers, which errors quote."""

    records: pa.Array
    index: Indices

    @classmethod
    def read(cls, data: sources.Data, schema: Schema) -> Self:
        if isinstance(data, cls):
            return data
        records = sources.records(sources.read(data, schema.columns), schema.columns)
        return cls(records, np.arange(len(records)))

    def __len__(self) -> int:
        return len(self.index)

    def subset(self, index: Indices) -> Self:
        return replace(self, index=index)

    def level(self) -> Level:
        return Level.root(self.records, self.index)

    def batches(self, size: int) -> Iterator[Level]:
        """The rows in order. With no rows there is one empty batch, which gives an output its schema."""
        for start in range(0, max(len(self), 1), size):
            yield Level.root(self.records, self.index[start : start + size])

    def split(self, fraction: float, seed: int) -> tuple[Self, Self]:
        """The rows to train on, and the `fraction` whose hashed numbers are lowest."""
        if not 0 < fraction < 1:
            raise SchemaError(f"validate={fraction!r} is not a fraction between 0 and 1. For no validation, pass None.")
        if len(self) < 2:
            raise DataError(f"{len(self)} rows cannot be split for validation. Bring more, or pass validate=None.")
        held = min(max(round(fraction * len(self)), 1), len(self) - 1)
        order = np.argpartition(scramble(self.index, derive(seed, "split")), held)
        return self.subset(np.sort(self.index[order[held:]])), self.subset(np.sort(self.index[order[:held]]))
