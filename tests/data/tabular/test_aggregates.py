"""The features of nested records, against plain loops over Python lists."""

import math
from dataclasses import replace
from statistics import fmean

import numpy as np
import pytest

from relflow_data.tabular.aggregates import Summaries, features
from relflow_data.tabular.arrays import NUMPY, Groups
from relflow_data.tabular.levels import Level
from relflow_data.tabular.planning import plan_for


def customers(count, seed):
    """None is a null number, and -1 a null label. Some lists are empty, and some orders are hidden."""
    random = np.random.default_rng(seed)

    def number():
        return None if random.random() < 0.2 else float(np.float32(random.normal(2, 3)))

    def order(age):
        lines = [{"price": number(), "sku": int(random.integers(-1, 4))} for _ in range(random.integers(4))]
        shown = {"total": number(), "age": float(age), "kind": int(random.integers(-1, 3)), "lines": lines}
        return shown if random.random() < 0.85 else {"total": None, "age": None, "kind": -1, "lines": []}

    ages = (sorted(random.choice(100, random.integers(7), replace=False), reverse=True) for _ in range(count))
    return [{"income": number(), "sku": int(random.integers(4)), "orders": list(map(order, each))} for each in ages]


def level_of(rows):
    def listed(parents, numbers, label, **more):
        items = [item for each in parents for item in each]
        return Level(
            len(items),
            np.array([[item[name] for item in items] for name in numbers], np.float32),
            (np.array([item[label] for item in items], np.int64),),
            owner=np.array([at for at, each in enumerate(parents) for _ in each], np.int64),
            sizes=np.array([len(each) for each in parents], np.int64),
            after=np.array([len(each) - 1 - at for each in parents for at in range(len(each))], np.int64),
            **more,
        )

    orders = [order for row in rows for order in row["orders"]]
    same = np.array([line["sku"] == row["sku"] for row in rows for line in lines_of(row)], np.bool_)
    lines = listed([order["lines"] for order in orders], ["price"], "sku", matches={"sku": same})
    shown = np.array([order["age"] is not None for order in orders], np.bool_)
    outer = listed([row["orders"] for row in rows], ["total", "age"], "kind", lists=(lines,), counted=shown, age=1)
    incomes = np.array([[row["income"] for row in rows]], np.float32)
    return Level(len(rows), incomes, (np.array([row["sku"] for row in rows]),), (outer,))


def lines_of(row):
    return [line for order in row["orders"] for line in order["lines"]]


def shown(row):
    return [order for order in row["orders"] if order["age"] is not None]


def values(items, name, **wanted):
    chosen = (item for item in items if all(item[key] == value for key, value in wanted.items()))
    return [item[name] for item in chosen if item[name] is not None]


def of(how, given):
    return how(given) if given else math.nan


def totals(row, **wanted):
    return values(row["orders"], "total", **wanted)


def faded(row, half_life):
    return sum(order["total"] / (1 + order["age"] / half_life) ** 2 for order in shown(row) if order["total"])


ROWS = customers(80, 0)
RECORDS = level_of(ROWS)
PLAN = plan_for(RECORDS)
(ORDERS,) = PLAN.lists
#: A block of the orders' features, and one that it must have. A case is skipped if there is no such block any more.
EXPECTED = [
    ("size", lambda row: len(row["orders"])),
    ("mean", lambda row: of(fmean, totals(row))),
    ("sum", lambda row: sum(totals(row))),
    ("most", lambda row: of(max, totals(row))),
    ("least", lambda row: of(min, totals(row))),
    ("first", lambda row: of(lambda each: each[0], totals(row))),
    ("last", lambda row: of(lambda each: each[-1], totals(row))),
    ("spread", lambda row: of(lambda each: fmean(abs(one - fmean(each)) for one in each), totals(row))),
    ("distinct 0", lambda row: len({order["kind"] for order in row["orders"]} - {-1})),
    ("counts 0", lambda row: sum(order["kind"] == 1 for order in row["orders"])),
    ("shares 0", lambda row: of(fmean, [order["kind"] == 2 for order in shown(row)])),
    ("codes last", lambda row: of(lambda each: each[-1], [o["kind"] for o in row["orders"] if o["kind"] >= 0])),
    ("kinds 0", lambda row: of(fmean, totals(row, kind=1))),
    ("kinds 0", lambda row: of(min, totals(row, kind=0))),
    ("kinds 0", lambda row: of(lambda each: each[-1] - each[0], totals(row, kind=2))),
    ("recent counts", lambda row: sum(order["age"] <= ORDERS.windows[-1] for order in shown(row))),
    ("recent means", lambda row: of(fmean, values(row["orders"][-3:], "total"))),
    ("recent sums", lambda row: faded(row, ORDERS.half_lives[0])),
    # Of the lines within the orders.
    ("sum", lambda row: sum(values(lines_of(row), "price"))),
    ("most", lambda row: of(max, values(lines_of(row), "price"))),
    ("mean", lambda row: of(fmean, [len(order["lines"]) for order in shown(row)])),
    # Of the lines that have the record's own label, and of the orders that have such a line.
    ("sum", lambda row: sum(values(lines_of(row), "price", sku=row["sku"]))),
    ("least", lambda row: of(min, [o["age"] for o in shown(row) if values(o["lines"], "sku", sku=row["sku"])])),
]


def has(matrix, row):
    return np.isclose(matrix, np.array(row, float), rtol=1e-4, atol=1e-4, equal_nan=True).all(axis=1).any()


@pytest.mark.parametrize(("block", "loop"), EXPECTED, ids=[name for name, _ in EXPECTED])
def test_feature_is_what_a_loop_gives(block, loop):
    if block not in Summaries(RECORDS.lists[0], ORDERS, RECORDS.count, NUMPY).outer():
        pytest.skip(f"There is no block called {block!r}.")
    for rows in ROWS, customers(40, 1):
        assert has(features(level_of(rows), PLAN), [loop(row) for row in rows])


def test_records_own_values_are_features_and_only_codes_are_labelled():
    matrix, labelled = features(RECORDS, PLAN), PLAN.labelled()
    assert (matrix.dtype, matrix.shape) == (np.float32, (len(labelled), len(ROWS)))
    assert has(matrix[~labelled], [row["income"] for row in ROWS])
    assert has(matrix[labelled], [row["sku"] for row in ROWS])
    assert set(np.nan_to_num(matrix[labelled]).ravel()) == {0, 1, 2, 3}


def test_records_features_do_not_depend_on_the_other_records():
    assert not all(row["orders"] for row in ROWS[:25])
    alone = np.hstack([features(level_of([row]), PLAN) for row in ROWS[:25]])
    np.testing.assert_array_equal(alone, features(RECORDS, PLAN)[:, :25])


def test_narrowed_plan_gives_just_the_chosen_features():
    matrix = features(RECORDS, PLAN)
    chosen = np.arange(1, len(matrix), 7)
    np.testing.assert_array_equal(features(RECORDS, PLAN.only(chosen)), matrix[chosen])


def test_column_that_falls_along_the_lists_is_taken_for_the_age():
    assert plan_for(replace(RECORDS, lists=(replace(RECORDS.lists[0], age=None),))).lists[0].age == 1


@pytest.mark.parametrize("owner", [[0, 0, 0, 2, 3], [3, 0, -1, 0, 2]], ids=["in runs", "scattered"])
def test_groups_reduce_their_own_items(owner):
    given, groups = [3.0, 1.0, -2.5, 4.0, -7.0], Groups(np.array(owner), 5)
    own = [[value for value, at in zip(given, owner, strict=True) if at == group] for group in range(5)]
    np.testing.assert_array_equal(groups.sums(np.float32([given])), [list(map(sum, own))])
    np.testing.assert_array_equal(groups.maxima(np.float32([given])), [[of(max, each) for each in own]])
