"""Many rare labels fall into a few planted groups, which decide a noisy answer."""

import numpy as np
import pyarrow as pa
import pytest
from sklearn.metrics import adjusted_rand_score

import relflow as rf

GROUPS = 4


def visits(labels, exposures, seed, noise=0.3):
    random = np.random.default_rng(seed)
    shops = random.integers(0, labels, labels * exposures)
    kinds = np.where(random.random(len(shops)) < noise, random.integers(0, GROUPS, len(shops)), shops % GROUPS)
    return pa.table({"shop": shops, "kind": kinds})


def fitted(table, epochs=8, **fields):
    return rf.Model.xs(**fields).fit(table, max_epochs=epochs, enable_progress_bar=False)


def agreement(model):
    assignments = rf.Cluster.assignments(model, "/shop")
    return adjusted_rand_score([shop % GROUPS for shop in assignments], list(assignments.values()))


def test_an_input_recovers_planted_groups():
    assert agreement(fitted(visits(200, 20, 0), shop=rf.Cluster(bounds=(2, 4)), kind=rf.Category(mask=True))) > 0.9


def test_a_target_recovers_planted_groups():
    assert agreement(fitted(visits(200, 20, 0), shop=rf.Cluster(bounds=(2, 4), mask=True), kind=rf.Category)) > 0.9


def test_no_groups_are_found_in_noise():
    model = fitted(visits(200, 20, 0, noise=1), shop=rf.Cluster(bounds=(2, 4)), kind=rf.Category(mask=True))
    assert agreement(model) == pytest.approx(0, abs=0.05)


def test_cluster_beats_category_where_labels_are_many_and_rare():
    train, test = visits(1500, 3, 0), visits(1500, 2, 1)
    cluster, category = (
        fitted(train, 10, shop=datatype, kind=rf.Category(mask=True)).evaluate(test)["/kind"]["log_loss"]
        for datatype in (rf.Cluster(bounds=(2, 6)), rf.Category)
    )
    assert cluster < category - 0.03
