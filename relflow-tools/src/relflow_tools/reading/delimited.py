"""CSV and TSV. DuckDB reads every cell as text, and never skips or pads a row."""

import itertools
import re
from collections.abc import Callable, Iterator
from pathlib import Path

import duckdb
import pyarrow as pa

import relflow as rf
from relflow_tools.dialect import Dialect
from relflow_tools.reading import files, numbers
from relflow_tools.reading.columns import DATE, Column, matched, trimmed
from relflow_tools.reading.engine import Connection, identifier, literal, reason, stored
from relflow_tools.reading.layout import Layout, Row, layout, rows
from relflow_tools.reading.types import is_text, typed

_VALUE = re.compile(rf"{DATE}|[-+]?\d[\d.,]*|true|false")
_YEAR = re.compile(r"(19|20)\d\d")
_TOTAL = re.compile(r"(?i)((grand |sub)?totals?|sum|summe|gesamt)( ?[:(].*)?|\(?\d+ rows?( affected| selected)?\)?\.?")


def query(connection: Connection, path: Path, usual: str, types: pa.Schema | None, dialect: Dialect) -> str:
    """SQL for the file's typed rows. `usual` is the separator that its suffix suggests."""
    with files.opened(path, dialect.encoding) as text:
        head = files.beginning(text, path, dialect.encoding)
        found = layout(head, path, dialect.separator, usual)
        names = _names(found, path, types, dialect)
        with files.staged("".join(head.split("\n", found.lines)[found.lines :]), text) as copy:
            table = _load(connection, copy, path, found, dialect)

    def place(row: int) -> str:
        filled = (each for each in _body(path, found, dialect) if each.filled)
        located = next(itertools.islice(filled, row, None), None)
        return f"{path}, line {located.first_line:,}" if located else f"{path}, row {row + 1:,}"

    _check_rows(connection, table, found, place, guessing=types is None)
    wanted = {} if types is None else {field.name: field.type for field in types}
    columns = []
    for index, name in enumerate(names):
        column = Column(connection, name, f"SELECT rowid r, c{index} v FROM {table}", place, dialect)
        if found.header[index].strip() or column.first("true"):
            columns.append((column, f"c{index}", wanted.get(name, pa.null() if types is None else pa.string())))
    marks = {
        mark
        for column, _, kind in columns
        if not is_text(kind) and column.spellings.keys() <= numbers.SPELLINGS
        for mark in column.spellings.keys() & {".", ","}
    } or ({".", ","} if found.separator == ";" else set())
    selected = (f"{typed(column, value, kind, marks)} AS {identifier(column.name)}" for column, value, kind in columns)
    return f"SELECT {', '.join(selected)} FROM {table} ORDER BY {table}.rowid"


def _names(found: Layout, path: Path, types: pa.Schema | None, dialect: Dialect) -> list[str]:
    given = [cell.strip() for cell in found.header]
    names = matched([name or f"column{index + 1}" for index, name in enumerate(given)], types)
    wanted = set(names if types is None else types.names)
    values = [name for name in given if _VALUE.fullmatch(name)]
    # Years, months and positions are names: they rise, and there are several.
    series = len(values) > 2 and all(name.isdigit() for name in values)
    series = series and all(int(b[:18]) - int(a[:18]) == 1 for a, b in itertools.pairwise(values))
    if values and not series and not _are_years(found, path, dialect) and (types is None or wanted.isdisjoint(names)):
        raise rf.DataError(
            f"{path}, line {found.lines}: {values[0]!r:.60} is a value, so the header seems to be missing. "
            "Start the file with a line of column names, each with a letter in it."
        )
    seen: dict[str, int] = {}
    for index, name in enumerate(names):
        if (other := seen.setdefault(name.lower(), index)) == index:
            continue
        if types is None or (name in wanted and names[other] in wanted):
            raise rf.DataError(
                f"{path}, line {found.lines}: the header has {given[other]!r} and {given[index]!r}, "
                f"a duplicate name in columns {other + 1} and {index + 1}. Rename one."
            )
        spare = other if name in wanted else index
        names[spare] = f"{names[spare]}_{spare + 1}"
    return names


def _are_years(found: Layout, path: Path, dialect: Dialect) -> bool:
    """Whether the header's values are all years that head columns of something else."""
    below = [row.cells for row in itertools.islice(_body(path, found, dialect), 50)]
    for index, name in enumerate(map(str.strip, found.header)):
        if _VALUE.fullmatch(name):
            cells = [cell.strip() for row in below for cell in row[index : index + 1] if cell.strip()]
            if not _YEAR.fullmatch(name) or 2 * sum(bool(_YEAR.fullmatch(cell)) for cell in cells) > len(cells):
                return False
    return True


def _load(connection: Connection, copy: Path, path: Path, found: Layout, dialect: Dialect) -> str:
    names = [f"c{index}" for index in range(len(found.header))]
    padded = any(cell != cell.strip() for cell in found.header[1:])
    cells = ", ".join(f"nullif({trimmed(name)}, '') {name}" if padded else name for name in names)
    source = (
        f"read_csv({literal(str(copy))}, auto_detect = false, header = false, strict_mode = true, "
        f"delim = {literal(found.separator)}, quote = '\"', escape = '\"', new_line = '\\n', "
        f"max_line_size = {files.MAX_RECORD_BYTES}, buffer_size = {2 * files.MAX_RECORD_BYTES}, "
        f"columns = {dict.fromkeys(names, 'VARCHAR')})"
    )
    filled = f"regexp_matches(concat({', '.join(names)}), '[^\\s\u00a0]')"
    try:
        return stored(connection, f"SELECT {cells} FROM {source} WHERE {filled}")
    except (duckdb.InvalidInputException, duckdb.NotImplementedException) as error:
        raise rf.DataError(_fault(error, path, found, dialect)) from None


def _body(path: Path, found: Layout, dialect: Dialect) -> Iterator[Row]:
    with files.opened(path, dialect.encoding) as text:
        for row in rows(itertools.islice(text, found.lines, None), found.separator):
            yield Row(row.first_line + found.lines, row.last_line + found.lines, row.cells)


def _fault(error: Exception, path: Path, found: Layout, dialect: Dialect) -> str:
    if re.search("(?i)maximum line size", str(error)):
        return f"{path} has a row of over {files.MAX_RECORD_BYTES >> 20} MiB or an open quote. Fix that row."
    width = len(found.header)
    if "unterminated quote" in str(error) and (number := re.search(r"on Line: (\d+)", str(error))):
        row = next(itertools.islice(_body(path, found, dialect), int(number[1]) - 1, None), None)
        return (
            f"{path}, line {row.first_line if row else int(number[1]) + found.lines:,}: a quote is not closed where "
            'its cell ends. Write a quote inside a cell as "", and check that the file is not cut short.'
        )
    for row in _body(path, found, dialect):
        if 0 < len(row.cells) < width and not row.filled:
            return f"{path}, line {row.first_line:,} holds only spaces or too few separators. Remove it."
        if row.cells and (len(row.cells) < width or any(row.cells[width:])):
            return (
                f"{path}, line {row.first_line:,}: {found.separator.join(row.cells)!r:.60} has {len(row.cells)} "
                f"cells, but the header on line {found.lines} names {width}. "
                "Remove a title, second header, footer or cut-off row, "
                f"quote cells that hold {found.separator!r}, or pass --separator."
            )
    return f"{path} is not well-formed delimited text ({reason(error)}). Check its quotes, or pass --separator."


def _check_rows(connection: Connection, table: str, found: Layout, place: Callable[[int], str], guessing: bool) -> None:
    """Refuses rows that are not records: a second header, totals and notes."""
    width = len(found.header)
    echoes = [f"c{i} = {literal(cell.strip())}" for i, cell in enumerate(found.header) if cell.strip()]
    [(row,)] = connection.execute(
        f"SELECT min(rowid) FROM {table} WHERE list_count(list_filter([{', '.join(echoes)}], lambda x: x)) "
        f"> {max(len(echoes) // 2, 1)}"
    ).fetchall()
    if row is not None:
        raise rf.DataError(
            f"{place(row)} repeats the header. Remove it, or add a header if line {found.lines} is a record."
        )
    last = connection.execute(f"SELECT rowid, * FROM {table} WHERE rowid = (SELECT max(rowid) FROM {table})").fetchone()
    if last is None or last[0] == 0 or width == 1:
        return
    (index, label), *others = [(i, cell.strip()) for i, cell in enumerate(last[1:]) if cell and cell.strip()] or [
        (0, "")
    ]
    if _TOTAL.fullmatch(label):
        alike = f"{trimmed(f'c{index}')} = {literal(label)}"
    elif guessing and width > 2 and not others and index == 0 and " " in label:
        alike = f"concat({', '.join(f'c{i}' for i in range(1, width))}) = ''"
    else:
        return
    if connection.execute(f"SELECT count(*) FROM {table} WHERE {alike}").fetchall() == [(1,)]:
        raise rf.DataError(
            f"{place(last[0])}: {label!r:.60} looks like a totals row or a footer. "
            "Remove it, or move it up if it is a record."
        )
