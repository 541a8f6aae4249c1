"""Many rare labels fall into a few planted groups, which decide a noisy answer."""

import math

import numpy as np
import pyarrow as pa
import pytest
from sklearn.metrics import adjusted_rand_score

import relflow as rf

GROUPS, SHOPS, NOISE = 4, 200, 0.3


def visits(labels, exposures, seed):
    random = np.random.default_rng(seed)
    shops = random.integers(0, labels, labels * exposures)
    kinds = np.where(random.random(len(shops)) < NOISE, random.integers(0, GROUPS, len(shops)), shops % GROUPS)
    return pa.table({"shop": shops, "kind": kinds})


def agreement_and_gain(target, clustering):
    """The clusters' agreement with the groups, and how far the held-out log loss is below that of an even guess.

    Knowing the groups gains 0.6, whichever field is predicted. Without `clustering`, no shop can leave its cluster.
    """
    shop, kind = rf.Cluster(bounds=(2, GROUPS), mask=target == "shop"), rf.Category(mask=target == "kind")
    model = rf.Model.xs(shop=shop, kind=kind)
    model.embedder("/shop").table.requires_grad_(clustering)
    model.fit(visits(SHOPS, 20, 0), max_epochs=8, enable_progress_bar=False)
    assignments = rf.Cluster.assignments(model, "/shop")
    loss = model.evaluate(visits(SHOPS, 10, 1))[f"/{target}"]["log_loss"]
    agreement = adjusted_rand_score([shop % GROUPS for shop in assignments], list(assignments.values()))
    return agreement, math.log(SHOPS if target == "shop" else GROUPS) - loss


@pytest.mark.parametrize("target", ["kind", "shop"])
def test_planted_groups_are_recovered_and_predict(target):
    agreement, gain = agreement_and_gain(target, clustering=True)
    assert agreement > 0.9
    assert gain > 0.45


@pytest.mark.parametrize("target", ["kind", "shop"])
def test_without_clustering_the_same_rows_give_neither_groups_nor_predictions(target):
    agreement, gain = agreement_and_gain(target, clustering=False)
    assert agreement == pytest.approx(0, abs=0.05)
    assert gain < 0.05


def test_cluster_beats_category_where_labels_are_many_and_rare():
    train, test = visits(1500, 3, 0), visits(1500, 2, 1)
    cluster, category = (
        rf.Model.xs(shop=datatype, kind=rf.Category(mask=True))
        .fit(train, max_epochs=10, enable_progress_bar=False)
        .evaluate(test)["/kind"]["log_loss"]
        for datatype in (rf.Cluster(bounds=(2, 6)), rf.Category)
    )
    assert cluster < category - 0.03
