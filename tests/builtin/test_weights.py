"""Sample weights against scikit-learn and against repeated rows."""

import datetime

import numpy as np
import pyarrow as pa
import pytest
import torch
from sklearn import metrics

import relflow as rf
from relflow_runtime.metrics.loss import decoded_part

DAY = datetime.datetime(2024, 3, 9)
TARGETS = {
    "boolean": (rf.Boolean, {}, lambda n: n % 3 == 0),
    "number": (rf.Number, {}, float),
    "quantile": (rf.Quantile, {}, float),
    "vector": (rf.Vector, {"width": 2}, lambda n: [n, n % 4]),
    "enum": (rf.Enum, {"labels": range(3)}, lambda n: n % 3),
    "category": (rf.Category, {"topk": 2}, str),
    "cluster": (rf.Cluster, {}, str),
    "set": (rf.Set, {"topk": 2}, lambda n: [str(n - step) for step in range(n % 4)]),
    "date_parts": (rf.DateParts, {}, lambda n: DAY + datetime.timedelta(hours=31 * n)),
    "elapsed": (rf.Elapsed, {"since": "/now"}, lambda n: DAY - datetime.timedelta(n)),
}


def weighted(model, data, weights, strata="test"):
    return model.encode(data, strata).changed(weights=None if weights is None else np.asarray(weights, np.float64))


def scores(model, *batches):
    with torch.no_grad():
        for batch in batches:
            model.eval().test_step(batch)
    return model.tracker.close(rf.Strata.test)


def records(value, labels, seed):
    random = np.random.default_rng(seed)

    def item():
        n = int(random.integers(labels))
        return {"x": n + random.normal(), "y": value(n) if random.random() < 0.8 else None}

    rows = [[{"lines": [item() for _ in range(random.integers(4))]} for _ in range(2)] for _ in range(12)]
    return pa.Table.from_pylist([{"now": DAY if n % 5 else None, "orders": row} for n, row in enumerate(rows)])


@pytest.mark.parametrize("name", TARGETS)
def test_whole_weights_equal_repeated_rows(name):
    datatype, options, value = TARGETS[name]
    lines = rf.Branch(length=2, x=rf.Number, y=datatype(mask=True, **options))
    model = rf.Model(d_model=8, n_heads=2, now=rf.DateParts, orders=rf.Branch(length=2, lines=lines))
    model.encode(records(value, 6, 0), "train")
    table, copies = records(value, 9, 1), np.array([3, 0, 1, 2, 7, 1, 0, 1, 4, 1, 2, 1])
    # Copies within one batch can differ in the last bit, which would split the ties of a ranking.
    repeated = [weighted(model, table.slice(row, 1), None) for row in np.repeat(np.arange(12), copies)]
    (found,) = scores(model, weighted(model, table[:5], copies[:5]), weighted(model, table[5:], copies[5:])).values()
    (expected,) = scores(model, *repeated).values()
    (dropped,) = scores(model, weighted(model, table.filter(copies > 0), None)).values()
    assert found == pytest.approx(expected | {"count": dropped["count"]}, rel=1e-4, abs=1e-6)


@pytest.mark.parametrize("name", TARGETS)
def test_the_training_loss_is_the_weighted_sum_over_the_count(name):
    datatype, options, value = TARGETS[name]
    model = rf.Model(d_model=8, n_heads=2, now=rf.DateParts, x=rf.Number, y=datatype(mask=True, **options))
    rows, weights = [{"now": DAY, "x": n, "y": value(n)} for n in range(1, 5)], [0.5, 0.0, 7.0, 0.5]
    model.encode(rows, "train")

    def loss(rows, weights, strata):
        return model.training_step(weighted(model, rows, weights, "validate").changed(strata=strata)).item()

    for strata in (rf.Strata.validate, rf.Strata.train):
        alone = [loss([row], None, strata) for row in rows]
        assert loss(rows, weights, strata) == pytest.approx(np.dot(alone, weights) / 4, rel=1e-4)


def test_metrics_match_scikit_learn():
    random = np.random.default_rng(0)
    x, weights = random.integers(12, size=200).astype(float), random.exponential(size=200) * (random.random(200) > 0.1)
    flag, amount = x + 4 * random.normal(size=200) > 7, x + random.normal(size=200)
    table = pa.table({"x": x, "flag": flag, "amount": amount})
    model = rf.Model(d_model=8, n_heads=2, x=rf.Number, flag=rf.Boolean(mask=True), amount=rf.Number(mask=True))
    model.encode(table, "train")
    found, output = scores(model, weighted(model, table, weights)), model.predict(table).flatten()
    chance, value = output["flag.probability"].to_numpy(), output["amount.value"].to_numpy()
    for address, name, metric, truth, predicted in [
        ("/flag", "log_loss", metrics.log_loss, flag, chance),
        ("/flag", "auc", metrics.roc_auc_score, flag, chance.round(6)),
        ("/flag", "average_precision", metrics.average_precision_score, flag, chance.round(6)),
        ("/flag", "brier", metrics.brier_score_loss, flag, chance),
        ("/flag", "accuracy", metrics.accuracy_score, flag, chance > 0.5),
        ("/amount", "rmse", metrics.root_mean_squared_error, amount, value),
        ("/amount", "mae", metrics.mean_absolute_error, amount, value),
    ]:
        assert found[address][name] == pytest.approx(metric(truth, predicted, sample_weight=weights), abs=1e-5), name


def test_a_batch_without_weight_teaches_and_reports_nothing():
    model = rf.Model(d_model=8, n_heads=2, x=rf.Number, y=rf.Boolean(mask=True))
    loss = model.training_step(weighted(model, [{"x": 1, "y": True}], [0], "train"))
    loss.backward()
    assert loss == 0
    assert model._close(rf.Strata.train) == (None, {})


def test_probabilities_are_calibrated_to_the_weighted_rate():
    random = np.random.default_rng(0)
    truth = random.random(2000) < 0.5
    table, weights = pa.table({"x": random.normal(size=2000), "y": truth}), np.where(truth, 0.01, 0.19)
    model = rf.Model(d_model=8, n_heads=2, x=rf.Number, y=rf.Boolean(mask=True))
    model.encode(table, "train")
    batches = [weighted(model, table[at : at + 1000], weights[at : at + 1000], "validate") for at in (0, 1000)]
    with torch.no_grad():
        pairs = [(model.eval()(batch)["/y"], decoded_part(model.schema.leaf("/y"), *batch.parts)) for batch in batches]
        model.decoder("/y").calibrate(model, pairs)
    chance = model.predict(table).flatten()["y.probability"].to_numpy()
    assert np.average(chance, weights=weights) == pytest.approx(np.average(truth, weights=weights), rel=0.05)
