import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import typer
from typer.testing import CliRunner

import relflow as rf
from relflow_tools import explain
from relflow_tools.cli import relflow_commands


def customers(count):
    random = np.random.default_rng(0)

    def line():
        price = float(random.normal())
        return {
            "sku": str(random.choice(["tea", "cup", "gem"], p=[0.45, 0.45, 0.1])),
            "price": price,
            "dear": price > 0,
        }

    rows = []
    for size in random.normal(size=count).tolist():
        orders = [{"day": day, "lines": [line(), line()]} for day in random.permutation(random.integers(1, 4)).tolist()]
        rich = any(each["sku"] == "gem" for order in orders for each in order["lines"])
        kind = "large" if size > 0 else "small"
        rows.append({"size": size, "noise": random.normal(), "orders": orders, "rich": rich, "kind": kind})
    return rows


def order(day, *skus):
    return {"day": day, "lines": [{"sku": sku, "price": 0.3 * n - day, "dear": True} for n, sku in enumerate(skus)]}


#: The model sorts the orders by day, and has no room for that of day -1 or for the first of three lines.
ORDERS = [order(2, "tea", "cup"), order(-1, "gem"), order(0, "cup", "tea", "gem"), order(1, "cup", "tea")]
ROW = {"size": -1.5, "noise": 0.5, "orders": ORDERS, "rich": True, "kind": "small"}
READ = ROW | {"orders": [ORDERS[0], ORDERS[2] | {"lines": ORDERS[2]["lines"][1:]}, ORDERS[3]]}
DATA = [ROW, *customers(40)]


@pytest.fixture(scope="module")
def model():
    lines = rf.Branch(length=2, sku=rf.Category, price=rf.Number, dear=rf.Boolean(mask=True))
    model = rf.Model.xs(
        d_model=32,
        size=rf.Number,
        noise=rf.Number,
        orders=rf.Branch(length=3, order_by="day", lines=lines),
        rich=rf.Boolean(mask=True),
        kind=rf.Category(mask=True),
    )
    return model.fit(customers(1500), None, max_epochs=12, average=None, enable_progress_bar=False)


def test_planted_item_comes_first(model):
    found = explain(model, DATA, 0, target="rich")
    assert {each.address for each in found.items[:2]} == {"/orders/2", "/orders/2/lines/2"}
    assert found.items[1].effect > 0.3
    assert next(each for each in found.items if "lines" in each.address).value["sku"] == "gem"
    assert next(each.address for each in found.fields if each.address.count("/") == 3) == "/orders/lines/sku"
    assert not any(each.address.startswith("/orders/1") for each in found.items)


def test_field_effect_is_against_the_other_rows_values(model):
    others = DATA[1:33]
    found = explain(model, [ROW], 0, target="kind", against=others, thorough=True)
    outputs = model.predict([READ, *(READ | {"size": each["size"]} for each in others)])["kind"].to_pylist()
    own, *rest = (next(e["probability"] for e in each["topk"] if e["value"] == "small") for each in outputs)
    assert (found.measure, found.fields[0].address, found.fields[0].value) == ("probability of small", "/size", -1.5)
    assert found.fields[0].effect == pytest.approx(own - np.mean(rest), abs=1e-5)


def test_nested_target_is_followed_as_items_are_left_out(model):
    found = explain(model, DATA, 0, target="dear", item=1, top=None)
    outputs = model.predict([ROW, READ | {"orders": READ["orders"][1:]}])["orders"].to_pylist()
    own, without = (orders[-1]["lines"][1]["dear"]["probability"] for orders in outputs)
    assert (found.target, found.prediction) == ("/orders/3/lines/1/dear", pytest.approx(own, abs=1e-5))
    effects = {each.address: each.effect for each in found.items}
    assert effects["/orders/0"] == pytest.approx(own - without, abs=1e-5)
    assert "/orders/3" not in effects


def test_maps_and_huge_lists_are_explained_within_bounds():
    kind = pa.map_(pa.string(), pa.float64())
    maps = [[(str(key), float(key + n)) for key in range(5000 if n == 0 else 3)] for n in range(4)]
    table = pa.table({"m": pa.array(maps, kind), "y": [1.0, 2.0, 3.0, 4.0]})
    entries = rf.Branch(length=5000, query="m", value=rf.Number)
    model = rf.Model.xs(d_model=8, one=rf.Number(query=("m", "1")), y=rf.Number(mask=True))
    assert explain(model, table, 1).fields[0].value == 2.0
    found = explain(rf.Model.xs(d_model=8, entries=entries, y=rf.Number(mask=True)), table, 0, top=None)
    assert f"{len(found.items)} of the 5,000 items of /entries were tried." in found.notes


def test_command_prints_effects_and_refuses_mistakes(model, tmp_path):
    app = typer.Typer()
    relflow_commands(app)
    model.save(tmp_path / "m")
    pq.write_table(pa.Table.from_pylist(DATA).drop_columns(["rich", "kind"]), tmp_path / "d.parquet")

    def run(*flags):
        return CliRunner().invoke(app, ["explain", str(tmp_path / "m"), str(tmp_path / "d.parquet"), *flags])

    assert json.loads(run("--row=0", "--target=kind", "--top=1", "--json").stdout)["fields"][0]["address"] == "/size"
    assert "sku: gem" in run("--row=0", "--target=rich").stdout
    assert "/rich, /kind" in run("--row=0").stderr
    assert "from 0 to 40" in run("--row=41", "--target=rich").stderr


def test_a_row_that_the_steps_drop_is_refused_and_is_not_typical():
    def even(table):
        return table.filter([x % 2 == 0 for x in table["x"].to_pylist()])

    rows = [{"x": number, "y": number > 3} for number in range(8)]
    model = rf.Model.xs(d_model=8, batch_size=1, x=rf.Number, y=rf.Boolean(mask=True))
    model.fit(rows[::2], None, preprocess=even, max_epochs=1, enable_progress_bar=False)
    assert [each.address for each in explain(model, rows, 2, preprocess=even).fields] == ["/x"]
    with pytest.raises(rf.DataError, match="turn row 1 into 0 rows"):
        explain(model, rows, 1, preprocess=even)
