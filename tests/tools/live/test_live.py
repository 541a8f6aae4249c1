"""One entity's raw rows give the record that `nest --at` gives, and the answer that `predict` then gives."""

import ast
import copy
import csv
import mmap
import select
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, date, datetime, timedelta, timezone
from pathlib import Path

import duckdb
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import relflow as rf
import relflow_tools as tools
from relflow_data.duckdb_connection import sealed
from relflow_data.roles import Roles
from relflow_tools.live import RecordBuilder, isolation, limits
from relflow_tools.live.recipe import Recipe
from relflow_tools.live.worker import Worker

START = datetime(2024, 1, 1)
AT = "2024-01-20"
TYPES = {
    "customers": {"id": pa.int64(), "country": pa.string(), "status": pa.string(), "joined": pa.date32()},
    "orders": {
        "order_id": pa.string(),
        "id": pa.int64(),
        "placed": pa.timestamp("us"),
        "zoned": pa.timestamp("us", "Europe/Oslo"),
        "step": pa.float64(),
        "status": pa.string(),
    },
    "lines": {"order_id": pa.string(), "sku": pa.string(), "quantity": pa.int64()},
    "products": {"sku": pa.string(), "price": pa.float64(), "colour": pa.string()},
}
GRID = {"from": "2024-01-05", "to": "2024-01-20", "every": "5 days"}
LINES = {"lookup": {"products": "sku"}, "derive": {"amount": "quantity * products.price"}, "where": "quantity != 3"}
SPECS = {
    "tables": {
        "tables": {
            "customers": {"key": "id", "time": "joined"},
            "orders": {"key": "order_id", "time": "placed"},
            "lines": LINES,
            "products": {},
        },
        "cutoffs": GRID | {"lead": "6 hours"},
        "records": {
            "table": "customers",
            "fields": ["country", "days_ago"],
            "latest": {"last_status": {"table": "orders", "value": "upper(status)"}},
            "lists": {
                "orders": {
                    "table": "orders",
                    "last": 3,
                    "where": "status IS DISTINCT FROM 'void'",
                    "fields": ["hours_ago", "status"],
                    "lists": {"lines": {"table": "lines", "last": 2, "fields": ["sku", "amount"]}},
                }
            },
        },
        "targets": {"again": {"table": "orders", "window": "3 days", "value": "count(*) > 0"}},
    },
    "groups in a zone": {
        "tables": {"orders": {"time": "zoned", "derive": {"day": "zoned::DATE"}}},
        "cutoffs": GRID,
        "records": {
            "group": "id",
            "fields": {"n": "count(*)", "kinds": "list(DISTINCT status)", "status": "status"},
            "lists": {
                "days": {
                    "group": "day",
                    "last": 3,
                    "fields": {"age": "round(days_ago, 2)", "total": "sum(step)"},
                    "lists": {"orders": {"fields": ["zoned", "minutes_ago", "order_id"]}},
                }
            },
        },
    },
    "pairs at numbers": {
        "tables": {"orders": {"time": "step"}, "products": {"key": "sku"}},
        "cutoffs": {"from": 5, "to": 20, "every": 5, "lead": 0.5},
        "records": {
            "table": "orders",
            "group": "id",
            "candidates": {"table": "products", "fields": ["price"]},
            "lists": {"orders": {"last": 2, "fields": ["time_ago", "status"]}},
        },
    },
    "events": {
        "tables": {"orders": {"time": "placed"}},
        "cutoffs": {"each": "event"},
        "records": {"fields": ["id", "status"], "lists": {"before": {"by": "id", "last": 2, "fields": ["days_ago"]}}},
    },
    "no cutoffs": {
        "tables": {"orders": {"time": "step"}},
        "records": {"group": "id", "lists": {"orders": {"fields": ["order_id", "placed", "status"]}}},
    },
}
PRODUCTS = [{"sku": "007", "price": 1.25, "colour": "red"}, {"sku": "b", "price": None, "colour": "blue"}]


def order(number, customer, hours, status="paid"):
    time = START + timedelta(hours=hours)
    zoned = time.replace(tzinfo=UTC).astimezone(timezone(timedelta(hours=number % 3)))
    return dict(zip(TYPES["orders"], (f"{customer}-{number}", customer, time, zoned, hours / 24, status), strict=True))


def world(orders, lines=(), joined=0):
    day = date(2024, 1, 1) + timedelta(joined)
    customers = [{"id": id, "country": "NO" if id % 2 else None, "status": "x", "joined": day} for id in range(1, 9)]
    sold = [{"order_id": each["order_id"], "sku": sku, "quantity": n} for each, sku, n in lines]
    return {"customers": customers, "orders": list(orders), "lines": sold, "products": PRODUCTS}


ORDERS = [order(n, 1 + n % 8, 7 * n + n % 5 * 11, ["paid", "sent", None][n % 3]) for n in range(80)]
SHOP = world(ORDERS, [(each, ["007", "b"][n % 2], n % 7) for n, each in enumerate(ORDERS * 2)])


def arrow(tables, spec):
    return {name: pa.Table.from_pylist(tables[name], pa.schema(TYPES[name])) for name in spec["tables"]}


def as_json(rows):
    return [{key: each.isoformat() if isinstance(each, date) else each for key, each in row.items()} for row in rows]


def own(tables, spec, customer=1):
    rows = {name: [row for row in tables[name] if row.get("id", customer) == customer] for name in spec["tables"]}
    if "lines" in rows:
        rows["lines"] = [row for row in rows["lines"] if row["order_id"].startswith(f"{customer}-")]
    return rows


def provenance(folder, spec, tables=None, **options):
    tools.nest(spec, folder / "train.parquet", tables=tables or arrow(SHOP, spec), **options)
    return {"roles": Roles.of(pq.read_schema(folder / "train.parquet")).model_dump(mode="json")}


class InProcess(RecordBuilder):
    """Spares most tests the second that a process takes to start."""

    def __init__(self, provenance):
        super().__init__(provenance)
        self.worker = Worker(Recipe.of(provenance["roles"]))

    def records(self, tables, at):
        return self.worker.records(self._given(tables), self._moment(at))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("live")


@pytest.fixture(scope="module")
def stored(folder):
    return {name: provenance(folder, spec) for name, spec in SPECS.items()}


@pytest.fixture(scope="module")
def builders(stored):
    return {name: InProcess(each) for name, each in stored.items()}


@pytest.fixture(scope="module")
def model(folder):
    provenance(folder, SPECS["tables"])
    lines = rf.Branch(length=2, sku=rf.Category, amount=rf.Number)
    orders = rf.Branch(length=3, hours_ago=rf.Number, status=rf.Category, lines=lines)
    schema = rf.Schema(country=rf.Category, days_ago=rf.Number, orders=orders, again=rf.Boolean(mask=True))
    quick = {"max_epochs": 1, "enable_progress_bar": False}
    return tools.fit(folder / "train.parquet", folder / "m.relflow", schema=schema, **quick)


@pytest.fixture
def rows():
    return {name: as_json(each) for name, each in own(SHOP, SPECS["tables"]).items()}


@st.composite
def worlds(draw):
    # Few hours, so that rows tie with each other, with the time and with the start of the lead.
    hours, status = st.sampled_from([0, 23, 24, 90, 96, 96, 200, 240, 300]), st.sampled_from(["a", "b", "void", None])
    drawn = st.tuples(st.integers(0, 9), st.sampled_from([1, 1, 1, 2]), hours, status)
    orders = [order(*each) for each in draw(st.lists(drawn, min_size=4, max_size=12, unique_by=lambda row: row[:3]))]
    # As in training, not every time is a midnight.
    orders.append(order(0, 3, 1))
    line = st.tuples(st.sampled_from(orders), st.sampled_from(["007", "b", "new", None]), st.integers(0, 4))
    return world(orders, draw(st.lists(line, min_size=3, max_size=16)), draw(st.sampled_from([0, 0, 0, 3])))


@pytest.mark.parametrize("name", SPECS)
@settings(max_examples=6)
@given(
    tables=worlds(), day=st.sampled_from([10, 4, 1, 30]), form=st.sampled_from(["json", "objects", "pandas", "arrow"])
)
def test_the_record_and_the_answer_are_those_of_nest_and_predict(folder, builders, model, name, tables, day, form):
    spec = SPECS[name]
    at = {"no cutoffs": None, "pairs at numbers": day}.get(name, str(START + timedelta(day)))
    tools.nest(spec, folder / "at.parquet", at=at, tables=arrow(tables, spec))
    expected = pq.read_table(folder / "at.parquet", filters=[("id", "=", 1)])
    mine = own(tables, spec)
    if form == "arrow":
        mine = arrow(mine, spec)
    elif form != "objects":
        mine = {key: as_json(each) if form == "json" else pd.DataFrame(as_json(each)) for key, each in mine.items()}
    if not len(expected):
        with pytest.raises(rf.DataError, match=r"nest would make no record|Give the event's own time"):
            builders[name].records(mine, at)
        return
    found = builders[name].records(mine, at)
    assert found.to_pylist() == expected.to_pylist()
    assert found.schema.types == expected.schema.types
    if name == "tables":
        [answer] = tools.score(model, mine, at=at, retain=["id"])
        answer.pop("notes", None)
        assert [answer] == model.predict(expected, retain=["id"]).to_pylist()


def test_rows_from_the_time_on_are_ignored(builders):
    orders = [order(0, 1, 1), order(1, 1, 24), order(2, 1, 25)]
    [record] = builders["groups in a zone"].records({"orders": orders}, "2024-01-02T01:00+01:00").to_pylist()
    assert (record["n"], [each["order_id"] for day in record["days"] for each in day["orders"]]) == (1, ["1-0"])


def test_text_is_read_in_the_dialect_of_training(tmp_path):
    (tmp_path / "v.csv").write_text("who;day;spent;note\n007;03/02/2024;1.234;?\n007;04/02/2024;2,5;a\n007;?;-9;b\n")
    spec = {
        "tables": {"v": {"file": tmp_path / "v.csv", "time": "day", "missing": ["?"]}},
        "cutoffs": GRID,
        "records": {"group": "who", "lists": {"v": {"fields": ["day", "spent", "note"]}}},
    }
    dialect = tools.Dialect(decimal=",", date_format="%d/%m/%Y", null=("-9",))
    builder = InProcess(provenance(tmp_path, spec, {"v": tmp_path / "v.csv"}, dialect=dialect))
    tools.nest(spec, tmp_path / "at.parquet", at="2024-03-01", dialect=dialect)
    written = list(csv.DictReader((tmp_path / "v.csv").read_text().splitlines(), delimiter=";"))
    assert (
        builder.records({"v": written}, "2024-03-01").to_pylist() == pq.read_table(tmp_path / "at.parquet").to_pylist()
    )
    for values, read in (([1.234, "1,5"], [1.234, 1.5]), ([-9, 3], [None, 3])):
        mixed = [{"who": "007", "day": "2024-02-03", "spent": each, "note": "?"} for each in values]
        items = builder.records({"v": mixed}, "2024-03-01")["v"][0].as_py()
        assert items == [{"day": date(2024, 2, 3), "spent": each, "note": None} for each in read]


def test_columns_that_no_record_needs_may_be_left_out(builders, rows):
    expected = builders["tables"].records(rows, AT)
    # The spec names a status, but it is that of the orders.
    del rows["customers"][0]["status"]
    rows["products"] = [{"SKU": each["sku"], "price": each["price"], "other": object()} for each in PRODUCTS]
    assert builders["tables"].records(rows, AT).equals(expected)


def test_a_key_that_only_some_rows_leave_out_is_null(builders, rows):
    rows["orders"][0]["state"] = "x"
    left = copy.deepcopy(rows)
    for row, other in zip(rows["orders"][:-1], left["orders"], strict=False):
        row["status"] = None
        del other["status"]
    assert builders["tables"].records(left, AT).equals(builders["tables"].records(rows, AT))


def change(table, column, value, count=1):
    return lambda rows: [row.update({column: value}) for row in rows[table][:count]]


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (change("orders", "id", 2), r"tables.orders: the rows are of several entities, as id is both 1 and 2"),
        (change("orders", "id", 2, 99), r"tables.orders: the rows are of several entities"),
        (lambda rows: rows["customers"].append(as_json(SHOP["customers"])[1]), "customers: the rows are of several"),
        (change("orders", "id", None), r"tables.orders: a row has no id"),
        (change("orders", "order_id", None, 2), r"tables.orders: row 1 has no order_id"),
        (lambda rows: rows.pop("lines"), r"lines is missing. Give its rows, or \[\]"),
        (lambda rows: rows.update(line=[]), "no table line. Did you mean lines"),
        (lambda rows: [row.pop("status") for row in rows["orders"]], "tables.orders: the rows lack status"),
        (lambda rows: rows.update(products=[{"sku": "b"}]), "tables.products: the rows lack price,"),
        (lambda rows: rows.update(lines="lines.csv"), "tables.lines is a str"),
        (lambda rows: rows.update(lines=[[1]]), "tables.lines: row 1 is not an object"),
        (lambda rows: rows.update(lines=[{}] * limits.ROWS), "more than 100,000 rows"),
        (lambda rows: rows.update(customers=[]), "tables.customers: it has no row, so nest would make no record"),
        (change("customers", "joined", AT), "no row is known 6 hours before that time"),
        (change("lines", "quantity", "many"), "lines, row 1, column 'quantity': 'many' is not a number. In training"),
        (change("lines", "quantity", 1.5), "tables.lines, column 'quantity'.*int64"),
        (change("lines", "quantity", True), "tables.lines.*column 'quantity'.*int64"),
        (change("lines", "sku", {"a": 1}), "tables.lines, column 'sku'"),
        (change("orders", "placed", 1704067200, 99), "column 'placed': it has values of the type int64"),
        (change("orders", "placed", "03/01/2024 10:00"), "row 1, column 'placed'.*day or the month first"),
        (change("orders", "placed", "2024-01-03"), "row 1, column 'placed': 2024-01-03 has no time of day"),
        (change("orders", "placed", date(2024, 1, 3), 99), "has no time of day"),
        (change("orders", "placed", "2024-01-03T10:00:00+02:00"), "has a time zone"),
        (
            lambda rows: rows.update(orders=[order(0, 1, 1), order(1, 1, 2) | {"placed": order(1, 1, 2)["zoned"]}]),
            "row 2, column 'placed'.* has a time zone",
        ),
        (lambda rows: rows["orders"][1].update(plased=rows["orders"][1].pop("placed")), "row 2 lacks placed.*'plased'"),
        (change("customers", "id", float(2**53)), "tables.customers: the key id .* lost digits"),
        (change("customers", "id", "1.23457E+11"), "the key id .* lost digits"),
        (change("orders", "order_id", "1.23457E+11"), "the key orders.order_id .* lost digits"),
    ],
)
def test_bad_rows_are_refused_by_place_and_spoil_no_later_request(builders, rows, edit, message):
    good = copy.deepcopy(rows)
    expected = builders["tables"].records(good, AT)
    edit(rows)
    with pytest.raises(rf.DataError, match=message):
        builders["tables"].records(rows, AT)
    assert builders["tables"].records(good, AT).equals(expected)


@pytest.mark.parametrize(
    ("name", "at"),
    [
        ("events", None),
        ("events", "soon"),
        ("events", 5),
        ("events", True),
        ("pairs at numbers", AT),
        ("no cutoffs", AT),
    ],
)
def test_a_time_of_the_wrong_kind_is_refused(builders, name, at):
    with pytest.raises(rf.DataError, match=r"^at: "):
        builders[name].records(own(SHOP, SPECS[name]), at)


def test_a_column_named_like_an_age_is_never_replaced_by_one(tmp_path):
    table = pa.table({"who": [1], "time": [START], "days_ago": [5.0]})
    records = {"group": "who", "lists": {"v": {"fields": ["days_ago"]}}}
    builder = InProcess(
        provenance(tmp_path, {"tables": {"v": {"time": "time"}}, "cutoffs": GRID, "records": records}, {"v": table})
    )
    with pytest.raises(rf.DataError, match="lack days_ago"):
        builder.records({"v": table.drop_columns("days_ago")}, AT)


@pytest.mark.parametrize(
    "more",
    [
        {"candidates": {"group": "status"}},
        {"lists": {"alike": {"by": "status", "fields": ["step"]}}},
        {"lists": {"kinds": {"group": "status", "lists": {"all": {"by": "status", "fields": ["step"]}}}}},
    ],
)
def test_a_spec_that_reads_the_rows_of_others_is_refused(tmp_path, more):
    spec = {"tables": {"orders": {"time": "placed"}}, "cutoffs": GRID, "records": {"group": "id"} | more}
    with pytest.raises(rf.SchemaError, match=r"records\..*belong to other entities"):
        InProcess(provenance(tmp_path, spec)).records(own(SHOP, spec), AT)


def test_an_event_stays_out_of_its_history_in_another_table_of_its_file(tmp_path):
    spec = {
        "tables": {
            "orders": {"time": "placed"},
            "past": {"time": "early", "derive": {"early": "placed - INTERVAL 1 DAY"}},
        },
        "cutoffs": {"each": "event"},
        "records": {"table": "orders", "lists": {"past": {"table": "past", "by": "id", "fields": ["order_id"]}}},
    }
    builder = InProcess(
        provenance(tmp_path, spec, dict.fromkeys(spec["tables"], arrow(SHOP, SPECS["events"])["orders"]))
    )
    orders = [order(0, 1, 1), order(1, 1, 48)]
    assert builder.records({"orders": orders, "past": orders}, "2024-01-02")["past"].to_pylist() == [
        [{"order_id": "1-0"}]
    ]
    with pytest.raises(rf.DataError, match=r"tables\.past: .* same rows"):
        builder.records({"orders": orders[1:], "past": orders}, "2024-01-02")


@pytest.mark.parametrize("roles", [None, {"keys": ["id"]}, {"spec": {"tables": 1}}, {"spec": SPECS["events"]}])
def test_a_model_without_a_whole_spec_is_refused(model, monkeypatch, rows, roles):
    monkeypatch.setitem(model.provenance, "roles", roles)
    with pytest.raises(rf.SchemaError, match="spec"):
        tools.score(model, rows, at=AT)


def test_a_models_steps_run_on_the_record(folder, builders, rows):
    def in_weeks(table):
        return table.append_column("weeks", pa.array(table["days_ago"].to_numpy() / 7))

    provenance(folder, SPECS["tables"])
    schema = rf.Schema(weeks=rf.Number, again=rf.Boolean(mask=True))
    quick = {"max_epochs": 1, "enable_progress_bar": False, "preprocess": [in_weeks]}
    model = tools.fit(folder / "train.parquet", folder / "steps.relflow", schema=schema, **quick)
    expected = model.predict(builders["tables"].records(rows, AT), preprocess=[in_weeks])
    assert tools.score(model, rows, at=AT, preprocess=[in_weeks]) == expected.to_pylist()


def test_threads_get_their_own_answers(folder, model):
    asked = [own(SHOP, SPECS["tables"], customer) for customer in range(1, 9)]
    expected = [tools.score(model, each, at=AT, retain=["id"]) for each in asked]
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda each: tools.score(folder / "m.relflow", each, at=AT, retain=["id"]), asked))
    assert found == expected
    assert len({str(each) for each in found}) == len(asked)


def test_an_exported_model_scores_alike_without_torch(folder, model, rows):
    tools.export(folder / "m.relflow", folder / "m.onnx")
    program = (
        f"import sys, relflow_tools; print(relflow_tools.score(sys.argv[1], {rows!r}, at={AT!r}, retain=['id']));"
        "assert 'torch' not in sys.modules"
    )
    done = subprocess.run(
        [sys.executable, "-c", program, folder / "m.onnx"], capture_output=True, text=True, check=True
    )
    [found], [expected] = ast.literal_eval(done.stdout), tools.score(model, rows, at=AT, retain=["id"])
    assert (found.keys(), found["again"].keys()) == (expected.keys(), expected["again"].keys())
    assert found["again"]["probability"] == pytest.approx(expected["again"]["probability"], abs=1e-4)


def with_field(stored, expression):
    changed = copy.deepcopy(stored["no cutoffs"])
    changed["roles"]["spec"]["records"]["lists"]["orders"]["fields"]["x"] = expression
    return changed


@pytest.fixture
def outside(tmp_path):
    """A file, a path with no file, and a listener, of which a test must touch none."""
    (tmp_path / "secret.csv").write_text("a\nsecret\n")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        yield {"file": tmp_path / "secret.csv", "new": tmp_path / "new", "url": url}
        assert not select.select([listener], [], [], 0)[0]
    assert list(tmp_path.iterdir()) == [tmp_path / "secret.csv"]


@pytest.mark.parametrize(
    "expression",
    [
        "(SELECT content FROM read_text('{file}'))",
        "read_text('{file}')",
        "step IN (FROM '{url}/a.csv')",
        "content FROM read_text('{file}')",
        "getenv('PATH')",
        "current_setting('threads')",
        "'threads'.current_setting()",
        "getvariable('a')",
        "current_schema",
        "concat(list_transform([1], lambda current_schema: 1)::VARCHAR, current_schema)",
        "1; COPY (SELECT 1) TO '{new}'",
        "1) AS a; COPY (SELECT 1) TO '{new}'; SELECT (1",
        "1\0) AS a; COPY (SELECT 1) TO '{new}'; SELECT (1",
        "1 /*",
        "json_serialize_plan('FROM ''{file}''')",
        "sleep_ms(100000)",
    ],
)
def test_an_expression_in_a_model_sees_only_its_row(stored, outside, expression):
    builder = InProcess(with_field(stored, expression.format(**outside)))
    with pytest.raises(rf.RelflowError, match=r"records\.lists\.orders\.fields\.x"):
        builder.records({"orders": ORDERS[:1]}, None)


def test_the_origins_in_a_models_spec_are_never_opened(stored, builders, outside):
    for origin in (
        {"file": str(outside["file"])},
        {"database": outside["url"].replace("http", "postgresql"), "query": "x"},
    ):
        changed = copy.deepcopy(stored["no cutoffs"])
        changed["roles"]["spec"]["tables"]["orders"] |= origin
        given = {"orders": ORDERS[:1]}
        assert InProcess(changed).records(given, None).equals(builders["no cutoffs"].records(given, None))


@pytest.mark.parametrize(
    "statement",
    [
        "FROM read_text('{file}')",
        "COPY (SELECT 1) TO '{new}'",
        "ATTACH '{new}'",
        "FROM '{url}/a.csv'",
        "INSTALL httpfs FROM '{url}'",
        "LOAD '{file}'",
        "SET enable_external_access = true",
        "SET memory_limit = '1TB'",
    ],
)
def test_the_engine_itself_reaches_nothing_outside(outside, statement):
    with sealed(limits.MEMORY) as connection, pytest.raises(duckdb.Error, match=r"disabled|locked|extension"):
        connection.execute(statement.format(**outside)).fetchall()


def test_an_expression_has_bounded_memory_and_time(stored, monkeypatch):
    large = "strlen(repeat(order_id, 1000000000 + step::INT))"
    slow = "levenshtein(repeat(order_id, 1000000), repeat(status, 1000000))"
    builder = RecordBuilder(with_field(stored, f"CASE status WHEN 'large' THEN {large} WHEN 'slow' THEN {slow} END"))
    expected = builder.records({"orders": [order(0, 1, 0)]}, None)
    with pytest.raises(rf.DataError, match="memory"):
        builder.records({"orders": [order(0, 1, 0, "large")]}, None)
    with monkeypatch.context() as patch:
        patch.setattr(limits, "SECONDS", 0.5)
        with pytest.raises(rf.DataError, match=r"more than 0\.5 seconds"):
            builder.records({"orders": [order(0, 1, 0, "slow")]}, None)
    assert builder.records({"orders": [order(0, 1, 0)]}, None).equals(expected)


def test_a_process_is_replaced_before_it_has_grown_large(stored, monkeypatch):
    monkeypatch.setattr(isolation, "REQUESTS", 2)
    builder, processes, records = RecordBuilder(stored["no cutoffs"]), [], []
    for _ in range(3):
        records.append(builder.records({"orders": ORDERS[:1]}, None))
        processes.append(builder._isolated._process)
    assert [each.poll() is None for each in processes] == [False, False, True]
    assert records[2].equals(records[0])


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux limits a process's addresses.")
def test_a_process_does_not_grow_with_each_request(stored):
    builder, sizes = RecordBuilder(stored["groups in a zone"]), []
    orders = [order(n, 1, n) for n in range(400)]
    for number in range(80):
        builder.records({"orders": orders[: 1 + number * 37 % 400]}, AT)
        sizes.append(int(Path(f"/proc/{builder._isolated._process.pid}/statm").read_text().split()[0]) * mmap.PAGESIZE)
    assert sizes[-1] - sizes[15] < limits.MEMORY / 50


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux limits a process's addresses.")
def test_memory_that_earlier_requests_used_up_fails_no_later_one(stored):
    import resource

    builder = RecordBuilder(with_field(stored, "strlen(repeat(order_id, (step * 24000000)::INT))"))
    builder.records({"orders": [order(0, 1, 0)]}, None)
    used = builder._isolated._process
    size = int(Path(f"/proc/{used.pid}/statm").read_text().split()[0]) * mmap.PAGESIZE + 20 * 10**6
    resource.prlimit(used.pid, resource.RLIMIT_AS, (size, size))
    [record] = builder.records({"orders": [order(0, 1, 48)]}, None).to_pylist()
    assert record["orders"][0]["x"] == 3 * 48_000_000
    assert used.poll() is not None
