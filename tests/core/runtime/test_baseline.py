"""The best prediction that ignores the record."""

import numpy as np
import pytest

import relflow as rf
from tests.core.runtime.records import customers, differing, fitted, no_rows, snapshot, tiny


@pytest.fixture(scope="module")
def model():
    return fitted(tiny(), customers())


def answered(share, count=40):
    return [{**row, "churns": number < share * count} for number, row in enumerate(customers(count))]


@pytest.mark.parametrize(("train", "rate"), [(None, 0.25), (answered(0.6), 0.6)], ids=["itself", "train"])
def test_the_baseline_predicts_the_rate_of_the_rows_that_it_is_fitted_on(model, train, rate):
    before = snapshot(model)
    scores = model.baseline(answered(0.25), train=train)["/churns"]
    assert scores["log_loss"] == pytest.approx(-0.25 * np.log(rate) - 0.75 * np.log(1 - rate), abs=0.01)
    assert differing(snapshot(model), before) == []


def test_a_baseline_needs_rows_and_a_target(model):
    with pytest.raises(rf.DataError, match="no rows"):
        model.baseline(customers(), train=no_rows())
    with pytest.raises(rf.SchemaError, match="no target"):
        tiny(churns=rf.Boolean).baseline(customers())
