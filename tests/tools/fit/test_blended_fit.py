"""The default model, as the commands and the estimators fit it."""

import json
import math
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import relflow as rf
import relflow_tools as tools
from relflow_runtime.blend.learning import Student
from relflow_runtime.blend.teaching import Teacher
from relflow_runtime.training import fit as fitting
from relflow_runtime.training import weighing
from tests.runtime.blend.shoppers import TEST, TRAIN, VALIDATE, declared, few_rounds, written
from tests.runtime.records import differing, fitted, snapshot
from tests.tools.cli.test_commands import run

ROWS = [{name: row[name] for name in ("age", "town", "churns")} for row in TRAIN if row["churns"] is not None]
FIT = ("fit", "rows.parquet", "--target", "churns", "--epochs", 1, "--out")


@pytest.fixture(autouse=True)
def inside(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pq.write_table(pa.Table.from_pylist(ROWS), "rows.parquet")
    with few_rounds():
        yield


def test_fit_and_inspect_print_the_blend_its_network_and_the_weights():
    result = run(*FIT, "m")
    own = rf.Model.load("m").members["/churns"]
    assert "Growing trees for /churns" in result.stderr
    for text in (result.stdout, run("inspect", "m").stdout):
        assert ["auc", f"{own['blend']['auc']:.4g}", f"{own['network']['auc']:.4g}"] in map(
            str.split, text.splitlines()
        )
        assert all(f"{share:.0%} {name}" in text for name, share in own["weights"].items())
        assert "judge the model on test rows" in text
    for command in ((*FIT, "again"), ("inspect", "m")):
        assert json.loads(run(*command, "--json").stdout)["members"] == {"/churns": own}
    assert "blend" not in run(*FIT, "alone", "--no-trees").stdout
    assert rf.Model.load("alone").members == {}


def test_start_from_fits_new_members_and_none_with_no_trees():
    run(*FIT, "m")
    run(*FIT, "further", "--start-from", "m")
    run(*FIT, "alone", "--start-from", "m", "--no-trees")
    first, further, alone = (rf.read_header(name).members for name in ("m", "further", "alone"))
    assert further["/churns"]["network"]["loss"] < first["/churns"]["network"]["loss"]
    assert alone == {}


def test_a_leak_that_infer_leaves_out_stays_out_of_the_trees():
    rows = [row | {"closed": row["churns"]} for row in ROWS]
    model = tools.fit(rows, "m", target="churns", max_epochs=1)
    assert model.members
    assert "closed" not in model.input_schema().names
    assert written(model, [row | {"closed": not row["churns"]} for row in rows]) == written(model, rows)


def stop(*_):
    raise KeyboardInterrupt


@pytest.mark.parametrize(("step", "devices"), [("learn", 1), ("relearned", 1), ("learn", 2)])
def test_ctrl_c_in_the_trees_saves_a_model_and_resumes_without_training(step, devices, monkeypatch):
    options = {"schema": declared().schema, "validate": VALIDATE, "max_steps": 3, "devices": devices}
    unbroken = tools.fit(TRAIN, "unbroken", **options)
    with monkeypatch.context() as patch:
        patch.setattr(Student, step, stop)
        with pytest.raises(KeyboardInterrupt):
            tools.fit(TRAIN, "m", **options)
    stopped = rf.Model.load("m")
    assert [own["refitted"] for own in stopped.members.values()] == ([False] if step == "relearned" else [])
    assert len(written(stopped)) == len(TEST)
    monkeypatch.setattr(fitting, "Trainer", None)
    resumed = tools.fit(TRAIN, "m", resume=True, **options)
    assert differing(snapshot(resumed), snapshot(unbroken)) == []
    assert (resumed.history, resumed.training_summary) == (unbroken.history, unbroken.training_summary)
    assert not Path("m.checkpoint").exists()


def test_once_the_trees_are_done_a_checkpoint_trains_further_again(monkeypatch):
    options = {"trees": True, "checkpoint": "folder", "resume": True}
    with monkeypatch.context() as patch:
        patch.setattr(Student, "learn", stop)
        with pytest.raises(KeyboardInterrupt):
            fitted(declared(), TRAIN, VALIDATE, **options)
    assert len(fitted(declared(), TRAIN, VALIDATE, **options).history) == 1
    assert len(fitted(declared(), TRAIN, VALIDATE, **options, max_epochs=2).history) == 2


def test_the_time_limit_stops_the_trees_and_spares_the_refit(monkeypatch):
    """Here the clock jumps past the limit once the rows are read."""
    read, now = Teacher.read, time.time

    def slowly(self, *given):
        table = read(self, *given)
        assert now() < self.clock.end <= now() + 600
        monkeypatch.setattr(time, "time", lambda: now() + 601)
        return table

    monkeypatch.setattr(Teacher, "read", slowly)
    monkeypatch.setattr(weighing, "best_weights", lambda task, scores, *_: np.full(len(scores), 1 / len(scores)))
    model = tools.fit(ROWS, "m", target="churns", max_epochs=1, minutes=10)
    assert model.members["/churns"]["refitted"] is False
    members = model.blend.members.targets["/churns"].members.values()
    assert {getattr(each, "rounds", 1) for each in members} == {1}


@pytest.mark.parametrize(("fields", "share"), [({}, 0.6), ({"label": rf.Category(mask=True)}, 1)])
def test_the_network_leaves_time_only_for_trees_that_will_grow(fields, share, monkeypatch):
    given = []
    monkeypatch.setattr(fitting, "Deadline", lambda began, minutes, batches: given.append(minutes) or stop())
    with pytest.raises(KeyboardInterrupt):
        fitted(
            declared(**fields), [row | {"label": at % 60} for at, row in enumerate(TRAIN)], 0.2, trees=True, minutes=9
        )
    assert math.isclose(*given, 9 * share)


@pytest.mark.parametrize("kind", [tools.RelflowClassifier, tools.RelflowRegressor])
def test_the_estimators_blend_unless_told_not_to(kind):
    rows = np.random.default_rng(0).normal(size=(400, 2))
    y = np.digitize(rows[:, 0], [-0.5, 0.5])
    blend, alone = (kind(d_model=8, max_epochs=1, random_state=0, **more) for more in ({}, {"trees": False}))
    assert blend.fit(rows[:300], y[:300]).score(rows[300:], y[300:]) > 0.85
    assert blend.model_.members
    assert not alone.fit(rows[:300], y[:300]).model_.members
