"""A Category with a positive label answers a question of yes or no."""

import datetime
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest
from sklearn import metrics

import relflow as rf
from relflow_tools import infer, load_schema

COMPARE = rf.Category.extension.components["compare"]


def records(no="No", yes="Yes", count=200):
    random = np.random.default_rng(0)
    x = random.normal(size=count)
    return pa.table({"x": x, "y": [yes if each else no for each in x + random.normal(size=count) > 0.7]})


def fitted(data, epochs=1, **options):
    return rf.Model.xs(x=rf.Number, y=rf.Category(mask=True, **options)).fit(data, max_epochs=epochs)


def written(model, data):
    return model.predict(data)["y"].combine_chunks()


@pytest.fixture(scope="module")
def model():
    return fitted(records(), epochs=4)


def test_positive_label_is_scored_as_scikit_learn_scores_it(model):
    data = pa.concat_tables([records(), records(no="Never met", count=20)])
    before, scored = written(model, data), model.evaluate(data)["/y"]
    with model.override("/y", positive="Yes"):
        output, scores = written(model, data), model.evaluate(data)["/y"]
    assert all(output.field(name).equals(before.field(name)) for name in before.type.names)
    assert {name: scores[name] for name in scored} == pytest.approx(scored)
    chances = [next(e["probability"] for e in row if e["value"] == "Yes") for row in before.field("topk").to_pylist()]
    truths = [each == "Yes" for each in data["y"].to_pylist()]
    assert output.field("positive_probability").to_pylist() == pytest.approx(chances, abs=1e-6)
    assert {name: scores[name] for name in scores.keys() - scored.keys()} == pytest.approx(
        {
            "auc": metrics.roc_auc_score(truths, chances),
            "average_precision": metrics.average_precision_score(truths, chances),
            "brier": metrics.brier_score_loss(truths, chances),
            "base_rate": np.mean(truths),
            "mean_probability": np.mean(chances),
        },
        abs=1e-4,
    )
    tables = COMPARE(data["y"].combine_chunks(), output)
    assert tables["ranking"] == tables["calibration"]
    assert tables["ranking"].to_pydict() == {"predicted": pytest.approx(chances, abs=1e-6), "actual": truths}
    assert "ranking" not in COMPARE(data["y"].combine_chunks(), before)


@pytest.mark.parametrize(
    ("no", "yes", "given"),
    [
        (2, 7, 7),
        (2.0, 7.0, "7"),
        (True, False, False),
        (b"n", b"y", b"y"),
        (Decimal("1.5"), Decimal("2.5"), Decimal("2.5")),
        (datetime.date(2024, 1, 1), datetime.date(2025, 1, 1), datetime.date(2025, 1, 1)),
    ],
)
def test_positive_label_of_any_type_outlasts_saving(no, yes, given, tmp_path):
    data = records(no, yes, count=30)
    fitted(data, positive=given, topk=1).save(tmp_path / "model")
    output = written(rf.Model.load(tmp_path / "model"), data)
    assert set(output.field("positive_value").to_pylist()) == {yes}
    actual = COMPARE(data["y"].combine_chunks(), output)["ranking"]["actual"]
    assert actual.to_pylist() == [each == yes for each in data["y"].to_pylist()]


def test_bare_yes_in_yaml_names_the_text_and_auc_can_be_monitored(tmp_path):
    (tmp_path / "s.yaml").write_text("fields: {x: {type: number}, y: {type: category, mask: true, positive: Yes}}")
    model = rf.Model(load_schema(tmp_path / "s.yaml")).fit(records(), records(), max_epochs=4, monitor="auc")
    assert written(model, records()).field("positive_value")[0].as_py() == "Yes"
    assert model.evaluate(records())["/y"]["auc"] > 0.7


def test_unmet_positive_label_is_warned_of_with_the_labels_met(caplog):
    model = fitted(records(count=30), positive="yes")
    assert "positive='yes' is not one of the labels that training has met: 'Yes', 'No'" in caplog.text
    assert written(model, records()).field("positive_probability").null_count == 200
    assert "auc" not in model.evaluate(records())["/y"]
    assert "auc" in model.update("/y", positive="Yes").evaluate(records())["/y"]


def test_positive_is_one_label():
    with pytest.raises(rf.SchemaError, match="not a label"):
        rf.Category(positive=["a", "b"])


@pytest.mark.parametrize(
    ("common", "rare", "positive", "why"),
    [("Yes", "No", "Yes", "reads as yes"), ("stays", "leaves", "leaves", "rarer"), (1, -1, 1, "reads as yes")],
)
def test_infer_names_the_positive_of_two_labels(common, rare, positive, why):
    proposal = infer(records(common, rare), "y")
    assert proposal.schema.requests["/y"].positive == positive
    assert why in proposal.reasons["/y"]
    assert not proposal.remarks


@pytest.mark.parametrize(
    ("third", "remark"), [("yes", "'Yes' and 'yes' differ only in case"), ("N/A", "missing value")]
)
def test_infer_remarks_on_doubtful_labels(third, remark):
    proposal = infer(pa.concat_tables([records(), records(yes=third, count=50)]), "y")
    assert remark in proposal.remarks["/y"]
    assert proposal.schema.requests["/y"].positive is None
