"""Scoring in threads, in a process of its own, and by a client that has only onnxruntime."""

import json
import os
import pickle
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pyarrow as pa
import pytest

import relflow as rf
from relflow_scoring import Scorer
from tests.scoring.agreement import close, taught


def shopper(number):
    lines = [{"sku": f"sku{number * at % 11}", "price": number + at or None} for at in range(number % 5)]
    return {"town": "ab"[number % 2], "orders": [{"day": day, "lines": lines[day:]} for day in range(number % 4)]}


ROWS = [shopper(number) for number in range(40)]


@pytest.fixture(scope="module")
def model():
    lines = rf.Branch(length=3, overflow="tail", sku=rf.Category(vocabulary="sku"), price=rf.Number)
    return taught(
        [row | {"next": "sku0"} for row in ROWS[:8]],
        town=rf.Category,
        orders=rf.Branch(length=2, overflow="head", day=rf.Number, lines=lines),
        next=rf.Category(mask=True, vocabulary="sku"),
    )


def printed(program, model, folder):
    (folder / "model.onnx").write_bytes(model.to_onnx())
    environment = {name: value for name, value in os.environ.items() if not name.startswith("ORT_")}
    command = [sys.executable, "-c", program, json.dumps(ROWS)]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_threads_that_share_a_scorer_get_their_own_answers(model):
    file, interval = model.to_onnx(), sys.getswitchinterval()
    alone, shared = Scorer.load(file), Scorer.load(file)

    def answers(scorer, at):
        return scorer.predict_one(ROWS[at]), scorer.predict(pa.Table.from_pylist(ROWS[at:])).to_pylist()

    expected = [answers(alone, at) for at in range(len(ROWS))]
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(8) as pool:
            assert list(pool.map(answers, [shared] * 120, [*range(len(ROWS))] * 3)) == expected * 3
    finally:
        sys.setswitchinterval(interval)


def test_a_pickled_scorer_predicts_in_a_process_that_lacks_its_file(model, tmp_path):
    path = tmp_path / "gone.onnx"
    path.write_bytes(model.to_onnx())
    scorer = Scorer.load(path)
    path.unlink()
    expected = scorer.predict(pa.Table.from_pylist(ROWS)).to_pylist()
    (tmp_path / "sent").write_bytes(pickle.dumps(scorer.predict))
    program = "import json, pickle, sys; print(json.dumps(pickle.load(open('sent', 'rb'))(json.loads(sys.argv[1]))))"
    assert close(printed(program, model, tmp_path), expected)


SCORE = """
import json, os, sys

def check(event, arguments):
    if event == "import" and arguments[0].startswith("onnxruntime"):
        assert os.environ.get("ORT_DISABLE_TELEMETRY") == "1"

sys.addaudithook(check)
from relflow_scoring import Scorer

scorer, rows = Scorer.load("model.onnx"), json.loads(sys.argv[1])
print(json.dumps([scorer.predict(rows), scorer.predict_one(rows[0]), list(sys.modules)]))
"""


def test_scoring_records_imports_no_heavy_library_and_has_telemetry_off(model, tmp_path):
    predicted, first, loaded = printed(SCORE, model, tmp_path)
    assert close(predicted, model.predict(ROWS, warn=False).to_pylist())
    assert close(first, predicted[0])
    assert "onnxruntime" in loaded
    assert not {"torch", "relflow", "pyarrow", "pandas", "onnx"} & set(loaded)


def test_the_manuals_client_needs_onnxruntime_alone(model, tmp_path):
    page = (Path(__file__).parents[2] / "docs" / "onnx.md").read_text()
    (client,) = (block for block in re.findall(r"```python\n(.*?)```", page, re.DOTALL) if "def run(" in block)
    program = f"""{client.partition("manifest, outputs =")[0]}
import sys
manifest, outputs = run("model.onnx", json.loads(sys.argv[1]))
members = {{(f["name"], m["name"]): m for f in manifest["root"]["fields"] for m in f.get("members", ())}}
assert not [name for name in sys.modules if name.startswith("relflow")]
print(json.dumps([outputs[members[name, "probability"]["output"]].tolist() for name in ("answer", "next")]))
"""
    expected = model.predict(ROWS, warn=False).to_pylist()
    chances = [[row[name]["probability"] for row in expected] for name in ("answer", "next")]
    assert close(printed(program, model, tmp_path), chances)
