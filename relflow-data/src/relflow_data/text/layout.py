"""Finds the separator and the header in the first lines of delimited text.

DuckDB's `sniff_csv` guesses where this refuses. It picks one of two separators that fit alike, skips the header and
the first rows if later rows are wider, and takes Excel's `sep=;` line for the header.
"""

import csv
import io
import itertools
import logging
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass

import relflow as rf
from relflow_data.file_kinds import MAX_COLUMNS, MAX_RECORD_BYTES
from relflow_data.locations import Location

_SEPARATORS = (",", ";", "\t", "|")
SAMPLE = 200


@dataclass(frozen=True)
class Layout:
    """The header's cells, and the number of lines up to its end."""

    separator: str
    header: list[str]
    lines: int


@dataclass(frozen=True)
class Row:
    first_line: int
    last_line: int
    cells: list[str]

    @property
    def filled(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)


def rows(lines: Iterable[str], separator: str) -> Iterator[Row]:
    """The rows with their lines, which DuckDB does not tell. They end before a cell that is too long."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_BYTES))
    reader, line = csv.reader(lines, delimiter=separator, skipinitialspace=separator != " "), 0
    try:
        for cells in reader:
            yield Row(line + 1, reader.line_num, cells)
            line = reader.line_num
    except csv.Error:
        return


def layout(head: str, path: Location, separator: str | None, usual: str, named: Collection[str] = ()) -> Layout:
    if head.lstrip().startswith(('{"', "[{", "{\n", "[\n", "<?xml", "<!DOCTYPE", "<html")):
        raise rf.DataError(f"{path} holds JSON or markup, not columns. Name it .json or .jsonl, or export it again.")
    if declared := re.match(r'(?i)"?sep=(.)"?[,;\t]*\n', head):
        separator, head = separator or declared[1], head[declared.end() - 1 :]
    separator = separator or _separator(head, path, usual)
    sample = _sample(head, separator)
    if not sample:
        raise rf.DataError(f"{path} has no header, or one of over {MAX_RECORD_BYTES >> 20} MiB. Export it again.")
    wanted = {name.strip().casefold() for name in named}
    headers = (row for row in sample if wanted and wanted <= {cell.strip().casefold() for cell in row.cells})
    header = next(headers, None) or header_row(sample, str(path), "line")
    width, cells = _width(sample)[0], list(header.cells)
    while not cells[-1].strip():
        cells.pop()
    if len(cells) == 1 and width == 1 and not declared:
        _check_single(sample, path, separator)
    if len(cells) > 1 and header.cells != (
        spaced := next(csv.reader([head.split("\n")[header.first_line - 1]], delimiter=separator))
    ):
        # Padding that `rows` skips tells that the values are padded too.
        cells = [f" {cell}" for cell in cells] if any(cell[:1] == " " for cell in spaced) else cells
    return Layout(separator, cells, header.last_line)


def header_row(sample: list[Row], place: str, unit: str) -> Row:
    """The first of the filled rows that is not a title. `unit` is what the file calls its rows."""
    width, most = _width(sample)[0], max(row.filled for row in sample)
    start = 0
    while start + 1 < len(sample) and _is_title(sample[start], sample[start + 1], width, most):
        start += 1
    header = sample[start]
    if start:
        if header.filled < most - 1 or start + 1 == len(sample):
            raise rf.DataError(
                f"{place}, {unit} {sample[0].first_line}: a title or a header with too few names. "
                "Start the file with one line that names every column."
            )
        logging.getLogger("relflow.data").warning(
            "%s: the header is %s %d; what is above it is left out.", place, unit, header.first_line
        )
    if (count := max(index for index, cell in enumerate(header.cells, 1) if cell.strip())) > MAX_COLUMNS:
        raise rf.DataError(f"{place} has {count:,} columns, and the limit is {MAX_COLUMNS:,}. Leave some out.")
    return header


def _sample(head: str, separator: str) -> list[Row]:
    return list(itertools.islice((row for row in rows(io.StringIO(head), separator) if row.filled), SAMPLE))


def _width(sample: list[Row]) -> tuple[int, int]:
    """The commonest number of cells, and how many rows have it."""
    counts = Counter(len(row.cells) for row in sample)
    return max(counts.items(), key=lambda each: (each[1], each[0]), default=(1, 0))


def _separator(head: str, path: Location, usual: str) -> str:
    scores = {}
    for separator in dict.fromkeys((*_SEPARATORS, usual)):
        sample = _sample(head, separator)
        width, count = _width(sample)
        if width > 1:
            scores[separator] = (count / len(sample), width, separator == usual)
    best = [separator for separator, score in scores.items() if score == max(scores.values())]
    if len(best) > 1:
        raise rf.DataError(f"{path} may be separated by {best[0]!r} or {best[1]!r}. Say which with --separator.")
    return best[0] if best else usual


def _is_title(row: Row, following: Row, width: int, most: int) -> bool:
    apart = following.first_line > row.last_line + 1
    if row.filled == 1 and row.cells[0].strip():
        return most > 2 or (most == 2 and apart)
    return len(row.cells) < width and 2 * row.filled <= most


def _check_single(sample: list[Row], path: Location, separator: str) -> None:
    """Refuses a lone column that is several, with a separator that is not looked for."""
    for mark in ":~^\x01\x1f " if separator in _SEPARATORS else "":
        counts = {len([part for part in row.cells[0].split(mark) if part]) for row in sample}
        if len(sample) > 1 and len(counts) == 1 and min(counts) > (2 if mark == " " else 1):
            raise rf.DataError(f"{path} seems to be separated by {mark!r}. If it is, pass --separator {mark!r}.")
