import copy
from datetime import timedelta
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest
import torch
from sklearn import metrics

import relflow as rf

QUIET = {"enable_progress_bar": False}


def regression():
    return rf.Model.xs(x=rf.Number, y=rf.Number(mask=True))


def values(model, data):
    return model.predict(data).flatten()["y.value"].to_numpy()


@pytest.fixture(scope="module")
def line():
    x = np.random.default_rng(0).uniform(0, 10, 2000)
    table = pa.table({"x": x, "y": 1000 + 50 * x})
    return regression().fit(table, max_epochs=10, **QUIET), table


def test_value_is_in_the_users_units(line):
    assert values(line[0], [{"x": 2.0}, {"x": 8.0}]) == pytest.approx([1100, 1400], abs=25)


def test_metrics_match_scikit_learn(line):
    model, table = line
    truth, predicted = table["y"].to_numpy(), values(model, table)
    scores = model.evaluate(table)["/y"]
    assert scores["rmse"] == pytest.approx(metrics.root_mean_squared_error(truth, predicted))
    assert scores["mae"] == pytest.approx(metrics.mean_absolute_error(truth, predicted))
    assert scores["bias"] == pytest.approx((predicted - truth).mean())


def test_nan_is_null(line):
    nan, null, zero = values(line[0], pa.table({"x": pa.array([float("nan"), None, 0.0])}))
    assert nan == pytest.approx(null)
    assert nan != pytest.approx(zero)


@pytest.mark.parametrize("bad", [float("inf"), -float("inf"), 1e200])
def test_infinity_is_refused_with_its_row(line, bad):
    with pytest.raises(rf.DataError, match=r"/x: row 300 has .* finite"):
        line[0].predict(pa.table({"x": [None, *[1.0] * 299, bad]}))


@pytest.mark.parametrize("three", [3, Decimal("3.00"), np.float16(3), np.uint8(3)])
def test_every_numeric_type_is_the_same_number(line, three):
    assert values(line[0], pa.table({"x": pa.array([three])})) == values(line[0], [{"x": 3.0}])


def test_a_huge_value_leaves_the_other_rows_distinguishable():
    x = np.random.default_rng(0).normal(size=2000)
    table = pa.table({"x": np.append(x, 1e30), "y": np.append(x > 0.3, True)})
    model = rf.Model.xs(x=rf.Number, y=rf.Boolean(mask=True)).fit(table, None, max_epochs=4, **QUIET)
    assert np.isfinite([epoch["train_loss"] for epoch in model.history]).all()
    assert model.evaluate(table)["/y"]["auc"] > 0.99


def test_a_huge_target_trains_with_a_finite_loss():
    table = pa.table({"x": np.arange(300.0), "y": np.append(np.arange(299.0), 1e30)})
    model = regression().fit(table, table, max_epochs=2, **QUIET)
    assert np.isfinite([[epoch["train_loss"], epoch["validate_loss"]] for epoch in model.history]).all()


def test_small_differences_between_large_numbers_are_learned():
    x = np.random.default_rng(0).uniform(size=2000)
    table = pa.table({"x": 1.7e12 + x, "y": x > 0.5})
    model = rf.Model.xs(x=rf.Number, y=rf.Boolean(mask=True)).fit(table, None, max_epochs=3, **QUIET)
    assert model.evaluate(table)["/y"]["auc"] > 0.99


def test_durations_mean_the_same_in_any_unit_and_come_back_as_durations():
    minutes = pa.array([timedelta(minutes=count) for count in range(100)], pa.duration("s"))
    model = regression().fit(pa.table({"x": minutes, "y": minutes}), None, max_epochs=60, **QUIET)
    predicted = model.predict(pa.table({"x": minutes})).flatten()["y.value"]
    assert predicted.type == pa.duration("s")
    assert abs(predicted[70].as_py() - timedelta(minutes=70)) < timedelta(minutes=8)
    assert model.predict(pa.table({"x": minutes.cast(pa.duration("ns"))})).flatten()["y.value"] == predicted
    with pytest.raises(rf.DataError, match=r"/x: row 0 has 5, of type int64, but this field learned duration\[s\]"):
        model.predict([{"x": 5}])


def test_mean_prediction_follows_a_target_that_is_mostly_zero():
    random = np.random.default_rng(0)
    x = random.normal(size=8000)
    y = np.where(random.random(8000) < 0.03 + 0.04 * (x > 0), random.lognormal(8, 1, 8000), 0.0)
    table = pa.table({"x": x, "y": y})
    assert values(regression().fit(table, **QUIET), table).mean() == pytest.approx(y.mean(), rel=0.15)


@pytest.mark.parametrize(("value", "remedy"), [([1.0, 2.0], "Wrap the field in a Branch"), ("3", "Cast the column")])
def test_what_is_not_a_number_is_refused(line, value, remedy):
    with pytest.raises(rf.DataError, match=f"/x: .*{remedy}"):
        line[0].predict([{"x": value}])


def test_a_value_beyond_the_training_range_acts_much_as_its_edge(line):
    edge, beyond = values(line[0], [{"x": 10.0}, {"x": 20.0}])
    assert beyond == pytest.approx(edge, abs=25)
    # The prediction itself stops at the greatest answer, so the slope that is left shows in the input's vectors.
    vectors = copy.deepcopy(line[0].embedder("/x")).eval().vectors(torch.tensor([20.0, 30.0], dtype=torch.float64))
    assert not torch.equal(*vectors)


def test_a_prediction_stays_within_the_training_range():
    rows = [{"x": n, "y": 10.0 + n} for n in range(32)]
    model = regression().fit(rows, None, max_epochs=1, **QUIET)
    head = model.decoder("/y").head.weight.data
    steep = []
    for factor in (1e6, -1):
        head.mul_(factor)
        steep += values(model, rows).tolist()
    assert (min(steep), max(steep)) == (10, 41)


def test_sharing_the_vectors_of_equal_values_changes_no_prediction():
    rows = [{"items": [{"x": None if k == n else float(k * n % 7)} for k in range(64)], "y": n} for n in range(16)]
    ungrouped = rf.Number(mask=0.0)
    model = rf.Model.xs(items=rf.Branch(length=64, x=ungrouped), y=rf.Number(mask=True))
    model.fit(rows, None, max_epochs=2, **QUIET)
    embedder, sizes = model.embedder("/items/x"), []
    embedder.register_forward_pre_hook(lambda module, inputs: sizes.append(len(inputs[0].state)))
    shared = values(model, rows)
    embedder.pointwise = False
    assert values(model, rows) == pytest.approx(shared, abs=1e-4)
    assert sizes == [8, 16 * 64]
