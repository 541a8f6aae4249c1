"""CSV and TSV. DuckDB reads every cell as text, and never skips or pads a row."""

import itertools
import os
import re
from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import duckdb
import pyarrow as pa

import relflow as rf
from relflow_data import file_kinds
from relflow_data.dialect import Dialect
from relflow_data.duckdb_connection import Connection, literal, reason
from relflow_data.locations import Location
from relflow_data.text import grids
from relflow_data.text.cells import Cells
from relflow_data.text.layout import Layout, Row, layout, rows

#: DuckDB's own unit of rows.
_BATCH_ROWS = 2048


def grid(
    connection: Connection, path: Location, usual: str, folder: Path, types: pa.Schema | None, dialect: Dialect
) -> tuple[grids.Grid, Dialect]:
    """The file's cells, kept in `folder`. `usual` is the separator that its suffix or a model suggests."""

    def below() -> list[list[str]]:
        return [row.cells for row in itertools.islice(_body(path, found, dialect), grids.ROWS_BELOW)]

    found = find_layout(path, usual, dialect)
    top = f"{path}, line {found.lines}"
    names = grids.named(found.header, below, top, types)
    cells = read_cells(connection, path, found, folder, dialect)
    read = grids.Grid(names, found.header, top, cells, partial(place_of, path, found, dialect))
    return read, replace(dialect, separator=found.separator, sheet=None)


def find_layout(path: Location, usual: str, dialect: Dialect, named: Collection[str] = ()) -> Layout:
    """The separator and the header, which is the first row with all of the columns `named`, if there is one."""
    with file_kinds.opened(path, dialect.encoding) as text:
        return layout(file_kinds.beginning(text, path, dialect.encoding), path, dialect.separator, usual, named)


def read_cells(connection: Connection, path: Location, found: Layout, folder: Path, dialect: Dialect) -> Cells:
    """The cells below the header as they were typed, kept in `folder`."""
    with file_kinds.opened(path, dialect.encoding) as text:
        for _ in range(found.lines):
            text.readline()
        with file_kinds.staged("", text) as copy:
            _cut_empty_end(copy, found.separator)
            return _load(connection, copy, folder, path, found, dialect)


def place_of(path: Location, found: Layout, dialect: Dialect, row: int) -> str:
    """The file and the line of a row of cells."""
    # With one column, a blank line is how a missing value is written.
    records = (each for each in _body(path, found, dialect) if len(each.cells) > 1 or len(found.header) == 1)
    located = next(itertools.islice(records, row, None), None)
    return f"{path}, line {located.first_line:,}" if located else f"{path}, row {row + 1:,}"


def _cut_empty_end(copy: Path, separator: str) -> None:
    """Removes the last lines if they hold only spaces and separators, since DuckDB would count their cells."""
    with copy.open("r+b") as file:
        start = file.seek(max(0, file.seek(0, os.SEEK_END) - 2**20))
        end = file.read()
        if (line_end := end.find(b"\n", len(end.rstrip(b" \t\n" + separator.encode())))) >= 0:
            file.truncate(start + line_end + 1)


def _load(connection: Connection, copy: Path, folder: Path, path: Location, found: Layout, dialect: Dialect) -> Cells:
    names = [f"c{index}" for index in range(len(found.header))]
    padded = any(cell != cell.strip() for cell in found.header[1:])
    source = (
        f"read_csv({literal(str(copy))}, auto_detect = false, header = false, strict_mode = true, "
        f"delim = {literal(found.separator)}, quote = '\"', escape = '\"', new_line = '\\n', "
        f"max_line_size = {file_kinds.MAX_RECORD_BYTES}, buffer_size = {2 * file_kinds.MAX_RECORD_BYTES}, "
        f"columns = {dict.fromkeys(names, 'VARCHAR')})"
    )

    def batches() -> Iterator[pa.RecordBatch]:
        try:
            yield from connection.sql(f"FROM {source}").to_arrow_reader(_BATCH_ROWS)
        except (duckdb.InvalidInputException, duckdb.NotImplementedException, OSError) as error:
            # An error after the first batch comes through Arrow, as an OSError.
            if isinstance(error, OSError) and not re.search("Invalid Input|Not implemented", str(error)):
                raise
            raise rf.DataError(_fault(error, path, found, dialect)) from None

    try:
        return Cells(batches(), len(names), folder, trim=padded)
    except rf.DataError:
        # DuckDB leaves out an empty line, but takes a line of spaces for a row that is too short.
        body = _body(path, found, dialect) if len(names) > 1 else ()
        if not (blank := {row.first_line for row in body if _is_spaces(row)}):
            raise
    with file_kinds.opened(path, dialect.encoding) as text, copy.open("w", encoding="utf-8", newline="") as out:
        lines = itertools.islice(enumerate(text, 1), found.lines, None)
        out.writelines("\n" if number in blank else line for number, line in lines)
    _cut_empty_end(copy, found.separator)
    return Cells(batches(), len(names), folder, trim=padded)


def _is_spaces(row: Row) -> bool:
    return len(row.cells) == 1 and not row.filled


def _body(path: Location, found: Layout, dialect: Dialect) -> Iterator[Row]:
    with file_kinds.opened(path, dialect.encoding) as text:
        for row in rows(itertools.islice(text, found.lines, None), found.separator):
            yield Row(row.first_line + found.lines, row.last_line + found.lines, row.cells)


def _fault(error: Exception, path: Location, found: Layout, dialect: Dialect) -> str:
    if re.search("(?i)maximum line size", str(error)):
        return f"{path} has a row of over {file_kinds.MAX_RECORD_BYTES >> 20} MiB or an open quote. Fix that row."
    width = len(found.header)
    if "unterminated quote" in str(error) and (number := re.search(r"on Line: (\d+)", str(error))):
        row = next(itertools.islice(_body(path, found, dialect), int(number[1]) - 1, None), None)
        return (
            f"{path}, line {row.first_line if row else int(number[1]) + found.lines:,}: a quote is not closed where "
            'its cell ends. Write a quote inside a cell as "", and check that the file is not cut short.'
        )
    for row in _body(path, found, dialect):
        if _is_spaces(row):
            continue
        if 0 < len(row.cells) < width and not row.filled:
            return f"{path}, line {row.first_line:,} holds only separators, and too few. Remove it."
        if row.cells and (len(row.cells) < width or any(row.cells[width:])):
            return (
                f"{path}, line {row.first_line:,}: {found.separator.join(row.cells)!r:.60} has {len(row.cells)} "
                f"cells, but the header on line {found.lines} names {width}. "
                "Remove a title, second header, footer or cut-off row, "
                f"quote cells that hold {found.separator!r}, or pass --separator."
            )
    return f"{path} is not well-formed delimited text ({reason(error)}). Check its quotes, or pass --separator."
