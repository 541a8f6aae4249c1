"""Live records hold what was known when, as `nest --at` has it, and the answer says what it left out."""

import json
from datetime import datetime, timedelta

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from fastapi.testclient import TestClient

import relflow as rf
import relflow_tools as tools
from relflow_tools.live.notes import notes_of
from relflow_tools.serve import ipc
from tests.tools.live.test_live import InProcess, as_json, provenance

START = datetime(2024, 1, 1)
AT = "2024-01-21T10:00:00"
GRID = {"from": "2024-01-05", "to": "2024-01-25", "every": "10 days"}
ORDERS = {"key": "order_id", "time": "placed", "derive": {"took": "date_diff('hour', placed, delivered)"}}
TIMED = {"lookup": {"orders": "order_id"}, "time": "orders.placed"}


def market():
    """Customer 4 begins after `AT`, and 5 never. Customers 0 and 1 correct some orders, and prices change."""
    random, orders = np.random.default_rng(0), []
    for number in range(40):
        placed = START + timedelta(hours=1 + 17 * number)
        delivered = placed + timedelta(hours=int(random.integers(5, 200))) if number % 7 else None
        customer, coupon = 4 if number > 36 else number % 4, None if number % 3 else number
        row = {"order_id": number, "customer": customer, "placed": placed, "delivered": delivered, "coupon": coupon}
        orders.append(row | {"total": float(number)})
        if customer < 2 and number % 3 == 1:
            orders.append(row | {"placed": placed + timedelta(hours=70), "total": 100.0 + number})
    return {
        "customers": [{"customer": number, "age": 20 + number} for number in range(6)],
        "orders": orders,
        "items": [{"order_id": n % 40, "seller": n % 3, "sku": n % 2, "units": n} for n in range(60)],
        "prices": [{"sku": n % 2, "since": START + timedelta(hours=1 + 130 * n), "price": 1.0 + n} for n in range(6)],
        "visits": [{"customer": n % 4, "day": START + timedelta(days=n // 2), "pages": n} for n in range(50)],
    }


MARKET = market()
FILES = {name: pa.Table.from_pylist(rows) for name, rows in MARKET.items()}
ITEMS = {"table": "items", "fields": ["units"]}
CUSTOMERS = {
    "tables": {
        "customers": {"key": "customer"},
        "orders": ORDERS,
        "items": {"lookup": {"prices": "sku"}},
        "prices": {"key": "sku", "time": "since"},
        "visits": {"time": "day"},
    },
    "cutoffs": GRID,
    "records": {
        "table": "customers",
        "latest": {"coupon": {"table": "orders", "value": "coupon"}},
        "lists": {
            "orders": {
                "table": "orders",
                "last": 4,
                "fields": ["total", "took"],
                "lists": {"items": {"table": "items", "fields": {"price": "prices.price"}}},
            },
            "recent": {"table": "orders", "window": "6 days", "fields": ["total"]},
            "open": {"table": "orders", "where": "delivered is null", "fields": ["total"]},
            "totals": {
                "table": "orders",
                "group": "customer",
                "fields": {"spent": "sum(total)", "age": "min(days_ago)"},
            },
            "visits": {"table": "visits", "last": 2, "fields": ["pages"]},
        },
    },
}
SELLERS = {
    "tables": {"orders": ORDERS, "items": TIMED, "past": TIMED | {"derive": {"took": "orders.took"}}},
    "cutoffs": {"each": "event"},
    "records": {
        "table": "orders",
        "lists": {
            "items": ITEMS
            | {"lists": {"sold": {"table": "past", "by": "seller", "last": 5, "fields": ["took", "units"]}}}
        },
    },
}
SIMPLE = {
    "tables": {"orders": {"key": "order_id", "time": "placed"}, "items": {"lookup": {"skus": "sku"}}, "skus": {}},
    "cutoffs": GRID,
    "records": {
        "table": "orders",
        "group": "customer",
        "lists": {
            "orders": {"fields": ["total"], "lists": {"items": {"table": "items", "fields": {"p": "skus.price"}}}}
        },
    },
    "targets": {"again": {"window": "2 days", "value": "count(*) > 0"}},
}
CLEAN = {
    "orders": [{"order_id": 1, "customer": 7, "placed": "2024-01-02T09:30:00", "total": 5.0}],
    "items": [{"order_id": 1, "sku": 0}],
    "skus": [{"sku": 0, "price": 2.0}, {"sku": 1, "price": 3.0}],
}
QUICK = {"max_epochs": 1, "enable_progress_bar": False}


def files(spec, past="items"):
    named = FILES | {"past": FILES[past], "skus": FILES["prices"][:2]}
    return {name: named[name] for name in spec["tables"]}


def nested(folder, spec, at, tables):
    tools.nest(spec, folder / "at.parquet", at=at, tables=tables)
    return pq.read_table(folder / "at.parquet").to_pylist()


def rows_of(table, column, values):
    return as_json([row for row in MARKET[table] if row[column] in values])


def of_customer(customer):
    given = {name: rows_of(name, "customer", [customer]) for name in ("customers", "orders", "visits")}
    items = rows_of("items", "order_id", [row["order_id"] for row in given["orders"]])
    return given | {"items": items, "prices": as_json(MARKET["prices"])}


@pytest.fixture(scope="module")
def customers(tmp_path_factory):
    return InProcess(provenance(tmp_path_factory.mktemp("customers"), CUSTOMERS, files(CUSTOMERS)))


def test_a_customers_record_is_that_of_nest(tmp_path, customers):
    expected = nested(tmp_path, CUSTOMERS, AT, files(CUSTOMERS))
    assert [record["customer"] for record in expected] == [0, 1, 2, 3]
    assert any(order["total"] >= 100 for record in expected for order in record["orders"])
    for record in expected:
        assert customers.records(of_customer(record["customer"]), AT).to_pylist() == [record]


def test_an_entity_that_has_not_begun_is_refused(customers):
    with pytest.raises(rf.DataError, match="nest would make no record"):
        customers.records(of_customer(4), AT)


def test_a_column_that_had_only_midnights_takes_dates(customers):
    given = of_customer(0)
    expected = customers.records(given, AT)
    # The visit of that day is not known at ten.
    assert expected["visits"][0].as_py() == [{"pages": 32}, {"pages": 36}]
    given["visits"] = [row | {"day": row["day"][:10]} for row in given["visits"]]
    assert customers.records(given, AT).equals(expected)


def test_midnight_is_a_time_where_training_had_times_of_day(customers):
    given = of_customer(2)
    given["orders"] = [given["orders"][0] | {"placed": "2024-01-21T00:00:00", "delivered": None}]
    assert len(customers.records(given, AT)["orders"][0]) == 1


def test_a_later_time_needs_its_time_of_day_too(customers):
    given = of_customer(2)
    given["orders"][0]["delivered"] = "2024-01-21"
    with pytest.raises(rf.DataError, match="row 1, column 'delivered': 2024-01-21 has no time of day"):
        customers.records(given, AT)


def test_rows_that_repeat_a_key_and_differ_at_one_time_are_refused(customers):
    given = of_customer(2)
    given["orders"].append(given["orders"][0] | {"total": 9.0})
    with pytest.raises(rf.DataError, match="rows of orders repeat the key order_id, such as '2', and differ"):
        customers.records(given, AT)


def test_a_number_that_only_a_target_names_as_a_time_is_unknown_until_then(tmp_path):
    spec = {
        "tables": {"jobs": {"time": "begun"}},
        "cutoffs": {"from": 2, "to": 6, "every": 2},
        "records": {"group": "who", "lists": {"jobs": {"fields": ["ended"]}}},
        "targets": {"ends": {"time": "ended", "window": 2, "value": "count(*)"}},
    }
    tables = {"jobs": pa.table({"who": [1, 1], "begun": [1, 2], "ended": [3, 9]})}
    [record] = InProcess(provenance(tmp_path, spec, tables)).records(tables, 5).to_pylist()
    assert record["jobs"] == [{"ended": 3}, {"ended": None}]


def test_an_event_has_its_own_items_and_their_sellers_history_from_the_same_file(tmp_path):
    builder = InProcess(provenance(tmp_path, SELLERS, files(SELLERS)))
    expected = {record["order_id"]: record for record in nested(tmp_path, SELLERS, "2024-01-01", files(SELLERS))}
    for number in (2, 18, 30):
        [at] = [row["placed"] for row in MARKET["orders"] if row["order_id"] == number]
        orders = [row for row in MARKET["orders"] if row["placed"] < at or row["order_id"] == number]
        given = {"orders": as_json(orders), "items": rows_of("items", "order_id", [number])}
        past = rows_of("items", "order_id", [row["order_id"] for row in orders])
        records = builder.records(given | {"past": past}, at)
        assert records.to_pylist() == [expected[number]]
        assert expected[number]["items"][0]["sold"] or number == 2
        assert not [note for note in notes_of(records) if note.kind == "orphan_rows"]
    with pytest.raises(rf.DataError, match="events from that time on are of several entities"):
        builder.records(given | {"past": past}, at - timedelta(days=3))
    with pytest.raises(rf.DataError, match=f"Give the event's own time: the latest is at {at.isoformat()}"):
        builder.records(given | {"past": past}, at + timedelta(seconds=3))


def test_an_event_is_found_by_its_key_in_a_second_table_of_its_file(tmp_path):
    spec = {
        "tables": {
            "orders": {"key": "order_id", "time": "placed"},
            "past": {"time": "early", "derive": {"early": "placed - INTERVAL 1 DAY"}},
        },
        "cutoffs": {"each": "event"},
        "records": {"table": "orders", "lists": {"past": {"table": "past", "by": "customer", "fields": ["total"]}}},
    }
    builder = InProcess(provenance(tmp_path, spec, files(spec, "orders")))
    [event], everyone = rows_of("orders", "order_id", [18]), as_json(MARKET["orders"])
    expected = [
        each for each in nested(tmp_path, spec, event["placed"], files(spec, "orders")) if each["order_id"] == 18
    ]
    assert expected[0]["past"] == [{"total": total} for total in (2, 6, 10, 14)]
    for past in (everyone, everyone[::-1], rows_of("orders", "order_id", [2, 6, 10, 14])):
        assert builder.records({"orders": [event], "past": past}, event["placed"]).to_pylist() == expected
    with pytest.raises(rf.DataError, match=r"tables\.past: the rows lack order_id"):
        builder.records({"orders": [event], "past": [{k: v for k, v in event.items() if k != "order_id"}]}, AT)


def test_everyones_rows_under_a_second_name_give_the_record_of_nest(tmp_path):
    alike = {"table": "past", "by": "coupon", "fields": ["total"]}
    spec = {
        "tables": {"orders": {"time": "placed"}, "past": {"time": "placed"}},
        "cutoffs": GRID,
        "records": {"table": "orders", "group": "customer", "lists": {"orders": {"lists": {"alike": alike}}}},
    }
    builder = InProcess(provenance(tmp_path, spec, files(spec, "orders")))
    given = {"orders": rows_of("orders", "customer", [0]), "past": FILES["orders"]}
    assert builder.records(given, AT).to_pylist() == nested(tmp_path, spec, AT, files(spec, "orders"))[:1]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("simple")
    provenance(folder, SIMPLE, files(SIMPLE))
    schema = rf.Schema(d_model=8, orders=rf.Branch(length=2, total=rf.Number), again=rf.Boolean(mask=True))
    return tools.fit(folder / "train.parquet", folder / "m.relflow", schema=schema, **QUICK)


def plus(table, *changes):
    return CLEAN | {table: CLEAN[table] + [CLEAN[table][0] | each for each in changes]}


@pytest.mark.parametrize(
    ("given", "kind", "count", "words"),
    [
        (plus("orders", {"order_id": 2, "placed": None}), "missing_times", 1, "orders left out for no placed"),
        (plus("items", {"order_id": 98}, {"order_id": 99}), "orphan_rows", 2, "order_id is not in orders"),
        (plus("items", {"sku": 5}), "orphan_rows", 1, "sku is not in skus: 1 (such as '5')"),
        (plus("orders", {}), "duplicate_keys", 1, "order_id"),
        (plus("orders", {"placed": "2024-01-03T09:30:00"}), "corrections", 1, "order_id"),
    ],
)
def test_an_answer_counts_what_it_left_out(model, given, kind, count, words):
    [answer] = tools.score(model, given, at=AT)
    [note] = answer["notes"]
    assert (note["kind"], note["count"]) == (kind, count)
    assert words in note["message"]
    assert list(tools.score(model, CLEAN, at=AT)[0]) == ["again"]


def test_the_server_gives_notes_only_when_there_are_any(model):
    body = {"at": AT, "tables": plus("items", {"sku": 5})}
    expected = tools.score(model, body["tables"], at=AT)[0]["notes"]
    with TestClient(tools.create_app(model)) as client:
        assert client.post("/score", json=body).json()["notes"] == expected
        assert list(client.post("/score", json={"at": AT, "tables": CLEAN}).json()) == ["predictions"]
        arrow = pa.ipc.open_stream(client.post("/score", json=body, headers={"accept": ipc.STREAM}).content)
        assert json.loads(arrow.schema.metadata[b"relflow.notes"]) == expected
        described = client.get("/openapi.json").json()["paths"]["/score"]["post"]["responses"]["200"]
        form = described["content"]["application/json"]["schema"]
        assert (form["required"], form["properties"]["notes"]["items"]["required"]) == (["predictions"], [*expected[0]])


def test_export_and_the_server_warn_of_a_spec_that_cannot_be_scored_live(model, tmp_path, monkeypatch, caplog):
    roles = json.loads(json.dumps(model.provenance["roles"]))
    roles["spec"]["records"]["lists"]["alike"] = {"by": "total", "fields": ["total"]}
    monkeypatch.setitem(model.provenance, "roles", roles)
    tools.export(model, tmp_path / "m.onnx")
    with TestClient(tools.create_app(tmp_path / "m.onnx")) as client:
        warned = [each.name for each in caplog.records if "records.lists.alike: it reads rows of" in each.getMessage()]
        assert warned == ["relflow", "relflow.serve"]
        assert client.post("/predict", json={"orders": [{"total": 5.0}]}).status_code == 200
        assert client.post("/score", json={"at": AT, "tables": CLEAN}).status_code == 404
