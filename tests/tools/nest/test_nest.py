"""`relflow nest` on small CSV files."""

import json
import re
from datetime import datetime
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import typer
from typer.testing import CliRunner

import relflow as rf
from relflow_tools.cli import relflow_commands
from relflow_tools.nest import lists, nest

FILES = {
    "customers.csv": "id,Home Town\n007,Oslo\n7,Rome\n7,Rome\n,Lima\n",
    "orders.csv": "order_id,id,placed,amount\n1,007,2024-01-05,10\n2,7,2024-02-01,20\n3,9,2024-02-02,30\n"
    "4,7,,40\n5,007,2024-03-10,50\n6,7,2023-12-01,5\n",
    "lines.csv": "order_id,sku\n1,a\n1,b\n2,c\n",
    "products.csv": "sku,price\na,1\na,1\nb,2\n",
    "asks.csv": "id,asked\n7,2024-02-01 12:00:00\n7,2024-02-02 00:00:00\n7,2024-02-02 00:00:00\n"
    "08,2024-02-02 00:00:00\n",
}
GRID = "cutoffs: {from: 2024-02-01, to: 2024-03-01, every: 1 month}"
TARGETS = "targets: {spend: {table: orders, window: 30 days, value: sum(amount), default: 0}}"
SPEC = f"""
tables:
  customers: {{file: customers.csv, key: id}}
  orders: {{file: orders.csv, key: order_id, time: placed}}
  lines: {{file: lines.csv, lookup: {{products: sku}}}}
  products: products.csv
  asks: {{file: asks.csv, time: asked}}
{GRID}
records:
  table: customers
  fields: [town: Home Town]
  lists:
    orders:
      table: orders
      fields: [amount]
      lists:
        lines: {{table: lines, fields: [price: products.price]}}
{TARGETS}
"""
FIRST = {"amount": 10, "lines": [{"price": 1}, {"price": 2}]}
OLD = {"amount": 5, "lines": []}
SECOND = {"amount": 20, "lines": [{"price": None}]}


@pytest.fixture
def run(tmp_path):
    for name, text in FILES.items():
        (tmp_path / name).write_text(text)

    def run(spec=SPEC, out="out.parquet", **options):
        (tmp_path / "spec.yaml").write_text(spec)
        summary = nest(tmp_path / "spec.yaml", tmp_path / out, **options)
        return {(n.kind, n.place): n.count for n in summary.notes}, *(pq.read_table(f.path) for f in summary.files)

    return run


def test_tables_nest_and_what_does_not_fit_is_reported(run, monkeypatch):
    monkeypatch.setattr(lists, "BATCH", 3)
    notes, table = run()
    february, march = datetime(2024, 2, 1), datetime(2024, 3, 1)
    assert [tuple(row.values()) for row in table.to_pylist()] == [
        ("007", february, "Oslo", [FIRST], 0),
        ("7", february, "Rome", [OLD], 20),
        ("007", march, "Oslo", [FIRST], None),
        ("7", march, "Rome", [OLD, SECOND], None),
    ]
    expected = {
        ("duplicate_keys", "tables.customers"): 1,
        ("missing_keys", "tables.customers"): 1,
        ("duplicate_keys", "tables.lines.lookup.products"): 1,
        ("orphan_rows", "tables.lines.lookup.products"): 1,
        ("orphan_rows", "records.lists.orders"): 1,
        ("missing_times", "records.lists.orders"): 1,
        ("open_windows", "targets.spend"): 2,
    }
    assert expected.items() <= notes.items()
    _, scoring = run(at="2024-03-01T01:00:00+01:00")
    assert scoring.equals(table.slice(2).drop_columns("spend"))


def test_a_table_gives_cutoffs_and_a_bare_date_is_known_when_its_day_ends(run):
    notes, table = run(SPEC.replace(GRID, "cutoffs: {table: asks}"))
    assert table["orders"].to_pylist() == [[OLD], [OLD, SECOND], [OLD, SECOND]]
    assert notes["orphan_rows", "cutoffs"] == 1


def test_without_cutoffs_a_record_holds_everything(run):
    _, table = run(SPEC.replace(GRID, "").replace("window: 30 days, ", ""))
    assert [[order["amount"] for order in orders] for orders in table["orders"].to_pylist()] == [[10, 50], [40, 5, 20]]
    assert table.drop_columns("orders").to_pydict() == {"id": ["007", "7"], "town": ["Oslo", "Rome"], "spend": [60, 65]}


def test_a_window_that_crosses_a_split_has_no_answer(run):
    notes, train, test = run(SPEC + "splits: {test: 2024-03-01}", "out")
    assert (train["cutoff"][0].as_py().month, test["cutoff"][0].as_py().month) == (2, 3)
    assert (train["spend"].to_pylist(), notes["crossing_windows", "targets.spend"]) == ([None, None], 2)


def test_an_entity_stays_in_one_split(run, tmp_path):
    (tmp_path / "many.csv").write_text("id,x\n" + "".join(f"{n % 500},{n}\n" for n in range(1000)))
    spec = "{tables: {t: many.csv}, records: {fields: [id, x]}, splits: {by: id, validate: 0.2, test: 0.3}}"
    sizes = [len(set(table["id"].to_pylist())) for table in run(spec, "out")[1:]]
    assert sum(sizes) == 500
    assert sizes == pytest.approx([250, 100, 150], abs=35)


def test_keys_of_different_types_are_refused_until_both_are_text(run, tmp_path):
    (tmp_path / "orders.csv").write_text("order_id,id,placed,amount\n2,7,2024-01-01,20\n")
    with pytest.raises(rf.DataError, match=r"orders\.id is a number, but customers\.id is text"):
        run()
    _, table = run(SPEC.replace("time: placed", "time: placed, text: id"), at="2024-02-01")
    assert table["orders"].to_pylist() == [[SECOND]]


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("lead(price) over ()", "window function"),
        ("(select max(price) from t)", "subquery"),
        ("price - avg(price)", "aggregates rows"),
        ("price from t", "one SQL expression"),
        ("1; select 2", "one SQL expression"),
        ("1) + (2", "one SQL expression"),
        ("random()", "more than its arguments"),
        ("today()", "more than its arguments"),
        ("read_text('products.csv')", "more than its arguments"),
        ("current_date", "no column"),
        ("prize * 2", "Did you mean price"),
        ("sku::int", "Conversion"),
    ],
)
def test_an_expression_sees_only_its_row(run, tmp_path, expression, message):
    with pytest.raises(rf.RelflowError, match=message):
        run(json.dumps({"tables": {"t": "products.csv"}, "records": {"fields": {"y": expression}}}))
    assert not list(tmp_path.glob("*.parquet"))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("fields: [amount]", "feilds: [amount]", "records.lists.orders: unknown key feilds. Did you mean fields"),
        ("table: customers", "table: customer", "Did you mean customers"),
        ("key: id", "key: id, key: id", r"line \d+: 'key' appears twice"),
        ("30 days", "soon", "targets.spend.window"),
        ("products.csv", "!!python/name:len", "cannot be read"),
        ("products.csv", "[" * 1000, "levels"),
        ("1 month", "1 second", "more than 100,000"),
    ],
    ids=lambda text: text[:20],
)
def test_a_mistake_in_the_yaml_is_named(run, old, new, message):
    with pytest.raises(rf.SchemaError, match=message):
        run(SPEC.replace(old, new))


def test_the_command_takes_another_file_and_prints_json(tmp_path):
    (tmp_path / "spec.yaml").write_text("{tables: {t: gone.csv}, records: {group: sku, fields: [n: count(*)]}}")
    (tmp_path / "t.csv").write_text(FILES["products.csv"])
    app = typer.Typer()
    relflow_commands(app)
    arguments = ["nest", str(tmp_path / "spec.yaml"), "--out", str(tmp_path / "out.parquet"), "--json"]
    assert CliRunner().invoke(app, arguments).exit_code == 3
    result = CliRunner().invoke(app, [*arguments, "--table", f"t={tmp_path / 't.csv'}"])
    assert json.loads(result.stdout)["files"][0]["records"] == 2
    assert pq.read_table(tmp_path / "out.parquet").to_pydict() == {"sku": ["a", "b"], "n": [2, 1]}


def test_the_documented_file_runs(run, tmp_path):
    page = (Path(__file__).parents[3] / "docs" / "tools" / "nest.md").read_text()
    (tmp_path / "customers.csv").write_text("customer_id,country\n1,NO\n")
    (tmp_path / "orders.csv").write_text("order_id,customer_id,placed,status,address\n1,1,2023-12-05,paid,Oslo\n")
    (tmp_path / "lines.csv").write_text("order_id,sku,quantity\n1,b,3\n")
    _, train, _, _ = run(re.findall(r"```yaml\n(.*?)```", page, re.DOTALL)[0], "out")
    assert train["orders"][0].as_py() == [{"days_ago": 27, "status": "paid", "lines": [{"sku": "b", "amount": 6}]}]


def test_a_list_is_empty_where_nothing_came_unless_it_is_made_null(run):
    _, table = run(SPEC.replace("sum(amount), default: 0", "list(DISTINCT amount)"))
    assert table["spend"].to_pylist() == [[], [20], None, None]
    notes, table = run(SPEC.replace("sum(amount), default: 0", "'nullif(list(DISTINCT amount), [])'"))
    assert (table["spend"].to_pylist(), notes["null_values", "targets.spend"]) == ([None, [20], None, None], 1)


def test_candidates_come_from_another_table_also_for_scoring(run, tmp_path):
    (tmp_path / "range.csv").write_text("amount,town,launched\n20,Rome,2024-01-01\n50,Rome,2024-02-15\n")
    spec = SPEC.replace("  products: p", "  range: {file: range.csv, key: amount, time: launched}\n  products: p")
    spec = spec.replace("  fields: [town", "  candidates: {table: range, by: {town: Home Town}}\n  fields: [town")
    notes, table = run(spec)
    assert [(row["id"], row["cutoff"].month, row["amount"], row["spend"]) for row in table.to_pylist()] == [
        ("7", 2, 20, 20),
        ("7", 3, 20, None),
        ("7", 3, 50, None),
    ]
    assert notes["no_candidates", "records.candidates"] == 2
    assert run(spec, at="2024-03-01")[1].equals(table.slice(1).drop_columns("spend"))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("default: 0", "default: []", r"targets.spend.default: sum\(amount\) is not a list"),
        ("default: 0", "default: [1]", r"targets.spend.default: .* Write \[\]"),
        ("sum(amount)", "list(DISTINCT amount)", r"targets.spend.default: .* Write default: \[\]"),
        ("sum(amount)", "list(amount)", r"or list\(DISTINCT value\)"),
        ("  fields: [town", "  candidates: {table: products}\n  fields: [town", "records.candidates: give group:"),
        (
            "  fields: [town",
            "  candidates: {table: products, group: sku}\n  fields: [town",
            "spend.by: .* no column sku",
        ),
    ],
)
def test_a_mistake_in_a_list_target_or_in_candidates_is_named(run, old, new, message):
    with pytest.raises(rf.SchemaError, match=message):
        run(SPEC.replace(old, new))


def test_the_documented_targets_and_pairs_run(run, tmp_path):
    page = (Path(__file__).parents[3] / "docs" / "tools" / "nest.md").read_text()
    _, listed, wait, two_columns, pairs = re.findall(r"```yaml\n(.*?)```", page, re.DOTALL)
    sales = "customer_id,time,sku,quantity\n1,2024-02-01,a,2\n2,2024-02-02,b,3\n1,2024-03-05,b,1\n1,2024-04-05,c,1\n"
    (tmp_path / "sales.csv").write_text(sales)
    march = run(pairs)[1].slice(0, 4).select(["customer_id", "sku", "sold", "buys"]).to_pylist()
    expected = [(1, "a", 2, False), (1, "b", 3, True), (2, "a", 2, False), (2, "b", 3, False)]
    assert [tuple(row.values()) for row in march] == expected
    spec = re.sub(r".*(candidates|same_product).*\n", "", pairs.split("targets:")[0]) + listed
    assert run(spec)[1]["next_skus"].to_pylist()[:2] == [["b"], []]
    assert run(spec.replace(listed, wait))[1]["next_order"][0].as_py() == {"duration": 4, "observed": True}
    (tmp_path / "customers.csv").write_text("customer_id,plan,country,tenure,churned\n1,basic,NO,14,0\n")
    assert run(two_columns)[1]["churn"].to_pylist() == [{"duration": 14, "observed": False}]
