"""What rivals make of nested records, against plain loops."""

import datetime
import math
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest

import relflow as rf
from relflow_tools.rivals.features import features
from relflow_tools.rivals.levels import Layout, flattened
from relflow_tools.rivals.questions import Choice, Material, Ranking, YesOrNo


def scores(question, rows):
    table = pa.Table.from_pylist(rows)
    tables = [table[:-200], table[-200:-100], table[-100:]]
    material = Material(tables, flattened(tables, Layout({("y",)})))
    return {name: np.nanmean(each) for name, each in question.rivals(material, material.truths(("y",)))}


def test_features_are_the_same_a_few_records_at_a_time(monkeypatch):
    random = np.random.default_rng(0)

    def lines():
        return [{"c": f"c{random.integers(4)}", "n": random.normal()} for _ in range(random.integers(4))]

    rows = [{"c": f"c{n % 5}", "orders": [{"lines": lines()} for _ in range(n % 4)]} for n in range(60)]
    records = flattened([pa.Table.from_pylist(rows)], Layout())
    whole = features(records).matrix
    monkeypatch.setattr("relflow_tools.rivals.features._ITEMS_AT_ONCE", 7)
    np.testing.assert_array_equal(features(records).matrix, whole)
    bought = [[line for order in row["orders"] for line in order["lines"]] for row in rows]
    own = [sum(line["n"] for line in each if line["c"] == row["c"]) for row, each in zip(rows, bought, strict=True)]
    assert np.isclose(whole, own, atol=1e-5).all(axis=1).any()


def test_ndcg_counts_every_true_label_once():
    truths = [["a", "b", "new", "a"], ["c"], [], None, ["a", "b", "c", "d", "e"]]
    ranked = [["x", "a", "a", "b"], [], ["a"], ["a"], ["e", "d", "c"]]
    rows = np.repeat(range(5), list(map(len, ranked)))
    found = Ranking(3).scores(pa.array(truths), rows, pa.array([each for row in ranked for each in row]))
    gains = [1 / math.log2(place + 2) for place in range(3)]
    np.testing.assert_allclose(found, [gains[1] / sum(gains), 0, math.nan, math.nan, 1])


def test_other_rows_change_no_feature_of_training():
    def table(labels, age):
        return pa.table({"c": labels, "items": [[{"c": each, "days_ago": age + len(each)}] for each in labels]})

    train = table(["a", "bb", "bb"], 1.0)
    alone, beside = (features(flattened([train, *more], Layout())) for more in ([], [table(["z", "a", "a"], 50.0)]))
    np.testing.assert_array_equal(alone.matrix, beside.matrix[:, :3])


def test_list_is_read_in_the_models_order():
    items = [{"at": 2, "n": 5.0}, {"at": 3, "n": 1.0}, {"at": 1, "n": 9.0}]
    records = flattened([pa.table({"items": [items, items]})], Layout(orders={("items",): (("at",), True)}))
    assert records.lists[0].numbers["items", "n"].tolist() == [1, 5, 9] * 2


@pytest.mark.parametrize(
    "column",
    [
        pa.array([datetime.date(2020, 1, 1), datetime.date(2021, 2, 3), None]),
        pa.array([0, 10**9, None], pa.timestamp("s", "Europe/Paris")),
        pa.array([0, 100, None], pa.time32("s")),
        pa.array([0, 100, None], pa.duration("ms")),
        pa.array([Decimal("1.5"), Decimal("2.5"), None]),
        pa.array([1e300, 1.0, math.inf]),
        pa.array(np.array([1, 2, 3], np.float16)),
        pa.array([b"\xff", b"\xfe", None]),
        pa.array([b"\xff" * 16, b"\xfe" * 16, None], pa.uuid()),
        pa.array(["a", "b", None]).dictionary_encode(),
        pa.array([[("a", 1)], [("a", 2), ("b", 3)], None], pa.map_(pa.string(), pa.int8())),
        pa.array([[1, 2], [2, 1], None], pa.list_(pa.float32(), 2)),
        pa.array([[[1], []], [[2, 3]], None]),
        pa.array([{"a": {"b": [True]}}, {"a": {"b": [False, None]}}, None]),
    ],
    ids=lambda column: str(column.type),
)
def test_every_kind_of_column_tells_its_values_apart(column):
    tables = [pa.table({"c": column}), pa.table({"c": column[1:]}), pa.table({"c": pa.nulls(1)})]
    matrix = np.nan_to_num(features(flattened(tables, Layout())).matrix.T, nan=-1)
    assert (matrix[0] != matrix[1]).any()
    np.testing.assert_array_equal(matrix[1:3], matrix[3:5])


def test_column_of_another_kind_is_refused_by_name():
    with pytest.raises(rf.DataError, match=r"price cannot be read alike .* double and string"):
        flattened([pa.table({"price": [1.5]}), pa.table({"price": ["cheap"]})], Layout())


def test_trees_find_the_items_that_match_the_records_own_label():
    random, rows = np.random.default_rng(0), []
    for _ in range(500):
        own, *held = (f"c{each}" for each in random.choice(200, 5, replace=False))
        y = bool(random.integers(2))
        rows.append({"c": own, "y": y, "items": [{"c": each} for each in [own if y else held[0], *held[1:]]]})
    assert scores(YesOrNo(), rows)["boosted trees"] < 0.1


def test_linear_model_reads_the_words_of_prose():
    random, rows = np.random.default_rng(0), []
    for row in range(400):
        y = bool(random.integers(2))
        rows.append({"y": y, "review": f"Order {row} was {'great' if y else 'awful'}, I must say"})
    assert scores(YesOrNo(), rows)["label counts"] < 0.2


def test_buy_it_again_ranks_own_labels_by_count_even_if_they_are_numbers():
    rows = []
    for row in range(230):
        lines = [{"sku": 100 + row + each, "quantity": 1} for each in (0, 1, 1, 2, 2, 2)]
        rows.append({"orders": [{"lines": lines[:2]}, {"lines": lines[2:]}], "y": [101 + row]})
    assert scores(Ranking(3), rows)["buy it again"] == pytest.approx(1 / math.log2(3))


def test_answer_among_very_many_labels_is_found_in_the_records_own():
    random = np.random.default_rng(0)
    held = [[f"p{each}" for each in random.choice(60, 3, replace=False)] for _ in range(450)]
    found = scores(Choice(), [{"held": each, "y": each[random.integers(1, 3)]} for each in held])
    assert math.log(2) * 0.9 < found["trees over own labels"] < 1.2 < found["boosted trees"]
