"""One sheet of an .xlsx workbook, as the text that a CSV file of it would hold."""

import datetime
import functools
import itertools
import logging
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import ParseError

import pyarrow as pa
from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

import relflow as rf
from relflow_data.column_names import Unread, is_text
from relflow_data.dialect import Dialect
from relflow_data.duckdb_connection import reason
from relflow_data.locations import Location, on_disk
from relflow_data.text import grids, layout, sheet_markup
from relflow_data.text.cells import Cells
from relflow_data.text.sheet_markup import Position

#: Excel keeps 15 digits of a number.
_ROUNDED = 1e15
#: The cells of each row that has a value, by its number.
Rows = dict[int, list[Any]]

logger = logging.getLogger("relflow.data")


def grid(
    path: Location, folder: Path, types: pa.Schema | None, dialect: Dialect, remembered: Dialect | None, unread: Unread
) -> tuple[grids.Grid, Dialect]:
    try:
        with on_disk(path) as copy, zipfile.ZipFile(copy) as archive:
            sheet_markup.check_size(archive, path)
            with copy.open("rb") as file, CalamineWorkbook.from_filelike(file) as book:
                sheet = _sheet(book, path, dialect.sheet, remembered.sheet if remembered else None)
            faults = sheet_markup.faulty_cells(archive, sheet.name)
    except (CalamineError, zipfile.BadZipFile, zlib.error, ParseError, KeyError) as error:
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
    used = {at: name for at, name in enumerate(names) if not unread(name) and (types is None or name in types.names)}
    left = (sheet.start or (0, 0))[1]
    faults = {(row, column - left): error for (row, column), error in faults.items() if row >= found.first_line}
    _check_faults(faults, used, label, dialect)
    _spread_merged(sheet, rows, found.first_line, used, label)
    numbers = [number for number in rows if number > found.first_line]
    if numbers and (gaps := numbers[-1] - numbers[0] + 1 - len(numbers)):
        logger.warning(f"{label}: empty rows among the records are left out ({gaps:,}).")

    def place(row: int) -> str:
        return f"{label}, row {numbers[row]:,}"

    floating = {field.name for field in types or () if pa.types.is_floating(field.type)}
    verbatim = {name.removeprefix("/").casefold() for name in dialect.text}
    verbatim |= {field.name.casefold() for field in types or () if is_text(field.type)}
    marked, columns = set(), []
    for index, name in enumerate(names):
        values = [rows[number][index] for number in numbers]
        if index in used and name.casefold() not in verbatim and any(isinstance(v, datetime.date) for v in values):
            values = _among_dates(values, mark, dialect, place, name)
        if any(isinstance(value, float) and not value.is_integer() for value in values):
            marked.add(index)
        elif not unread(name) and name not in floating and (row := next(_rounded(values), None)) is not None:
            raise rf.DataError(
                f"{place(row)}, column {name!r}: {values[row]:.0f} has over 15 digits, and a workbook rounds such "
                "numbers. Format the column as text and enter its values again, or export their source as CSV."
            )
        timed = any(isinstance(value, datetime.datetime) for value in values)
        columns.append(pa.array([_text(value, mark, timed) or None for value in values], pa.string()))
    cells = Cells([pa.record_batch(columns, names)], len(names), folder, trim=False)
    read = grids.Grid(names, header, top, cells, place, marked, mark)
    return read, replace(dialect, separator=None, encoding=None, sheet=sheet.name)


def _spread_merged(sheet: CalamineSheet, rows: Rows, top: int, names: dict[int, str], label: str) -> None:
    """Gives a merged cell's value to each record that it spans. `names` are those of the columns that are read."""

    @functools.cache
    def is_filled(column: int) -> bool:
        return any(row[column] != "" for number, row in rows.items() if number >= top)

    left = (sheet.start or (0, 0))[1]
    for (above, first), (below, last) in sheet.merged_cell_ranges or ():
        spanned = [number for number in range(above + 1, min(below + 1, next(reversed(rows))) + 1) if number in rows]
        columns = range(max(first - left, 0), min(last - left + 1, sheet.width))
        if not spanned or spanned[-1] < top or first < left or names.keys().isdisjoint(columns):
            continue
        value, place = rows[spanned[0]][columns[0]], f"{label}, row {above + 1:,}"
        if value == "":
            continue
        if spanned[0] <= top and len(spanned) > 1:
            raise rf.DataError(f"{place}: {value!r:.60} is merged over rows of the header. Keep one row of names.")
        if any(map(is_filled, columns[1:])):
            raise rf.DataError(
                f"{place}: {value!r:.60} is merged over several columns. Unmerge it, and give each column its own "
                "name and values. Remove the row if it is a heading or a note."
            )
        for number in spanned[1:]:
            rows[number][columns[0]] = value


def _check_faults(faults: dict[Position, str | None], names: dict[int, str], label: str, dialect: Dialect) -> None:
    """calamine gives errors and formulas without results as empty cells. Only #N/A says that a value is missing."""
    for (row, column), error in sorted(faults.items()):
        if column not in names or error in ("#N/A", *dialect.null):
            continue
        place = f"{label}, row {row:,}, column {names[column]!r}"
        if error is None:
            raise rf.DataError(
                f"{place} has a formula that was never calculated. Open the workbook in a spreadsheet, and save it."
            )
        raise rf.DataError(
            f"{place} has the error {error!r:.60}. Correct it, or pass --null {error!r:.60} if it means missing."
        )


def _among_dates(values: list[Any], mark: str, dialect: Dialect, place: Callable[[int], str], name: str) -> list[Any]:
    """A column that has date cells. A formula makes an empty date 0, which is no day in any spreadsheet."""
    values = ["" if value in (0, datetime.time()) else value for value in values]
    for row, value in enumerate(values):
        if isinstance(value, float | int | datetime.time) and (text := _text(value, mark, False)) not in dialect.null:
            raise rf.DataError(
                f"{place(row)}, column {name!r}: {text} is not a date, but other cells of its column are. Correct or "
                f"format it, or pass --null {text} if it means missing, or --text {name!r} if the column holds codes."
            )
    return values


def filled_sheets(path: Location) -> list[str]:
    """The names of a workbook's visible sheets that have data. None of one that cannot be read, as `grid` explains."""
    with suppress(CalamineError, zipfile.BadZipFile), on_disk(path) as copy, zipfile.ZipFile(copy) as archive:
        sheet_markup.check_size(archive, path)
        with copy.open("rb") as file, CalamineWorkbook.from_filelike(file) as book:
            return [each.name for each in _filled(book)]
    return []


def _filled(book: CalamineWorkbook) -> list[CalamineSheet]:
    sheets = (each for each in book.sheets_metadata if each.typ == SheetTypeEnum.WorkSheet)
    visible = (book.get_sheet_by_name(each.name) for each in sheets if each.visible == SheetVisibleEnum.Visible)
    return [sheet for sheet in visible if sheet.start is not None]


def _sheet(book: CalamineWorkbook, path: Location, named: str | None, remembered: str | None) -> CalamineSheet:
    sheets = [each for each in book.sheets_metadata if each.typ == SheetTypeEnum.WorkSheet]
    names = {each.name.casefold(): each.name for each in sheets}
    if (wanted := named or remembered) and wanted.casefold() in names:
        return book.get_sheet_by_name(names[wanted.casefold()])
    if named:
        raise rf.DataError(f"{path} has no sheet {named!r}. Name one of {list(names.values())} with --sheet.")
    filled = _filled(book)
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
