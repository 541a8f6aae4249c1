"""A value is null until it is known: examples, each beside the answer that a loop or a glance gives."""

import random
from datetime import date, datetime, timedelta

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import relflow as rf
from relflow_tools import nest

START, DAY = datetime(2024, 1, 1, 10), timedelta(days=1)
APRIL = datetime(2024, 4, 1)


def day(number):
    return None if number is None else START + number * DAY


def at(*days):
    return {"from": str(day(days[0])), "to": str(day(days[-1])), "every": f"{max(days[-1] - days[0], 1)} days"}


@pytest.fixture
def run(tmp_path):
    def run(spec, **tables):
        frames = {name: pa.Table.from_pylist(rows) if isinstance(rows, list) else rows for name, rows in tables.items()}
        summary = nest(spec, tmp_path / ("out" if "splits" in spec else "out.parquet"), tables=frames)
        run.notes = {(note.kind, note.place): note.count for note in summary.notes}
        found = [pq.read_table(file.path).to_pylist() for file in summary.files]
        return found if "splits" in spec else found[0]

    return run


def orders(count=240):
    """Two a day. One in twenty never arrives."""
    draw = random.Random(0)
    return [
        {
            "id": n,
            "shop": n % 3,
            "placed": day(n / 2),
            "promised": day(n / 2 + 10),
            "delivered": None if n % 20 == 7 else day(n / 2 + draw.randint(1, 20)),
        }
        for n in range(count)
    ]


ORDERS = {"key": "id", "time": "placed", "planned": ["promised"]}


def events(records, **more):
    return {"tables": {"orders": ORDERS}, "cutoffs": {"each": "event"}, "records": records, **more}


def test_open_orders_are_those_not_delivered_yet_whether_or_not_they_ever_are(run):
    rows = orders()
    lists = {
        "open": {"by": "shop", "where": "delivered is null", "last": 5, "fields": ["id"]},
        "done": {"by": "shop", "where": "delivered is not null and days_ago > 9", "last": 2, "fields": ["id"]},
        "all": {"by": "shop", "window": "6 days", "fields": [{"took": "delivered.epoch() - epoch(placed)"}]},
    }
    for record, event in zip(run(events({"fields": ["promised"], "lists": lists}), orders=rows), rows, strict=True):
        now = event["placed"]
        past = [row for row in rows if row["shop"] == event["shop"] and row["placed"] < now]
        arrived = [row for row in past if row["delivered"] and row["delivered"] < now]
        assert record["promised"] == event["promised"]
        assert [each["id"] for each in record["open"]] == [row["id"] for row in past if row not in arrived][-5:]
        assert [each["id"] for each in record["done"]] == [r["id"] for r in arrived if r["placed"] < now - 9 * DAY][-2:]
        assert [each["took"] for each in record["all"]] == [
            (row["delivered"] - row["placed"]).total_seconds() if row in arrived else None
            for row in past
            if row["placed"] >= now - 6 * DAY
        ]
    assert run.notes["not_yet_known", "records.lists.all.fields.took"] > 100


def test_events_cannot_be_chosen_by_what_happens_later(run):
    with pytest.raises(rf.SchemaError, match="unknown_targets: drop"):
        run(events({"where": "delivered is not null", "fields": ["shop"]}), orders=orders())


def test_a_key_that_changes_with_time_is_refused(run):
    spec = events({"lists": {"kinds": {"by": "shop", "group": "open", "fields": {"n": "count(*)"}}}})
    spec["tables"] = {"orders": ORDERS | {"derive": {"open": "delivered is null"}}}
    with pytest.raises(rf.SchemaError, match="changes with time"):
        run(spec, orders=orders())


def test_times_written_as_text_and_replaced_columns_are_null_until_they_come(run):
    rows = [row | {"delivered": row["delivered"] and str(row["delivered"])} for row in orders(30)]
    spec = events({"fields": ["delivered"]})
    spec["tables"] = {"orders": ORDERS | {"derive": {"delivered": "day(delivered::timestamp)"}}}
    assert {record["delivered"] for record in run(spec, orders=rows)} == {None}


@pytest.mark.parametrize("time", ["orders.placed", "copied"])
def test_an_event_has_its_own_items_and_they_are_no_part_of_what_follows(run, time):
    rows = orders(40)
    items = [{"id": row["id"], "shop": row["id"], "copied": row["placed"], "n": n} for row in rows for n in (1, 2)]
    lists = {"own": {"table": "items", "fields": ["n"]}, "past": {"table": "items", "by": "shop", "fields": ["n"]}}
    spec = events({"table": "orders", "lists": lists}) | {"cutoffs": {"each": "event", "lead": "1 hour"}}
    spec["tables"] = {"orders": ORDERS, "items": {"lookup": {"orders": "id"}, "time": time, "until": "2025-01-01"}}
    spec["targets"] = {"more": {"table": "items", "by": {"shop": "id"}, "window": "1 day", "value": "count(*)"}}
    records = run(spec, orders=rows, items=items)
    assert all(record["own"] == [{"n": 1}, {"n": 2}] for record in records)
    assert records[0]["past"] == []
    assert time == "copied" or {record["more"] for record in records} == {0}


AMENDED = [
    {"id": 1, "who": "a", "time": day(0), "total": 5, "status": "ok"},
    {"id": 2, "who": "a", "time": day(1), "total": 7, "status": "ok"},
    {"id": 3, "who": "b", "time": day(1), "total": 1, "status": "ok"},
    {"id": 1, "who": "a", "time": day(4), "total": 50, "status": "ok"},
    {"id": 2, "who": "b", "time": day(6), "total": 7, "status": "ok"},
    {"id": 1, "who": "a", "time": day(8), "total": 50, "status": "void"},
]


def test_a_correction_counts_from_its_own_time_and_is_no_new_row(run):
    lists = {"orders": {"where": "status = 'ok'", "fields": ["total", "days_ago"]}}
    spec = {
        "tables": {"orders": {"key": "id", "time": "time", "until": "2025-01-01"}},
        "cutoffs": {"from": str(day(3)), "to": str(day(9)), "every": "2 days"},
        "records": {"group": "who", "fields": {"spent": "sum(total)"}, "lists": lists},
        "targets": {"buys": {"window": "2 days", "value": "count(*)"}},
    }
    mine = [record for record in run(spec, orders=AMENDED) if record["who"] == "a"]
    assert [[tuple(each.values()) for each in record["orders"]] for record in mine] == [
        [(5, 3), (7, 2)],
        [(50, 5), (7, 4)],
        [(50, 7)],
        [],
    ]
    assert [(record["spent"], record["buys"]) for record in mine] == [(12, 0), (57, 0), (50, 0), (50, 0)]
    timeless = {"tables": {"orders": {"key": "id", "time": "time"}}, "records": {"fields": ["total", "status"]}}
    assert run(timeless, orders=AMENDED)[0] == {"id": 1, "total": 50, "status": "void"}


def test_an_event_is_seen_as_it_began_and_answered_as_it_was_corrected(run):
    spec = events({"fields": ["total"]}, targets={"void": "status = 'void'"})
    spec["tables"] = {"orders": {"key": "id", "time": "time", "until": "2025-01-01"}}
    assert [(r["total"], r["void"]) for r in run(spec, orders=AMENDED)] == [(5, True), (7, False), (1, False)]


@pytest.mark.parametrize(("table", "message"), [({}, "give orders a time"), ({"time": "same"}, "a time of its own")])
def test_rows_of_one_key_that_nothing_puts_in_order_are_refused(run, table, message):
    spec = {"tables": {"orders": {"key": "id", **table}}, "records": {"fields": ["total"]}}
    with pytest.raises(rf.DataError, match=message):
        run(spec, orders=[row | {"same": START} for row in AMENDED])


def test_a_lookup_gives_the_row_that_held_at_the_cutoff(run):
    prices = [{"sku": "x", "since": day(n), "price": n} for n in (2, 5)]
    spec = {
        "tables": {
            "sales": {"time": "time", "lookup": {"prices": "sku"}, "derive": {"cost": "n * prices.price"}},
            "prices": {"time": "since"},
        },
        "cutoffs": {"from": str(day(2)), "to": str(day(6)), "every": "2 days"},
        "records": {"table": "sales", "group": "who", "lists": {"sales": {"fields": ["cost"]}}},
    }
    records = run(spec, sales=[{"who": 1, "time": day(0), "sku": "x", "n": 10}], prices=prices)
    assert [record["sales"][0]["cost"] for record in records] == [None, 20, 50]


SALES = [
    {"who": who, "time": day(n), "sku": sku, "amount": amount}
    for who, n, sku, amount in [(1, 0, "x", 100), (2, 1, "y", 9), (1, 50, "y", 7), (1, 55, "x", 3), (3, 70, "z", 5)]
]


def sales(records, **more):
    tables = {"sales": {"time": "time", "until": "2025-01-01"}}
    return {"tables": tables, "cutoffs": at(60), "records": records, **more}


def test_recent_totals_are_one_line_and_are_zero_for_no_rows(run):
    fields = {"recent": "sum(amount) filter (where days_ago < 30)", "least": "min(days_ago)", "tenure": "days_ago"}
    lists = {"skus": {"group": "sku", "window": "30 days", "fields": ["sku", "days_ago", {"n": "sum(amount)"}]}}
    targets = {
        "spend": {"window": "5 days", "value": "sum(amount)"},
        "big": {"window": "5 days", "value": "sum(amount) > 1"},
    }
    one, two = run(sales({"group": "who", "fields": fields, "lists": lists}, targets=targets), sales=SALES)
    assert [one[name] for name in fields] == [10, 5, 60]
    assert [tuple(each.values()) for each in one["skus"]] == [("y", 10, 7), ("x", 5, 3)]
    assert (two["recent"], two["skus"], two["spend"], two["big"]) == (0, [], 0, False)
    windowed = run(sales({"group": "who", "window": "30 days", "fields": ["sku", {"n": "sum(amount)"}]}), sales=SALES)
    assert [(record["sku"], record["n"]) for record in windowed] == [("x", 10), ("y", 0)]


def test_entities_and_candidates_without_a_time_begin_with_their_first_row(run):
    spec = sales({"table": "people", "candidates": {"table": "products"}})
    spec["tables"] |= {"people": {"key": "who"}, "products": {"key": "sku"}}
    spec["targets"] = {"buys": {"table": "sales", "window": "30 days", "value": "count(*) > 0"}}
    people, products = [{"who": n} for n in (4, 3, 2, 1)], [{"sku": sku} for sku in "xyz"]
    records = run(spec, sales=SALES, people=people, products=products)
    assert [(record["who"], record["sku"]) for record in records] == [(2, "x"), (2, "y"), (1, "x"), (1, "y")]


def test_an_entitys_list_of_rows_that_have_times_must_be_given_one(run):
    spec = sales({"table": "people", "lists": {"sales": {"table": "sales", "fields": ["amount"]}}})
    spec["tables"] = {"people": {"key": "who"}, "sales": {}}
    with pytest.raises(rf.SchemaError, match=r"Give tables\.sales the time: .* such as time"):
        run(spec, sales=SALES, people=[{"who": 1}])


@pytest.mark.parametrize("zone", [None, "UTC", "America/New_York", "Asia/Tokyo"])
def test_midnights_are_dates(run, zone):
    days = pd.to_datetime(["2024-02-27", "2024-03-01"]).tz_localize(zone)
    spec = sales({"group": "who", "fields": {"n": "count(*)"}})
    assert run(spec, sales=pd.DataFrame({"who": 1, "time": days}))[0]["n"] == 1


def test_a_stray_late_row_does_not_make_a_silence_look_observed(run):
    rows = [{"who": n % 2, "time": day(n)} for n in (*range(40), 400)]
    spec = sales({"group": "who"}, targets={"buys": {"window": "9 days", "value": "count(*) > 0"}})
    spec["tables"] = {"sales": {"time": "time"}}
    assert [record["buys"] for record in run(spec, sales=rows)] == [None, None]


def test_a_late_answer_is_null_in_the_whole_last_stretch_of_its_split(run):
    rows = orders()
    spec = events({"fields": ["shop"]}, targets={"late": "delivered > promised"}, splits={"test": str(APRIL)})
    train, _ = run(spec, orders=rows)
    for record, row in zip(train, rows, strict=False):
        known = row["delivered"] and row["placed"] + 20 * DAY < APRIL
        assert record["late"] == (row["delivered"] > row["promised"] if known else None)


def test_a_target_says_when_it_is_known(run):
    target = {"value": "shop = 1", "known": "placed + interval 30 day"}
    splits = run(events({"fields": ["shop"]}, targets={"y": target}, splits={"test": "2024-03-01"}), orders=orders())
    for records, end in zip(splits, (datetime(2024, 3, 1), day(119.6)), strict=True):
        assert [each["y"] is not None for each in records] == [each["cutoff"] + 30 * DAY < end for each in records]


def test_a_window_of_late_values_waits_for_them(run):
    rows = orders()
    target = {"window": "5 days", "value": "count(*) filter (where delivered > promised)"}
    spec = {
        "tables": {"orders": ORDERS},
        "cutoffs": {"from": str(day(5)), "to": str(day(90)), "every": "5 days"},
        "records": {"group": "shop"},
        "targets": {"late": target},
        "splits": {"test": str(APRIL)},
    }
    for record in run(spec, orders=rows)[0]:
        mine = [r for r in rows if r["shop"] == record["shop"] and 0 <= (r["placed"] - record["cutoff"]) / DAY < 5]
        late = sum(bool(r["delivered"] and r["delivered"] > r["promised"]) for r in mine)
        assert record["late"] == late or (record["late"] is None and record["cutoff"] + 25 * DAY > APRIL)


def test_an_event_waits_for_a_later_time_of_its_own_row(run):
    rows = orders(20)
    records = run(events({}, targets={"arrives": {"time": "delivered", "wait": "days"}}), orders=rows)
    assert records[0]["arrives"] == {"duration": (rows[0]["delivered"] - rows[0]["placed"]) / DAY, "observed": True}


def test_a_flat_wait_is_censored_where_its_split_ends(run):
    people = [{"joined": date(2024, 1, 2), "weeks": weeks, "gone": True} for weeks in (2, 40)]
    target = {"duration": "weeks", "observed": "gone"}
    spec = events({"fields": ["joined"]}, targets={"churn": target}, splits={"test": "2024-01-30"})
    spec["tables"] = {"people": {"time": "joined"}}
    with pytest.raises(rf.SchemaError, match="known:"):
        run(spec, people=people)
    target["known"] = "joined + weeks * interval 7 day"
    assert [tuple(record["churn"].values()) for record in run(spec, people=people)[0]] == [(2, True), (4, False)]
