"""The settings of `relflow fit`, and going on from a model or a checkpoint."""

import json
import shutil
import signal
from pathlib import Path

import pyarrow as pa
import pyarrow.csv
import pytest

import relflow as rf
import relflow_tools as tools
from tests.runtime.records import differing, snapshot
from tests.runtime.training.test_resume import at
from tests.tools.cli.test_commands import run

STORED = sorted((Path(__file__).parents[2] / "stored").glob("format-*"))


def month(name, zips):
    rows = [{"zip": zips[n % len(zips)], "visits": n * 7 % 11, "buys": n * 7 % 11 + n % 7 > 8} for n in range(60)]
    pyarrow.csv.write_csv(pa.Table.from_pylist(rows), name)
    return name


@pytest.fixture(autouse=True)
def inside(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def first(*flags):
    return run("fit", month("may.csv", ["A1", "12"]), "--target", "buys", "--out", "may.relflow", *flags)


def test_the_flags_are_the_arguments_of_fit_and_it_starts_with_plain_lines(caplog):
    first("--epochs", 2, "--learning-rate", 0.02, "--weight-decay", 0.5, "--dropout", 0.3, "--monitor", "brier")
    model = rf.Model.load("may.relflow")
    assert f"Learning to predict /buys from {len(model.schema.leaves) - 1} fields." in caplog.text
    assert "until /buys/brier stops improving" in caplog.text
    assert not any(word in caplog.text for word in ("batch_size", " 0 labels", "parameters"))
    settings = {"learning_rate": 0.02, "weight_decay": 0.5, "dropout": 0.3, "monitor": "brier"}
    expected = rf.Model(model.schema).fit(tools.read_table("may.csv"), max_epochs=2, **settings)
    assert differing(snapshot(model), snapshot(expected)) == []


def test_a_fit_whose_minutes_are_gone_still_saves_a_model():
    first("--minutes", 0.001)
    assert len(rf.Model.load("may.relflow").history) == 1


def test_start_from_keeps_the_labels_and_their_type_and_admits_new_ones():
    first("--epochs", 2)
    before, flags = Path("may.relflow").read_bytes(), ("--out", "june.relflow", "--epochs", 1, "--json")
    result = json.loads(run("fit", month("june.csv", ["12", "34"]), "--start-from", "may.relflow", *flags).stdout)
    model = rf.Model.load("june.relflow")
    assert sorted(rf.Category.vocabulary(model, "/zip")) == ["12", "34", "A1"]
    assert (len(model.history), result["epochs"], result["best_epoch"]["epoch"]) == (3, 1, 0)
    assert Path("may.relflow").read_bytes() == before


@pytest.mark.parametrize("folder", STORED, ids=lambda folder: folder.name)
def test_a_model_of_any_format_is_trained_further_as_it_was_built(folder):
    old, rows = rf.Model.load(folder / "model.relflow"), json.loads((folder / "rows.json").read_text())
    tools.fit(rows, "new.relflow", start_from=folder / "model.relflow", validate=None, max_epochs=1)
    new = rf.Model.load("new.relflow")
    assert (new.schema.to_json(), len(new.history)) == (old.schema.to_json(), len(old.history) + 1)


@pytest.mark.parametrize("folder", STORED, ids=lambda folder: folder.name)
@pytest.mark.parametrize("declared", [True, False], ids=["declared", "inferred"])
def test_a_checkpoint_of_any_format_resumes_with_a_new_declaration(folder, declared):
    Path("m.checkpoint").mkdir()
    old = rf.Model.load_from_checkpoint(shutil.copy(folder / "last.ckpt", "m.checkpoint"))
    rows = json.loads((folder / "rows.json").read_text())
    fresh = rf.Schema(**old.schema.model_dump(exclude={"edition"}))
    given = {"schema": fresh} if declared else {"target": old.schema.targets[0].address}
    tools.fit(rows, "m", validate=None, resume=True, max_epochs=3, **given)
    old.fit(rows, None, resume=folder / "last.ckpt", max_epochs=3)
    assert differing(snapshot(rf.Model.load("m")), snapshot(old)) == []


def interrupt(callback):
    with pytest.raises(KeyboardInterrupt):
        tools.fit("may.csv", "may.relflow", target="buys", callbacks=[callback])


def test_ctrl_c_saves_beside_a_model_that_is_there(ctrl_c):
    first("--epochs", 1)
    before = Path("may.relflow").read_bytes()
    interrupt(at("on_train_batch_start", 2, lambda: signal.raise_signal(signal.SIGINT)))
    assert Path("may.relflow").read_bytes() == before
    run("predict", "may.interrupted.relflow", "may.csv", "--out", "p.csv")


def test_ctrl_c_before_the_first_step_saves_no_model_although_an_old_checkpoint_is_there(ctrl_c):
    month("may.csv", ["a", "b"])
    Path("may.relflow.checkpoint").mkdir()
    shutil.copy(STORED[0] / "last.ckpt", "may.relflow.checkpoint")
    interrupt(at("on_fit_start", 1, lambda: signal.raise_signal(signal.SIGINT)))
    assert not Path("may.relflow").exists()


def test_the_command_tells_of_rare_labels_once_with_the_saved_counts(caplog):
    zips = [*"ab" * 27, *"cdefgh"]
    run("fit", month("may.csv", zips), "--target", "buys", "--out", "m", "--epochs", 3)
    counts = rf.Category.counts(rf.Model.load("m"), "/zip")
    rare, least = sum(count < 10 for count in counts.values()), min(counts.values())
    assert [each for each in caplog.messages if "observations" in each] == [
        f"/zip: {rare} of {len(counts)} labels have fewer than 10 training observations (the lowest count is {least})."
    ]
