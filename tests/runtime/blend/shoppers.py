"""Customers whose answers trees learn at once, and a network that has had too few steps to."""

import functools
from unittest import mock

import numpy as np

import relflow as rf
from relflow_data.tabular.boosting import Settings
from relflow_runtime.blend import teaching
from tests.runtime.records import fitted


def shoppers(count, seed):
    random, rows = np.random.default_rng(seed), []
    for _ in range(count):
        orders = [
            {"sku": f"s{random.integers(6)}", "price": float(random.normal()), "tags": ["a", "b"][: random.integers(3)]}
            for _ in range(random.integers(4))
        ]
        age, town, noise = float(random.normal()), "nsw"[random.integers(3)], random.normal(0, 0.3, 3)
        answers = {
            "churns": bool(age + noise[0] > 0),
            "tier": ["low", "mid", "top"][int(np.digitize(age + noise[1], [-0.4, 0.4]))],
            "next": {"spend": sum(each["price"] for each in orders) + float(noise[2])},
        }
        known = {name: None if random.random() < 0.1 else value for name, value in answers.items()}
        rows.append({"age": age, "town": town, "orders": orders, **known})
    return rows


TRAIN, VALIDATE, TEST = shoppers(256, 0), shoppers(80, 1), shoppers(80, 2)
TARGETS = {
    "churns": rf.Boolean(mask=True),
    "tier": rf.Category(mask=True),
    "next": rf.Branch(spend=rf.Number(mask=True)),
}


def declared(**fields):
    orders = rf.Branch(length=4, sku=rf.Category, price=rf.Number, tags=rf.Set)
    inputs = {"d_model": 8, "batch_size": 64, "age": rf.Number, "town": rf.Category, "orders": orders}
    return rf.Model.xs(**inputs | (fields or {"churns": TARGETS["churns"]}))


def few_rounds():
    """So that a test's trees take a moment."""
    return mock.patch.object(teaching, "Settings", functools.partial(Settings, rounds=80))


def blended(model=None, train=TRAIN, validate=VALIDATE, **options):
    with few_rounds():
        return fitted(model or declared(), train, validate, trees=True, **options)


@functools.cache
def of_three_targets():
    """Shared, so copy it to change it."""
    return blended(declared(**TARGETS))


def written(model, rows=TEST, **options):
    return model.predict(rows, warn=False, **options).to_pylist()
