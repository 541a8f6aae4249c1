"""A file gives the values that were written into it, or a message that names the cause."""

import gc
import json
from datetime import UTC, date, datetime
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import relflow as rf
from relflow_data.dialect import Dialect
from relflow_data.duckdb_connection import connect
from relflow_data.opener import open_table, read_table, relation

CLEAN = "id,price,city\n007,1.5,Köln\n012,20,NA\n"
ROWS = [{"id": "007", "price": 1.5, "city": "Köln"}, {"id": "012", "price": 20.0, "city": "NA"}]
LINES = "".join(json.dumps(row) + "\n" for row in ROWS)


@pytest.fixture
def read(tmp_path):
    def read(text, /, name="data.csv", types=None, **dialect):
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
        ("a.csv", CLEAN + "  "),
        ("a.csv", CLEAN + '"","",""\n,\n  \n'),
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
    ids=range(13),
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
        (["$1,234.50", "(2.5)", "1e-3"], [1234.5, -2.5, 0.001]),
        (["5%", "0", "12.5 %"], [0.05, 0.0, 0.125]),
        (["USD 12.5", "3 USD", "USD -1"], [12.5, 3.0, -1.0]),
        (["9007199254740993.0", "3"], [2**53 + 1, 3]),
        (["9,007,199,254,740,993", "(9,007,199,254,740,995)"], [2**53 + 1, -(2**53) - 3]),
        (["1e20", "0.5"], [1e20, 0.5]),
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
        ("a.csv", column([18, 26, "11%"]), "line 4.*'11%'.*scale"),
        ("a.csv", column(["USD 1", "EUR 2"]), "line 3.*currency"),
        ("a.csv", column([2**53 + 1, 0.5]), "line 2.*lose digits"),
        ("a.csv", column(["9" * 20 + ".0", 1]), "line 2.*lose digits"),
        ("a.jsonl", '{"a": 0.5}\n{"a": 9007199254740993}', "line 2.*lose digits"),
        ("a.csv", "a,b\n" + "1,2\n" * 400_000 + "3\n", "line 400,002.*1 cells"),
        ("a.xlsx", CLEAN, "not a workbook"),
        ("a.csv", CLEAN + "013,2", "line 4.*2 cells"),
        ("a.csv", CLEAN + '013,2,"Bo', "line 4.*quote"),
        ("a.csv", CLEAN + "Total,21.5,\n", "line 4.*totals"),
        ("a.csv", CLEAN + CLEAN, "line 4 repeats the header"),
        ("a.csv", CLEAN.partition("\n")[2], "header seems to be missing"),
        ("a.csv", "a,b,A\n1,2,3\n", "duplicate"),
        ("a.csv", CLEAN + "1,2," + "x" * 17 * 2**20 + "\n", "16 MiB"),
        ("a.csv.gz", pa.compress(CLEAN.encode(), "gzip", asbytes=True)[:-12], "whole"),
        ("a.csv.zst", pa.compress(CLEAN.encode(), "zstd", asbytes=True)[:-12], "whole"),
        ("a.csv.zip", "x", "Unpack"),
        ("a.parquet", "x", "cannot be read"),
        ("a.jsonl", LINES[:-5], "line 2"),
        ("a.json", json.dumps(ROWS)[:-1], "not JSON"),
        ("a.json", json.dumps({"data": ROWS}), "inside 'data'"),
        ("a.jsonl", '{"a": 1}\n\n{"a": {"b": 2}}\n', "line 3.*shape"),
        ("a.jsonl", '{"a": 1, "a": 2}', "twice"),
        ("a.jsonl", '{"a":' + "[" * 100_000 + "]" * 100_000 + "}", "32 levels"),
    ],
    ids=range(25),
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
    assert open_table(tmp_path).data == tmp_path


def test_url_is_refused():
    with pytest.raises(rf.DataError, match="URL"):
        open_table("file:///no/such.csv")


def test_only_empty_rows_after_the_last_record_are_left_out(read, caplog):
    assert read("a,b\n1,x\n\n,\n2,y\n,\n")["a"].to_pylist() == [1, None, 2]
    assert "line 4 has no values" in caplog.text
    assert read("a\n1\n\n2\n\n")["a"].to_pylist() == [1, None, 2]
    with pytest.raises(rf.DataError, match="line 5"):
        read("a,b\n1,x\n,\n2,y\nthree,z\n")
    assert read("a,b\n").shape == (0, 2)


@pytest.mark.parametrize(("spelling", "given"), [("%d-%b-%y", None), ("%m/%d/%y", None), ("%y%m%d", "%y%m%d")])
def test_two_digit_years_of_the_past_follow_the_noted_rule(read, caplog, spelling, given):
    days = [date(1940, 5, 29), date(1968, 2, 29), date(2000, 2, 29), date(2024, 12, 31)]
    assert read(column(day.strftime(spelling) for day in days), date_format=given)["v"].to_pylist() == days
    assert "column 'v'" in caplog.text
    assert "read as 1940 to" in caplog.text


def test_a_null_number_covers_its_trailing_zeros(read):
    assert read(column([-200, "-200.0", "-200.000", -2000, 1.5]), null=("-200",))["v"].null_count == 3
    assert read(column([-200, "-200,0", "-200.000"]), null=("-200.0",), decimal=",")["v"].to_pylist()[1:] == [
        None,
        -2e5,
    ]


@pytest.mark.parametrize("row", [{"v": 1, "V": 2}, {"items": [{"v": 1, "V": 2}]}])
def test_names_that_differ_in_case_never_share_values(read, tmp_path, row):
    pq.write_table(pa.Table.from_pylist([row]), tmp_path / "a.parquet")
    assert read_table(tmp_path / "a.parquet").to_pylist() == [row]
    with connect() as connection, pytest.raises(rf.DataError, match=r"'v' and 'V'|'V' and 'v'"):
        relation(connection, tmp_path / "a.parquet")
    with pytest.raises(rf.DataError, match="clashing"):
        read(json.dumps([row]), "a.json")


def test_columns_that_share_values_keep_their_own_types(read, caplog):
    table = read("a,b,c,d\n1,1,1.10,1.1\n2,2.5,3,1\n1,x1,4,2\n", text=("b",))
    assert table.to_pydict() == {"a": [1, 2, 1], "b": ["1", "2.5", "x1"], "c": [1.1, 3, 4], "d": [1.1, 1, 2]}
    assert table.schema.types == [pa.int64(), pa.string(), pa.float64(), pa.float64()]
    assert "same number" not in caplog.text


def test_a_large_file_streams_from_a_file_that_goes_with_it(tmp_path, monkeypatch):
    monkeypatch.setattr("relflow_data.text.cells.BLOCK_BYTES", 1)
    monkeypatch.setattr("relflow_data.text.files.STREAM_BYTES", 20_000)
    values = [*range(5000), *[None] * 2500, 0.5]
    path = tmp_path / "a.csv"
    path.write_text("v,y\n" + "".join(",\n" if v is None else f"{v},{v > 9}\n" for v in values))
    rows = open_table(path)
    [staged] = map(Path, rows.data.files)
    assert rows.read()["v"].to_pylist() == values
    assert rows.dialect.separator == ","
    with connect() as connection:
        assert [v for v, _ in relation(connection, path).fetchall()] == values
    model = rf.Model.xs(v=rf.Number, y=rf.Boolean(mask=True), batch_size=2048)
    model.fit(rows, None, max_epochs=1, enable_progress_bar=False)
    assert len(model.predict(rows)) == len(values)
    del rows
    gc.collect()
    assert not staged.parent.exists()
