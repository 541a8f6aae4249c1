"""The tools on a model that blends its network with trees."""

import copy
import warnings
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from sklearn.metrics import log_loss

import relflow as rf
from relflow_runtime.blend.refitted_rows import RefittedRows
from relflow_tools import evaluate, explain, monitor, report
from relflow_tools.report import page, plots
from relflow_tools.report.figures import Epoch
from relflow_tools.report.verdict import judge

pytestmark = pytest.mark.filterwarnings("error:These are the validation rows")


def records(count, seed):
    """The network is hardly trained, so whatever a tool finds out about `x` comes from the trees."""
    random, rows = np.random.default_rng(seed), []
    for x, noise in random.normal(size=(count, 2)):
        orders = [{"sku": f"p{random.integers(5)}", "price": random.random()} for _ in range(random.integers(3))]
        y = bool(random.random() < (0.9 if abs(x) > 0.7 else 0.1))
        rows.append({"x": x, "noise": noise, "orders": orders, "y": y, "size": "abc"[np.digitize(x, [-0.3, 0.3])]})
    return pa.Table.from_pylist(rows)


TRAIN, VALIDATE, TEST = records(400, 0), records(150, 1), records(250, 2)


@pytest.fixture(scope="module")
def network():
    orders, targets = (
        rf.Branch(length=4, sku=rf.Category, price=rf.Number),
        {"y": rf.Boolean(mask=True), "size": rf.Category(mask=True, topk=1)},
    )
    model = rf.Model.xs(d_model=8, x=rf.Number, noise=rf.Number, orders=orders, **targets)
    return model.fit(TRAIN, VALIDATE, max_steps=2, enable_progress_bar=False)


@pytest.fixture(scope="module")
def model(network, tmp_path_factory):
    path = tmp_path_factory.mktemp("blend") / "model"
    copy.deepcopy(network).fit_trees(TRAIN, VALIDATE).save(path)
    return rf.Model.load(path)


@pytest.fixture(scope="module")
def found(model):
    with pytest.MonkeyPatch.context() as patch:
        # So that the report overrides the batch size, as it does for a wide table.
        patch.setattr(page, "_MANY_FIELDS", 0)
        patch.setattr(plots, "picture", lambda *_: "")
        return report(model, TEST.append_column("coin", [np.full(len(TEST), 0.5)]), baseline="y=coin")


def chances(model, rows=TEST):
    return model.predict(rows, warn=False).flatten()["y.probability"].to_numpy()


def test_copy_without_trees_is_the_network_even_within_an_override(model, network):
    before = chances(model)
    with model.override("/", batch_size=7):
        alone = model.without_trees()
        np.testing.assert_allclose(chances(model), before, atol=1e-5)
    np.testing.assert_allclose(chances(alone.update("/", batch_size=9)), chances(network), atol=1e-5)
    assert (alone.members, sorted(model.members)) == ({}, ["/size", "/y"])


def test_report_shows_the_weights_and_the_network_alone_on_the_same_rows(found, model, network):
    target, truth = found.figures.targets[0], TEST["y"].to_numpy()
    assert target.blend.weights == model.members["/y"]["weights"]
    assert target.contest.score == pytest.approx(log_loss(truth, chances(model)), rel=1e-4)
    for alone in target.contest.network.score, target.blend.network["log_loss"]:
        assert alone == pytest.approx(log_loss(truth, chances(network)), rel=1e-4)
    assert sum("is a blend of" in line and "network alone" in line for line in found.verdict.summary) == 2
    assert all(words in found._repr_html_() for words in ("Its network alone", "What it is made of", "before it was"))


def test_network_alone_has_no_say_in_the_verdict(found):
    target = found.figures.targets[0]
    assert [each.rival for each in target.contest.standings] == ["coin"]
    better = replace(target.contest, network=replace(target.contest.network, score=0.0, lead=-1, low=-2, high=-0.5))
    verdict = judge(replace(found.figures, targets=[replace(target, contest=better)]))
    assert 'ahead of its best rival, "coin"' in verdict.headline
    assert "behind" not in [each.kind for each in verdict.concerns]


@pytest.mark.parametrize(("weight", "warned"), [(0.1, False), (0.8, True)])
def test_overfitted_network_matters_if_it_has_much_of_the_weight(found, weight, warned):
    target = found.figures.targets[0]
    targets = [replace(target, blend=replace(target.blend, weights={"network": weight, "trees": 1 - weight}))]
    verdict = judge(replace(found.figures, targets=targets, history=[Epoch(0.7, 0.7), Epoch(0.1, 0.6)]))
    assert ("overfitting" in [each.kind for each in verdict.concerns]) == warned


def test_importance_is_the_blends(found):
    first = found.figures.targets[0].importance[0]
    assert (first.address, first.rise > 0.2) == ("/x", True)


def test_explanation_is_the_blends_also_of_a_label_that_is_not_written(model):
    row = int(np.argmax(TEST["x"].to_numpy()))
    told = explain(model, TEST, row, target="y")
    assert told.prediction == pytest.approx(chances(model)[row], abs=1e-5)
    assert (told.fields[0].address, told.fields[0].effect > 0.15) == ("/x", True)
    assert explain(model, TEST, row, target="size", label="a").prediction < 0.05


def test_monitor_compares_the_blends_predictions_with_the_blends(model):
    assert not monitor(model, TEST).moved
    moved = monitor(model, TEST.set_column(0, "x", [np.full(len(TEST), 2.0)])).shifts
    assert "/y/probability" in [each.address for each in moved if each.moved]


def test_validation_rows_are_known_again_in_any_order_type_and_part(model, network, tmp_path):
    other = VALIDATE.set_column(0, "x", VALIDATE["x"].cast(pa.float32())).take(np.arange(149, 0, -4))
    pq.write_table(other, tmp_path / "some.parquet")
    with pytest.warns(rf.RelflowWarning, match="These are the validation rows"):
        evaluate(model, tmp_path / "some.parquet")
    assert [model.refitted_on(each) for each in (VALIDATE, TEST, TEST[:30], VALIDATE[:1])] == [True] + [False] * 3
    assert not network.refitted_on(VALIDATE)


def test_report_gives_no_verdict_on_the_validation_rows(model, found, monkeypatch):
    monkeypatch.setattr(plots, "picture", lambda *_: "")
    with warnings.catch_warnings(action="ignore", category=rf.RelflowWarning):
        verdict = report(model, VALIDATE, rows=60).verdict
    assert (verdict.level, verdict.concerns[0].kind, found.figures.refitted) == ("poor", "refitted", False)
    assert "cannot judge" in verdict.headline


@pytest.mark.parametrize("kinds", [3, 300, 3_000, 10**9])
def test_fresh_rows_are_not_taken_for_validation_rows_however_often_records_repeat(kinds):
    random = np.random.default_rng(0)

    def hashes(count):
        return random.integers(kinds, size=count).astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(20)

    for _ in range(20):
        rows = RefittedRows.of(own := hashes(500))
        assert not any(rows.hold(hashes(count)) for count in (1, 10, 30, 500, 5_000))
        assert kinds < 3_000 or rows.hold(own)
    if kinds > 3_000:
        assert np.unpackbits(rows.bits).mean() > 1 / 3
