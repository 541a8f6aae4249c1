"""A header above rows of text, from a CSV file or a sheet: its names, its checks and its types."""

import itertools
import logging
import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

import relflow as rf
from relflow_data.column_names import Unread, is_text
from relflow_data.dialect import Dialect
from relflow_data.duckdb_connection import Connection
from relflow_data.text import dates, numbers, remembered_dialect
from relflow_data.text.cells import Block, Cells
from relflow_data.text.columns import DATE, Column, matched
from relflow_data.text.types import typed

_VALUE = re.compile(rf"{DATE}|[-+]?\d[\d.,]*|true|false")
_YEAR = re.compile(r"(19|20)\d\d")
_TOTAL = re.compile(r"(?i)((grand |sub)?totals?|sum|summe|gesamt)( ?[:(].*)?|\(?\d+ rows?( affected| selected)?\)?\.?")
#: The rows that tell a year that heads a column from a year that is a value.
ROWS_BELOW = 50


@dataclass(frozen=True)
class Grid:
    """`place` names the file and line of a row, and `top` the header's line.

    `marked` columns hold fractions that a workbook stored as numbers, and that are written here with the mark `mark`.
    """

    names: list[str]
    header: list[str]
    top: str
    cells: Cells
    place: Callable[[int], str]
    marked: Collection[int] = ()
    mark: str = "."


def read(
    connection: Connection,
    grid: Grid,
    types: pa.Schema | None,
    dialect: Dialect,
    remembered: Dialect | None,
    unread: Unread,
) -> tuple[Iterator[pa.Table], Dialect]:
    """The typed rows, and the dialect that they are read in. Every refusal comes before the first row."""
    _check_rows(grid, guessing=types is None)
    known = {} if types is None else {field.name: field.type for field in types}
    wanted = [known.get(name, pa.null() if types is None else pa.string()) for name in grid.names]
    plain = [Column(connection, name, "", grid.place, dialect) for name in grid.names]
    valued = [index for index, column in enumerate(plain) if not is_text(wanted[index]) and not column.verbatim]
    # A column that the model does not read can still show that this file is written in another way.
    witnesses = [
        index
        for index, column in enumerate(plain)
        if remembered_dialect.is_doubtful(remembered) and types is not None and column.name not in known
    ]
    unnamed = [index for index, cell in enumerate(grid.header) if not cell.strip()]
    counts = grid.cells.counts(connection, sorted({*valued, *witnesses, *unnamed}))
    dialect = remembered_dialect.with_dates(connection, counts, {*valued, *witnesses}, dialect, remembered)
    census = Column(connection, "", "", grid.place, dialect).census_of(counts)
    shown = {
        mark
        for index in {*valued, *witnesses} - {*grid.marked}
        if (found := census.spellings(index).keys()) <= numbers.SPELLINGS
        for mark in found & {".", ","}
    }
    given, dialect = dialect, remembered_dialect.with_decimal(shown, dialect, remembered)
    doubted = dialect.separator == ";" or (remembered is not None and remembered.decimal == ",")
    marks = shown or ({".", ","} if doubted else set())
    columns = {
        index: replace(column, dialect=dialect, counted=(census, index))
        for index, column in enumerate(plain)
        if index not in unnamed or census.spellings(index)
    }
    conversions, formats = {}, set[str | None]()
    for index, column in columns.items():
        try:
            conversion = typed(column, "v", wanted[index], {grid.mark} if index in grid.marked else marks)
            if index in valued and not given.date_format:
                formats.add(dates.spelling(column))
        except rf.DataError:
            if not unread(column.name):
                raise
            conversion = "CASE WHEN false THEN v END"
        conversions[index] = column.name, conversion
    spelled = {each for each in formats if each}
    spelled = spelled if len(spelled) == 1 else set(map(dates.without_clock, spelled))
    return grid.cells.converted(connection, conversions), replace(
        dialect,
        decimal=dialect.decimal or (min(shown) if len(shown) == 1 and not grid.marked else None),
        date_format=dialect.date_format or (spelled.pop() if len(spelled) == 1 else None),
    )


def named(header: list[str], below: Callable[[], list[list[str]]], top: str, types: pa.Schema | None) -> list[str]:
    """The columns' names. `below` gives the first rows."""
    given = [cell.strip() for cell in header]
    names = matched([name or f"column{index + 1}" for index, name in enumerate(given)], types)
    wanted = set(names if types is None else types.names)
    values = [name for name in given if _VALUE.fullmatch(name)]
    # Years, months and positions are names: they rise, and there are several.
    series = len(values) > 2 and all(name.isdigit() for name in values)
    series = series and all(int(b[:18]) - int(a[:18]) == 1 for a, b in itertools.pairwise(values))
    if values and not series and not _are_years(given, below()) and (types is None or wanted.isdisjoint(names)):
        raise rf.DataError(
            f"{top}: {values[0]!r:.60} is a value, so the header seems to be missing. "
            "Start the file with a line of column names, each with a letter in it."
        )
    seen: dict[str, int] = {}
    for index, name in enumerate(names):
        if (other := seen.setdefault(name.lower(), index)) == index:
            continue
        if types is None or (name in wanted and names[other] in wanted):
            raise rf.DataError(
                f"{top}: the header has {given[other]!r} and {given[index]!r}, "
                f"a duplicate name in columns {other + 1} and {index + 1}. Rename one."
            )
        spare = other if name in wanted else index
        names[spare] = f"{names[spare]}_{spare + 1}"
    return names


def _are_years(header: list[str], below: list[list[str]]) -> bool:
    """Whether the header's values are all years that head columns of something else."""
    for index, name in enumerate(header):
        if _VALUE.fullmatch(name):
            cells = [cell.strip() for row in below for cell in row[index : index + 1] if cell.strip()]
            if not _YEAR.fullmatch(name) or 2 * sum(bool(_YEAR.fullmatch(cell)) for cell in cells) > len(cells):
                return False
    return True


def _check_rows(grid: Grid, guessing: bool) -> None:
    """Refuses rows that are not records: a second header, totals and notes."""
    cells, width = grid.cells, len(grid.header)
    header = pa.array([cell.strip() or None for cell in grid.header], pa.string())
    for block in cells:
        codes = pc.index_in(header, block.words, skip_nulls=True).fill_null(-1).to_numpy()
        echoes = (block.codes == codes[:, None]).sum(axis=0) > max((width - header.null_count) // 2, 1)
        if echoes.any():
            raise rf.DataError(
                f"{grid.place(block.first + int(echoes.argmax()))} repeats the header. "
                f"Remove it, or add a header if {grid.top.rpartition(', ')[2]} is a record."
            )
    if (empty := cells.rows - cells.filled_rows) and cells.first_empty is not None:
        logging.getLogger("relflow.data").warning(
            f"{grid.place(cells.first_empty)} has no values, and is read as a record in which all are missing"
            + (f", as are {empty - 1:,} more." if empty > 1 else ".")
        )
    if cells.rows < 2 or width == 1:
        return
    last = block.words.take(block.codes[:, -1]).to_pylist()
    (index, label), *others = [(i, cell.strip()) for i, cell in enumerate(last) if cell and cell.strip()] or [(0, "")]
    if _TOTAL.fullmatch(label):
        alike = (each.holding(label)[index] for each in cells)
    elif guessing and width > 2 and not others and index == 0 and " " in label:
        alike = (filled[0] & ~filled[1:].any(axis=0) for filled in map(Block.filled, cells))
    else:
        return
    if sum(map(np.count_nonzero, alike)) == 1:
        raise rf.DataError(
            f"{grid.place(cells.rows - 1)}: {label!r:.60} looks like a totals row or a footer. "
            "Remove it, or move it up if it is a record."
        )
