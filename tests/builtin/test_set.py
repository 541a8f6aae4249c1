import numpy as np
import pyarrow as pa
import pytest
from sklearn import metrics

import relflow as rf

TAGS = list("abcdefgh")


def embeddings(model, sets):
    return np.array(model.predict(pa.table({"x": sets}))["embedding"].to_pylist())


@pytest.fixture(scope="module")
def reader():
    model = rf.Model.xs(x=rf.Set, embed=True)
    model.encode([{"x": ["b", "a", "b"]}, {"x": ["c", None, "a"]}, {"x": None}, {"x": []}], strata="train")
    return model


def tagged(rows, seed):
    """Each group has three tags that are likely, independently."""
    random = np.random.default_rng(seed)
    groups = random.integers(0, 4, rows)
    chances = np.where((np.arange(8) - 2 * groups[:, None]) % 8 < 3, 0.8, 0.1)
    present = random.random(chances.shape) < chances
    return pa.table({"group": groups, "y": [list(np.array(TAGS)[row]) for row in present]}), present, chances


def tagger(**options):
    return rf.Model.xs(group=rf.Category, y=rf.Set(mask=True, **options))


@pytest.fixture(scope="module")
def trained():
    return tagger(threshold=0.0).fit(tagged(3000, 0)[0], max_epochs=8, enable_progress_bar=False)


def like(trained, **options):
    model = tagger(**options)
    model.load_state_dict(trained.state_dict())
    return model


def members(model, table):
    return model.predict(table).flatten()["y.members"].to_pylist()


def matrix(model, table):
    return np.array(
        [[m["probability"] for m in sorted(row, key=lambda m: m["value"])] for row in members(model, table)]
    )


def test_members_are_the_labels_and_count_once_per_set(reader):
    assert list(rf.Set.counts(reader, "/x").items()) == [("b", 1), ("a", 2), ("c", 1)]


def test_unknown_members_empty_and_null_are_different_inputs(reader):
    rows = embeddings(reader, [["a", "y", "z"], ["a", "y"], ["a"], ["y"], [], None])
    distances = np.linalg.norm(rows[:, None] - rows[None], axis=2)
    assert (distances + np.eye(6) > 1e-3).all()


def test_order_repeats_and_the_identity_of_unknown_members_change_nothing(reader):
    first, *others = embeddings(reader, [["a", "c", "y", "z"], ["z", "c", "y", "a", "c", "z"], ["a", "c", "p", "q"]])
    assert np.allclose(others, first, atol=1e-6)


@pytest.mark.parametrize("kind", [pa.large_list, pa.list_view, lambda item: pa.list_(item, 2)])
def test_every_kind_of_list_is_a_set(reader, kind):
    sets = [["a", "b"], None, ["c", "z"]]
    assert np.allclose(embeddings(reader, pa.array(sets, kind(pa.string()))), embeddings(reader, sets))


@pytest.mark.parametrize(("value", "remedy"), [("a", "Wrap each value in a list"), ([["a"]], "single values")])
def test_what_is_not_a_list_of_labels_is_refused(reader, value, remedy):
    with pytest.raises(rf.DataError, match=f"/x: row 1 has .*{remedy}"):
        reader.predict([{"x": None}, {"x": value}])


def test_membership_probabilities_are_independent_and_calibrated(trained):
    table, _, chances = tagged(100, 1)
    assert np.abs(matrix(trained, table) - chances).max() < 0.07


def test_threshold_and_topk_select_from_the_same_probabilities(trained):
    table = tagged(20, 1)[0]
    everything = members(trained, table)
    assert members(like(trained, topk=2), table) == [row[:2] for row in everything]
    likely = [[member for member in row if member["probability"] >= 0.5] for row in everything]
    assert members(like(trained, threshold=0.5), table) == likely
    assert members(like(trained, threshold=0.5, topk=5), table) == likely
    assert members(like(trained, threshold=1.0), table) == [[]] * 20


def test_metrics_match_a_direct_computation(trained):
    table, present, _ = tagged(300, 1)
    predicted, filled = matrix(trained, table), present.any(axis=1)
    hits = np.take_along_axis(present, np.argsort(-predicted)[:, :3], axis=1).sum(axis=1)
    scores = like(trained, topk=3).evaluate(table)["/y"]
    assert scores["log_loss"] == pytest.approx(8 * metrics.log_loss(present.ravel(), predicted.ravel()), rel=1e-5)
    assert scores["recall_at_3"] == pytest.approx((hits[filled] / present.sum(axis=1)[filled]).mean())
    assert scores["ndcg_at_3"] == pytest.approx(metrics.ndcg_score(present[filled], predicted[filled], k=3), abs=1e-6)


def test_coverage_counts_memberships(trained):
    scores = trained.evaluate([{"group": 0, "y": ["a", "new", "newer"]}, {"group": 0, "y": ["b"]}])["/y"]
    assert (scores["coverage"], scores["recall_at_10"]) == (0.5, 1.0)
    assert scores["all_recall_at_10"] == pytest.approx((1 / 3 + 1) / 2)


def test_p_unavailable_hides_input_members_and_keeps_answers():
    model = rf.Model.xs(x=rf.Set(p_unavailable=1.0, mask=rf.Mask(query="hide", reconstruct=True)))
    field = model.encode([{"x": ["a", "b"], "hide": False}, {"x": ["b", "c"], "hide": True}], strata="train")["/x"]
    assert (field.members.tolist(), field.answers.tolist()) == ([-1, -1], [1, 2])
    assert rf.Set.counts(model, "/x") == {"a": 1, "b": 2, "c": 1}
