"""A later file is read as the training file was, unless it shows another dialect."""

from datetime import date

import pytest

import relflow as rf
from relflow_data.dialect import Dialect
from relflow_data.opener import open_table, read_table

COMMA, DAY_FIRST = {"decimal": ","}, {"date_format": "%d/%m/%Y"}


@pytest.fixture
def later(tmp_path):
    def later(first, flags, second, **given):
        for name, text in (("a.csv", first), ("b.csv", second)):
            (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        train = read_table(tmp_path / "a.csv", dialect=Dialect(**flags))
        types, remembered = train.select(["v"]).schema, open_table(train).dialect
        assert read_table(tmp_path / "a.csv", types=train.schema, remembered=remembered) == train
        return read_table(tmp_path / "b.csv", types=types, dialect=Dialect(**given), remembered=remembered)[
            "v"
        ].to_pylist()

    return later


@pytest.mark.parametrize(
    ("first", "flags", "second", "expected"),
    [
        ("k,v\na,-999\nb,1", {"null": ("-999",)}, "k;v\na;-999.0\nb;2", [None, 2]),
        ("k,v\na,1.792", COMMA, "k,v\na,2.096", [2096]),
        ("k,v\na,1.792", COMMA, "k,v\na,2.096\nb,0.5", [2.096, 0.5]),
        ("k,v\na,1.792", COMMA, "k,v\n0.5,2.096", [2.096]),
        ("k;v\na;1,5", {}, "k;v\na;1,250", [1.25]),
        ("k~v\na~1", {"separator": "~"}, "k,v\na,2", [2]),
        ("k,v\na,25/03/2024", {}, "k,v\na,01/02/2024", [date(2024, 2, 1)]),
        ("k,v\na,01/03/2024", DAY_FIRST, "k,v\na,01/02/2024\nb,01/25/2024", [date(2024, 1, 2), date(2024, 1, 25)]),
        ("k,v\na,20240301", {"date_format": "%Y%m%d"}, "k,v\na,2024-01-02", [date(2024, 1, 2)]),
        ("k,v\na,é".encode("cp1252"), {"encoding": "cp1252"}, "k,v\na,ö".encode("cp1252"), ["ö"]),
        ("k,v\n1.10,1", {"text": ("k",)}, "v\n2", [2]),
    ],
    ids=range(11),
)
def test_a_later_file_is_read_right(later, first, flags, second, expected):
    assert later(first, flags, second) == expected


@pytest.mark.parametrize(
    ("first", "flags", "second", "given", "expected"),
    [
        ("k;v\na;1,5", {}, "k,v\na,1.250", {"decimal": "."}, [1.25]),
        ("k,v\na,25/03/2024", {}, "k,v\n01/25/2024,01/02/2024", {"date_format": "%m/%d/%Y"}, [date(2024, 1, 2)]),
        ("k,v\na,é".encode("cp1252"), {"encoding": "cp1252"}, "k,v\na,ö", {"encoding": "utf-8"}, ["ö"]),
    ],
    ids=range(3),
)
def test_a_doubtful_later_file_is_refused_until_a_flag_settles_it(later, first, flags, second, given, expected):
    with pytest.raises(rf.DataError, match="--" + min(given).replace("_", "-")):
        later(first, flags, second)
    assert later(first, flags, second, **given) == expected
