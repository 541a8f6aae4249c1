"""A workbook as people save it gives the rows of the clean table."""

import re
import zipfile
from datetime import date, datetime

import openpyxl
import pyarrow as pa
import pytest

import relflow as rf
from relflow_data.dialect import Dialect
from relflow_data.duckdb_connection import connect
from relflow_data.opener import open_table, read_table, relation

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
    remembered = open_table(path, dialect=Dialect(sheet="new")).dialect
    assert read_table(path, remembered=remembered)["v"].to_pylist() == [2]
    assert read_table(book(Other=[["v"], [3]]), remembered=remembered)["v"].to_pylist() == [3]


def test_stored_numbers_have_no_decimal_mark_to_mistake(book):
    path = book(A=[["v", "w"], [1.234, "1.234"]])
    assert read_table(path, dialect=Dialect(decimal=",")).to_pylist() == [{"v": 1.234, "w": 1234}]
    assert read_table(book(A=[["v"], [1.234]]), remembered=Dialect(";", ","))["v"].to_pylist() == [1.234]


def edited(path, change):
    made = openpyxl.load_workbook(path)
    change(made["A"])
    made.save(path)
    return path


def test_an_error_cell_is_refused_unless_it_means_missing_or_is_not_read(book):
    path = book(A=[[], [None, "k", "v"], [None, "a", "#N/A"], [None, "b", "#DIV/0!"], [None, "c", 2]])
    with pytest.raises(rf.DataError, match=r"row 4, column 'v'.*--null '#DIV/0!'"):
        read_table(path)
    assert read_table(path, dialect=Dialect(null=("#DIV/0!",)))["v"].to_pylist() == [None, None, 2]
    assert read_table(path, types=pa.schema({"k": pa.string()}))["k"].to_pylist() == ["a", "b", "c"]


@pytest.mark.parametrize(("result", "expected"), [(b"<v/>", None), (b"<v>0</v>", None), (b"<v>20</v>", [20])])
def test_a_formula_needs_a_calculated_result(book, tmp_path, result, expected):
    path = tmp_path / "b.xlsx"
    with zipfile.ZipFile(book(A=[["k", "v"], [10, "=A2*2"]])) as made, zipfile.ZipFile(path, "w") as out:
        for name in made.namelist():
            out.writestr(name, re.sub(rb"<v ?/>|<v></v>", result, made.read(name)))
    if expected:
        assert read_table(path)["v"].to_pylist() == expected
    else:
        with pytest.raises(rf.DataError, match="row 2, column 'v' has a formula that was never calculated"):
            read_table(path)


def test_a_merged_cell_gives_its_value_to_each_record_that_it_spans(book):
    rows = [[], [None, "k", "v"], [None, "ann", 1], [None, None, 2], [], [None, "bob", 4], [None, None, 5]]
    path = edited(book(A=rows), lambda sheet: sheet.merge_cells("B3:B5"))
    assert read_table(path).to_pydict() == {"k": ["ann", "ann", "bob", None], "v": [1, 2, 4, 5]}


@pytest.mark.parametrize(("cells", "cause"), [("A3:B3", "row 3.*several columns"), ("A1:A2", "row 1.*header")])
def test_a_merged_cell_that_is_no_value_of_one_column_is_refused(book, cells, cause):
    with pytest.raises(rf.DataError, match=cause):
        read_table(edited(book(A=[["k", "v"], ["a", 1], ["b", 2], ["c", 3]]), lambda sheet: sheet.merge_cells(cells)))


def test_only_cells_with_values_count_towards_the_limit(book):
    path = book(A=[["k", "v"], ["a", 1]])
    edited(path, lambda sheet: setattr(sheet["XFD9000"], "number_format", "0.00"))
    assert read_table(path)["v"].to_pylist() == [1]
    with pytest.raises(rf.DataError, match="9,000 rows and 16,384 columns"):
        read_table(edited(path, lambda sheet: sheet.cell(9000, 16384, 1)))


def test_zero_among_dates_is_missing_and_another_number_is_refused(book):
    path = book(A=[["k", "v"], ["a", date(2024, 1, 2)], ["b", 0], ["c", 0]])
    edited(path, lambda sheet: setattr(sheet["B4"], "number_format", "yyyy-mm-dd"))
    assert read_table(path)["v"].to_pylist() == [date(2024, 1, 2), None, None]
    with pytest.raises(rf.DataError, match="row 3, column 'v': 45293 is not a date"):
        read_table(book(A=[["k", "v"], ["a", date(2024, 1, 2)], ["b", 45293]]))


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
