"""Data that could be misread in silence is read as meant, refused or noted."""

import json
from datetime import datetime, timedelta
from pathlib import Path

import pyarrow as pa
import pytest

import relflow as rf
import relflow_tools as tools
from relflow_data.writer import jsonable
from relflow_tools.serve.limits import RequestError
from relflow_tools.serve.records import Reader
from tests.tools.cli.test_commands import run

SPEC = """
tables: {t: {file: t.csv, time: at}}
cutoffs: {from: 2024-01-05, to: 2024-02-05, every: 1 month}
records: {group: who, fields: [n: count(*)]}
targets: {again: {window: 3 days, value: count(*)}}
"""
ITEM = pa.struct({"sku": pa.string(), "price": pa.float64(), "tags": pa.list_(pa.string())})
TYPES = pa.schema({"items": pa.list_(ITEM), "wait": pa.duration("s"), "raw": pa.binary()})


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write(name, *lines):
        (tmp_path / name).write_text("\n".join(each if isinstance(each, str) else json.dumps(each) for each in lines))
        return name

    return write


def test_nest_trusts_no_stray_time(write):
    def notes(last, spec=SPEC):
        write("t.csv", "who,at", *(f"1,2024-01-{day:02} 08:00" for day in range(1, 20)), f"1,{last}")
        return {note.kind: note.message for note in tools.nest(write("s.yaml", spec), "o.parquet").notes}

    with pytest.raises(rf.DataError, match=r"row 20.*no time of day"):
        notes("2024-01-20")
    with pytest.raises(rf.DataError, match=r"future.*until"):
        notes("9999-12-31 00:00")
    assert "open_windows" in notes("9999-12-31 00:00", SPEC.replace("time: at", "time: at, until: 2024-01-20"))
    assert "until" in notes("2024-09-01 00:00")["outlying_end"]
    usual = notes("2024-01-20 10:00")
    assert "2024-01-20 10:00" in usual["assumed_end"]
    assert "outlying_end" not in usual


def test_codes_are_noted_and_can_be_kept(write, caplog):
    path = write("a.csv", "code,2024", "1.1,5", "1.10,6")
    assert tools.read_table(path).column_names == ["code", "2024"]
    assert "--text 'code'" in caplog.text
    assert tools.read_table(path, dialect=tools.Dialect(text=("code",)))["code"].to_pylist() == ["1.1", "1.10"]
    with pytest.raises(rf.SchemaError, match="no such column"):
        tools.read_table(path, dialect=tools.Dialect(text=("cod",)))
    with pytest.raises(rf.DataError, match="--text 'code'"):
        tools.read_table(write("a.csv", "code", "A10"), types=pa.schema({"code": pa.int64()}))
    with pytest.raises(rf.DataError, match="header seems to be missing"):
        tools.read_table(write("a.csv", "ann,2024", "bob,2021"))


@pytest.mark.parametrize("wait", ["PT1M30S", 90, 90.0])
@pytest.mark.parametrize("items", [[{"sku": "a", "note": 1}], [{}], []])
def test_files_and_the_server_read_what_is_written_alike(write, wait, items):
    record, reader = {"items": items, "wait": wait, "raw": "-_8="}, Reader(TYPES)
    filled = [dict.fromkeys(ITEM.names) | item for item in items]
    expected = {"items": filled, "wait": timedelta(seconds=90), "raw": b"\xfb\xff"}
    assert tools.read_table(write("a.jsonl", record), types=TYPES).to_pylist() == [expected]
    assert reader.table(reader.checked([record])).equals(pa.Table.from_pylist([expected], TYPES))
    assert jsonable([expected, float("nan")]) == [{"items": filled, "wait": 90, "raw": "-_8="}, None]


def test_a_misspelt_nested_key_is_named_with_the_right_one(write):
    record = {"items": [{"price": 1}, {"prize": 1}], "wait": None, "raw": None}
    with pytest.raises(rf.DataError, match=r"line 1.*'prize'.*'price'"):
        tools.read_table(write("a.jsonl", record), types=TYPES)
    with pytest.raises(RequestError, match=r"/items/1/price.*'prize'"):
        Reader(TYPES).checked([record])
    record["items"][1]["price"] = None
    assert len(tools.read_table(write("a.jsonl", record), types=TYPES)) == 1


def test_commands_say_what_the_model_does_not_know(write, caplog):
    def said(*arguments, code=0):
        caplog.clear()
        return run(*arguments, code=code).output + caplog.text

    fields = "{code: {type: category}, y: {type: category, mask: true}}"
    write("a.csv", "code,y", *(f"{['1.1', '1.10', '1.2'][n % 3]},{['yes', 'no'][n % 2]}" for n in range(24)))
    schema = write("s.yaml", f"fields: {fields}")
    assert "same number" not in said("fit", "a.csv", "--schema", schema, "--out", "m", "--epochs", 1)
    assert rf.Model.load("m").input_schema().types == [pa.string()]
    write("b.csv", "code,y", *["1.100,Yes", "1.20,No"] * 10)
    assert said("predict", "m", "b.csv", "--out", "p.csv").count("/code: 100% of its values") == 1
    write("b.csv", "code,y", "1.100,Yes", "1.20,No")
    assert "/code: 100% of its values" in said("predict", "m", "b.csv", "--out", "p.csv")
    assert "/code:" not in said("predict", "m", "a.csv", "--out", "p.csv", "--text", "code")
    evaluated = said("evaluate", "m", "b.csv")
    assert "/y: 100% of the answers" in evaluated
    assert "training observations" not in evaluated
    assert run("report", "m", "b.csv", "--out", "r.html").stdout.startswith("This data cannot judge")
    assert "--retain actual=y" in said("predict", "m", "a.csv", "--out", "p.csv", "--retain", "y", code=2)
    assert "--sample-weight names" in said("evaluate", "m", "a.csv", "--sample-weight", "w", code=3)
    assert "null" in said("predict", "m", write("c.jsonl", {"other": 1}), "--out", "p.csv", code=3)


def test_a_sparse_record_is_predicted_and_explained(write):
    rows = [{"home": {"rooms": n} | ({"wait": timedelta(seconds=n)} if n else {}), "y": n > 3} for n in range(8)]
    model = rf.Model.xs(home=rf.Branch(length=None, rooms=rf.Number, wait=rf.Number), y=rf.Boolean(mask=True))
    model.fit(rows, None, max_epochs=1, enable_progress_bar=False)
    for row in rows[:2]:
        tools.predict(model, write("a.jsonl", jsonable(row)), "p.jsonl")
        written = json.loads(Path("p.jsonl").read_text())
        assert written == model.predict([{"home": {"wait": None} | row["home"]}]).to_pylist()[0]
    assert {each.address: each.value for each in tools.explain(model, rows, 2).fields}["/home"] == rows[2]["home"]


def test_files_and_the_server_agree_on_offsets_for_times_without_a_zone(write):
    types = pa.schema({"at": pa.timestamp("us")})
    reader, record = Reader(types), {"at": "2024-01-02T03:00:00Z"}
    expected = [{"at": datetime(2024, 1, 2, 3)}]
    assert tools.read_table(write("a.jsonl", record), types=types).to_pylist() == expected
    assert reader.table(reader.checked([record])).to_pylist() == expected
    record = {"at": "2024-01-02T03:00:00+02:00"}
    with pytest.raises(rf.DataError, match="zone"):
        tools.read_table(write("a.jsonl", record), types=types)
    with pytest.raises(RequestError, match="zone"):
        reader.checked([record])
