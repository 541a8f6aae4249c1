"""`export` writes only a file that predicts as its model does, and the other commands take that file or say why not."""

import copy
import csv
import datetime
import hashlib
import json
import math
import subprocess
import sys
from pathlib import Path

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import relflow as rf
import relflow_tools
from relflow_scoring import Scorer
from relflow_tools.export.differences import largest_difference
from relflow_tools.export.made_up_records import made_up_records
from relflow_tools.models.exported import Exported
from tests.tools.cli.test_commands import run

ROWS = [
    {
        "id": n,
        "zip": ["007", "12", "A1"][n % 3],
        "age": 20 + n % 40,
        "seen": datetime.datetime(2024, 1, 1 + n % 28),
        "home": {"spot": [n / 7, 1.0], "tags": ["ab"[n % 2], "c"]},
        "orders": [{"sku": "abc"[(n + k) % 3], "price": 1.5 + k, "day": 7 * k % 5} for k in range(n % 6)],
        "buys": n % 3 > 0,
        "next": "wxyz"[n % 4],
        "spend": 1e7 * (n % 5 - 2),
    }
    for n in range(120)
]
WITHOUT_TORCH = """
import json, sys
from relflow.cli.main import build
for arguments in json.loads(sys.argv[1]):
    assert not build()(arguments, standalone_mode=False), arguments
assert "torch" not in sys.modules
"""


def fitted(model, rows, **options):
    return model.fit(rows, None, max_epochs=1, enable_progress_bar=False, **options)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("exported")
    model = rf.Model.xs(
        zip=rf.Category,
        age=rf.Number,
        seen=rf.DateParts,
        home=rf.Branch(spot=rf.Vector(width=2), tags=rf.Set),
        orders=rf.Branch(length=3, overflow="tail", order_by="day", sku=rf.Category, price=rf.Number),
        buys=rf.Boolean(mask=True),
        next=rf.Category(mask=True, topk=2),
        spend=rf.Number(mask=True),
    )
    fitted(model, ROWS).save(folder / "m.relflow")
    pq.write_table(pa.Table.from_pylist(ROWS), folder / "rows.parquet")
    return folder, model, run("export", folder / "m.relflow", "--out", folder / "m.onnx").stdout


@pytest.fixture
def model(saved, monkeypatch):
    monkeypatch.chdir(saved[0])
    return saved[1]


def test_export_reports_the_file_that_it_wrote(model, saved):
    content = Path("m.onnx").read_bytes()
    assert f"({len(content) / 1000:,.0f} kB)" in saved[2]
    assert float(saved[2].split()[-1].rstrip(".")) <= 1e-4
    facts = json.loads(run("export", "m.relflow", "--out", "n.onnx", "--data", "rows.parquet", "--json").stdout)
    assert (facts["records"], facts["identity"]) == (120, hashlib.sha256(Path("n.onnx").read_bytes()).hexdigest())
    shown, original = (json.loads(run("inspect", name, "--json").stdout) for name in ("n.onnx", "m.relflow"))
    assert shown["identity"] == facts["identity"]
    assert all(shown[name] == original[name] for name in ("description", "columns", "schema", "provenance"))
    assert sorted(shown["targets"]) == sorted(original["targets"])


def test_made_up_records_reach_every_field_and_its_edges(model):
    rows = made_up_records(Exported(Scorer.load("m.onnx")), model.training_summary)
    assert len(model.predict(rows, warn=False)) == len(rows)
    assert all(0 < column.null_count < len(rows) for column in rows.columns)
    orders = [each for each in rows["orders"].to_pylist() if each is not None]
    assert {0, 3, 5} <= set(map(len, orders))
    assert {item["sku"] for each in orders for item in each if item} > {"a", "b", "c", None}


@pytest.mark.parametrize("part", ["/orders/price", "/home/tags", "/next"])
def test_file_that_differs_from_the_model_is_not_written(model, monkeypatch, part):
    other = copy.deepcopy(model)
    for weight in other.network.leaves[part].parameters():
        weight.data += 0.3 * weight.data.flatten().cumsum(0).sin().view_as(weight)
    content = other.to_onnx()
    monkeypatch.setattr(rf.Model, "to_onnx", lambda self: content)
    Path("kept.onnx").write_bytes(content + b"earlier")
    with pytest.raises(rf.ModelFileError, match=r"kept\.onnx was not written\. /\w+/.* the model gives"):
        relflow_tools.export(model, "kept.onnx")
    assert Path("kept.onnx").read_bytes() == content + b"earlier"


def ranked(**chances):
    entries = [{"value": label, "probability": chance} for label, chance in chances.items()]
    return {"value": entries[0]["value"], "probability": entries[0]["probability"], "topk": entries}


@pytest.mark.parametrize(
    ("one", "other", "agree"),
    [
        (ranked(a=0.40001, b=0.4), ranked(b=0.40001, a=0.4), True),
        (ranked(a=0.6, b=0.2), ranked(a=0.6, c=0.20001), True),
        (ranked(a=0.4, b=0.3), ranked(b=0.4, a=0.3), False),
        (ranked(a=0.4, b=0.3), ranked(c=0.4, b=0.3), False),
        ({"value": "a", "probability": 0.9}, {"value": "b", "probability": 0.9}, False),
        (1e6, 1e6 + 50, True),
        (1e6, 1e6 + 200, False),
        (0.5, 0.5002, False),
        (0.5, math.nan, False),
    ],
)
def test_ties_and_rounding_pass_the_check_and_nothing_else_does(one, other, agree):
    assert (largest_difference(pa.table({"y": [one]}), pa.table({"y": [other]}), 1e-4)[0] <= 1e-4) == agree


def test_labels_that_always_differ_are_no_tie():
    one, other = (pa.table({"y": [{"value": label, "probability": 0.3}] * 20}) for label in "ab")
    assert largest_difference(one, other, 1e-4)[0] == math.inf


def test_export_refuses_steps_and_bad_destinations(model):
    def tidy(table):
        return table

    stepped = fitted(rf.Model.xs(age=rf.Number, buys=rf.Boolean(mask=True)), ROWS[:8], preprocess=tidy)
    with pytest.raises(rf.SchemaError, match="tidy"):
        relflow_tools.export(stepped, "stepped.onnx")
    assert not Path("stepped.onnx").exists()
    assert "overwrite" in run("export", "m.relflow", "--out", "m.relflow", code=2).stderr
    assert "cannot be written" in run("export", "absent.relflow", "--out", "no/m.onnx", code=2).stderr


@pytest.mark.parametrize(
    "arguments",
    [
        "evaluate m.onnx rows.parquet",
        "report m.onnx rows.parquet --out r.html",
        "export m.onnx --out again.onnx",
        "fit rows.parquet --start-from m.onnx --out more.relflow",
    ],
)
def test_other_commands_ask_for_the_saved_model(model, arguments):
    assert "Give the saved model" in run(*arguments.split(), code=4).stderr


def cells(name, number=float):
    def cell(text):
        return number(text) if text[:1] in "-0123456789" and "." in text else text

    return [cell(text) for row in csv.reader(Path(name).read_text().splitlines()) for text in row if text[:1] != "["]


def test_predict_gives_the_same_output_and_notes_without_torch(model):
    moved = [row | {"age": row["age"] * 1000, "zip": "new"} for row in ROWS] * 10
    pq.write_table(pa.Table.from_pylist(moved), "moved.parquet", row_group_size=500)
    Path("export_steps.py").write_text(
        "import relflow as rf\n@rf.postprocess(columns=['age'])\ndef last(t): return t.append_column('years', t['age'])"
    )
    flags = ["--retain key=id --threshold 0.6 --postprocess export_steps:last", "--ranked next"]
    commands = [f"predict m.onnx moved.parquet --out {n}.csv {each}".split() for n, each in enumerate(flags)]
    given = json.dumps([*commands, ["inspect", "m.onnx"], [*commands[0], "--out", "p.duckdb", "--table", "scores"]])
    done = subprocess.run([sys.executable, "-c", WITHOUT_TORCH, given], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    for n, each in enumerate(flags):
        said = run("predict", "m.relflow", "moved.parquet", "--out", f"saved{n}.csv", *each.split()).stderr
        assert cells(f"{n}.csv") == cells(f"saved{n}.csv", lambda text: pytest.approx(float(text), rel=1e-4, abs=1e-4))
    assert f"Wrote {len(moved):,} rows to p.duckdb, table scores" in done.stdout
    assert "/age: its typical size" in said
    assert "/age: its typical size" in done.stderr
    assert "/zip: 100% of its values are new labels" in done.stderr
    assert said.count("/zip") == 1


@pytest.mark.parametrize("form", [list, pl.DataFrame])
def test_exported_model_warns_of_drift_in_any_form_and_takes_no_rows(model, form):
    exported = Exported(Scorer.load("m.onnx"))
    with pytest.warns(rf.RelflowWarning, match="/zip: 100% of its values are new labels"):
        exported.predict(form([row | {"zip": "new"} for row in ROWS]))
    assert exported.predict(form([])).schema == exported.scorer.output_schema()


def test_summaries_are_those_of_the_saved_model(model):
    table = pa.Table.from_pylist(ROWS)
    assert Exported(Scorer.load("m.onnx")).summarize(table) == model.summarize(table)


def test_summaries_give_no_room_in_a_list_to_skipped_items():
    rows = [{"items": [{"x": n + at, "gone": at == 2} for at in range(3)], "y": n % 2 == 0} for n in range(8)]
    items = rf.Branch(length=2, overflow="tail", mask=rf.Mask(query="gone", skip=True), x=rf.Number)
    model, table = rf.Model.xs(d_model=8, items=items, y=rf.Boolean(mask=True)), pa.Table.from_pylist(rows)
    found = Exported(Scorer.load(fitted(model, table).to_onnx())).summarize(table)
    assert found["/items/x"].values == 2 * len(rows)
    assert found == model.summarize(table)


def test_predict_names_the_row_in_the_whole_file(model):
    rows = [row | {"age": float(row["age"])} for row in ROWS] * 10
    rows[1100] = rows[1100] | {"age": math.inf}
    pq.write_table(pa.Table.from_pylist(rows), "bad.parquet", row_group_size=500)
    assert "/age: row 1,100 has" in run("predict", "m.onnx", "bad.parquet", "--out", "bad.csv", code=3).stderr
    assert not Path("bad.csv").exists()
    pq.write_table(pa.Table.from_pylist(ROWS)[:0], "none.parquet")
    assert "Wrote 0 rows" in run("predict", "m.onnx", "none.parquet", "--out", "none.csv", "--retain", "id").stdout
    assert "'idd'" in run("predict", "m.onnx", "rows.parquet", "--out", "o.csv", "--retain", "idd", code=3).stderr


def test_exported_model_remembers_the_dialect(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lines = [f"{n % 3:03};{n},5;{str(n % 2 > 0).lower()}" for n in range(60)]
    Path("rows.csv").write_text("\n".join(["zip;size;buys", *lines]))
    Path("later.csv").write_text("zip;size\n001;1,500\n002;2,250\n")
    run("fit", "rows.csv", "--target", "buys", "--epochs", 1, "--decimal", ",", "--keep", "size", "--out", "m")
    run("export", "m", "--out", "m.onnx", "--data", "later.csv")
    run("predict", "m.onnx", "later.csv", "--retain", "zip", "--retain", "size", "--out", "o.parquet")
    assert pq.read_table("o.parquet", columns=["zip", "size"]).to_pydict() == {
        "zip": ["001", "002"],
        "size": [1.5, 2.25],
    }
