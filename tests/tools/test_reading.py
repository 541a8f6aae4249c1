"""A file gives the values that were written into it, or a message that names the cause."""

import json
from datetime import UTC, date, datetime

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import relflow as rf
from relflow_tools.dialect import Dialect
from relflow_tools.reading import connect, open_data, read_table, relation

CLEAN = "id,price,city\n007,1.5,Köln\n012,20,NA\n"
ROWS = [{"id": "007", "price": 1.5, "city": "Köln"}, {"id": "012", "price": 20.0, "city": "NA"}]
LINES = "".join(json.dumps(row) + "\n" for row in ROWS)


@pytest.fixture
def read(tmp_path):
    def read(text, name="data.csv", types=None, **dialect):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_table(tmp_path / name, types=types and pa.schema(types), dialect=Dialect(**dialect))

    return read


def column(values):
    return "k,v\n" + "".join(f'a,"{value}"\n' for value in values)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("it's [a]*.CSV", "\ufeff" + CLEAN.replace("\n", "\r\n", 2)),
        ("a.csv", CLEAN.replace("\n", "\r")),
        ("a.tsv", CLEAN.replace(",", "\t")),
        ("a.csv", CLEAN.replace(",", ";").replace(".", ",")),
        ("a.csv", "sep=:\n" + CLEAN.replace(",", ":")),
        ("a.csv", "Sales,,\n\n" + CLEAN.replace("\n", ",,\n\n") + ",,\n"),
        ("a.csv", CLEAN.replace(",", " , ")),
        ("a.json", json.dumps(ROWS, indent=2)),
        ("a.json", LINES),
        ("a.JSONL.GZ", pa.compress(LINES.encode(), "gzip", asbytes=True)),
        ("a.csv.zst", pa.compress(CLEAN.encode(), "zstd", asbytes=True)),
    ],
    ids=range(11),
)
def test_saved_file_gives_the_clean_rows(read, name, text):
    assert read(text, name).to_pylist() == ROWS


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        (["1e5", "2e3"], ["1e5", "2e3"]),
        (["1", "9" * 20], ["1", "9" * 20]),
        (["536365", "536366", "C536379"], ["536365", "536366", "C536379"]),
        (["22423", "85123A", "POST"], ["22423", "85123A", "POST"]),
        (["None", "NA", "eu", ""], ["None", "NA", "eu", None]),
        (["TRUE", "false", "N/A"], [True, False, None]),
        ([2**62 + 1, "#N/A", "null", "NaN"], [2**62 + 1, None, None, None]),
        (["$1,234.50", "(2.5)", "1e-3", "5%"], [1234.5, -2.5, 0.001, 0.05]),
        (["1.234,5", "-0,25"], [1234.5, -0.25]),
        (["01/02/2024", "25/02/2024", "NA"], [date(2024, 2, 1), date(2024, 2, 25), None]),
        (["12/25/2024 1:05 PM", "2 Jan 2024"], [datetime(2024, 12, 25, 13, 5), datetime(2024, 1, 2)]),
        (["2024-01-02T03:00+02:00"], [datetime(2024, 1, 2, 1, tzinfo=UTC)]),
    ],
)
def test_values_decide_the_type(read, written, expected):
    found = read(column(written))["v"].to_pylist()
    assert [(type(each), each) for each in found] == [(type(each), each) for each in expected]


@pytest.mark.parametrize(
    ("text", "cause", "flag", "expected"),
    [
        (column([1, 2, "oops"]), "line 4, column 'v': 'oops'.*--null", {"null": ("oops",)}, [1, 2, None]),
        (column(["01/02/2024"]), "--date-format", {"date_format": "%m/%d/%Y"}, [date(2024, 1, 2)]),
        (column(["1.234", "2,5"]), "--decimal", {"decimal": ","}, [1234, 2.5]),
        (column(["1,234"]), "--decimal", {"decimal": "."}, [1234]),
        (column(["é"]).encode("cp1252"), "--encoding", {"encoding": "cp1252"}, ["é"]),
        (column(["e"]).encode("utf-16-le"), "--encoding", {"encoding": "utf-16-le"}, ["e"]),
        ("k~v\na~1\n", "--separator", {"separator": "~"}, [1]),
    ],
    ids=range(7),
)
def test_refusal_names_the_flag_that_settles_it(read, text, cause, flag, expected):
    with pytest.raises(rf.DataError, match=cause):
        read(text)
    assert read(text, **flag)["v"].to_pylist() == expected


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.csv", "", "empty"),
        ("a.csv", CLEAN + "013,2", "line 4.*2 cells"),
        ("a.csv", CLEAN + '013,2,"Bo', "line 4.*quote"),
        ("a.csv", CLEAN + "Total,21.5,\n", "line 4.*totals"),
        ("a.csv", CLEAN + CLEAN, "line 4 repeats the header"),
        ("a.csv", CLEAN.partition("\n")[2], "header seems to be missing"),
        ("a.csv", "a,b,A\n1,2,3\n", "duplicate"),
        ("a.csv", CLEAN + "1,2," + "x" * 17 * 2**20 + "\n", "16 MiB"),
        ("a.csv.gz", pa.compress(CLEAN.encode(), "gzip", asbytes=True)[:-12], "whole"),
        ("a.csv.zst", pa.compress(CLEAN.encode(), "zstd", asbytes=True)[:-12], "whole"),
        ("a.csv.xz", "x", "Unpack"),
        ("a.parquet", "x", "cannot be read"),
        ("a.jsonl", LINES[:-5], "line 2"),
        ("a.json", json.dumps(ROWS)[:-1], "not JSON"),
        ("a.json", json.dumps({"data": ROWS}), "inside 'data'"),
        ("a.jsonl", '{"a": 1}\n\n{"a": {"b": 2}}\n', "line 3.*shape"),
        ("a.jsonl", '{"a": 1, "a": 2}', "twice"),
        ("a.jsonl", '{"a":' + "[" * 100_000 + "]" * 100_000 + "}", "32 levels"),
    ],
    ids=range(18),
)
def test_broken_file_names_its_cause(read, name, text, cause):
    with pytest.raises(rf.DataError, match=cause):
        read(text, name)


def test_model_decides_the_types(read):
    paris = pa.timestamp("us", "Europe/Paris")
    types = {"code": pa.string(), "gap": pa.float64(), "n": pa.int64(), "label": pa.int64(), "at": paris}
    table = read(
        "Code,gap,n,label,at,id,id\n1,,3.5,3.0,2024-01-02 01:00,01,x\n2,,1,7,2024-01-02T00:00Z,1.50,y\n", types=types
    )
    assert table.schema.types[:5] == [pa.string(), pa.float64(), pa.float64(), pa.int64(), paris]
    assert table["at"].to_pylist() == [datetime(2024, 1, 2, tzinfo=UTC)] * 2
    assert (table["code"].to_pylist(), table["id"].to_pylist()) == (["1", "2"], ["01", "1.50"])
    with pytest.raises(rf.DataError, match=r"data\.csv, line 5, column 'v': 'x'"):
        read('k,v\n"a\nb",1\n\nc,x\n', types={"v": pa.int64()})


def test_nested_values_are_typed_as_columns_are(read):
    text = json.dumps({"id": 5, "items": [{"sku": 10**25, "n": 1, "day": "2024-01-02"}, None]})
    guessed = [{"sku": str(10**25), "n": 1, "day": date(2024, 1, 2)}, None]
    assert read(text, "a.jsonl").to_pylist() == [{"id": 5, "items": guessed}]
    types = {"items": pa.list_(pa.struct({"n": pa.string(), "day": pa.null()}))}
    assert read(text, "a.jsonl", types).to_pylist() == [{"id": 5, "items": [guessed[0] | {"n": "1"}, None]}]


def test_large_file_keeps_its_order_and_is_typed_by_its_last_row(read):
    values = [*(index * 7 % 1000 for index in range(300_000)), 0.5]
    assert read(column(values), null=tuple("abcdefg"[1:]))["v"].to_pylist() == values


def test_parquet_names_are_literal(tmp_path):
    folder = tmp_path / "id=007"
    folder.mkdir()
    for name in ("a[1]*", "a1"):
        pq.write_table(pa.table({"name": [name]}), folder / f"{name}.parquet")
    with connect() as connection:
        assert relation(connection, folder / "a[1]*.parquet").fetchall() == [("a[1]*",)]
        assert relation(connection, tmp_path).fetchall() == [("a1", "007"), ("a[1]*", "007")]
    assert open_data(tmp_path) == tmp_path


def test_url_is_refused():
    with pytest.raises(rf.DataError, match="URL"):
        open_data("file:///no/such.csv")
