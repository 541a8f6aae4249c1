"""Named columns of a table that relflow-data opens. Text stays as it was typed."""

import csv
import re
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pyarrow as pa
import pyarrow.compute as pc

import relflow as rf
import relflow_data
from relflow_data import Dialect, file_kinds

if TYPE_CHECKING:
    from relflow_data.duckdb_connection import Connection
    from relflow_data.text.layout import Layout

# DuckDB and pyarrow's datasets are imported where they are used: that takes as long as counting a small text.

ROWS = 2**17  # at a time
MEMORY = "512MB"
_SAMPLED_LINES = 50


@contextmanager
def bounded_duckdb(scratch: Path | None = None) -> Iterator["Connection"]:
    """A connection that spills into `scratch`, or the system's temporary folder, once it holds `MEMORY`."""
    import duckdb

    from relflow_data.duckdb_connection import connect

    try:
        with connect(scratch) as connection:
            connection.execute(f"SET threads = 2; SET memory_limit = '{MEMORY}'")
            yield connection
    except (duckdb.IOException, duckdb.OutOfMemoryException) as error:
        folder = scratch or tempfile.gettempdir()
        raise rf.DataError(f"Sorting in {folder} failed ({error}). Free some room there.") from error


def is_table(source: Any) -> bool:
    """A series of lists is no table, though it has Arrow's stream too."""
    is_dicts = isinstance(source, list) and bool(source) and isinstance(source[0], dict)
    return is_dicts or hasattr(source, "columns") or hasattr(source, "schema")


def is_parquet(path: Path) -> bool:
    """By its name, or else by its first bytes. A pipe can be read only once, so it is left unread."""
    if path.is_dir() or file_kinds.format_of(path) == "parquet":
        return True
    try:
        if not path.is_file():
            return False
        with path.open("rb") as file:
            return file.read(5) == b"PAR1\x15"
    except OSError:
        return False


def is_named_as_csv(path: Path) -> bool:
    """A file named .txt is a table only if the options say so."""
    return re.search(r"(?i)\.[ct]sv(\.(gz|xz|bz2|zst|lz4))?$", path.name) is not None


def looks_like_csv(path: Path) -> bool:
    """Whether a file's first lines all have one number of cells. A pipe is left unread."""
    try:
        if not path.is_file():
            return False
        with file_kinds.opened(path, None) as file:
            lines = [line for _ in range(_SAMPLED_LINES) if (line := file.readline(2**12)).strip()]
        widths = ({len(row) for row in csv.reader(lines, delimiter=each)} for each in ",;\t|")
        return len(lines) > 2 and any(len(each) == 1 and min(each) > 1 for each in widths)
    except (rf.DataError, csv.Error, OSError):
        return False


def _is_delimited(path: Path) -> bool:
    """A file whose suffix names no format counts, unless it is Parquet."""
    if path.exists() and not (path.is_file() or path.is_dir()):
        raise rf.DataError(f"{path}: is a pipe or a device, and a table is read twice. Save it to a file first.")
    return file_kinds.format_of(path) in (None, "csv", "tsv") and not is_parquet(path)


def _open(source: Any, as_text: Sequence[str], dialect: Dialect) -> "relflow_data.Source":
    if isinstance(source, Path) and source.is_file() and file_kinds.format_of(source) in (None, "csv", "tsv"):
        import pyarrow.dataset

        with file_kinds.naming(source):
            source = pyarrow.dataset.dataset(source, format="parquet")
    return relflow_data.open_table(source, types=pa.schema(dict.fromkeys(as_text, pa.string())), dialect=dialect)


class TableReader:
    """`wanted` names the flat columns that will be read. Without any, `names` says which there are.

    CSV is read as cells and not by `open_table`, whose records have no line numbers and no repeated header.
    """

    def __init__(self, source: Any, wanted: Sequence[str] = (), dialect: Dialect | None = None) -> None:
        self.name = str(source) if isinstance(source, Path) else "The table"
        self._source, self.dialect = source, (dialect or Dialect()).checked()
        self._layout: Layout | None = None
        if isinstance(source, Path) and _is_delimited(source):
            from relflow_data.text import delimited

            usual = "\t" if file_kinds.format_of(source) == "tsv" else ","
            self._layout = delimited.find_layout(source, usual, self.dialect, wanted)
        else:
            self._opened = _open(source, wanted, self.dialect)

    @property
    def is_delimited(self) -> bool:
        return self._layout is not None

    @property
    def names(self) -> list[str]:
        return [cell.strip() for cell in self._layout.header] if self._layout else self._opened.names

    def read(
        self, wanted: Sequence[str], scratch: Path | None = None, rows: int | None = None
    ) -> Iterator[list[pa.Array]]:
        """The columns, some rows at a time, in the order of the rows."""
        names, rows = self.names, rows or ROWS
        positions = [self._position(name, names) for name in wanted]
        if self._layout:
            yield from self._cells(positions, scratch)
            return
        for table in self._opened.select({names[at] for at in positions}).batches(rows):
            for start in range(0, len(table), rows):
                yield [table[names[at]].slice(start, rows).combine_chunks() for at in positions]

    def place(self, row: int) -> str:
        """Where a row that was read is, for a message."""
        if not self._layout:
            return f"{self.name}, row {row + 1:,}"
        from relflow_data.text import delimited

        return delimited.place_of(self._source, self._layout, self.dialect, row)

    def _position(self, name: str, names: list[str]) -> int:
        """Letter case and padding count only if they tell columns apart."""
        found = [at for at, each in enumerate(names) if each == name]
        found = found or [at for at, each in enumerate(names) if each.strip().casefold() == name.strip().casefold()]
        if len(found) != 1:
            raise rf.DataError(
                f"{self.name} needs exactly one column {name!r}, and has {names!r:.600}. Correct the name."
            )
        return found[0]

    def _cells(self, positions: list[int], scratch: Path | None) -> Iterator[list[pa.Array]]:
        """Blank cells are null, and so are those of a repeated header, as files that were joined have."""
        from relflow_data.text import delimited

        assert self._layout is not None
        header = [self.names[at] for at in positions]
        with tempfile.TemporaryDirectory(prefix=".rows-", dir=scratch) as folder:
            with bounded_duckdb(scratch) as connection:
                cells = delimited.read_cells(connection, self._source, self._layout, Path(folder), self.dialect)
            for block in cells:
                texts = pc.if_else(pc.match_substring_regex(block.words, "^ *$"), None, block.words)
                columns = [texts.take(block.codes[at]) for at in positions]
                repeated = reduce(pc.and_, map(pc.equal, columns, header)).fill_null(False)
                yield [pc.if_else(repeated, None, column) for column in columns]
