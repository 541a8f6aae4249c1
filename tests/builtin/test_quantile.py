import numpy as np
import pyarrow as pa
import pytest
from hypothesis import strategies as st
from sklearn.metrics import mean_pinball_loss

import relflow as rf
from relflow.testing import Conformance

LEVELS = (0.1, 0.5, 0.9)


def skewed(rows, seed):
    """Both the size and the spread of y grow with x."""
    random = np.random.default_rng(seed)
    x = random.uniform(size=rows)
    return pa.table({"x": x, "y": random.lognormal(3 + x, 0.2 + x)})


def predicted(model, table):
    lists = model.predict(table).flatten()["y.quantiles"].to_pylist()
    return np.array([[entry["value"] for entry in row] for row in lists])


@pytest.fixture(scope="module")
def model():
    model = rf.Model.xs(x=rf.Number, y=rf.Quantile(mask=True))
    return model.fit(skewed(6000, 0), max_epochs=6, enable_progress_bar=False)


@pytest.mark.parametrize("half", [0, 1])
def test_each_quantile_covers_its_share_where_the_spread_is_small_and_large(model, half):
    table = skewed(6000, 1)
    table = table.filter(table["x"].to_numpy().round() == half)
    assert (table["y"].to_numpy()[:, None] <= predicted(model, table)).mean(axis=0) == pytest.approx(LEVELS, abs=0.04)


def test_metrics_match_a_direct_computation(model):
    table = skewed(500, 1)
    truth, values, scores = table["y"].to_numpy(), predicted(model, table), model.evaluate(table)["/y"]
    losses = [mean_pinball_loss(truth, values[:, place], alpha=level) for place, level in enumerate(LEVELS)]
    assert scores["pinball"] == pytest.approx(np.mean(losses))
    assert scores["below_0.9"] == pytest.approx((truth <= values[:, 2]).mean())


def test_quantiles_never_cross_whatever_the_weights():
    model = rf.Model.xs(x=rf.Number, y=rf.Quantile(quantiles=(0.49, 0.5, 0.51, 0.52), mask=True))
    model.decoder("/y").head.weight.data *= 100
    assert (np.diff(predicted(model, skewed(500, 0)), axis=1) >= 0).all()


@pytest.mark.parametrize("levels", [(), (0.9, 0.1), (0.5, 0.5), (0.0, 0.5), (50,)])
def test_levels_ascend_between_zero_and_one(levels):
    with pytest.raises(rf.SchemaError, match="quantiles"):
        rf.Quantile(quantiles=levels)


class TestConformance(Conformance):
    datatype = "quantile"
    values = st.floats(-1e6, 1e6)
