import numpy as np
import pyarrow as pa
import pytest
from sklearn import metrics

import relflow as rf


def sample(rows, share, seed):
    random = np.random.default_rng(seed)
    x = random.normal(size=rows)
    score = 1.5 * x + random.logistic(size=rows)
    return pa.table({"x": x, "y": score > np.quantile(score, 1 - share)})


def probabilities(model, table):
    return model.predict(table).flatten()["y.probability"].to_numpy()


@pytest.fixture(scope="module")
def model():
    model = rf.Model.xs(x=rf.Number, y=rf.Boolean(mask=True))
    return model.fit(sample(2000, 0.24, 0), max_epochs=4, enable_progress_bar=False)


def test_metrics_match_scikit_learn(model):
    table = sample(700, 0.24, 1)
    truth, predicted = table["y"].to_numpy(), probabilities(model, table)
    expected = {
        "log_loss": metrics.log_loss(truth, predicted),
        "auc": metrics.roc_auc_score(truth, predicted),
        "average_precision": metrics.average_precision_score(truth, predicted),
        "brier": metrics.brier_score_loss(truth, predicted),
        "accuracy": metrics.accuracy_score(truth, predicted > 0.5),
        "base_rate": truth.mean(),
        "count": 700,
    }
    scores = model.evaluate(table)["/y"]
    assert {name: scores[name] for name in expected} == pytest.approx(expected, abs=1e-5)


def test_auc_is_left_out_when_only_one_answer_occurs(model):
    assert "auc" not in model.evaluate([{"x": 0.0, "y": True}, {"x": 1.0, "y": True}])["/y"]


@pytest.mark.parametrize(("share", "rows"), [(0.24, 3000), (0.005, 20_000)])
def test_mean_probability_is_within_a_tenth_of_the_share(share, rows):
    model = rf.Model.xs(x=rf.Number, y=rf.Boolean(mask=True)).fit(sample(rows, share, 0), enable_progress_bar=False)
    fresh = sample(20_000, share, 1)
    predicted = probabilities(model, fresh)
    assert predicted.mean() == pytest.approx(share, rel=0.1)
    assert metrics.roc_auc_score(fresh["y"], predicted) > 0.78


@pytest.mark.parametrize("datatype", [pa.int8(), pa.uint64(), pa.float64()])
def test_zero_and_one_are_false_and_true(model, datatype):
    table = sample(50, 0.24, 2)
    assert model.evaluate(table.set_column(1, "y", table["y"].cast(datatype))) == model.evaluate(table)


def test_two_is_refused_with_its_row():
    model = rf.Model.xs(flag=rf.Boolean, embed=True)
    with pytest.raises(rf.DataError, match="/flag: row 3 has 2,"):
        model.predict([{"flag": flag} for flag in (0, None, 1, 2)])


def test_true_false_and_null_are_three_inputs():
    embeddings = rf.Model.xs(flag=rf.Boolean, embed=True).predict([{"flag": flag} for flag in (True, False, None)])
    assert len({tuple(row) for row in embeddings["embedding"].to_pylist()}) == 3
