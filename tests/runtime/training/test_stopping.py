"""When a fit validates, what it compares, and when it ends."""

import itertools
import re
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from lightning import Callback

import relflow as rf
from relflow_runtime import model as model_module
from relflow_runtime.batching import kept_batches
from relflow_runtime.batching.encoder import Encoder
from relflow_runtime.inference import evaluation
from relflow_runtime.training import datamodule, deadline, early_stopping, module
from relflow_runtime.training.early_stopping import Monitor
from relflow_runtime.training.slow_start import has_learned
from tests.runtime.records import customers, differing, fitted, snapshot, tiny
from tests.runtime.training.test_resume import PowerCutError, at

TRAIN, VALIDATE = customers(96), customers(8, 1)


def small(**declared):
    return rf.Model.xs(**{"d_model": 8, "batch_size": 4, "age": rf.Number, "churns": rf.Boolean(mask=True), **declared})


class Validations(Callback):
    def __init__(self):
        self.steps = []

    def on_validation_end(self, trainer, pl_module):
        self.steps.append(trainer.global_step)


@pytest.fixture
def often(monkeypatch):
    """The 24 steps of an epoch then have a validation after every sixth."""
    monkeypatch.setattr(datamodule, "_FEWEST_STEPS", 6)
    monkeypatch.setattr(datamodule, "_ROWS_BETWEEN", 2)


@pytest.fixture
def losses(monkeypatch):
    """Makes the validations give these losses, and the last of them from then on."""

    def script(*values):
        given = itertools.chain(values, itertools.repeat(values[-1]))
        monkeypatch.setattr(Monitor, "__call__", lambda *_: next(given))
        for name, steps in {"_PATIENCE_STEPS": 18, "_SLOW_START_STEPS": 48}.items():
            monkeypatch.setattr(early_stopping, name, steps)
        monkeypatch.setattr(early_stopping, "_FEWEST_WAITS", 1.5)
        return {"monitor": "loss", "max_epochs": 9}

    return script


def test_a_long_epoch_is_validated_by_steps_and_the_rule_is_printed(often, caplog):
    seen = Validations()
    model = fitted(small(), TRAIN, VALIDATE, callbacks=seen)
    assert (seen.steps, len(model.history)) == ([6, 12, 18, 24], 1)
    assert "Validating every 6 steps, until the loss stops improving" in caplog.text


@pytest.mark.parametrize("given", [{"patience": 3}, {"check_val_every_n_epoch": 1}])
def test_whoever_says_when_to_validate_is_obeyed(often, given):
    seen = Validations()
    fitted(small(), TRAIN, VALIDATE, callbacks=seen, **given)
    assert seen.steps == [24]


@pytest.mark.parametrize("streamed", [False, True], ids=["memory", "stream"])
def test_large_validation_data_is_judged_by_an_even_spread(often, monkeypatch, tmp_path, streamed):
    monkeypatch.setattr(datamodule, "_MOST_VALIDATED", 10)
    rows = [{"age": float(n % 3), "churns": n >= 200} for n in range(400)]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "v.parquet", row_group_size=50)
    model = fitted(small(), TRAIN, tmp_path / "v.parquet", buffer_mb=0.001 if streamed else 1)
    scores = model.history[0]["validate"]["/churns"]
    assert (scores["count"], scores["base_rate"]) == (10, 0.5)


@pytest.mark.parametrize(
    ("values", "learned", "last"),
    [
        ((1.0, 0.5), True, 30),
        ((1.0,), True, 30),
        ((1.0,), False, 54),
        ((1.0, 0.5, 0.6, 0.55), True, 30),
        ((1.0, 0.9992, 0.9984, 0.9976), True, 42),
        ((0.0, -0.5, -0.495, -0.499), True, 30),
        (tuple(np.linspace(2, 1, 20)), True, 150),
    ],
    ids=[
        "after learning",
        "learned at once",
        "a slow start",
        "jumps",
        "small gains",
        "below zero",
        "a long fit",
    ],
)
def test_a_fit_stops_once_so_many_steps_bring_no_improvement(often, losses, monkeypatch, values, learned, last):
    monkeypatch.setattr(early_stopping, "has_learned", lambda *_: learned)
    seen = Validations()
    fitted(small(), TRAIN, VALIDATE, callbacks=seen, **losses(*values))
    assert seen.steps[-1] == last


@pytest.mark.parametrize("informative", [True, False])
def test_a_model_has_learned_only_if_its_predictions_follow_the_answers(informative):
    ages, noise = np.random.default_rng(0).normal(size=(2, 800))
    rows = pa.table({"age": ages, "churns": (ages if informative else noise) > 0})
    model = fitted(small(batch_size=32), rows[:400], max_epochs=3)
    assert has_learned(model, rf.ArrowDataModule(model, validate=rows[400:]).val_dataloader()) == informative


def test_validation_is_encoded_once_and_scores_as_fresh_batches_do(often, monkeypatch):
    strata, encode = [], Encoder._encode
    monkeypatch.setattr(Encoder, "_encode", lambda *given: strata.append(given[2]) or encode(*given))
    models = [fitted(tiny(), TRAIN, VALIDATE, max_epochs=2)]
    once = strata.count("validate")
    monkeypatch.setattr(kept_batches, "MAX_CACHED_BYTES", 0)
    models.append(fitted(tiny(), TRAIN, VALIDATE, max_epochs=2))
    assert strata.count("validate") > 2 * once
    assert models[0].history == models[1].history


def test_a_validation_that_could_name_few_answers_is_not_the_best(often):
    rows = [{"age": 0.0, "next": f"n{n // 8}"} for n in range(96)]
    model = fitted(small(churns=rf.Boolean(active=False), next=rf.Category(mask=True)), rows, rows[::8], shuffle=False)
    assert len(rf.Category.vocabulary(model, "/next")) == 12
    assert model.history[0]["validate"]["/next"]["coverage"] == 1


@pytest.mark.parametrize("streamed", [False, True], ids=["memory", "stream"])
@pytest.mark.parametrize(("hook", "call"), [("on_train_batch_start", 15), ("on_validation_batch_start", 4)])
def test_a_fit_that_validates_by_steps_resumes_exactly_inside_an_epoch(often, tmp_path, streamed, hook, call):
    pq.write_table(pa.Table.from_pylist(TRAIN), tmp_path / "t.parquet", row_group_size=8)
    options = {"dropout": 0.3, "monitor": "brier", "max_epochs": 2, "buffer_mb": 0.0005 if streamed else 1}

    def run(**more):
        return fitted(small(), tmp_path / "t.parquet", VALIDATE, **options, **more)

    with pytest.raises(PowerCutError):
        run(checkpoint=tmp_path, checkpoint_steps=1, callbacks=at(hook, call))
    resumed, whole = run(resume=tmp_path), run()
    assert resumed.history == whole.history
    assert differing(snapshot(resumed), snapshot(whole)) == []


def test_two_ranks_validate_at_the_steps_of_one_device_with_twice_the_batch(often, caplog):
    two, one = fitted(small(batch_size=2), TRAIN, VALIDATE, devices=2), fitted(small(), TRAIN, VALIDATE)
    assert caplog.text.count("Validating every 6 steps") == 2
    assert two.history[0]["validate_loss"] == pytest.approx(one.history[0]["validate_loss"], rel=1e-3)


def test_the_progress_line_has_a_loss_before_any_validation(capsys):
    fitted(small(), TRAIN, max_steps=2, enable_progress_bar=True)
    assert re.search(r"train 0\.\d{4}", capsys.readouterr().err)


# The metric to stop on.


def test_the_state_with_the_best_monitored_metric_is_kept():
    contrary = [{**row, "churns": not row["churns"]} for row in TRAIN[:32]]
    model = fitted(tiny(), TRAIN[:32], contrary, monitor="auc", max_epochs=4, patience=9)
    aucs = [each["validate"]["/churns"]["auc"] for each in model.history]
    assert min(aucs) < max(aucs) == pytest.approx(model.evaluate(contrary)["/churns"]["auc"])


@pytest.mark.parametrize(
    ("datatype", "values"),
    [
        (rf.Boolean(mask=True), [True, False]),
        (rf.Category(mask=True), ["a", "b"]),
        (rf.Cluster(mask=True), ["a", "b"]),
        (rf.Enum(labels=["a", "b"], mask=True), ["a", "b"]),
        (rf.Set(mask=True), [["a"], ["b"]]),
        (rf.Number(mask=True), [1.0, 2.0]),
        (rf.Quantile(mask=True), [1.0, 2.0]),
        (rf.DateParts(mask=True), ["2020-01-01T00:00:00", "2020-02-02T01:00:00"]),
    ],
    ids=lambda each: getattr(each, "type", ""),
)
def test_scores_are_maximized_and_errors_minimized(datatype, values):
    model, rows = rf.Model.xs(d_model=8, x=rf.Number, y=datatype), [{"x": 1.0, "y": each} for each in values]
    model.encode(rows, "train")
    for name in model.evaluate(rows)["/y"]:
        score = re.search("accuracy|auc|precision|recall|ndcg|coverage", name)
        assert Monitor.of(model.schema, name).sign == (-1 if score else 1), name


def test_a_checkpoint_is_not_resumed_under_another_monitor(tmp_path):
    fitted(small(), TRAIN[:8], VALIDATE, monitor="auc", checkpoint=tmp_path)
    with pytest.raises(rf.ModelFileError, match="by /churns/auc, and this fit by the loss"):
        fitted(small(), TRAIN[:8], VALIDATE, resume=tmp_path, max_epochs=2)


# The time limit.


class Clock(Callback):
    """A step takes a second, and a batch of validation half of one."""

    def __init__(self, monkeypatch):
        self.now = 0.0
        for each in (deadline, evaluation, model_module):
            monkeypatch.setattr(each, "time", SimpleNamespace(time=lambda: self.now))

    def on_train_batch_start(self, trainer, *_):
        self.now += 1 + trainer.global_rank

    def on_validation_batch_start(self, *_):
        self.now += 0.5


@pytest.mark.parametrize("seconds", [30, 43, 47, 52])
def test_a_fit_ends_within_its_minutes_with_the_best_state(monkeypatch, seconds, caplog):
    clock, validate = Clock(monkeypatch), customers(64, 1)
    model = fitted(small(), TRAIN, validate, minutes=seconds / 60, max_epochs=9, callbacks=clock)
    assert seconds / 2 < clock.now <= seconds
    assert "Time is up" in caplog.text
    best = min((each["validate"]["/churns"] for each in model.history), key=lambda each: each["loss"])
    assert model.evaluate(validate)["/churns"]["auc"] == pytest.approx(best["auc"])


def test_ranks_end_together_when_the_slower_runs_out_of_time(monkeypatch):
    clock = Clock(monkeypatch)
    model = fitted(small(batch_size=2), TRAIN, VALIDATE, minutes=0.6, max_epochs=9, devices=2, callbacks=clock)
    [epoch] = model.history
    assert 4 * 10 < epoch["train"]["/churns"]["count"] <= 4 * 18
    assert epoch["validate"]["/churns"]["count"] == 8


def test_with_no_time_a_fit_takes_one_step_and_does_not_calibrate_on_a_few_rows():
    model = fitted(small(), TRAIN, VALIDATE, minutes=1e-9)
    assert model.history[0]["train"]["/churns"]["count"] == 4
    assert model.decoder("/churns").offset == 0


# The settings.


def test_the_rate_and_the_decay_reach_the_optimizer_for_one_fit(monkeypatch):
    groups, build = [], module.default_optimizer

    def spied(*given, **named):
        optimizer = build(*given, **named)
        groups.append({name: optimizer.param_groups[0][name] for name in ("lr", "weight_decay")})
        return optimizer

    monkeypatch.setattr(module, "default_optimizer", spied)
    model = fitted(small(), TRAIN[:4])
    fitted(fitted(model, TRAIN[:4], learning_rate=0.5, weight_decay=0), TRAIN[:4])
    assert groups[1:] == [{"lr": 0.5, "weight_decay": 0}, groups[0]]


def test_the_dropout_of_a_fit_stands_in_for_the_schemas():
    given, declared = fitted(small(), TRAIN[:8], dropout=0.5), fitted(small(dropout=0.5), TRAIN[:8])
    none = fitted(small(dropout=0.5), TRAIN[:8], dropout=0)
    assert differing(snapshot(given), snapshot(declared)) == []
    assert differing(snapshot(none), snapshot(fitted(small(), TRAIN[:8]))) == []
    assert differing(snapshot(given), snapshot(none)) != []


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"learning_rate": 0}, "learning_rate=0 is not a number above 0"),
        ({"weight_decay": float("nan")}, "weight_decay=nan"),
        ({"dropout": True}, "dropout=True"),
        ({"minutes": "5"}, "minutes='5'"),
        ({"learning_rate": 0.1, "optimizer": print}, "With optimizer=, set them there"),
        ({"monitor": "auc", "validate": None}, "there are none"),
        ({"monitor": "/churn/auc"}, "/churn is not a target.*/churns"),
        ({"monitor": "auk"}, "Choose one of: .*auc"),
    ],
)
def test_a_setting_that_cannot_work_says_why(options, message):
    with pytest.raises(rf.SchemaError, match=message):
        fitted(small(), **{"train": TRAIN[:8], "validate": VALIDATE, **options})


@pytest.mark.parametrize("form", [list, np.array, pa.array, lambda y: pa.array(y).to_pandas()])
def test_answers_as_a_second_argument_are_pointed_to_the_targets_column(form):
    with pytest.raises(rf.DataError, match=r"add them as 'churns'"):
        small().fit([{"age": 1.0}, {"age": 2.0}], form([True, False]))
