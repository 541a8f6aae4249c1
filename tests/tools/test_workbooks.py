"""A workbook as people save it gives the rows of the clean table."""

from datetime import date, datetime

import openpyxl
import pytest

import relflow as rf
from relflow_tools.dialect import Dialect
from relflow_tools.reading import connect, dialect_of, read_table, relation

HEADER = ["zip", "count", "price", "day", "at", "paid"]
ROWS = [
    ["00501", 3, 1.234, date(2024, 1, 2), datetime(2024, 1, 2), True],
    [10115, 10**14, 2, date(1952, 5, 9), datetime(2024, 1, 2, 3, 4, 5), False],
]


@pytest.fixture
def book(tmp_path):
    def book(**sheets):
        made = openpyxl.Workbook()
        for name, rows in sheets.items():
            sheet = made.create_sheet(name)
            for row in rows:
                sheet.append(row)
        made.save(tmp_path / "a.xlsx")
        return tmp_path / "a.xlsx"

    return book


@pytest.mark.parametrize(
    "rows",
    [
        [HEADER, *ROWS],
        [["Sales"], ["Made on", date(2024, 3, 1)], [], HEADER, ROWS[0], [], ROWS[1], [" "]],
        [[], ["Sales"], *([None, *row] for row in (HEADER, *ROWS))],
    ],
)
def test_a_saved_sheet_gives_the_clean_rows(book, rows):
    expected = [(str(code), *others) for code, *others in ROWS]
    assert read_table(book(Sales=rows)).to_pylist() == [dict(zip(HEADER, row, strict=True)) for row in expected]
    with connect() as connection:
        assert relation(connection, book(Sales=rows)).fetchall() == expected


def test_one_of_several_sheets_is_named_or_remembered(book):
    path = book(Old=[["v"], [1]], New=[["v"], [2]])
    with pytest.raises(rf.DataError, match=r"'Old', 'New'.*--sheet"):
        read_table(path)
    with pytest.raises(rf.DataError, match="no sheet 'Now'"):
        read_table(path, dialect=Dialect(sheet="Now"))
    remembered = dialect_of(read_table(path, dialect=Dialect(sheet="new")))
    assert read_table(path, remembered=remembered)["v"].to_pylist() == [2]
    assert read_table(book(Other=[["v"], [3]]), remembered=remembered)["v"].to_pylist() == [3]


def test_stored_numbers_have_no_decimal_mark_to_mistake(book):
    path = book(A=[["v", "w"], [1.234, "1.234"]])
    assert read_table(path, dialect=Dialect(decimal=",")).to_pylist() == [{"v": 1.234, "w": 1234}]
    assert read_table(book(A=[["v"], [1.234]]), remembered=Dialect(";", ","))["v"].to_pylist() == [1.234]


def test_error_cells_are_missing_values_with_a_note(book, caplog):
    assert read_table(book(A=[["k", "v"], ["a", "#DIV/0!"], ["b", 2]]))["v"].to_pylist() == [None, 2]
    assert "cells with errors" in caplog.text


@pytest.mark.parametrize(
    ("last", "cause"),
    [
        (["c", 4111111111111111], "row 5, column 'v'.*15 digits"),
        (["c", "oops"], "row 5.*'oops'"),
        (["Total", 3], "totals"),
    ],
)
def test_a_broken_sheet_names_its_row(book, last, cause):
    with pytest.raises(rf.DataError, match=cause):
        read_table(book(A=[["k", "v"], ["a", 1], [], ["b", 2], last]))
