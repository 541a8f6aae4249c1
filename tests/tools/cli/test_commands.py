"""fit, evaluate, predict and inspect, as a user types them."""

import csv
import json
import os
import signal
import sys

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
from lightning import Callback
from typer.testing import CliRunner

import relflow as rf
import relflow_tools
from relflow.cli.main import build
from tests.core.masking.models import close
from tests.runtime.records import DEVICES, differing, snapshot

ROWS = [
    {"id": f"{n:04}", "zip": ["007", "12", "=A1"][n % 3], "visits": n * 7 % 11, "buys": (n * 7 % 11 + n % 7) > 8}
    for n in range(300)
]


def run(*arguments, code=0):
    result = CliRunner().invoke(build(), [str(each) for each in arguments], catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    pyarrow.csv.write_csv(pa.Table.from_pylist(ROWS), folder / "rows.csv")
    (folder / "broken.relflow").write_text("no model")
    arguments = ("--target", "buys", "--out", folder / "m.relflow", "--epochs", 3, "--validate", folder / "rows.csv")
    (folder / "fit.json").write_text(run("fit", folder / "rows.csv", *arguments, "--json").stdout)
    return folder


@pytest.fixture
def model(files, monkeypatch):
    monkeypatch.chdir(files)
    return rf.Model.load("m.relflow")


def test_fit_infers_a_schema_and_reports_its_best_epoch(files, model):
    result = json.loads((files / "fit.json").read_text())
    assert result["columns"] == {"zip": "string", "visits": "int64"}
    assert result["members"] == model.members != {}
    model.blend.members = None  # An epoch's metrics are the network's.
    assert result["best_epoch"]["validate"]["/buys"] == close(model.evaluate(ROWS)["/buys"])
    assert not (files / "m.relflow.checkpoint").exists()


def test_evaluate_and_inspect_print_what_the_model_says(model):
    assert json.loads(run("evaluate", "m.relflow", "rows.csv", "--json").stdout) == model.evaluate(ROWS)
    assert f"{model.evaluate(ROWS)['/buys']['auc']:.4g}" in run("evaluate", "m.relflow", "rows.csv").stdout
    assert json.loads(run("inspect", "m.relflow", "--json").stdout)["history"] == model.history
    assert str(model) in run("inspect", "m.relflow").stdout


def test_predict_writes_the_models_table_in_each_format(model, tmp_path):
    expected = model.predict(ROWS, retain={"id": "id", "zip": "zip", "actual": "buys"})
    for name in ("p.parquet", "p.jsonl", "p.csv"):
        retain = ("--retain", "id", "--retain", "zip", "--retain", "actual=buys")
        run("predict", "m.relflow", "rows.csv", "--out", tmp_path / name, *retain)
    assert pq.read_table(tmp_path / "p.parquet").equals(expected)
    assert list(map(json.loads, (tmp_path / "p.jsonl").read_text().splitlines())) == expected.to_pylist()
    flat = list(csv.DictReader((tmp_path / "p.csv").read_text().splitlines()))
    assert [float(row["buys.probability"]) for row in flat] == close(expected.flatten()["buys.probability"].to_pylist())
    assert [(row["id"], row["zip"]) for row in flat[:3]] == [("0000", "007"), ("0001", "12"), ("0002", "'=A1")]
    assert list(flat[0]) == ["id", "zip", "actual", "buys.probability"]


def test_the_model_decides_the_types_of_a_file(model, tmp_path):
    (tmp_path / "new.csv").write_text("zip;visits\n12;3,5\n12;\n")
    run("predict", "m.relflow", tmp_path / "new.csv", "--out", tmp_path / "p.parquet")
    expected = model.predict([{"zip": "12", "visits": 3.5}, {"zip": "12", "visits": None}])
    assert pq.read_table(tmp_path / "p.parquet").equals(expected)


def test_a_preprocess_step_is_named_by_module_and_is_then_required(files, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    (tmp_path / "my_steps.py").write_text(
        "def renamed(table, strata):\n    return table.rename_columns({'visits': 'calls'})\n"
    )
    step, data = ("--preprocess", "my_steps:renamed"), files / "rows.csv"
    run("fit", data, "--target", "buys", "--out", "m", "--epochs", 1, "--seed", 3, "--holdout-by", "id", *step)
    assert "/calls" in rf.Model.load("m").schema.requests
    assert rf.Model.load("m").schema.seed == 3
    run("predict", "m", data, "--out", "p.csv", *step)
    assert "['renamed']" in run("predict", "m", data, "--out", "p.csv", code=2).stderr


def test_a_schema_from_infer_trains_the_same_model(model, tmp_path):
    run("infer", "rows.csv", "--target", "buys", "--out", tmp_path / "schema.yaml")
    arguments = ("--out", tmp_path / "m", "--epochs", 3, "--validate", "rows.csv")
    run("fit", "rows.csv", "--schema", tmp_path / "schema.yaml", *arguments)
    assert rf.Model.load(tmp_path / "m").predict(ROWS).equals(model.predict(ROWS))


@pytest.mark.parametrize("accelerator", ["auto", *DEVICES])
def test_every_accelerator_gives_the_same_metrics(model, accelerator):
    scores = json.loads(run("evaluate", "m.relflow", "rows.csv", "--accelerator", accelerator, "--json").stdout)
    assert scores["/buys"] == pytest.approx(relflow_tools.evaluate(model, "rows.csv")["/buys"], abs=1e-4)


@pytest.mark.parametrize("step", [1, 3])
def test_ctrl_c_keeps_a_checkpoint_that_resumes_exactly(model, tmp_path, step, ctrl_c, caplog):
    class Typist(Callback):
        def on_train_batch_start(self, trainer, *_):
            if trainer.global_step == step - 1:
                os.kill(os.getpid(), signal.SIGINT)

    handler = signal.getsignal(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        relflow_tools.fit("rows.csv", tmp_path / "m", target="buys", validate="rows.csv", callbacks=[Typist()])
    assert signal.getsignal(signal.SIGINT) is handler
    run("predict", tmp_path / "m", "rows.csv", "--out", tmp_path / "p.csv")
    assert "with --resume" in caplog.text
    arguments = ("--target", "buys", "--out", tmp_path / "m", "--epochs", 3, "--validate", "rows.csv")
    run("fit", "rows.csv", *arguments, "--resume")
    assert differing(snapshot(rf.Model.load(tmp_path / "m")), snapshot(model)) == []


@pytest.mark.parametrize(
    ("line", "code", "message"),
    [
        ("fit rows.csv --out x", 2, "either --target"),
        ("fit rows.csv --target buys --out rows.csv", 2, "would overwrite"),
        ("fit rows.csv --target buys --out nowhere/x", 2, "cannot be written"),
        ("fit rows.csv --target buys --out x --preprocess nothing:here", 2, "cannot be loaded"),
        ("predict m.relflow rows.csv --out x.csv --postprocess nothing:here", 2, "--postprocess nothing:here cannot"),
        ("fit rows.csv --target buys --out x --holdout-by who", 3, "no column 'who'"),
        ("fit rows.csv --target buys --out x --minutes 0", 2, "--minutes 0.0 is not"),
        ("fit rows.csv --target buys --out x --learning-rate -1", 2, "--learning-rate -1.0 is not"),
        ("fit rows.csv --target buys --out x --dropout 1", 2, "--dropout 1.0 is not"),
        (
            "fit rows.csv --target buys --out x --monitor zip/auc",
            2,
            "--monitor 'zip/auc' cannot be used: /zip is not a",
        ),
        ("fit rows.csv --target buys --out x --monitor auk", 2, "Choose one of: accuracy, auc"),
        ("fit rows.csv --start-from m.relflow --out x --drop zip", 2, "takes its schema from that model"),
        ("fit rows.csv --start-from m.relflow --out x --target zip", 2, "predicts /buys, and not 'zip'"),
        ("fit rows.csv --start-from broken.relflow --out x", 4, "damaged"),
        ("fit rows.csv --target buys --out x --resume", 4, "no checkpoint"),
        ("fit rows.csv --target buys --out x --accelerator mps", 2, "Pass --accelerator cpu"),
        ("fit rows.csv --target buys --out x --accelerator cdua", 2, "closest name is 'cuda'"),
        ("evaluate m.relflow rows.csv --accelerator mps", 2, "Pass --accelerator cpu"),
        ("predict m.relflow rows.csv --out x.csv --accelerator mps", 2, "Pass --accelerator cpu"),
        ("serve m.relflow --port 0 --accelerator mps", 2, "Pass --accelerator cpu"),
        ("evaluate m.relflow absent.csv", 3, "absent.csv"),
        ("evaluate broken.relflow rows.csv", 4, "damaged"),
        ("predict m.relflow rows.csv --out x.xlsx", 2, "which format"),
        ("predict m.relflow rows.csv --out rows.csv", 2, "would overwrite"),
        ("predict m.relflow rows.csv --out x.csv --retain who", 3, "no such column"),
    ],
)
def test_a_mistake_gives_a_message_an_exit_code_and_no_file(files, model, line, code, message):
    before = sorted(files.iterdir())
    assert message in run(*line.split(), code=code).stderr
    assert sorted(files.iterdir()) == before
