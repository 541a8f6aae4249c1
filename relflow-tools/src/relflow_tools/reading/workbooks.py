"""One sheet of an .xlsx workbook, as the text that a CSV file of it would hold."""

import datetime
import itertools
import logging
import re
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import pyarrow as pa
from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

import relflow as rf
from relflow_tools.dialect import Dialect
from relflow_tools.reading import grids, layout
from relflow_tools.reading.cells import Cells
from relflow_tools.reading.engine import reason

#: A sheet is held in memory, with every cell of the rectangle around its values.
MAX_UNPACKED_BYTES = 512 * 2**20
MAX_CELLS = 50_000_000
#: Excel keeps 15 digits of a number.
_ROUNDED = 1e15
_EXTENT = re.compile(rb'<(?:\w+:)?dimension ref="[A-Z]+\d+:([A-Z]{1,3})(\d{1,7})"')

logger = logging.getLogger(__name__)


def grid(
    path: Path, folder: Path, types: pa.Schema | None, dialect: Dialect, remembered: Dialect | None
) -> tuple[grids.Grid, Dialect]:
    try:
        _check_archive(path)
        with path.open("rb") as file, CalamineWorkbook.from_filelike(file) as book:
            sheet = _sheet(book, path, dialect.sheet, remembered.sheet if remembered else None)
    except (CalamineError, zipfile.BadZipFile, zlib.error) as error:
        raise rf.DataError(
            f"{path} is not a workbook that can be read ({reason(error)}). Save it again as .xlsx, without a password."
        ) from error
    label, mark = f"{path}, sheet {sheet.name!r}", dialect.decimal or (remembered and remembered.decimal) or "."
    numbered = enumerate(sheet.to_python(), (sheet.start or (0, 0))[0] + 1)
    rows = {number: row for number, row in numbered if any(cell != "" and str(cell).strip() for cell in row)}
    if not rows:
        raise rf.DataError(f"{label} is empty. Name another with --sheet.")
    sample = [_row(number, row, mark) for number, row in itertools.islice(rows.items(), layout.SAMPLE)]
    found = layout.header_row(sample, label, "row")
    header, top = found.cells + [""] * (sheet.width - len(found.cells)), f"{label}, row {found.first_line}"
    below = [row.cells for row in sample if row.first_line > found.first_line]
    names = grids.named(header, lambda: below[: grids.ROWS_BELOW], top, types)
    numbers = [number for number in rows if number > found.first_line]
    if numbers and (gaps := numbers[-1] - numbers[0] + 1 - len(numbers)):
        logger.warning(f"{label}: empty rows among the records are left out ({gaps:,}).")

    def place(row: int) -> str:
        return f"{label}, row {numbers[row]:,}"

    floating = {field.name for field in types or () if pa.types.is_floating(field.type)}
    marked, columns = set(), []
    for index, name in enumerate(names):
        values = [rows[number][index] for number in numbers]
        if any(isinstance(value, float) and not value.is_integer() for value in values):
            marked.add(index)
        elif name not in floating and (row := next(_rounded(values), None)) is not None:
            raise rf.DataError(
                f"{place(row)}, column {name!r}: {values[row]:.0f} has over 15 digits, and a workbook rounds such "
                "numbers. Format the column as text and enter its values again, or export their source as CSV."
            )
        timed = any(isinstance(value, datetime.datetime) for value in values)
        columns.append(pa.array([_text(value, mark, timed) or None for value in values], pa.string()))
    cells = Cells([pa.record_batch(columns, names)], len(names), folder, trim=False)
    read = grids.Grid(names, header, top, cells, place, marked, mark)
    return read, replace(dialect, separator=None, encoding=None, sheet=sheet.name)


def _check_archive(path: Path) -> None:
    """Refuses what is too large to hold, and notes error cells, which calamine gives as empty ones."""
    with zipfile.ZipFile(path) as archive:
        if sum(member.file_size for member in archive.infolist()) > MAX_UNPACKED_BYTES:
            raise rf.DataError(f"{path} unpacks to over {MAX_UNPACKED_BYTES >> 20} MiB. Save the sheet as CSV.")
        errors = False
        for name in (name for name in archive.namelist() if re.fullmatch(r"xl/worksheets/[^/]+\.xml", name)):
            content = archive.read(name)
            errors = errors or b' t="e"' in content
            if extent := _EXTENT.search(content, 0, 2**12):
                width = sum((letter - 64) * 26**power for power, letter in enumerate(reversed(extent[1])))
                if width * int(extent[2]) > MAX_CELLS:
                    raise rf.DataError(
                        f"{path} has a sheet that reaches the cell {(extent[1] + extent[2]).decode()}, and the limit "
                        f"is {MAX_CELLS:,} cells. Delete the rows and columns that are not used, or save it as CSV."
                    )
    if errors:
        logger.warning(f"{path} has cells with errors, such as #DIV/0! or #N/A. They are read as missing values.")


def _sheet(book: CalamineWorkbook, path: Path, named: str | None, remembered: str | None) -> CalamineSheet:
    sheets = [each for each in book.sheets_metadata if each.typ == SheetTypeEnum.WorkSheet]
    names = {each.name.casefold(): each.name for each in sheets}
    if (wanted := named or remembered) and wanted.casefold() in names:
        return book.get_sheet_by_name(names[wanted.casefold()])
    if named:
        raise rf.DataError(f"{path} has no sheet {named!r}. Name one of {list(names.values())} with --sheet.")
    visible = (book.get_sheet_by_name(each.name) for each in sheets if each.visible == SheetVisibleEnum.Visible)
    filled = [sheet for sheet in visible if sheet.start is not None]
    if len(filled) > 1:
        raise rf.DataError(f"{path} has data in the sheets {[each.name for each in filled]}. Name one with --sheet.")
    if not filled:
        raise rf.DataError(f"{path} is empty, or its data is hidden. Export it again, or name a sheet with --sheet.")
    return filled[0]


def _row(number: int, values: list[Any], mark: str) -> layout.Row:
    cells = [_text(value, mark, timed=False) for value in values]
    while not cells[-1].strip():
        cells.pop()
    return layout.Row(number, number, cells)


def _rounded(values: list[Any]) -> Iterator[int]:
    return (row for row, value in enumerate(values) if isinstance(value, float | int) and abs(value) >= _ROUNDED)


def _text(value: Any, mark: str, timed: bool) -> str:
    """`timed` tells that the column has times of day, so that a bare date in it is a midnight."""
    if isinstance(value, datetime.timedelta):
        value = value.total_seconds()
    if isinstance(value, float):
        return f"{value:.0f}" if value.is_integer() and abs(value) < _ROUNDED else repr(value).replace(".", mark)
    if isinstance(value, bool):
        return str(value).upper()
    return f"{value} 00:00:00" if timed and type(value) is datetime.date else str(value)
