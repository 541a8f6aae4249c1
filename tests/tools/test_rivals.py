"""A model beside its rivals, from end to end."""

import numpy as np
import pyarrow as pa
import pytest

import relflow as rf
from relflow_tools import rivals


def shoppers(count, seed):
    random = np.random.default_rng(seed)
    x = random.normal(size=count)
    bought = [[f"p{each}" for each in random.choice(30, 4, replace=False)] for _ in range(count)]
    return pa.table(
        {
            "x": x,
            "orders": [[{"sku": sku, "days_ago": 9.0 - at} for at, sku in enumerate(row)] for row in bought],
            "churned": random.random(count) < 1 / (1 + np.exp(-3 * x)),
            "spend": 10 * x + random.normal(size=count),
            "tier": [f"t{each}" for each in random.integers(12, size=count)],
            "basket": [[*row[2:], f"p{random.integers(30)}"] for row in bought],
        }
    )


@pytest.fixture(scope="module")
def model():
    model = rf.Model.xs(
        x=rf.Number(),
        orders=rf.Branch(length=4, sku=rf.Category(), days_ago=rf.Number()),
        churned=rf.Boolean(mask=True),
        spend=rf.Number(mask=True),
        tier=rf.Category(mask=True, topk=2),
        basket=rf.Set(mask=True, topk=5),
    )
    model.fit(shoppers(300, 0), validate=None, max_epochs=1)
    return model


@pytest.fixture(scope="module")
def results(model):
    return rivals.compete(model, shoppers(200, 1), train=shoppers(300, 0))


def test_model_scores_are_those_of_evaluate(model, results):
    metrics = model.evaluate(shoppers(200, 1))
    assert [each.metric for each in results.contests] == ["log_loss", "rmse", "log_loss", "ndcg_at_5"]
    for each in results.contests:
        assert each.score == pytest.approx(metrics[each.address][each.metric], rel=1e-4)
