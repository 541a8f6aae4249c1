"""A table that has been opened, whatever form it came in."""

from collections.abc import Container, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from relflow_data import sources
from relflow_data.dialect import Dialect
from relflow_data.reading import arrow_dataset
from relflow_data.roles import Roles, roles_of

if TYPE_CHECKING:
    from relflow_data.scans import Scan


@dataclass(frozen=True, eq=False)
class Source:
    """Rows to read, from `open_table`. Files stay where they are, and are read only as far as needed.

    A column that is not among `columns` is never read or converted. It stands in every table as nulls, so that an
    error can offer its name.

    Attributes:
        name: What errors call the data.
        dialect: How it was written, if it was text or a workbook.
    """

    data: Any
    name: str = "The data"
    dialect: Dialect | None = None
    columns: Container[str] = sources.EVERYTHING

    def select(self, columns: Container[str]) -> Self:
        """The same rows, of which only these columns are read."""
        return replace(self, columns=columns)

    @cached_property
    def scan(self) -> "Scan | None":
        """The pieces that can be read on their own, unless the rows are in memory."""
        return sources.scan(self.data, self.columns)

    @cached_property
    def roles(self) -> Roles | None:
        """What each column is for, if `nest` made the rows."""
        return roles_of(self.data)

    @property
    def schema(self) -> pa.Schema:
        return self.read().schema if self.scan is None else self.scan.schema

    def __len__(self) -> int:
        return len(self.read() if self.scan is None else self.scan)

    def read(self) -> pa.Table:
        """All rows."""
        return self._held if self.scan is None else pa.concat_tables(self.scan)

    @cached_property
    def _held(self) -> pa.Table:
        return sources.read(self.data, self.columns)

    def batches(self, multiple: int = 1) -> Iterator[pa.Table]:
        """All rows in order, as one table or more. All but the last have a `multiple` of rows."""
        return sources.tables(self.data, self.columns, multiple)

    def column(self, name: str) -> pa.ChunkedArray:
        return self.select({name}).read()[name]

    def head(self, count: int) -> pa.Table:
        return self.take(np.arange(min(count, len(self))))

    def take(self, numbers: NDArray[np.int64]) -> pa.Table:
        """The rows with these numbers, in this order."""
        return self.read().take(numbers) if self.scan is None else self.scan.take(numbers)

    def dataset(self) -> Any:
        """The rows as a pyarrow Dataset, which DuckDB can query out of core."""
        return arrow_dataset(self.read() if self.scan is None else self.data)
