"""Rows that are in memory."""

import zlib
from collections.abc import Container, Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pyarrow as pa

from relflow.arrow.layouts import Flags, Indices, ordinary, plain, single
from relflow.arrow.levels import Level
from relflow.errors import DataError
from relflow_data.opener import open_table
from relflow_data.source import Data


@dataclass(frozen=True, eq=False)
class Rows:
    """Some rows of the user's data. They keep their numbers, which errors quote and masks are drawn from."""

    records: pa.Array
    index: Indices  # (rows,) where each is in `records`
    numbers: Indices  # (rows,) where each was in the user's data

    @classmethod
    def read(cls, data: Data, wanted: Container[str], first: int = 0) -> Self:
        return cls.of(open_table(data, wanted).read(), wanted, first)

    @classmethod
    def of(cls, table: pa.Table, wanted: Container[str], first: int = 0) -> Self:
        """From a table that `open_table` has given."""
        index = np.arange(len(table))
        return cls(_records(table, wanted), index, index + first)

    @classmethod
    def none(cls) -> Self:
        return cls(pa.nulls(0), np.arange(0), np.arange(0))

    def __len__(self) -> int:
        return len(self.index)

    def only(self, chosen: Flags | Indices | slice) -> Self:
        return replace(self, index=self.index[chosen], numbers=self.numbers[chosen])

    def compact(self) -> Self:
        """The same rows, without holding on to any others."""
        return replace(self, records=self.records.take(self.index), index=np.arange(len(self)))

    def level(self) -> Level:
        return Level.root(self.records, self.index, self.numbers)

    @property
    def names(self) -> list[str]:
        """The columns of the data, read or not."""
        return self.records.type.names if pa.types.is_struct(self.records.type) else []

    @property
    def fields(self) -> list[pa.Field]:
        return list(self.records.type) if pa.types.is_struct(self.records.type) else []

    def column(self, name: str) -> pa.Array:
        return self.records.field(name).take(self.index)

    def dealt(self, size: int, seed: int | None = None) -> Iterator[Self]:
        """Every row once, `size` at a time: shuffled if there is a seed. With no rows there is one empty batch."""
        rows = self if seed is None else self.only(np.random.default_rng(seed).permutation(len(self)))
        if len(rows) <= size:
            yield rows
            return
        for start in range(0, len(rows), size):
            yield rows.only(slice(start, start + size))

    def fingerprint(self) -> dict[str, int]:
        """Enough to tell that a resumed fit has other data."""
        spread = self.index[:: len(self) // 16 + 1].tolist()
        text = "".join(plain(self.records.slice(row, 1)).to_string() for row in spread)
        return {"rows": len(self), "checksum": zlib.crc32(text.encode())}


def _records(table: pa.Table, wanted: Container[str]) -> pa.Array:
    """The table as one struct array, a record each, that a batch can index without copying."""
    if not table.num_columns:
        return pa.nulls(0)
    names, unread = table.schema.names, pa.nulls(len(table))
    try:
        columns = [_whole(table.column(at)) if name in wanted else unread for at, name in enumerate(names)]
    except (pa.ArrowInvalid, pa.ArrowCapacityError) as error:
        raise DataError(
            f"A column cannot be held as one Arrow array ({error}). "
            "Past 2 GiB of text or 2^31 items, cast it to large_string or large_list."
        ) from error
    return pa.StructArray.from_arrays(columns, names)


def _whole(column: pa.ChunkedArray) -> pa.Array:
    return chunk if column.num_chunks == 1 and ordinary(chunk := column.chunk(0)) else single(column)
