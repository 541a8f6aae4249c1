"""`draft` makes the questions itself: about each entity, at cutoffs of its own choosing."""

from datetime import timedelta

import numpy as np
import pandas as pd
import pytest

import relflow as rf
from relflow_tools.draft import draft
from relflow_tools.nest import nest

CUSTOMERS = 150
AGAIN = {"predict": "count(*) > 0", "window": "30 days"}


@pytest.fixture
def shop():
    """Customers order at their own pace. Each has a favourite product, and an order has three lines."""
    draw = np.random.default_rng(0)
    names = np.array([f"c{each:03}" for each in range(CUSTOMERS)])
    who = np.repeat(np.arange(CUSTOMERS), draw.integers(2, 30, CUSTOMERS))
    placed = pd.Timestamp("2024-01-01") + pd.to_timedelta(draw.integers(0, 300 * 86_400, len(who)), "s")
    orders = pd.DataFrame({"order_id": np.arange(len(who)) + 5_000, "customer_id": names[who], "placed": placed})
    skus = np.where(draw.random(3 * len(who)) < 0.3, who.repeat(3), draw.integers(0, 1_500, 3 * len(who)))
    lines = {"order_id": orders.order_id.to_numpy().repeat(3), "sku": [f"s{each}" for each in skus]}
    return {
        "customers": pd.DataFrame({"customer_id": names, "country": draw.choice(["DE", "FR"], CUSTOMERS)}),
        "orders": orders,
        "lines": pd.DataFrame(lines | {"price": draw.uniform(1, 9, len(skus)).round(2)}),
    }


def drafted(folder, tables, source="", **asked):
    """The spec, and the records of all its splits."""
    for name, table in tables.items():
        table.to_parquet(folder / f"{name}.parquet")
    spec = draft(folder / source, folder / "spec.yaml", **asked).spec
    files = nest(folder / "spec.yaml", folder / "records").files
    assert [each.records > 0 for each in files] == [True] * 3
    return spec, pd.concat([pd.read_parquet(each.path) for each in files])


def coming(rows, record, window=timedelta(30)):
    ahead = rows.placed - record.cutoff
    return rows[(rows.customer_id == record.customer_id) & (ahead >= 0 * window) & (ahead < window)]


def test_two_tables_give_each_customer_their_earlier_orders(tmp_path, shop):
    del shop["lines"]
    spec, records = drafted(tmp_path, shop, each="customers", of="orders", **AGAIN)
    orders = shop["orders"]
    assert spec["cutoffs"]["every"] == "30 days"
    assert spec["records"]["fields"] == ["country"]
    for record in records.iloc[::17].itertuples():
        assert record.y == bool(len(coming(orders, record)))
        assert len(record.orders) == sum((orders.customer_id == record.customer_id) & (orders.placed < record.cutoff))


def test_events_may_lie_two_links_from_the_entity(tmp_path, shop):
    _, records = drafted(tmp_path, shop, each="customers", of="lines", predict="sum(price)", window="30 days")
    lines = shop["lines"].merge(shop["orders"])
    for record in records.iloc[::17].itertuples():
        assert record.y == pytest.approx(coming(lines, record).price.sum())


def test_a_list_of_labels_is_predicted_from_the_same_labels_however_many_there_are(tmp_path, shop):
    flat = shop["lines"].merge(shop["orders"]).merge(shop["customers"])
    asked = {"each": "customer_id", "predict": "list(DISTINCT sku)", "window": "30 days", "where": "sku != 's1'"}
    spec, records = drafted(tmp_path, {"flat": flat}, "flat.parquet", **asked)
    assert spec["records"]["fields"] == ["country"]
    assert "country" not in spec["records"]["lists"]["orders"]["fields"]
    for record in records.iloc[::17].itertuples():
        assert set(record.y) == set(coming(flat, record).sku) - {"s1"}
        earlier = flat[(flat.customer_id == record.customer_id) & (flat.placed < record.cutoff)]
        assert {line["sku"] for order in record.orders for line in order["lines"]} == set(earlier.sku)


def test_times_may_be_plain_numbers(tmp_path, shop):
    orders = shop["orders"].assign(placed=shop["orders"].placed.dt.day_of_year)
    asked = {"each": "customer_id", "time": "placed", "predict": "count(*)", "window": 30}
    _, records = drafted(tmp_path, {"orders": orders}, **asked)
    for record in records.iloc[::17].itertuples():
        assert record.y == len(coming(orders, record, 30))


def test_a_table_of_only_some_entities_describes_them_and_leaves_no_other_out(tmp_path, shop):
    tables = {"orders": shop["orders"], "survey": shop["customers"].iloc[:60]}
    _, records = drafted(tmp_path, tables, each="customer_id", of="orders", **AGAIN)
    countries = records.groupby("customer_id").country.last()
    assert len(countries) == CUSTOMERS
    assert countries.dropna().to_dict() == tables["survey"].set_index("customer_id").country.to_dict()


@pytest.mark.parametrize(
    ("changed", "said"),
    [
        ({"window": "1 year"}, "shorter --window"),
        ({"window": "soon"}, "not a length of time"),
        ({"predict": "order_id"}, "--predict"),
        ({"predict": "count(*) > 99"}, "nothing to learn"),
        ({"each": "customer"}, "neither a table nor a column"),
        ({"known": "placed"}, "--known belongs to the other way"),
    ],
)
def test_a_question_that_cannot_be_answered_says_what_to_pass(tmp_path, shop, changed, said):
    shop["orders"].to_parquet(tmp_path / "orders.parquet")
    with pytest.raises(rf.RelflowError, match=said):
        draft(tmp_path, **{"each": "customer_id", **AGAIN} | changed)
