"""Records that stay in their files, and lose the answers that were not yet known as they are read."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import pyarrow as pa
import pyarrow.dataset as ds

from relflow_data.known_answers import KnownAnswers


@dataclass(frozen=True, eq=False)
class KnownDataset:
    """As much of a pyarrow Dataset, and of a fragment of one, as `Model.fit` streams from.

    Attributes:
        source: A dataset, or a fragment of it.
        schema: The whole dataset's.
        known: For the rows of the whole dataset.
        rows: Which of those rows the `source` has.
    """

    source: Any
    schema: pa.Schema
    known: KnownAnswers
    rows: slice

    @classmethod
    def of(cls, dataset: ds.Dataset, known: KnownAnswers) -> Self:
        return cls(dataset, dataset.schema, known, slice(0, len(known.rows)))

    @property
    def path(self) -> str:
        """For errors to name."""
        return str(getattr(self.source, "path", "The dataset"))

    def count_rows(self) -> int:
        return int(self.known.rows[self.rows].sum())

    def get_fragments(self) -> Iterator[Self]:
        """One for each row group, so that training can read them in any order."""
        first = self.rows.start
        for file in self.source.get_fragments():
            parquet = isinstance(file, ds.ParquetFileFragment)
            for piece in file.split_by_row_group() if parquet else [file]:
                # A row group's own `count_rows` counts its whole file.
                count = piece.row_groups[0].num_rows if parquet else piece.count_rows()
                rows = slice(first, first := first + count)
                yield replace(self, source=piece, rows=rows)

    def to_batches(self, **options: Any) -> Iterator[pa.RecordBatch]:
        if isinstance(self.source, ds.Fragment):
            options["schema"] = self.schema
        if isinstance(self.source, ds.ParquetFileFragment):
            reading = {"use_buffered_stream": True, "pre_buffer": False, "page_checksum_verification": True}
            options["fragment_scan_options"] = ds.ParquetFragmentScanOptions(**reading)
        first = self.rows.start
        for batch in self.source.to_batches(**options, use_threads=False):
            yield from self.known.apply(pa.table(batch), first).to_batches()
            first += len(batch)

    def scanner(self) -> ds.Scanner:
        return ds.Scanner.from_batches(self.to_batches(), schema=self.schema)

    def to_table(self) -> pa.Table:
        return self.scanner().to_table()
