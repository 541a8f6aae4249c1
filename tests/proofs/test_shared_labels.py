"""Matching and pointing work on labels that training never met. Without sharing, the same records teach neither."""

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

import relflow as rf

ROWS, HELD_OUT, ITEMS = 1500, 500, 4


def records():
    """No label is in two records, so every held-out one is new. Each record has two dear lines and two cheap."""
    random, rows = np.random.default_rng(0), []
    for number in range(ROWS + HELD_OUT):
        prices, asked = (random.permutation(ITEMS) + random.random(ITEMS)) / ITEMS, random.integers(ITEMS)
        lines = [{"sku": f"{number}-{place}", "price": price} for place, price in enumerate(prices.tolist())]
        rows.append(
            {
                "lines": lines,
                "asked": lines[asked]["sku"],
                "asked_is_dear": bool(prices[asked] > 0.5),
                "dearest": lines[prices.argmax()]["sku"],
                "dear": [line["sku"] for line in lines if line["price"] > 0.5],
            }
        )
    return rows


def held_out(vocabulary, **fields):
    rows, lines = records(), rf.Branch(length=ITEMS, sku=rf.Category(vocabulary=vocabulary), price=rf.Number)
    model = rf.Model.xs(d_model=32, batch_size=32, lines=lines, **fields)
    model.fit(rows[:ROWS], None, max_epochs=3, enable_progress_bar=False)
    return rows[ROWS:], model.predict(rows[ROWS:]).to_pylist()


def matching_auc(vocabulary):
    rows, output = held_out(vocabulary, asked=rf.Category(vocabulary=vocabulary), asked_is_dear=rf.Boolean(mask=True))
    return roc_auc_score(
        [row["asked_is_dear"] for row in rows], [each["asked_is_dear"]["probability"] for each in output]
    )


def pointing_accuracies(vocabulary):
    target = {"mask": True, "vocabulary": vocabulary, "sample_above": 64, "negatives": 64}
    rows, output = held_out(vocabulary, dearest=rf.Category(**target), dear=rf.Set(threshold=0.5, **target))
    pairs = list(zip(rows, output, strict=True))
    sets = [{member["value"] for member in each["dear"]["members"]} == set(row["dear"]) for row, each in pairs]
    return np.mean([each["dearest"]["value"] == row["dearest"] for row, each in pairs]), np.mean(sets)


def test_the_item_with_the_asked_label_is_found_among_labels_never_seen():
    assert matching_auc("sku") >= 0.95


def test_without_sharing_the_item_is_not_found():
    assert matching_auc(None) == pytest.approx(0.5, abs=0.08)


def test_labels_never_seen_are_predicted_from_the_items_that_hold_them():
    assert min(pointing_accuracies("sku")) >= 0.8


def test_without_sharing_no_new_label_is_predicted():
    assert pointing_accuracies(None) == (0, 0)
