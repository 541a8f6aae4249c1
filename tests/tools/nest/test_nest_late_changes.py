"""Corrections and waits that end late, in small examples of what the drawn databases of test_nest_leakage found."""

from pathlib import Path

import pyarrow.parquet as pq
import pytest

import relflow as rf
from relflow_tools import nest

MONTHS = {"from": "2024-02-01", "to": "2024-04-01", "every": "1 month"}
ORDERS = {"file": "orders.csv", "key": "id", "time": "time", "until": "2025-01-01"}


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def nested(spec, **files):
    """The records of the first split."""
    for name, lines in files.items():
        Path(f"{name}.csv").write_text("\n".join(lines))
    return pq.read_table(nest(spec, "records" if "splits" in spec else "records.parquet").files[0].path).to_pylist()


def test_row_that_is_corrected_out_of_its_tables_filter_goes():
    orders = [
        "id,customer,time,status",
        "1,7,2024-01-05 10:00:00,paid",
        "2,7,2024-01-06 10:00:00,paid",
        "1,7,2024-02-05 10:00:00,void",
        "1,7,2024-03-05 10:00:00,paid",
    ]
    spec = {
        "tables": {"orders": ORDERS | {"where": "status != 'void'"}},
        "records": {"group": "customer", "lists": {"orders": {"fields": ["id"]}}},
    }
    got = nested(spec | {"cutoffs": MONTHS}, orders=orders)
    assert [[each["id"] for each in row["orders"]] for row in got] == [[1, 2], [2], [1, 2]]
    assert nested(spec, orders=orders[:-1]) == [{"customer": 7, "orders": [{"id": 2}]}]


def test_rows_are_not_joined_by_a_key_that_a_correction_moves():
    items = {"file": "items.csv", "lookup": {"orders": "id"}, "time": "orders.time"}
    spec = {
        "tables": {"orders": ORDERS, "items": items | {"derive": {"customer": "orders.customer"}}},
        "cutoffs": MONTHS,
        "records": {
            "table": "orders",
            "group": "customer",
            "lists": {"items": {"table": "items", "fields": ["price"]}},
        },
    }
    orders = ["id,customer,time", "1,7,2024-01-05 10:00:00", "1,8,2024-02-05 10:00:00"]
    with pytest.raises(rf.SchemaError, match=r"items\.customer changes with time, as to '8'"):
        nested(spec, orders=orders, items=["id,price", "1,5"])


def waits(orders, **churn):
    spec = {
        "tables": {"orders": ORDERS},
        "cutoffs": {"each": "event"},
        "records": {},
        "targets": {"churn": {"observed": "true"} | churn},
        "splits": {"test": "2024-02-01"},
    }
    return [tuple(row["churn"].values()) for row in nested(spec, orders=orders)]


def test_correction_after_the_split_leaves_its_wait_alone():
    orders = ["id,time,tenure", "1,2024-01-05 12:00:00,3", "2,2024-01-06 12:00:00,40", "1,2024-02-05 12:00:00,9"]
    assert waits(orders, duration="tenure", known="time + tenure * INTERVAL 1 DAY") == [(3, True), (25.5, False)]


def test_censored_wait_does_not_betray_the_day_on_which_it_ends():
    orders = ["id,time,ended", "1,2024-01-02,2024-01-12", "2,2024-01-22,2024-02-03", "3,2024-01-22,2024-09-01"]
    orders += ["4,2024-01-23,2024-01-29"]
    assert waits(orders, duration="ended - time", known="ended") == [(10, True), (10, False), (10, False), (6, True)]


def test_window_reads_a_corrected_lookup():
    spec = {
        "tables": {
            "orders": ORDERS | {"lookup": {"tiers": "seller"}},
            "tiers": {"file": "tiers.csv", "key": "seller", "time": "since"},
        },
        "cutoffs": MONTHS | {"to": "2024-02-01"},
        "records": {"table": "orders", "group": "seller"},
        "targets": {"tier": {"window": "28 days", "value": "max(tiers.tier)"}},
    }
    orders = ["id,seller,time", "1,7,2024-01-05 10:00:00", "2,7,2024-02-10 10:00:00"]
    tiers = ["seller,since,tier", "7,2024-01-01 10:00:00,1", "7,2024-02-05 10:00:00,2"]
    assert [row["tier"] for row in nested(spec, orders=orders, tiers=tiers)] == [2]


def test_row_that_is_corrected_into_its_tables_filter_is_not_seen_before():
    orders = [
        "id,customer,time,sent,status",
        "1,7,2024-01-05 10:00:00,2024-01-08 10:00:00,void",
        "2,7,2024-01-06 10:00:00,2024-01-09 10:00:00,paid",
        "1,7,2024-02-05 10:00:00,2024-01-08 10:00:00,paid",
    ]
    spec = {
        "tables": {"orders": ORDERS | {"where": "status = 'paid'"}},
        "cutoffs": MONTHS,
        "records": {"group": "customer", "lists": {"sent": {"time": "sent", "fields": ["id"]}}},
    }
    assert [[each["id"] for each in row["sent"]] for row in nested(spec, orders=orders)] == [[2], [1, 2], [1, 2]]
    events = nested(spec | {"cutoffs": {"each": "event"}, "records": {}}, orders=orders)
    assert [(row["id"], row["cutoff"].month) for row in events] == [(2, 1), (1, 2)]


def test_tables_filter_does_not_see_a_later_plain_time():
    spec = {
        "tables": {"orders": {"file": "orders.csv", "time": "time", "where": "sent IS NULL"}},
        "cutoffs": {"from": 5, "to": 15, "every": 10},
        "records": {"group": "customer", "fields": {"unsent": "count(*)"}},
        "targets": {"next": {"wait": "time", "time": "sent"}},
    }
    got = nested(spec, orders=["customer,time,sent", "7,1,10", "7,2,"])
    assert [row["unsent"] for row in got] == [2, 1]
