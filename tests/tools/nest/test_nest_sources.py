"""What `nest` reads, what it refuses to join, and what it leaves in a folder."""

import json
import sqlite3
from datetime import datetime

import duckdb
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import relflow as rf
from relflow_data.roles import Roles
from relflow_tools.nest import nest

SALES = pa.table(
    {"who": [1, 2, 1, 2], "t": [datetime(2024, month, 5) for month in (1, 2, 3, 4)], "x": [10, 20, 30, 40]}
)
SPEC = {
    "tables": {"sales": {"time": "t"}},
    "cutoffs": {"from": "2024-02-01", "to": "2024-04-01", "every": "1 month"},
    "records": {
        "group": "who",
        "fields": {"customer": "who", "recent": "count(*) filter (days_ago < 40)"},
        "lists": {"past": {"fields": {"x": "x", "age": "round(days_ago)"}}},
    },
    "targets": {"again": {"window": "3 days", "value": "count(*) > 0"}, "own": "max(x)"},
}
FEES = {"records": {"table": "cards", "lists": {"fees": {"table": "fees", "fields": ["fee"]}}}}
LONG = 1_600_000_000_000_000_004


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(spec, at=None, **tables):
        run.notes = {note.kind: note.message for note in nest(spec, "out.parquet", at=at, tables=tables).notes}
        return pq.read_table("out.parquet")

    return run


def test_records_carry_their_roles_and_a_spec_that_makes_them_again(run, tmp_path):
    pq.write_table(SALES, tmp_path / "sales.parquet")
    spec = SPEC | {"tables": {"sales": {"file": tmp_path / "sales.parquet", "time": "t"}}}
    table = run(spec)
    roles = Roles.of(table.schema)
    expected = Roles(targets=("again", "own"), keys=("customer",), cutoff="cutoff", ages=("past/age",), spec=roles.spec)
    assert roles.model_copy(update={"sources": {}, "facts": ()}) == expected.model_copy(update={"edition": 2})
    assert roles.sources["sales"].arrow_schema().field("t").type == SALES["t"].type
    assert str(tmp_path) not in json.dumps(roles.spec)
    assert run(roles.spec).equals(table, check_metadata=True)
    assert Roles.of(run(spec, "2024-04-06").schema) == roles.model_copy(update={"targets": ()})
    assert "late_cutoff" not in run.notes
    run(spec, "2024-09-01")
    assert all(time in run.notes["late_cutoff"] for time in ("2024-09-01", "2024-04-05"))


@pytest.mark.parametrize("frame", [pa.table, pa.Table.to_pandas, pl.from_arrow, duckdb.connect().from_arrow])
def test_a_frame_is_a_table(run, frame):
    table = run({"records": {"group": "who", "fields": {"x": "sum(x)"}}}, sales=frame(SALES))
    assert table.to_pydict() == {"who": [1, 2], "x": [40, 60]}


def test_a_database_gives_a_table_or_a_query(run):
    with sqlite3.connect("shop.db") as shop:
        shop.executescript("CREATE TABLE cards AS SELECT 7 AS card")
    shop.close()
    tables = {
        "cards": {"database": "shop.db", "table": "cards", "key": "card"},
        "fees": {"database": "shop.db", "query": "SELECT card, 2 AS fee FROM cards"},
    }
    assert run(FEES | {"tables": tables}).to_pylist() == [{"card": 7, "fees": [{"fee": 2}]}]


@pytest.mark.parametrize(
    "table",
    [
        "{database: postgresql://me:secret@localhost/shop, table: [}",
        "{database: postgresql://me:top,secret@localhost/shop, table: t}",
        "{database: postgresql://me:secret@localhost/shop}",
        "postgresql://me:secret@localhost/shop",
    ],
)
def test_a_mistake_beside_a_password_does_not_show_it(run, tmp_path, table):
    (tmp_path / "spec.yaml").write_text(f"tables:\n  t: {table}\nrecords: {{fields: [x]}}")
    with pytest.raises(rf.SchemaError) as caught:
        run("spec.yaml")
    assert "secret" not in f"{caught.value} {caught.value.__context__}"


def test_a_stored_spec_has_no_password(run):
    tables = {"t": {"database": "postgresql://me:secret@localhost/shop", "table": "t"}}
    stored = Roles.of(run({"tables": tables, "records": {"fields": ["x"]}}, t=SALES).schema).spec
    assert stored["tables"]["t"]["database"] == "postgresql://me@localhost/shop"


@pytest.mark.parametrize(
    ("card", "options"),
    [
        (pa.array([float(LONG)]), {}),
        (pa.array([2.0**24], pa.float32()), {"text": "card"}),
        (pa.array([float(LONG)]), {"derive": {"card": "card::BIGINT"}}),
        ("1.6e+18", {}),
        ("1600000000000000000.0", {}),
        ("1.23457E+11", {}),
        ("1.23457E+11", {"text": "card"}),
    ],
)
def test_a_key_that_lost_digits_is_refused(run, tmp_path, card, options):
    (tmp_path / "fees.csv").write_text(f"card,fee\n{card},1\n")
    fees = "fees.csv" if isinstance(card, str) else pa.table({"card": card, "fee": [1]})
    with pytest.raises(rf.DataError, match=r"fees\.card .* lost digits"):
        run(FEES | {"tables": {"cards": {"key": "card"}, "fees": options}}, cards=pa.table({"card": [LONG]}), fees=fees)


def test_a_float_is_a_key_while_it_is_exact(run):
    cards, fees = pa.table({"card": [7, LONG]}), pd.DataFrame({"card": [7, None], "fee": [1, 2]})
    table = run(FEES | {"tables": {"cards": {"key": "card"}, "fees": {}}}, cards=cards, fees=fees)
    assert table["fees"].to_pylist() == [[{"fee": 1}], []]
    with pytest.raises(rf.DataError, match=r"records\.group: the key t\.card"):
        run({"records": {"group": "card"}}, t=pa.table({"card": [float(LONG)]}))
    days = {"tables": {"t": {"derive": {"day": "to_timestamp(ns / 1e9)::DATE"}}}, "records": {"group": "day"}}
    assert len(run(days, t=pa.table({"ns": [1.6e18, 1.7e18]}))) == 2


@pytest.mark.parametrize(
    ("table", "fields", "frame"),
    [
        ({}, ["x"], SALES.rename_columns(["X", "t", "x"])),
        ({"derive": {"X": "x * 2"}}, ["x"], SALES),
        ({}, {"v": "x", "V": "who"}, SALES),
    ],
)
def test_names_that_differ_only_in_case_are_refused(run, table, fields, frame):
    with pytest.raises(rf.RelflowError, match="letter case"):
        run({"tables": {"t": table}, "records": {"fields": fields}}, t=frame)


def test_a_row_takes_its_time_from_a_lookup(run):
    spec = {
        "tables": {"sales": {"time": "t"}, "lines": {"lookup": {"sales": "x"}, "time": "sales.t"}},
        "cutoffs": {"from": "2024-02-01", "to": "2024-03-01", "every": "1 month"},
        "records": {"table": "lines", "group": "shop", "lists": {"lines": {"fields": ["x", "days_ago"]}}},
    }
    table = run(spec, sales=SALES, lines=pa.table({"shop": [1, 1, 1], "x": [30, 20, 10]}))
    assert [[tuple(line.values()) for line in lines] for lines in table["lines"].to_pylist()] == [
        [(10, 27)],
        [(10, 56), (20, 25)],
    ]


def test_a_time_may_be_a_plain_number(run):
    steps = pa.table({"who": [1] * 5, "t": [12, 0, 3, 25, 10], "x": [3, 0, 1, 4, 2]})
    spec = {
        "tables": {"steps": {"time": "t"}},
        "cutoffs": {"from": 0, "to": 20, "every": 10},
        "records": {"group": "who", "lists": {"past": {"last": 1, "fields": ["x", "time_ago"]}}},
        "targets": {"next": {"window": 7, "value": "sum(x)"}},
    }
    expected = [(1, 10, [{"x": 1, "time_ago": 7}], 5), (1, 20, [{"x": 3, "time_ago": 8}], None)]
    assert [tuple(row.values()) for row in run(spec, steps=steps).to_pylist()] == expected
    assert run(spec, "2.5", steps=steps)["past"].to_pylist() == [[{"x": 0, "time_ago": 2.5}]]
    split = nest(spec | {"splits": {"test": 20}}, "split", tables={"steps": steps})
    assert [file.records for file in split.files] == [1, 1]
    whole = {"tables": spec["tables"], "records": {"group": "who", "lists": {"all": {"fields": ["x"]}}}}
    assert run(whole, steps=steps)["all"].to_pylist() == [[{"x": x} for x in range(5)]]
    with pytest.raises(rf.SchemaError, match="not a plain number"):
        run(spec | {"cutoffs": SPEC["cutoffs"]}, steps=steps)


def test_a_folder_holds_one_runs_splits_and_loses_nothing_of_the_users(tmp_path):
    def run(**splits):
        nest(SPEC | {"splits": splits}, tmp_path, tables={"sales": SALES})
        return sorted(path.stem for path in tmp_path.iterdir())

    (tmp_path / "notes.txt").write_text("mine")
    assert run(validate="2024-03-01", test="2024-04-01") == ["notes", "test", "train", "validate"]
    assert run(test="2024-04-01") == ["notes", "test", "train"]
    pq.write_table(SALES, tmp_path / "validate.parquet")
    for splits in ({"test": "2024-03-01"}, {"validate": "2024-03-01"}):
        with pytest.raises(rf.SchemaError, match=r"validate\.parquet exists and is not records"):
            run(**splits)
    assert pq.read_table(tmp_path / "validate.parquet").equals(SALES)
    assert pq.read_table(tmp_path / "test.parquet")["cutoff"].to_pylist() == [datetime(2024, 4, 1)] * 2
