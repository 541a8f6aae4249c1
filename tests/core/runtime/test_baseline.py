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


def shoppers(count, prefix):
    """Half of the answers are the label that the record holds, which no other record has."""
    held = [f"{prefix}{n}" if n % 4 else "abc"[n % 3] for n in range(count)]
    return [
        {"orders": [{"sku": sku}], "next": (answer := sku if n % 2 else "abc"[n % 5 % 3]), "basket": [answer, "a"]}
        for n, sku in enumerate(held)
    ]


def sharing(**options):
    targets = {"next": rf.Category(mask=True, **options), "basket": rf.Set(mask=True, **options)}
    orders = rf.Branch(length=2, sku=rf.Category(vocabulary="sku"))
    return fitted(rf.Model.xs(d_model=16, orders=orders, **targets), shoppers(40, "old"))


@pytest.mark.parametrize("exclude_seen", [False, True])
def test_the_baseline_of_a_target_that_points_is_judged_on_the_models_answers(exclude_seen):
    model, rows = sharing(vocabulary="sku", exclude_seen=exclude_seen), shoppers(40, "new")
    constant, scores = model.baseline(rows), model.evaluate(rows)
    assert (scores["/next"]["coverage"] == 1) != exclude_seen
    for address in ("/next", "/basket"):
        assert constant[address]["coverage"] == scores[address]["coverage"]
        assert np.isfinite(constant[address]["loss"])


def test_the_baseline_does_not_favour_a_known_label_that_the_record_holds():
    model = sharing(vocabulary="sku")
    rows = [{"orders": [{"sku": "abc"[n % 3]}], "next": "abc"[n % 3], "basket": ["a"]} for n in range(30)]
    assert model.baseline(rows)["/next"]["log_loss"] >= np.log(3) - 1e-4


def test_a_baseline_needs_rows_and_a_target(model):
    with pytest.raises(rf.DataError, match="no rows"):
        model.baseline(customers(), train=no_rows())
    with pytest.raises(rf.SchemaError, match="no target"):
        tiny(churns=rf.Boolean).baseline(customers())
