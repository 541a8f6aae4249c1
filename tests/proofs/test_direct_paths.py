"""Few records with many labels, and many kinds of measurement in one column, are learned by the parts made for them."""

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

import relflow as rf

HELD_OUT, LABELS, KINDS = 400, 300, 12


def declared(items, **options):
    return rf.Model.xs(d_model=32, batch_size=16, y=rf.Boolean(mask=True), items=items, **options)


def held_out_auc(model, rows, epochs):
    model.fit(rows[HELD_OUT:], None, max_epochs=epochs, enable_progress_bar=False)
    predicted = model.predict(rows[:HELD_OUT]).flatten()["y.probability"]
    return roc_auc_score([row["y"] for row in rows[:HELD_OUT]], predicted)


def counts_auc(edition=2, direct=True):
    """300 records of 100 items. Each label that is present has an effect, most labels are rare, and `x` is noise."""
    random, shares = np.random.default_rng(0), np.arange(1, LABELS + 1) ** -1.5
    effects, labels = random.normal(size=LABELS), random.choice(LABELS, (HELD_OUT + 300, 100), p=shares / shares.sum())
    sums = np.array([effects[np.unique(own)].sum() for own in labels])
    rows = [
        {"items": [{"label": int(label), "x": random.normal()} for label in own], "y": bool(y)}
        for own, y in zip(labels, sums > np.median(sums), strict=True)
    ]
    model = declared(rf.Branch(length=100, label=rf.Category, x=rf.Number), edition=edition)
    if not direct:
        model.network.leaves["/items/label"].counts.requires_grad_(False)
    return held_out_auc(model, rows, 8)


def measurements_auc(by):
    """The kinds lie at levels from 1 to a million, and vary by 2%. The answer weighs how high each is for its kind."""
    random = np.random.default_rng(0)
    levels, noise = 10 ** random.uniform(0, 6, KINDS), random.normal(size=(HELD_OUT + 500, KINDS))
    answers, values = noise @ random.normal(size=KINDS) > 0, levels * (1 + noise / 50)
    rows = [
        {"items": [{"kind": int(kind), "value": own[kind]} for kind in random.permutation(KINDS)], "y": bool(y)}
        for own, y in zip(values, answers, strict=True)
    ]
    return held_out_auc(declared(rf.Branch(length=KINDS, kind=rf.Category, value=rf.Number(by=by))), rows, 4)


def test_label_counts_are_learned_from_few_records():
    assert counts_auc() >= 0.75


@pytest.mark.parametrize("control", [{"edition": 1}, {"direct": False}], ids=["first edition", "path held at zero"])
def test_without_the_direct_path_few_records_teach_little(control):
    assert counts_auc(**control) <= 0.65


def test_measurements_are_learned_on_the_scale_of_their_kind():
    assert measurements_auc("kind") >= 0.95


def test_without_by_the_measurements_are_lost_among_their_levels():
    assert measurements_auc(None) <= 0.65
