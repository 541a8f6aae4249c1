"""Named columns of a flat table: a CSV or Parquet file, a folder of Parquet files, a table or a data frame."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa

import relflow as rf
from relflow_embed.corpus.delimited import Delimited, position
from relflow_embed.corpus.duckdb_connection import ROWS
from relflow_embed.corpus.passages import opened_parquet, parquet_files


def is_table(source: Any) -> bool:
    """A series of lists is no table, though it has Arrow's stream too."""
    return hasattr(source, "columns") or hasattr(source, "schema")


def is_parquet(path: Path) -> bool:
    if path.is_dir() or path.suffix.lower() == ".parquet":
        return True
    try:
        # A pipe can be read only once.
        if not path.is_file():
            return False
        with path.open("rb") as file:
            return file.read(5) == b"PAR1\x15"
    except OSError:
        return False


def _positions(wanted: Sequence[str], names: Sequence[str], where: object) -> list[int]:
    for name in wanted:
        if len(position(name, names)) != 1:
            raise rf.DataError(
                f"{where} needs exactly one column {name!r}, and has {list(names)!r:.600}. Correct the name."
            )
    return [position(name, names)[0] for name in wanted]


def as_table(source: Any, wanted: Sequence[str]) -> pa.Table:
    """Only the wanted columns of a data frame, if any, are converted, since another may hold anything."""
    try:
        if wanted and not isinstance(source, pa.Table | pa.RecordBatch) and hasattr(source, "columns"):
            labels = list(source.columns)
            chosen = dict.fromkeys(_positions(wanted, [str(label) for label in labels], "The table"))
            source = source[[labels[at] for at in chosen]]
        return pa.table(source)
    except (pa.ArrowException, TypeError, OverflowError) as error:
        raise rf.DataError(f"The table does not convert to Arrow ({error}). Give each column one type.") from error


class Flat:
    """`wanted` names the columns to read. Without any, `names` says which there are."""

    def __init__(self, source: Any, wanted: Sequence[str] = ()) -> None:
        self.name = str(source) if isinstance(source, Path) else "The table"
        self.text = Delimited.find(source, wanted) if isinstance(source, Path) and not is_parquet(source) else None
        self._source = source if isinstance(source, Path) else as_table(source, wanted)
        self._starts: list[tuple[str, int]] = []

    @property
    def names(self) -> list[str]:
        if self.text:
            return self.text.names
        if not isinstance(self._source, Path):
            return list(self._source.column_names)
        with opened_parquet(parquet_files(self._source)[0]) as file:
            return list(file.schema_arrow.names)

    def read(self, wanted: Sequence[str], scratch: Path | None = None) -> Iterator[list[pa.Array]]:
        """The columns, some rows at a time, in the order of the rows."""
        self._starts, rows = [(self.name, 0)], 0
        if self.text:
            yield from (each.columns for each in self.text.read(_positions(wanted, self.names, self.name), scratch))
        elif not isinstance(self._source, Path):
            chosen = _positions(wanted, self.names, self.name)
            yield from ([batch.column(at) for at in chosen] for batch in self._source.to_batches(ROWS))
        else:
            for path in parquet_files(self._source):
                with opened_parquet(path) as file:
                    names = [file.schema_arrow.names[at] for at in _positions(wanted, file.schema_arrow.names, path)]
                    self._starts.append((str(path), rows))
                    rows += file.metadata.num_rows
                    for batch in file.iter_batches(ROWS, columns=list(dict.fromkeys(names))):
                        yield [batch[name] for name in names]

    def place(self, row: int) -> str:
        """Where a row that was read is, for a message."""
        if self.text:
            return self.text.place(row)
        name, start = next(each for each in reversed(self._starts) if each[1] <= row)
        return f"{name}, row {row - start + 1:,}"
