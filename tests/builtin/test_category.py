import datetime
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest
import torch
from sklearn import metrics

import relflow as rf

QUIET = {"enable_progress_bar": False}


def embeddings(model, column):
    return np.array(model.predict(pa.table({"x": column}))["embedding"].to_pylist())


def knowing(labels, **options):
    model = rf.Model.xs(x=rf.Category(**options), embed=True)
    model.encode(pa.table({"x": labels}), strata="train")
    return model


@pytest.fixture(scope="module")
def classifier():
    random = np.random.default_rng(0)
    x = random.normal(size=1500)
    table = pa.table({"x": x, "y": np.array(list("abcd"))[np.digitize(x + random.normal(0, 0.3, 1500), [-1, 0, 1])]})
    return rf.Model.xs(x=rf.Number, y=rf.Category(mask=True, topk=4)).fit(table, max_epochs=6, **QUIET), table


def test_topk_is_a_descending_distribution_led_by_the_value(classifier):
    model, table = classifier
    for row in model.predict(table[:20])["y"].to_pylist():
        probabilities = [entry["probability"] for entry in row["topk"]]
        assert probabilities == sorted(probabilities, reverse=True)
        assert sum(probabilities) == pytest.approx(1, abs=1e-5)
        assert row["topk"][0] == {"value": row["value"], "probability": row["probability"]}


def test_metrics_match_scikit_learn(classifier):
    model, table = classifier
    rows, truth = model.predict(table)["y"].to_pylist(), table["y"].to_pylist()
    matrix = [[entry["probability"] for entry in sorted(row["topk"], key=lambda e: e["value"])] for row in rows]
    scores = model.evaluate(table)["/y"]
    assert scores["accuracy"] == pytest.approx(metrics.accuracy_score(truth, [row["value"] for row in rows]))
    assert scores["accuracy"] > 0.7
    assert scores["log_loss"] == pytest.approx(metrics.log_loss(truth, np.float32(matrix)), abs=1e-5)
    relevance = [[label == answer for label in "abcd"] for answer in truth]
    assert scores["ndcg_at_4"] == pytest.approx(metrics.ndcg_score(relevance, matrix), abs=1e-5)


def test_unknown_targets_lower_coverage_and_stay_out_of_conditional_metrics(classifier):
    model, table = classifier
    known = model.evaluate(table[:300])["/y"]
    mixed = model.evaluate(pa.concat_tables([table[:300], pa.table({"x": np.zeros(100), "y": ["new"] * 100})]))["/y"]
    assert (mixed["count"], mixed["coverage"]) == (400, pytest.approx(0.75))
    assert (mixed["accuracy"], mixed["log_loss"]) == pytest.approx((known["accuracy"], known["log_loss"]))
    assert mixed["all_accuracy"] == pytest.approx(0.75 * known["accuracy"])


@pytest.mark.parametrize(
    "labels",
    [
        pa.array(["", "x"]),
        pa.array([0, 2**40]),
        pa.array([0, 7], pa.int8()),
        pa.array([0, 2**64 - 1], pa.uint64()),
        pa.array([b"", b"\xff"]),
        pa.array([False, True]),
        pa.array([datetime.date(1970, 1, 1), datetime.date(2024, 2, 29)]),
        pa.array([Decimal("0.00"), Decimal("1.50")]),
    ],
    ids=lambda labels: str(labels.type),
)
def test_nested_target_comes_back_as_the_user_wrote_it(labels, tmp_path):
    which = np.arange(90) % 2
    items = pa.StructArray.from_arrays([pa.array(which), labels.take(which)], ["x", "y"])
    table = pa.table({"items": pa.ListArray.from_arrays(np.cumsum([0, *[1, 2] * 30]), items)})
    model = rf.Model.xs(d_model=16, items=rf.Branch(length=5, x=rf.Boolean, y=rf.Category(mask=True)))
    model.fit(table, None, max_epochs=40, average=None, **QUIET).save(tmp_path / "model")
    predicted = rf.Model.load(tmp_path / "model").predict(table)["items"].chunk(0).flatten().field("y").field("value")
    assert predicted == labels.take(which)


def test_integers_of_any_width_are_the_same_labels():
    model = knowing(pa.array([3, 7], pa.int64()))
    expected = embeddings(model, pa.array([7, 3], pa.int64()))
    for datatype in (pa.int32(), pa.uint8(), pa.float64()):
        assert (embeddings(model, pa.array([7, 3], datatype)) == expected).all()


def test_the_label_type_widens_when_a_new_label_needs_it():
    model = knowing(pa.array([3], pa.int8()))
    model.encode(pa.table({"x": [3, 10**12]}), strata="train")
    assert rf.Category.counts(model, "/x") == {3: 2, 10**12: 1}


@pytest.mark.parametrize("strata", ["train", "predict"])
def test_labels_of_another_type_are_refused_with_both_types(strata):
    model = knowing([3, 7])
    with pytest.raises(rf.DataError, match=r"/x: row 1 has the string '3'.* learned integer labels .*int64"):
        model.encode([{"x": None}, {"x": "3"}, {"x": "7"}], strata=strata)
    assert rf.Category.vocabulary(model, "/x") == (3, 7)


@pytest.mark.parametrize("value", [2.5, 2.0**53, float("inf")])
def test_a_float_that_is_not_an_exact_integer_is_no_label(value):
    with pytest.raises(rf.DataError, match=r"/x: row 1 has .* Use Number"):
        knowing([1.0, value])


def test_unseen_label_stays_valued():
    model = knowing(["a"])
    known, unseen, other, null = embeddings(model, ["a", "b", "c", None])
    assert unseen == pytest.approx(other)
    assert unseen != pytest.approx(null)
    assert unseen != pytest.approx(known)
    assert model.encode([{"x": "b"}])["/x"].state.tolist() == [rf.Tokens.valued]


def test_p_unavailable_perturbs_training_inputs_only():
    model = rf.Model.xs(x=rf.Category(p_unavailable=0.3, mask=rf.Mask(rate=0.5, reconstruct=True)))
    table = pa.table({"x": ["a", "b"] * 2000})
    field = model.encode(table, strata="train")["/x"]
    assert (field.content[~field.inferred] == -1).float().mean() == pytest.approx(0.3, abs=0.04)
    assert torch.equal(field.targets["content"][field.trainable], (torch.arange(4000) % 2)[field.trainable])
    assert rf.Category.counts(model, "/x") == {"a": 2000, "b": 2000}
    field = model.encode(table, strata="validate")["/x"]
    assert (field.content[~field.inferred] >= 0).all()


def test_an_untrained_target_names_no_label():
    (row,) = rf.Model.xs(x=rf.Number, y=rf.Category(mask=True)).predict([{"x": 1}])["y"].to_pylist()
    assert (row["value"], row["probability"], row["topk"]) == (None, None, [])
