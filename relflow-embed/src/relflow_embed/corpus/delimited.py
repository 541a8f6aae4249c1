"""CSV and TSV. Every cell is text, as it was typed, and no row is padded or skipped unless it is empty."""

import csv
import itertools
import lzma
import re
import tempfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Self

import pyarrow as pa

import relflow as rf
from relflow_embed.corpus import duckdb_connection
from relflow_embed.corpus.passages import OPENERS

SEPARATORS = ",;\t|"
HEAD = 50  # the lines among which the header is looked for
BLOCK = 2**22  # characters


def is_named_so(path: Path) -> bool:
    name = Path(path.stem) if path.suffix.lower() in OPENERS else path
    return name.suffix.lower() in (".csv", ".tsv")


def looks_so(path: Path) -> bool:
    """Whether a file's first lines all have one number of cells. A pipe is left unread."""
    try:
        if not path.is_file():
            return False
        with opened(path) as file:
            lines = [line for _ in range(HEAD) if (line := file.readline(2**12)).strip()]
        widths = ({len(row) for row in csv.reader(lines, delimiter=each)} for each in SEPARATORS)
        return len(lines) > 2 and any(len(each) == 1 and min(each) > 1 for each in widths)
    except (rf.DataError, csv.Error, OSError):
        return False


def position(name: str, names: Sequence[str]) -> list[int]:
    """Where a column may be. Letter case and padding count only if they tell columns apart."""
    exact = [at for at, each in enumerate(names) if each == name]
    return exact or [at for at, each in enumerate(names) if each.strip().casefold() == name.strip().casefold()]


@contextmanager
def opened(path: Path, encoding: str | None = None) -> Iterator[IO[str]]:
    """The text of a file, with every line end as \\n."""
    try:
        with OPENERS.get(path.suffix.lower(), open)(path, "rt", encoding=encoding or "utf-8") as file:
            yield file
    except UnicodeError as error:
        raise _not_text(path, encoding) from error
    except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
        raise rf.DataError(f"{path}: cannot be read ({error}). Check that it is there, and whole.") from error


def _not_text(path: Path, encoding: str | None) -> rf.DataError:
    return rf.DataError(f"{path}: is not Parquet or {encoding or 'UTF-8'} text. Save it as UTF-8 text.")


@dataclass(frozen=True)
class Delimited:
    path: Path
    separator: str
    header: list[str]
    skip: int  # the lines up to the header's end

    @classmethod
    def find(cls, path: Path, wanted: Sequence[str]) -> Self:
        """The header is the first row, under any separator, that has the most of the `wanted` names."""
        if path.exists() and not path.is_file():
            raise rf.DataError(f"{path}: is a pipe or a device, and a table is read twice. Save it to a file first.")
        with opened(path) as file:
            lines = [file.readline(BLOCK).removeprefix("\ufeff") for _ in range(HEAD)]
        if "\0" in "".join(lines):
            raise _not_text(path, None)
        found = []
        for separator in SEPARATORS:
            reader = csv.reader(lines, delimiter=separator)
            try:
                rows = [(reader.line_num, row) for row in reader if sum(bool(cell.strip()) for cell in row) > 1]
            except csv.Error:
                continue
            for line, row in rows:
                named = sum(bool(position(name, [cell.strip(' "') for cell in row])) for name in wanted)
                alike = sum(len(other) == len(row) for _, other in rows)
                found.append(((named, 0 if named else alike, -line, len(row)), cls(path, separator, row, line)))
        if not found:
            raise rf.DataError(
                f"{path}: has no header of two columns or more. Start it with a line of names, "
                "separated by commas, semicolons, tabs or bars."
            )
        return max(found, key=lambda each: each[0])[1]

    @property
    def padded(self) -> bool:
        """Whether spaces stand around the separators, and are then no part of a value."""
        return all(name[:1] == " " for name in self.header[1:] if name)

    @property
    def names(self) -> list[str]:
        return [name.strip(' "') if self.padded else name for name in self.header]

    def _body(self) -> Iterator[str]:
        """Whole lines below the header. Those with only spaces and separators are emptied."""
        blank = re.compile(f"\n[ \t{self.separator}]+(?=\n|\\Z)")
        with opened(self.path) as file:
            for _ in range(self.skip):
                file.readline()
            while text := file.read(BLOCK) + file.readline():
                yield blank.sub("\n", "\n" + text)[1:]

    def _rows(self) -> Iterator[tuple[int, list[str]]]:
        """Each row with its line, which DuckDB does not tell. It is slow, and only for messages."""
        lines = (line for text in self._body() for line in re.findall(".*\n|.+", text))
        reader, line = csv.reader(lines, delimiter=self.separator, strict=True), self.skip + 1
        try:
            for row in reader:
                if row:
                    yield line, row
                line = self.skip + reader.line_num + 1
        except csv.Error as error:
            raise rf.DataError(
                f'{self.path}, line {line:,}: a quote is not closed where its cell ends. Write a quote in a cell as "".'
            ) from error

    def place(self, row: int) -> str:
        return f"{self.path}, line {next(itertools.islice(self._rows(), row, None))[0]:,}"

    def _fault(self, error: Exception) -> rf.DataError:
        for line, row in self._rows():
            if len(row) < len(self.header) or any(row[len(self.header) :]):
                return rf.DataError(
                    f"{self.path}, line {line:,}: has {len(row)} cells, and the header on line {self.skip} has "
                    f"{len(self.header)}. Remove a footer or a cut-off row, and quote cells that hold "
                    f"{self.separator!r}."
                )
        return rf.DataError(f"{self.path}: is not well-formed ({str(error).splitlines()[0]}). Export it again.")

    def read(self, columns: Sequence[int], scratch: Path | None) -> Iterator[pa.RecordBatch]:
        """Empty cells are null, and so are those of a repeated header, as files that were joined have."""
        import duckdb

        cells = [f"trim(c{at})" if self.padded else f"c{at}" for at in columns]
        names = [duckdb_connection.literal(self.names[at]) for at in columns]
        again = " AND ".join(f"{cell} = {name}" for cell, name in zip(cells, names, strict=True))
        chosen = ", ".join(f"CASE WHEN {again} OR trim({cell}) = '' THEN NULL ELSE {cell} END" for cell in cells)
        types = {f"c{at}": "VARCHAR" for at in range(len(self.header))}
        options = f"delim = '{self.separator}', quote = '\"', escape = '\"', new_line = '\\n', columns = {types}"
        with (
            tempfile.TemporaryDirectory(prefix=".rows-", dir=scratch) as folder,
            duckdb_connection.connected(scratch) as duck,
        ):
            # DuckDB gets a copy, since it takes neither mixed line ends nor every compression.
            with (copy := Path(folder, "rows.csv")).open("w", encoding="utf-8", newline="") as file:
                file.writelines(self._body())
            pattern = duckdb_connection.literal(re.sub(r"[*?[]", r"[\g<0>]", str(copy)))
            query = f"SELECT {chosen} FROM read_csv({pattern}, auto_detect = false, header = false, {options})"
            try:
                yield from duckdb_connection.batches(duck, query)
            except (duckdb.InvalidInputException, duckdb.NotImplementedException, OSError) as error:
                raise self._fault(error) from error
