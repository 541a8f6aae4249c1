"""Without torch and the runtime, the tools nest and run an exported model. All else says what to install."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import relflow as rf
from relflow_tools import explain
from relflow_tools.live import RecordBuilder
from tests.core.masking.models import close

STORED = Path(__file__).parents[1] / "stored" / "live-1"
ASKED = json.loads((STORED / "customers.json").read_text())[0]
MISSING = ("torch", "tensordict", "lightning", "relflow_runtime", "relflow_types_builtin")
WORKING = {"nest", "predict", "inspect", "explain", "monitor"}
FILES = {
    "asked.json": json.dumps(ASKED),
    "rows.csv": "id,x\n1,5\n2,7\n",
    "spec.yaml": "tables: {t: {file: rows.csv, key: id}}\nrecords: {fields: [x]}",
    "schema.yaml": "fields: {age: {type: number}}",
    "steps.py": "import relflow as rf\n@rf.postprocess(columns=['age'])\ndef flagged(t): return t.select(['age', 'y'])",
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("without")
    for name, text in FILES.items():
        (folder / name).write_text(text)
    model = rf.Model.load(shutil.copy(STORED / "customers.relflow", folder / "m.relflow"))
    (folder / "m.onnx").write_bytes(model.to_onnx())
    pq.write_table(RecordBuilder(model.provenance).records(ASKED["tables"], ASKED["at"]), folder / "records.parquet")
    many = pa.concat_tables([pq.read_table(folder / "records.parquet")] * 20)
    many = many.drop_columns("age").append_column("age", pa.array(range(20, 20 + len(many))))
    pq.write_table(many, folder / "many.parquet")
    return folder


@pytest.fixture(scope="module")
def found(folder):
    # These come first on the path, so they also hide the modules from the process that builds live records.
    (hidden := folder / "hidden").mkdir()
    for name in MISSING:
        (hidden / f"{name}.py").write_text(f"raise ModuleNotFoundError('hidden', name={name!r})")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(hidden), *filter(None, sys.path)])}
    command = [sys.executable, "-P", Path(__file__).with_name("without_runtime.py")]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_nest_and_inspect_work(folder, found):
    assert {name for name, (code, _) in found["commands"].items() if not code} == WORKING, found["commands"]
    assert pq.read_table(folder / "nested.parquet")["x"].to_pylist() == [5, 7]
    assert "It is an exported model" in found["commands"]["inspect"][1]


def test_an_exported_model_predicts_scores_and_serves_as_the_saved_one_did(folder, found):
    written = list(map(json.loads, (folder / "scores.jsonl").read_text().splitlines()))
    assert [list(row) for row in written] == [["age", "y"]]
    assert all(len(row["y"].pop("reasons")) == 2 for row in written)
    for rows in (written, found["scored"], found["served"]):
        assert [{"y": row["y"]} for row in rows] == close(ASKED["answers"])
    assert found["frame"] == close([row["y"]["probability"] for row in ASKED["answers"]])


def test_an_exported_model_is_explained_as_the_saved_one_is(folder, found):
    expected = {each.address: each.effect for each in explain(folder / "m.relflow", folder / "many.parquet", 0).fields}
    given = json.loads(found["explained"])
    assert {each["address"]: each["effect"] for each in given["fields"]} == pytest.approx(expected, abs=1e-4)


def test_everything_else_says_what_to_install(found):
    said = {f"relflow {name}": output for name, (_, output) in found["commands"].items() if name not in WORKING}
    assert {name: text for name, text in (said | found["refusals"]).items() if "relflow-tools[fit]" not in text} == {}


def test_a_misspelt_file_is_not_blamed_on_the_install(found):
    assert "n.onnx is not a file" in found["misspelt"]
