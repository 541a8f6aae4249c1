"""`nest` in parts, on busy entities, and when it is stopped."""

import os
import resource
import signal
import threading

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import relflow as rf
from relflow_tools.nest import memory as parts
from relflow_tools.nest import nest, warnings
from relflow_tools.nest.targets import sliding
from relflow_tools.nest.workspace import Workspace

RANDOM = np.random.default_rng(0)
EVENTS = pa.table(
    {
        "who": RANDOM.integers(0, 3, 120),
        "cart": RANDOM.integers(0, 4, 120),
        "t": RANDOM.integers(0, 50, 120),
        "x": pa.array(RANDOM.integers(0, 9, 120), mask=RANDOM.random(120) < 0.2),
    }
)
TABLES = {"events": {"time": "t", "until": 100}}
GRID = {"from": 10, "to": 50, "every": 10}


def run(spec, folder, **options):
    nest({"tables": TABLES} | spec, folder / "out.parquet", tables={"events": EVENTS}, **options)
    return pq.read_table(folder / "out.parquet")


def test_small_parts_give_the_same_records_in_the_same_order(tmp_path, monkeypatch):
    carts = {"group": "cart", "fields": {"n": "count(*)"}, "lists": {"lines": {"fields": ["x"]}}}
    spec = {
        "cutoffs": GRID,
        "records": {"group": "who", "fields": ["x"], "lists": {"carts": carts}},
        "targets": {"next": {"window": 15, "value": "list(distinct x)", "default": []}},
    }
    whole, calls = run(spec, tmp_path), []
    monkeypatch.setattr(parts, "_PART", 6e-6)
    assert run(spec, tmp_path, memory="1GB", progress=lambda *counts: calls.append(counts)).equals(whole)
    assert len(calls) > 3
    assert calls == sorted(calls)
    assert (calls[0], calls[-1]) == ((0, len(whole)), (len(whole), len(whole)))


@pytest.mark.parametrize("cutoffs", [{"each": "event"}, GRID])
def test_sliding_windows_give_what_a_loop_gives(tmp_path, monkeypatch, cutoffs):
    monkeypatch.setattr(sliding, "OVERLAP", 0)
    monkeypatch.setattr(parts, "_PART", 4e-6)
    value = "count(*) * 1000 + count(distinct x) * 100 + coalesce(sum(x) filter (x > 6), 0)"
    target = {"by": "who", "window": 3, "where": "cart > 0", "value": value, "default": -1}
    each = "each" in cutoffs
    records = {"fields": ["who"]} if each else {"group": "who"}
    table = run({"cutoffs": cutoffs, "records": records, "targets": {"y": target}}, tmp_path)
    events = sorted(EVENTS.to_pylist(), key=lambda row: row["t"])
    expected = []
    for number, record in enumerate(table.to_pylist()):
        others = [row for row in events if not (each and row is events[number])]
        mine = [row for row in others if row["who"] == record["who"] and row["cart"] > 0]
        xs = [row["x"] for row in mine if 0 <= row["t"] - record["cutoff"] < 3]
        known = [x for x in xs if x is not None]
        expected.append(len(xs) * 1000 + len(set(known)) * 100 + sum(x for x in known if x > 6) if xs else -1)
    assert table["y"].to_pylist() == expected
    assert len(set(expected)) > 3


AGGREGATES = [
    "CASE WHEN count(*) FILTER (x > 6) = 0 THEN 0 ELSE sum(x) FILTER (x > 6) END",
    "struct_pack(a := max(t), b := bool_or(x > 7))",
    "count(DISTINCT x)",
    "count(DISTINCT t) FILTER (x > 3)",
    "sum(DISTINCT x)",
    "median(x) > 3",
    "[median(t / 7) FILTER (x > 6), round(quantile_cont(t / 7, 0.9), 12), quantile_disc(x, 0.2)]",
    "(median(x::VARCHAR), median(x::DECIMAL(4, 1)), median(DATE '2024-01-01' + t::INT))",
    "quantile_cont(t, [0.25, 0.5]) FILTER (x > 3)",
    "list_transform(list(DISTINCT x ORDER BY x DESC) FILTER (cart > 1), lambda v: v + 1)",
    "list(x ORDER BY t, x) FILTER (cart = 1)",
]
#: Each with SQL that spells out how its ties are settled.
TIED = {
    "mode(x)": "mode(x ORDER BY _rf_seq)",
    "arg_max(t, x)": "first(t ORDER BY x DESC, _rf_seq) FILTER (x IS NOT NULL)",
    "first(x ORDER BY cart DESC)": "first(x ORDER BY cart DESC, _rf_seq)",
    "last(t ORDER BY x NULLS FIRST)": "last(t ORDER BY x NULLS FIRST, _rf_seq)",
}


@pytest.mark.parametrize(("overlap", "own", "lines"), [(0, False, 1), (0, True, 1), (0, True, 3), (10**6, True, 3)])
def test_every_aggregate_of_any_ranges_is_what_a_join_gives(monkeypatch, overlap, own, lines):
    monkeypatch.setattr(sliding, "OVERLAP", overlap)
    random, connection = np.random.default_rng(1), duckdb.connect()
    seq, low = np.arange(1, 121), random.integers(1, 100, 40)
    high = low + random.choice([-1, 0, 2, 15, 20], 40)
    connection.register("lines", EVENTS.append_column("_rf_seq", [seq]).append_column("_rf_row", [seq // lines]))
    owners = (low + random.integers(-2, 8, 40)) // lines
    connection.register("ranges", pa.table({"_rf_id": seq[:40], "_rf_own": owners, "_rf_low": low, "_rf_high": high}))
    value, spelled = (
        "struct_pack(" + ", ".join(f"v{number} := {each}" for number, each in enumerate([*AGGREGATES, *tied])) + ")"
        for tied in (TIED, TIED.values())
    )
    found = sliding.aggregate(Workspace(connection, None, parts.Memory(300_000)), "lines", value, "ranges", own=own)
    expected = connection.execute(
        f"SELECT _rf_id, {spelled} FROM ranges JOIN lines ON _rf_seq BETWEEN _rf_low AND _rf_high "
        f"WHERE NOT ({own} AND _rf_row = _rf_own) GROUP BY _rf_id ORDER BY _rf_id"
    ).fetchall()
    assert connection.execute(f"FROM {found} ORDER BY _rf_id").fetchall() == expected
    assert len(expected) > 20


def test_a_square_output_is_warned_of_before_any_record_is_written(tmp_path, monkeypatch):
    monkeypatch.setattr(warnings, "MANY_ITEMS", 0)
    monkeypatch.setattr(warnings, "REPEATS", 10)
    rows, seen = EVENTS.to_pylist(), []
    items = sum(a["who"] == b["who"] and a["t"] < b["t"] for a in rows for b in rows)
    spec = {"cutoffs": {"each": "event"}, "records": {"lists": {"past": {"by": "who", "fields": ["x"]}}}}
    with pytest.warns(rf.RelflowWarning, match=f"records.lists.past: it will hold {items:,} items") as caught:
        run(spec, tmp_path, progress=lambda *_: seen.append(len(caught)))
    assert seen[0] == 1


@pytest.mark.parametrize("memory", ["2", "plenty", "-1GB"])
def test_a_memory_that_is_no_usable_size_is_refused(tmp_path, memory):
    with pytest.raises(rf.SchemaError, match="such as 2GB"):
        run({"records": {"fields": ["x"]}}, tmp_path, memory=memory)


def test_ctrl_c_in_a_query_is_a_keyboard_interrupt_and_leaves_nothing(tmp_path, ctrl_c):
    slow = {"y": "max(levenshtein(repeat(t::VARCHAR, 50), repeat(who::VARCHAR, 50)))"}
    spec = {"records": {"group": "who", "fields": slow}, "splits": {"test": 0.5}}
    events = pa.table({"who": np.arange(1_000_000) % 1000, "t": np.arange(1_000_000)})
    timer = threading.Timer(1.5, os.kill, [os.getpid(), signal.SIGINT])
    timer.start()
    try:
        with pytest.raises(KeyboardInterrupt):
            nest(spec, tmp_path / "new", tables={"events": events})
    finally:
        timer.cancel()
    assert not list(tmp_path.iterdir())


def test_a_file_that_cannot_grow_is_a_clean_error_and_leaves_nothing(tmp_path):
    spec = {"records": {"fields": ["x"]}, "splits": {"by": "x", "test": 0.5}}
    events, limits = pa.table({"x": RANDOM.random(50_000)}), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))
    try:
        with pytest.raises(rf.RelflowError, match=r"parquet cannot be written"):
            nest(spec, tmp_path / "new", tables={"events": events})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not list(tmp_path.iterdir())
