"""What infer proposes, what it leaves out, and how its YAML is read back."""

import datetime
import json
from decimal import Decimal

import duckdb
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
import typer
from typer.testing import CliRunner

import relflow as rf
from relflow_data import open_table
from relflow_tools.cli import infer as command_module
from relflow_tools.cli.options import command
from relflow_tools.infer import infer, load_schema, sizes

N = 600
RANDOM = np.random.default_rng(0)
NOISE, AMOUNT, YES = RANDOM.normal(size=N), RANDOM.lognormal(3, 1, N), RANDOM.random(N) < 0.4
SPEND = np.where(YES, AMOUNT, 0.0)
ROWS = np.arange(N)


def proposed(y=YES, **columns):
    return infer(pa.table({"noise": NOISE, "y": y, **columns}), "y")


def types(proposal):
    return {address: request.type for address, request in proposal.schema.requests.items()}


def reads(proposal, table):
    rf.Model(proposal.schema).encode(table, "train")


@pytest.mark.parametrize(
    ("y", "expected"),
    [
        (YES, "boolean"),
        (YES.astype(int), "boolean"),
        (YES.astype(float), "boolean"),
        (np.where(YES, "yes", "no"), "category"),
        (ROWS % 4, "category"),
        (AMOUNT, "number"),
        (AMOUNT.astype(int), "number"),
        ([["a", "b"][: n % 3] for n in ROWS], "set"),
    ],
)
def test_a_target_gets_the_datatype_of_its_values(y, expected):
    assert [(each.address, each.type) for each in proposed(y).schema.targets] == [("/y", expected)]


@pytest.mark.parametrize(
    ("y", "problem"), [([1] * N, "always 1"), ([None] * N, "no value"), ([np.nan] * N, "no value")]
)
def test_a_target_that_does_not_vary_is_refused(y, problem):
    with pytest.raises(rf.DataError, match=f"/y: the target .*{problem}"):
        proposed(y)


@pytest.mark.parametrize(
    ("name", "values", "reason"),
    [
        ("n", ROWS[::-1] + 1000, "identifier"),
        ("token", [f"t{n:x}" for n in ROWS], "identifier"),
        ("customer_id", ROWS // 4 * 37, "identifier"),
        ("CustomerID", ROWS // 4 * 37.0, "identifier"),
        ("unit", ["kg"] * N, "constant"),
        ("notes", pa.nulls(N, pa.string()), "empty"),
        ("cutoff", [datetime.date(2020, 1 + n % 6, 1) for n in ROWS], "snapshot"),
        ("cutoff", [f"2020-0{1 + n % 6}-01" for n in ROWS], "snapshot"),
        ("spend", SPEND, "gives /y away"),
        ("status", np.where(YES, "left", "stayed"), "other labels"),
        ("why", pa.array(NOISE, mask=~YES), "missing"),
        ("later", [[{"total": 1.5 + n}] * (1 + n % 3) * int(YES[n]) for n in ROWS], "length"),
    ],
)
def test_a_column_is_left_out_with_its_reason_unless_it_is_kept(name, values, reason):
    table = pa.table({"noise": NOISE, "y": YES, name: values})
    proposal = infer(table, "y")
    assert set(types(proposal)) == {"/noise", "/y"}
    assert reason in proposal.left_out[f"/{name}"]
    assert f"/{name}: {proposal.left_out[f'/{name}']}" in proposal.yaml
    if reason != "empty":
        assert name in infer(table, "y", keep=[name]).schema.fields


def test_a_number_is_given_away_by_its_transform_and_by_whether_it_is_zero():
    assert set(proposed(AMOUNT, log=np.log(AMOUNT) + 0.01 * NOISE, inverse=1 / AMOUNT).left_out) == {"/log", "/inverse"}
    assert "whether that is 0" in proposed(SPEND, bought=YES).left_out["/bought"]


def test_honest_columns_stay():
    honest = {
        "strong": YES + 0.3 * NOISE,
        "weight": np.random.default_rng(1).choice(10**6, N, replace=False),
        "store_id": ROWS % 5,
        "paid": ROWS % 150,
        "flag": pa.array(["x"] * N, mask=ROWS % 2 == 0),
        "lines": [[{"sku": f"s{n % 200}", "product_id": n % 50}] for n in ROWS],
    }
    assert proposed(**honest).left_out == {}
    assert proposed(AMOUNT, estimate=AMOUNT * np.exp(0.3 * NOISE)).left_out == {}


def test_neither_few_rows_nor_repeated_rows_make_a_leak():
    assert infer(pa.table({"x": np.sort(NOISE[:16]), "y": ROWS[:16] > 7}), "y").left_out == {}
    assert infer(pa.table({"x": NOISE[:100].repeat(30), "y": YES[:100].repeat(30)}), "y").left_out == {}


@pytest.mark.parametrize("marker", [-200, 9999])
def test_a_marker_of_missing_values_is_remarked_on_and_makes_no_leak(marker, tmp_path):
    app, path, down = typer.Typer(), tmp_path / "air.csv", ROWS % 5 == 0
    app.command()(command(command_module.infer))
    readings = {"y": AMOUNT, "heat": 10 * NOISE, "ozone": 200 + ROWS * 37 % 1800}
    pyarrow.csv.write_csv(pa.table({name: np.where(down, marker, each) for name, each in readings.items()}), path)
    result = CliRunner().invoke(app, [str(path), "--target", "y", "--json"])
    assert json.loads(result.stdout)["left_out"] == {}
    assert list(json.loads(result.stdout)["remarks"]) == ["/y", "/heat", "/ozone"]
    assert result.stderr.count(f"--null {marker} ") == 3
    advised = CliRunner().invoke(app, [str(path), "--target", "y", "--null", str(marker), "--json"])
    assert json.loads(advised.stdout)["remarks"] == {}


def test_common_or_extreme_values_are_not_markers():
    honest = {
        "spend": np.where(ROWS % 2, AMOUNT + 1000, 0),
        "change": ROWS % 40 - 1,
        "clipped": (10 * NOISE).clip(-15, 15),
        "outlier": np.where(ROWS == 7, -200, NOISE),
        "percent": ROWS % 100,
        "gaps": pa.array(NOISE, mask=ROWS % 2 == 0),
    }
    assert proposed(**honest).remarks == {}


@pytest.mark.parametrize(
    "column",
    [
        lambda has: pa.array(ROWS % 9, mask=~has),
        lambda has: [{"seat": n % 9} if each else None for n, each in enumerate(has)],
        lambda has: [[{"seat": n % 9}] * int(each) for n, each in enumerate(has)],
    ],
)
def test_nulls_that_nearly_match_the_target_stay_with_a_remark(column):
    proposal = proposed(boat=column(YES ^ (ROWS % 100 < 3)))
    assert (proposal.left_out, list(proposal.remarks)) == ({}, ["/boat"])
    assert "may be a leak" in proposal.remarks["/boat"]
    assert "matches /y in 97% of rows" in proposal.yaml


@pytest.mark.parametrize("form", [lambda frame: frame, lambda frame: frame.to_dict("records")])
def test_a_dropped_column_may_hold_anything(form):
    frame = pd.DataFrame({"x": NOISE, "k": [1, "a", {"b": 2}] * (N // 3), "y": YES})
    assert infer(form(frame), "y", drop=["k"]).left_out == {"/k": "dropped on request"}
    assert frame["k"][1] == "a"
    with pytest.raises(rf.DataError, match="column one type"):
        infer(form(frame), "y")


def test_a_categorical_target_has_classes_however_many_its_integers():
    frame = pd.DataFrame({"x": NOISE, "y": ROWS % 12, "z": ROWS % 7 % 2})
    assert types(infer(frame, "y"))["/y"] == "number"
    frame = frame.astype({"y": "category", "z": "category"})
    proposal = infer(frame, ["y", "z"])
    assert types(proposal) == {"/x": "number", "/y": "category", "/z": "boolean"}
    reads(proposal, frame)


def test_a_duckdb_relation_gives_the_schema_of_its_rows():
    table = pa.table({"x": NOISE, "tags": [["a", "b"][: n % 3] for n in ROWS], "y": YES})
    with duckdb.connect() as connection:
        assert infer(connection.from_arrow(table), "y").yaml == infer(table, "y").yaml


def test_an_event_time_gives_hour_and_weekday():
    times = pa.array(1_600_000_000 + ROWS * 5000, pa.timestamp("s", "Europe/Paris"))
    request = proposed(at=times).schema.requests["/at"]
    assert (request.parts, request.timezone) == (("weekday", "hour"), "Europe/Paris")


def test_every_nesting_gives_a_schema_that_reads_the_data():
    table = pa.table(
        {
            "y": YES,
            "home": [None if n % 9 == 0 else {"size": n % 7, "at": {"city": "ab"[n % 2]}} for n in ROWS],
            "stock": pa.array([{"ab"[n % 2]: n % 5} if n % 7 else None for n in ROWS], pa.map_(pa.string(), pa.int8())),
            "grid": [[[n % 3, 2]] * (n % 4) for n in ROWS],
            "tags": [["a", "b"][: n % 3] for n in ROWS],
            "point": pa.array([[x, 1.0] for x in NOISE], pa.list_(pa.float32(), 2)),
            "coded": pa.array(["ab"[n % 2] for n in ROWS]).dictionary_encode(),
            "price": [Decimal(int(n % 9)) / 4 for n in ROWS],
            "wait": pa.array(ROWS % 11, pa.duration("s")),
            "runs": pc.run_end_encode(ROWS // 50),
            "gaps": [[np.nan, n % 4] for n in ROWS],
            "clock": [datetime.time(n % 24) for n in ROWS],
        }
    ).slice(3)
    proposal = infer(table, "y")
    numbers = ("/home/size", "/stock/value", "/grid/value/value", "/price", "/wait", "/runs", "/gaps/value")
    expected = dict.fromkeys(numbers, "number") | dict.fromkeys(("/home/at/city", "/stock/key", "/coded"), "category")
    assert types(proposal) == expected | {"/y": "boolean", "/tags": "set", "/point": "vector"}
    assert list(proposal.left_out) == ["/clock"]
    reads(proposal, table)


def test_a_length_keeps_every_item_and_leaves_room_for_longer_lists():
    longest = {"a": 3, "b": 70, "c": 1000, "d": 5000}
    proposal = proposed(**{name: [list(range(n % 3 if n else most)) for n in ROWS] for name, most in longest.items()})
    assert [proposal.schema.branches[f"/{name}"].length for name in longest] == [256, 1024, 4096, 8192]


def test_a_list_with_a_datatype_that_pads_gets_the_least_length_that_keeps_nearly_all_items(monkeypatch):
    monkeypatch.setattr(rf.Number.extension, "packed", False)
    proposal = proposed(a=[[0.5 + each for each in range(n % 20 if n else 70)] for n in ROWS])
    assert proposal.schema.branches["/a"].length == 32
    assert "the last 32 of each are 99.3% of them" in proposal.reasons["/a"]


def test_a_list_is_cut_if_one_record_would_keep_too_many_items(monkeypatch):
    monkeypatch.setattr(sizes, "MAX_RECORD_ITEMS", 1000)
    proposal = proposed(a=[[list(range(100))] * 30 if n == 0 else [list(range(n % 3))] for n in ROWS])
    assert [proposal.schema.branches[address].length for address in ("/a", "/a/value")] == [256, 32]


def test_a_copy_of_a_target_that_is_a_list_is_left_out():
    baskets = [[f"sku{n % 7}", f"tea{n % 5}"] for n in ROWS]
    assert list(proposed(y=baskets, again=baskets, before=baskets[1:] + baskets[:1]).left_out) == ["/again"]


def test_a_list_is_cut_further_if_an_average_record_would_keep_too_many_items(monkeypatch):
    monkeypatch.setattr(sizes, "MAX_MEAN_ITEMS", 40)
    assert proposed(a=[list(range(n)) for n in ROWS]).schema.branches["/a"].length == 32


def test_settings_are_in_the_schema_and_its_file_with_their_reasons():
    proposal = proposed()
    assert {"batch_size", "d_model"} <= proposal.settings.keys()
    for name, reason in proposal.settings.items():
        assert f"\n{name}: {getattr(proposal.schema, name)}  # {reason}\n" in proposal.yaml


def test_few_rows_get_smaller_batches_than_many():
    assert sizes.settings(300, 0)["batch_size"].value < sizes.settings(300_000, 0)["batch_size"].value


def test_a_nested_target_is_judged_among_its_items():
    items = [{"late": bool(YES[n]), "fine": SPEND[n], "size": NOISE[n]} for n in ROWS]
    proposal = infer([{"orders": items[n : n + 3]} for n in range(0, N, 3)], "/orders/late")
    assert [each.address for each in proposal.schema.targets] == ["/orders/late"]
    assert list(proposal.left_out) == ["/orders/fine"]


def test_any_name_survives_the_file(tmp_path):
    names = ["no", "1", "a: b", "#x", "a/b~", "two\nlines", "type", "fields", "é\u2028\x85", "", " ", "<<", "x" * 2000]
    table = pa.table({"y": YES} | dict.fromkeys(names, NOISE) | {"gone\n- x": ["a\nb: c"] * N})
    proposal = infer(table, "y")
    (tmp_path / "schema.yaml").write_text(proposal.yaml, encoding="utf-8")
    assert load_schema(tmp_path / "schema.yaml").columns == {"y", *names}
    reads(proposal, table)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "needs the key `fields`"),
        ("fields: {a: {type: numbr}}", "/a: .*'number'"),
        ("fields: {a: {type: branch, fields: {b: {type: number, msk: true}}}}", "/a/b: .*'msk'.*'mask'"),
        ("fields: {a: number}", "/a needs the key `type`"),
        ("fields:\n  a: {type: number}\n  a: {type: number}", "line 3: 'a' appears twice"),
        ("dmodel: 8\nfields: {a: {type: number}}", "'dmodel'.*'d_model'"),
        ("fields: {a: &x {type: number}, b: *x}", "no aliases"),
        ("fields: [", "not YAML"),
        ("[" * 500, "nests at most"),
    ],
)
def test_a_mistake_in_a_schema_names_the_file_and_the_key(tmp_path, text, message):
    (tmp_path / "mine.yaml").write_text(text)
    with pytest.raises(rf.SchemaError, match=f"mine.yaml.*{message}"):
        load_schema(tmp_path / "mine.yaml")


def test_a_folder_is_sampled_evenly_and_repeatably(tmp_path, monkeypatch):
    monkeypatch.setattr("relflow_data.source._MOST_SAMPLED_PIECES", 20)
    table = pa.table({"n": np.arange(4000), "part": np.arange(4000) // 1000})
    pq.write_to_dataset(table, tmp_path, ["part"], row_group_size=100)
    drawn, total = open_table(tmp_path).sample(100, 10**6), len(open_table(tmp_path))
    assert (total, np.bincount(drawn["part"]).tolist()) == (4000, [25] * 4)
    assert drawn["part"].to_pylist() == [n // 1000 for n in drawn["n"].to_pylist()]
    assert drawn == open_table(tmp_path).sample(100, 10**6)


def test_a_stranger_outbids_a_builtin_and_a_broken_one_stops_nothing(monkeypatch, caplog):
    def bid(values, *, name, target):
        return rf.Suggestion(0.9, "mine", {"quantiles": [0.5]}) if name == "noise" else None

    installed = rf.datatypes()
    monkeypatch.setattr(rf, "datatypes", lambda: [*installed, "absent"])
    monkeypatch.setitem(rf.Quantile.extension.components, "suggest", bid)
    monkeypatch.setitem(rf.Enum.extension.components, "suggest", lambda values, **_: 1 / 0)
    monkeypatch.setitem(rf.Cluster.extension.components, "suggest", lambda values, **_: rf.Suggestion(1, "all"))
    monkeypatch.setattr(rf.Cluster.extension, "requires", {"not_installed": "not-installed"})
    assert types(proposed(x=AMOUNT)) == {"/noise": "quantile", "/y": "boolean", "/x": "number"}
    assert [caplog.text.count(word) for word in ("ZeroDivisionError", "Install not-installed", "'absent' takes")] == [
        1
    ] * 3


def test_the_command_writes_a_schema_and_explains_a_typo(tmp_path):
    app, data, out = typer.Typer(), tmp_path / "data.parquet", tmp_path / "schema.yaml"
    app.command()(command(command_module.infer))
    pq.write_table(pa.table({"noise": NOISE, "amount": AMOUNT, "spend": SPEND, "y": YES}), data)

    def run(*flags):
        return CliRunner().invoke(app, [str(data), "--target", "y", *flags])

    result = run("--drop", "/amount", "--out", str(out), "--json")
    assert set(json.loads(result.stdout)["left_out"]) == {"/amount", "/spend"}
    assert load_schema(out).columns == {"noise", "y"}
    assert run("--drop", "amount").stdout == out.read_text()
    for flags, message in ((("--keep", "spent"), "closest name is 'spend'"), (("--drop", "y"), "Choose one")):
        result = run(*flags)
        assert (result.exit_code, message in result.stderr) == (2, True)
