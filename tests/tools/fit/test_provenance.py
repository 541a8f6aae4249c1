"""What one step knows, the next one knows too."""

import json
import logging

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from fastapi.testclient import TestClient
from typer.testing import CliRunner

import relflow as rf
import relflow_tools as tools
from relflow.cli.main import build
from relflow_data.provenance import remembered_roles

QUICK = {"max_epochs": 1, "enable_progress_bar": False}
SPEC = """
tables: {visits: {file: visits.csv, time: day}}
cutoffs: {from: 2024-02-01, to: LAST, every: 1 month}
records: {group: guest, lists: {visits: {fields: [spent, days_ago]}}}
targets:
  returns: {window: 20 days, value: count(*) > 0}
"""
SOON = "  soon: {window: 10 days, value: count(*) > 0}\n"
SPLITS = "splits: {validate: 2024-06-01, test: 2024-07-01}\n"


def relflow(*arguments):
    return CliRunner().invoke(build(), list(map(str, arguments)))


def nested(folder, more="", last="2024-07-01"):
    random = np.random.default_rng(0)
    days = np.datetime64("2024-01-01") + random.integers(0, 230, 400)
    lines = (f"g{random.integers(40)},{day},{random.integers(5, 90)}\n" for day in days)
    (folder / "visits.csv").write_text("guest,day,spent\n" + "".join(lines))
    (folder / "spec.yaml").write_text(SPEC.replace("LAST", last) + more)
    out = folder / ("records" if "splits" in more else "records.parquet")
    tools.nest(folder / "spec.yaml", out)
    return out


def test_a_folder_of_records_needs_no_flag(tmp_path, monkeypatch):
    records = nested(tmp_path, SPLITS)
    monkeypatch.chdir(tmp_path)
    assert relflow("fit", records, "--epochs", 1).exit_code == 0
    model = rf.Model.load("records.relflow")
    assert [leaf.address for leaf in model.schema.targets] == ["/returns"]
    assert remembered_roles(model).keys == ("guest",)
    assert remembered_roles(model).spec["targets"].keys() == {"returns"}
    counts = {name: pq.read_metadata(records / f"{name}.parquet").num_rows for name in ("train", "validate", "test")}
    assert model.history[0]["train"]["/returns"]["count"] == counts["train"]
    assert model.history[0]["validate"]["/returns"]["count"] == counts["validate"]
    assert tools.evaluate(model, records)["/returns"]["count"] == counts["test"]
    again = relflow("fit", records)
    assert (again.exit_code, "--out" in again.stderr) == (2, True)


def test_a_second_target_is_no_input(tmp_path, caplog):
    records = nested(tmp_path, SOON)
    with pytest.raises(rf.SchemaError, match=r"returns.*soon"):
        tools.fit(records, tmp_path / "m.relflow")
    assert "soon" not in tools.fit(records, tmp_path / "m.relflow", target="returns", **QUICK).schema.columns
    for field in rf.Boolean, rf.Boolean(mask=0.1), rf.Branch(query=(), soon=rf.Boolean):
        with pytest.raises(rf.SchemaError, match="/soon is an input, but the records say that it is a target"):
            tools.fit(records, tmp_path / "m.relflow", schema=rf.Schema(soon=field, returns=rf.Boolean(mask=True)))


@pytest.mark.parametrize(
    ("last", "how"),
    # The window from August runs past the data's end, so the latest answers are July's.
    [("2024-07-01", "from 2024-07-01"), ("2024-03-01", "values of 'guest'"), ("2024-08-01", "from 2024-07-01")],
)
def test_records_are_held_out_by_time_or_else_by_entity(tmp_path, caplog, last, how):
    with caplog.at_level(logging.INFO, "relflow"):
        tools.fit(nested(tmp_path, last=last), tmp_path / "m.relflow", **QUICK)
    assert how in caplog.text


@pytest.mark.parametrize("roles", [True, False])
def test_validation_rows_that_are_training_rows_are_refused(tmp_path, roles):
    table = pq.read_table(nested(tmp_path))
    table = table if roles else table.replace_schema_metadata()
    pq.write_table(table[-30:], tmp_path / "stale.parquet")
    for stale in tmp_path / "stale.parquet", table[-30:]:
        with pytest.raises(rf.DataError, match="30 of the 30 validation rows are also training rows"):
            tools.fit(table, tmp_path / "m.relflow", target="returns", validate=stale, **QUICK)


def test_rows_that_are_equal_by_chance_are_no_overlap(tmp_path):
    random = np.random.default_rng(0)
    table = pa.table({"x": random.integers(0, 4, 300), "y": random.random(300) < 0.5})
    pq.write_table(table[200:], tmp_path / "rest.parquet")
    model = tools.fit(table[:200], tmp_path / "m.relflow", target="y", validate=tmp_path / "rest.parquet", **QUICK)
    assert model.history[0]["validate"]["/y"]["count"] == 100


def test_a_validation_file_may_have_half_floats(tmp_path):
    table = pa.table({"x": np.linspace(0, 1, 60, dtype=np.float16), "y": np.arange(60) % 2 == 0})
    pq.write_table(table[40:], tmp_path / "rest.parquet")
    schema = rf.Schema(x=rf.Number, y=rf.Boolean(mask=True))
    model = tools.fit(table[:40], tmp_path / "m.relflow", schema=schema, validate=tmp_path / "rest.parquet", **QUICK)
    assert model.history[0]["validate"]["/y"]["count"] == 20


def test_a_dropped_column_of_mixed_objects_does_not_stop_validation_on_a_file(tmp_path):
    frame = pd.DataFrame({"x": np.linspace(0, 1, 60), "k": [1, "a", 2.5] * 20, "y": np.arange(60) % 2 == 0})
    frame[40:].drop(columns="k").to_parquet(rest := tmp_path / "rest.parquet")
    model = tools.fit(frame[:40], tmp_path / "m.relflow", target="y", drop=["k"], validate=rest, **QUICK)
    assert model.history[0]["validate"]["/y"]["count"] == 20


@pytest.fixture(scope="module")
def incomes(tmp_path_factory):
    """A file that marks missing incomes with -999 and has decimal commas, its clean rows, and its model."""
    folder, random = tmp_path_factory.mktemp("incomes"), np.random.default_rng(0)
    rows = [{"income": None if n % 7 == 0 else round(1 + 8 * random.random(), 3), "y": n % 2 == 0} for n in range(200)]
    lines = (f"{-999 if row['income'] is None else format(row['income'], '.3f')};{row['y']}\n" for row in rows)
    (folder / "incomes.csv").write_text("income;y\n" + "".join(lines).replace(".", ","))
    dialect = tools.Dialect(decimal=",", null=("-999",))
    tools.fit(folder / "incomes.csv", folder / "m.relflow", target="y", dialect=dialect, **QUICK)
    return folder / "incomes.csv", rows, folder / "m.relflow"


def test_a_model_remembers_how_its_file_was_read(incomes, tmp_path):
    file, rows, model = incomes
    assert relflow("predict", model, file, "--out", tmp_path / "p.parquet").exit_code == 0
    assert pq.read_table(tmp_path / "p.parquet").to_pylist() == rf.Model.load(model).predict(rows).to_pylist()
    assert json.loads(relflow("inspect", model, "--json").stdout)["provenance"]["dialect"]["null"] == ["-999"]


def test_a_command_names_a_field_in_another_unit(incomes, tmp_path):
    _, rows, model = incomes
    (tmp_path / "cents.csv").write_text(
        "income\n" + "".join(f"{100 * row['income']:.0f}\n" for row in rows if row["income"])
    )
    result = relflow("predict", model, tmp_path / "cents.csv", "--out", tmp_path / "p.csv")
    assert (result.exit_code, "/income: its typical size" in result.stderr) == (0, True)


def test_the_server_counts_records_that_are_unlike_training(incomes):
    _, rows, model = incomes
    with TestClient(tools.create_app(model)) as client:
        client.post("/predict", json=[{"income": row["income"]} for row in rows]).raise_for_status()
        assert "relflow_unlike_training_total{" not in client.get("/metrics").text
        for _ in range(25):
            client.post("/predict", json=[{"income": None}]).raise_for_status()
        assert 'relflow_unlike_training_total{field="/income"} 25.0' in client.get("/metrics").text


def test_an_earlier_checkpoint_is_kept_aside(incomes, tmp_path, caplog):
    folder = tmp_path / "m.relflow.checkpoint"
    folder.mkdir()
    (folder / "last.ckpt").write_bytes(b"hours of work")
    with pytest.raises(rf.SchemaError):
        tools.fit(incomes[1], tmp_path / "m.relflow", target="y", patience=-1)
    assert (folder / "last.ckpt").read_bytes() == b"hours of work"
    tools.fit(incomes[1], tmp_path / "m.relflow", target="y", **QUICK)
    assert [(each.name, each.read_bytes()) for each in folder.iterdir()] == [("earlier-1.ckpt", b"hours of work")]
    assert "--resume" in caplog.text


def test_a_column_that_training_never_had_a_value_in_takes_any_type(tmp_path):
    table = pa.table({"note": [float("nan")] * 40, "fee": pa.nulls(40, pa.string()), "y": [True, False] * 20})
    model = rf.Model.xs(note=rf.Category, fee=rf.Number, y=rf.Boolean(mask=True)).fit(table, **QUICK)
    (tmp_path / "later.csv").write_text("note,fee\nlate,1.5\nearly,2\n")
    assert tools.predict(model, tmp_path / "later.csv", tmp_path / "p.csv") == 2
