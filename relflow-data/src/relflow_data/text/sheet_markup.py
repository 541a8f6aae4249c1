"""What calamine does not tell of a sheet: its size before it is loaded, its errors, and formulas without results."""

import posixpath
import re
import zipfile
from collections import defaultdict
from collections.abc import Iterator
from xml.etree import ElementTree

import relflow as rf
from relflow_data.locations import Location

#: A sheet is held in memory, with every cell of the rectangle around its values.
MAX_UNPACKED_BYTES = 512 * 2**20
MAX_CELLS = 50_000_000

#: A cell's row, counted from 1 as a spreadsheet shows it, and its column, counted from 0.
Position = tuple[int, int]

_PREFIX = rb"(?:\w+:)?"
_EXTENT = re.compile(rb'<%bdimension ref="[A-Z]+\d+:([A-Z]{1,3})(\d{1,7})"' % _PREFIX)
#: A cell that has more than a format: its attributes, the letters and digits of its place, and its content.
_CELL = re.compile(
    rb'<%bc(\s[^>]*?\br="([A-Z]{1,3})(\d{1,7})"[^>]*)(?<!/)>(?!</)(.*?)</%bc>' % (_PREFIX, _PREFIX), re.S
)
_FORMULA = re.compile(rb"<%bf[\s>/]" % _PREFIX)
_VALUE = re.compile(rb"<%b(?:v|t)(?:\s[^>]*)?>([^<]+)" % _PREFIX)


def check_size(archive: zipfile.ZipFile, path: Location) -> None:
    """Refuses what is too large to hold."""
    if sum(member.file_size for member in archive.infolist()) > MAX_UNPACKED_BYTES:
        raise rf.DataError(f"{path} unpacks to over {MAX_UNPACKED_BYTES >> 20} MiB. Save the sheet as CSV.")
    for name in (name for name in archive.namelist() if re.fullmatch(r"xl/worksheets/[^/]+\.xml", name)):
        content = archive.read(name)
        extent = _EXTENT.search(content, 0, 2**12)
        if extent and (_column(extent[1]) + 1) * int(extent[2]) <= MAX_CELLS:
            continue
        # The stated extent also counts cells that have only a format, and calamine holds none of those.
        height = width = 0
        for (row, column), _, _ in _cells(content):
            height, width = max(height, row), max(width, column + 1)
        if height * width > MAX_CELLS:
            raise rf.DataError(
                f"{path} has a sheet whose values span {height:,} rows and {width:,} columns, and the limit is "
                f"{MAX_CELLS:,} cells. Delete the rows and columns that are not used, or save it as CSV."
            )


def faulty_cells(archive: zipfile.ZipFile, sheet: str) -> dict[Position, str | None]:
    """The cells that hold an error, with its text, and the formulas that were never calculated, with None."""
    book = archive.read("xl/workbook.xml")
    [link] = (each for each in _elements(book, "sheet") if each["name"] == sheet)
    links = _elements(archive.read("xl/_rels/workbook.xml.rels"), "Relationship")
    [target] = (each["Target"] for each in links if each["Id"] == link["id"])
    content = archive.read(posixpath.normpath(posixpath.join("/xl", target))[1:])
    if b't="e"' not in content and not _FORMULA.search(content):
        return {}
    found: dict[Position, str | None] = {}
    results: dict[int, dict[int, bytes]] = defaultdict(dict)
    for (row, column), attributes, inside in _cells(content):
        if b't="e"' in attributes and (error := _VALUE.search(inside)):
            found[row, column] = error[1].decode(errors="replace")
        elif _FORMULA.search(inside):
            if result := _VALUE.search(inside):
                results[column][row] = result[1]
            elif b't="str"' not in attributes:  # That is the result "".
                found[row, column] = None
    # XlsxWriter, and so pandas, writes 0 for every result and asks the spreadsheet to calculate on opening.
    if any(each.get("fullCalcOnLoad") in ("1", "true") for each in _elements(book, "calcPr")):
        for column, rows in results.items():
            if set(rows.values()) == {b"0"}:
                found |= {(row, column): None for row in rows}
    return found


def _cells(content: bytes) -> Iterator[tuple[Position, bytes, bytes]]:
    for cell in _CELL.finditer(content):
        yield (int(cell[3]), _column(cell[2])), cell[1], cell[4]


def _column(letters: bytes) -> int:
    return int(sum((letter - 64) * 26**power for power, letter in enumerate(reversed(letters)))) - 1


def _elements(content: bytes, tag: str) -> list[dict[str, str]]:
    """The attributes of each element of that name, whatever their namespaces."""
    elements = ElementTree.fromstring(content).iterfind(f".//{{*}}{tag}")
    return [{key.rpartition("}")[2]: value for key, value in each.items()} for each in elements]
