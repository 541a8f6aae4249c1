"""Rivals and the guess compete on the model's terms."""

import sys

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pytest

import relflow as rf
from relflow_tools import report
from relflow_tools.rivals import compete, learners
from relflow_tools.rivals.concordance import Waits
from relflow_tools.rivals.features import Features

QUIET = {"enable_progress_bar": False, "average": None}


def sampled(count, seed):
    """Every yes, and a tenth of the others."""
    random = np.random.default_rng(seed)
    x = random.normal(size=count)
    y = random.random(count) < 1 / (1 + np.exp(3 - x))
    return pa.table({"x": x, "y": y, "w": np.where(y, 1, 10)}).filter(y | (random.random(count) < 0.1))


def test_saved_models_weights_reach_the_rivals_the_guess_and_the_page(tmp_path):
    train, test = sampled(6000, 0), sampled(4000, 1)
    model = rf.Model.xs(d_model=8, x=rf.Number, y=rf.Boolean(mask=True))
    model.fit(train, None, sample_weight="w", max_epochs=8, **QUIET).save(tmp_path / "m")
    for name, table in {"train.csv": train, "test.csv": test}.items():
        pyarrow.csv.write_csv(table, tmp_path / name)
    found = report(tmp_path / "m", tmp_path / "test.csv", train=tmp_path / "train.csv")
    [target] = found.figures.targets
    copied = test.take(np.repeat(np.arange(len(test)), test["w"].to_numpy())).drop_columns("w")
    pyarrow.csv.write_csv(copied, tmp_path / "copied.csv")
    [plain] = report(model, tmp_path / "copied.csv", train=train).figures.targets
    assert not {"calibration", "shift", "baseline"} & {each.kind for each in found.verdict.concerns}
    assert target.thresholds == plain.thresholds
    for one, other in [
        (target.contest.score, plain.metrics["log_loss"]),
        (target.contest.standings[0].score, plain.contest.standings[0].score),
        (target.gain, plain.gain),
    ]:
        assert one == pytest.approx(other, rel=1e-3)
    assert target.contest.standings[0].score < target.baseline["log_loss"]
    assert "sample weights in 'w'" in compete(model, test, train=train.drop_columns("w")).skipped["/y"]
    assert "sample_weight" not in model.fit(train, None, max_epochs=1, **QUIET).provenance


@pytest.mark.parametrize("platform", ["linux", "darwin"])
@pytest.mark.parametrize("kind", ["number", "classes", "rates"])
def test_learners_are_fitted_again_with_the_validation_rows_with_or_without_lightgbm(kind, platform, monkeypatch):
    """Only the validation rows show what the label 3 means."""
    monkeypatch.setattr(learners, "_RATE", 0.3)
    monkeypatch.setattr(learners, "_ROUNDS", 20)
    monkeypatch.setattr("relflow_data.tabular.boosting.sys", type(sys)("sys"))
    monkeypatch.setattr("relflow_data.tabular.boosting.sys.platform", platform, raising=False)
    codes = np.concatenate([np.arange(300) % 3, np.arange(200) % 4, np.arange(4)])
    answers, rows = np.array([0, 1, 2, 0])[codes], np.split(np.arange(504), [300, 500])
    answers = np.where(codes == 3, 1, answers) if kind == "classes" else 1.0 + codes
    lesson = learners.Lesson(answers, 3 if kind == "classes" else None, *rows, np.ones(504), rates=kind == "rates")
    matrix = np.stack([codes, codes, np.full(504, np.nan), np.arange(504) * 7 % 300]).astype(np.float32)
    for predicted in learners.trees(Features(matrix, [0, 3]), lesson, 0), learners.linear(np.eye(4)[codes], lesson):
        assert (predicted.argmax(1) if kind == "classes" else predicted) == pytest.approx(answers[-4:], abs=0.3)


def test_weighted_concordance_is_that_of_copies():
    durations, events, weights, guesses = np.random.default_rng(0).integers([0, 0, 1, 0], [9, 2, 4, 5], (80, 4)).T
    copies = np.repeat(np.arange(80), weights)
    weighted = Waits(durations, events > 0, 1.0 * weights).scores(guesses)
    assert weighted[copies] == pytest.approx(Waits(durations, events > 0)[copies].scores(guesses[copies]))


@pytest.mark.parametrize("unit", [pa.int64(), pa.duration("s")])
def test_concordance_ranks_by_risk_where_medians_tie(unit):
    random = np.random.default_rng(0)
    x = random.normal(size=1500)
    life = np.ceil(100 * (random.exponential(size=1500) / (0.008 * np.exp(x))) ** (1 / 0.3))
    durations, observed = np.minimum(life, 9000).astype(np.int64), life <= 9000
    waits = pa.StructArray.from_arrays([pa.array(durations).cast(unit), observed], ["duration", "observed"])
    table = pa.table({"x": x, "wait": waits, "truth": -x, "w": random.integers(3, size=1500)})
    model = rf.Model.xs(d_model=8, x=rf.Number, wait=rf.TimeToEvent(mask=True)).fit(table, None, max_epochs=4, **QUIET)
    [contest] = compete(model, table, baseline=["truth"], sample_weight="w").contests
    assert contest.score == pytest.approx(model.evaluate(table, sample_weight="w")["/wait"]["concordance"], abs=1e-4)
    assert contest.score == pytest.approx(contest.standings[0].score, abs=0.02)
    assert model.schema.leaf("/wait").horizons == ()


def test_numbers_learning_curves_are_in_one_unit():
    """With a heavy tail, the loss that training descends is far below the squared error."""
    table = pa.table({"x": np.zeros(512), "y": np.where(np.arange(512) % 128, 0.0, 1000.0)})
    model = rf.Model.xs(d_model=8, x=rf.Number, y=rf.Number(mask=True)).fit(table, table, max_epochs=3, **QUIET)
    found = report(model, table)
    last = found.figures.history[-1]
    assert last.train == pytest.approx(last.validate, rel=0.1)
    assert model.history[-1]["train_loss"] < 0.8 * last.train
    assert "overfitting" not in [each.kind for each in found.verdict.concerns]
