"""The best prediction that ignores the record."""

import numpy as np
import pytest

import relflow as rf
from tests.runtime.records import customers, differing, fitted, no_rows, snapshot, tiny


@pytest.fixture(scope="module")
def model():
    return fitted(tiny(), customers())


def answered(share, count=40):
    return [{**row, "churns": number < share * count} for number, row in enumerate(customers(count))]


@pytest.mark.parametrize("rate", [0.25, 0.6])
def test_the_baseline_predicts_the_rate_of_the_rows_that_it_is_fitted_on(model, rate):
    before = snapshot(model)
    scores = model.baseline(answered(0.25), train=answered(rate))["/churns"]
    assert scores["log_loss"] == pytest.approx(-0.25 * np.log(rate) - 0.75 * np.log(1 - rate), abs=0.01)
    assert differing(snapshot(model), before) == []


@pytest.mark.parametrize("weighted", [False, True])
def test_without_training_rows_the_baseline_knows_training_and_not_the_answers(weighted):
    def rows(share):
        answers = [n % 20 < 20 * share for n in range(200)]
        return [{"x": 1, "yes": y, "label": str(y), "fixed": str(y), "size": 1.0 * y, "w": 1 + 3 * y} for y in answers]

    targets = {"yes": rf.Boolean(mask=True), "label": rf.Category(mask=True), "size": rf.Number(mask=True)}
    model = rf.Model.xs(d_model=8, x=rf.Number, fixed=rf.Enum(labels=("True", "False"), mask=True), **targets)
    model.fit(rows(0.2), None, sample_weight="w" if weighted else None, max_epochs=1, enable_progress_bar=False)
    low, high = model.baseline(rows(0.05)), model.baseline(rows(0.9))
    assert low["/yes"]["mean_probability"] == pytest.approx(high["/yes"]["mean_probability"])
    assert low["/yes"]["mean_probability"] == pytest.approx(0.5 if weighted else 0.2, abs=0.02)
    # A model with nothing to read is itself a constant.
    assert high["/fixed"]["log_loss"] == pytest.approx(model.evaluate(rows(0.9))["/fixed"]["log_loss"], rel=1e-4)
    if not weighted:
        assert high["/label"]["log_loss"] == pytest.approx(-0.9 * np.log(0.2) - 0.1 * np.log(0.8), abs=0.03)
        assert high["/size"]["bias"] == pytest.approx(0.2 - 0.9, abs=0.01)
    assert model.baseline(rows(0.9), train=rows(0.2))["/yes"]["mean_probability"] == pytest.approx(
        0.5 if weighted else 0.2, abs=0.01
    )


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
    assert model.baseline(rows, train=rows)["/next"]["log_loss"] >= np.log(3) - 1e-4


def test_a_baseline_needs_rows_and_a_target(model):
    with pytest.raises(rf.DataError, match="no rows"):
        model.baseline(customers(), train=no_rows())
    with pytest.raises(rf.SchemaError, match="no target"):
        tiny(churns=rf.Boolean).baseline(customers())
