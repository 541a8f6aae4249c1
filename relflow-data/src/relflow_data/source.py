"""A table that has been opened, whatever form it came in."""

from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self, TypeAlias

import numpy as np
import pyarrow as pa

from relflow.arrow.layouts import Indices
from relflow.errors import DataError
from relflow_data import in_memory
from relflow_data.column_names import EVERYTHING, Unread, all_are_read
from relflow_data.dialect import Dialect
from relflow_data.known_answers import KnownAnswers
from relflow_data.locations import Location
from relflow_data.roles import Roles, roles_of

if TYPE_CHECKING:
    from relflow_data.scans import Scan

#: Anything that `open_table` takes.
Data: TypeAlias = Any

#: A sample has at least so many rows, however large they are, and is read from at most so many pieces.
_FEWEST_SAMPLED, _MOST_SAMPLED_PIECES = 100, 200


@dataclass(frozen=True, eq=False)
class Source:
    """Rows to read, from `open_table`. Files stay where they are, and are read only as far as needed.

    Attributes:
        data: The path of Parquet or Arrow files, a dataset, or rows in memory. Text has been read into one of those.
        path: What the user named, if it was a path.
        dialect: How it was written, if it was text or a workbook.
        columns: The columns that are read, or None for all. Any other stands in every table as nulls, so that an
            error can offer its name.
        unread: As for `open_table`.
        stated_roles: Roles that stand in for the data's own.
        known: If given, only these rows and answers are read.
    """

    data: Any
    path: Location | None = None
    dialect: Dialect | None = None
    columns: Container[str] | None = None
    unread: Unread = all_are_read
    stated_roles: Roles | None = None
    known: KnownAnswers | None = None

    @property
    def name(self) -> str:
        """What errors call the data."""
        return str(self.path or "The data")

    @cached_property
    def roles(self) -> Roles | None:
        """What each column is for, if `nest` made the rows."""
        return self.stated_roles or roles_of(self.data)

    def select(self, columns: Container[str] | None) -> Self:
        """The same rows, of which only these columns are read."""
        return self if columns == self.columns else replace(self, columns=columns)

    @cached_property
    def scan(self) -> "Scan | None":
        """The pieces that can be read on their own, unless the rows are in memory."""
        is_path = isinstance(self.data, Location)
        if not is_path and not (hasattr(self.data, "scanner") and hasattr(self.data, "to_table")):
            return None
        from relflow_data.scans import Scan  # Slow to import, and most data is in memory already.

        scan = (Scan.of_path if is_path else Scan.of_dataset)(self.data, self.columns)
        return scan if self.known is None else scan.filtered(self.known.rows, self.known.apply)

    @property
    def schema(self) -> pa.Schema:
        return self._held.schema if self.scan is None else self.scan.schema

    @property
    def names(self) -> list[str]:
        """All columns, whether they are read or not."""
        return list(self.select(()).schema.names)

    def __len__(self) -> int:
        return len(self._held if self.scan is None else self.scan)

    def read(self) -> pa.Table:
        """All rows."""
        return self._held if self.scan is None else self._with_metadata(pa.concat_tables(self.scan))

    def column(self, name: str) -> pa.ChunkedArray:
        """All of one column."""
        return self.select({name}).read()[name]

    def batches(self, multiple: int = 1) -> Iterator[pa.Table]:
        """All rows in order, as one table or more. All but the last have a `multiple` of rows."""
        chunks: Iterator[pa.Table]
        if self.scan is not None:
            chunks = iter(self.scan)
        elif isinstance(self.data, in_memory.Reader) and self.known is None:
            chunks = (in_memory.read(batch, self._wanted) for batch in self.data)
        else:
            yield self._held
            return
        left, any_given = None, False
        for chunk in gathered(chunks, lambda rows, size: rows >= multiple):
            table = chunk if left is None else pa.concat_tables([left, chunk])
            whole = len(table) - len(table) % multiple
            if whole:
                yield table.slice(0, whole)
            left, any_given = table.slice(whole), any_given or whole > 0
        if left is not None and (len(left) or not any_given):
            yield left

    def take(self, numbers: Indices) -> pa.Table:
        """The rows with these numbers, in this order."""
        if self.scan is None:
            return in_memory.take(self._held, numbers)
        return self._with_metadata(self.scan.take(numbers))

    def head(self, count: int) -> pa.Table:
        """The first rows."""
        return self.take(np.arange(min(count, len(self))))

    def sample(self, most_rows: int, most_bytes: int) -> pa.Table:
        """Rows from all over the data, in its order. They are the same every time."""
        if not len(self):
            return self.read()
        if self.scan is None:
            sizes, size = [len(self)], self._held.nbytes
            firsts = np.zeros(1, np.int64)
        else:
            pieces = [self.scan.pieces[at] for at in _spread(len(self.scan.pieces), _MOST_SAMPLED_PIECES)]
            sizes, size = [piece.rows for piece in pieces], self.scan.size_of(pieces)
            firsts = np.array([piece.first for piece in pieces])
        ends = np.cumsum(sizes)
        rows = int(ends[-1])
        chosen = _spread(rows, min(most_rows, max(_FEWEST_SAMPLED, most_bytes * rows // max(size, 1))))
        if self.scan is None and len(chosen) == rows:
            return self._held
        return self.take(chosen + (firsts - (ends - sizes))[np.searchsorted(ends, chosen, "right")])

    def dataset(self) -> Any:
        """The rows as a pyarrow Dataset, which DuckDB can query out of core."""
        import pyarrow.dataset  # Slow to import.

        return self.scan.queried() if self.scan is not None and not self.known else pyarrow.dataset.dataset(self.read())

    @property
    def _wanted(self) -> Container[str]:
        return EVERYTHING if self.columns is None else self.columns

    @cached_property
    def _held(self) -> pa.Table:
        """The rows in memory, as a table."""
        try:
            table = in_memory.read(self.data, self._wanted)
        except DataError:
            if self.unread is all_are_read:
                raise
            names = in_memory.read(self.data, ()).column_names
            table = in_memory.read(
                self.data, {name for name in names if name in self._wanted and not self.unread(name)}
            )
        if table.schema.metadata is None and self.roles is not None:
            table = table.replace_schema_metadata(self.roles.attached(table.schema).metadata)
        return table if self.known is None else self.known.apply(table)

    def _with_metadata(self, table: pa.Table) -> pa.Table:
        return table.replace_schema_metadata(self.schema.metadata)


def gathered(chunks: Iterator[pa.Table], enough: Callable[[int, int], bool]) -> Iterator[pa.Table]:
    """The chunks, joined until their rows and their bytes are `enough`."""
    held, rows, size = [], 0, 0
    for chunk in chunks:
        held.append(chunk)
        rows, size = rows + len(chunk), size + chunk.nbytes
        if enough(rows, size):
            yield pa.concat_tables(held, promote_options="default")
            held, rows, size = [], 0, 0
    if held:
        yield pa.concat_tables(held, promote_options="default")


def _spread(total: int, most: int) -> Indices:
    """One from each of `most` equal stretches. A fixed stride could fall in step with a pattern in the rows."""
    edges = np.linspace(0, total, min(total, most) + 1).round().astype(np.int64)
    return np.random.default_rng(0).integers(edges[:-1], edges[1:])
