"""What `draft` reads, how its flags correct it, and what it says when it cannot go on."""

import sqlite3
from contextlib import closing
from pathlib import Path

import duckdb
import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
from typer.testing import CliRunner

import relflow as rf
from relflow.cli.main import build
from relflow_tools.draft import draft
from relflow_tools.nest import nest
from tests.postgresql import PASSWORD
from tests.tools.draft.planted import when

ASK = {"questions": "asks", "time": "asked"}
EACH = {"each": "people", "of": "visits", "predict": "count(*) > 0", "window": "30 days"}


@pytest.fixture
def tables(tmp_path, monkeypatch):
    """Too few answers for a trial to choose among lists, so every list stays."""
    monkeypatch.chdir(tmp_path)
    random = np.random.default_rng(0)
    people = pd.DataFrame({"person_id": np.arange(1, 21), "height": random.normal(170, 9, 20).round(1)})
    visits = pd.DataFrame({"person_id": random.integers(1, 21, 200), "came": when(random.uniform(0, 400, 200))})
    visits["fee"] = random.integers(100, 900, 200) / 4
    asks = pd.DataFrame({"person_id": random.integers(1, 21, 90), "asked": when(np.arange(100, 370, 3))})
    return {"people": people, "visits": visits, "asks": asks.assign(y=random.integers(0, 2, 90))}


def folder_of(tables, kind="parquet"):
    Path("data").mkdir(exist_ok=True)
    for name, rows in tables.items():
        getattr(rows, f"to_{kind}")(f"data/{name}.{kind}", index=False)
    return "data"


def assert_histories_are_right(tables, spec="spec.yaml"):
    nest(spec, "records")
    records = pq.read_table("records/train.parquet").to_pylist()
    visits, asks = (tables[name].set_axis(["who", "when", "value"], axis=1) for name in ("visits", "asks"))
    assert len(records) > 50
    for record in records:
        who = asks.who[asks.when == record["cutoff"]].item()
        expected = visits[(visits.who == who) & (visits.when < record["cutoff"])].sort_values("when").value.tolist()
        lists = [value for value in record.values() if isinstance(value, list)]
        assert expected in [[[*item.values()][:2][-1] for item in each] for each in lists]


def run(command, code=0):
    done = CliRunner().invoke(build(), ["draft", *command.split()], catch_exceptions=False)
    assert done.exit_code == code, done.output
    return done.output


def test_stray_files_are_passed_over_and_paths_start_at_the_spec(tables):
    folder_of(tables, "csv")
    for name, text in {"README.md": "# Data", "broken.parquet": "no", "empty.csv": "", ".hidden.csv": "a\n1"}.items():
        Path("data", name).write_text(text)
    Path("specs").mkdir()
    found = draft("data", "specs/spec.yaml", questions="data/asks.csv", time="asked")
    assert found.spec["tables"]["visits"]["file"] == "../data/visits.csv"
    assert set(found.left_out) == {"broken", "empty"}
    assert_histories_are_right(tables, "specs/spec.yaml")


def test_sheets_of_a_workbook_are_tables(tables):
    with pd.ExcelWriter("book.xlsx") as book:
        for name, rows in tables.items():
            rows.to_excel(book, sheet_name=name, index=False)
    draft("book.xlsx", "spec.yaml", **ASK)
    assert_histories_are_right(tables)


def test_a_single_file_is_asked_about_by_a_column(tables):
    tables["visits"].to_csv("visits.csv", index=False)
    found = draft("visits.csv", "spec.yaml", **EACH | {"each": "person_id", "of": None})
    assert found.spec["records"]["group"] == "person_id"
    nest("spec.yaml", "records")
    visits = tables["visits"]
    for record in pq.read_table("records/test.parquet").to_pylist():
        ahead = visits.came[visits.person_id == record["person_id"]] - pd.Timestamp(record["cutoff"])
        assert record["y"] == ahead.between(pd.Timedelta(0), pd.Timedelta(days=30)).any()


def declaring(tables, schema=""):
    """Twenty small integers under these names show no link, so only what is declared can."""
    yield f"CREATE TABLE {schema}people (a INTEGER PRIMARY KEY, height FLOAT8)"
    yield f"CREATE TABLE {schema}visits (b INTEGER REFERENCES {schema}people (a), came TIMESTAMP, fee FLOAT8)"
    yield f"CREATE TABLE {schema}asks (c INTEGER REFERENCES {schema}people (a), asked TIMESTAMP, y INTEGER)"
    for name, rows in tables.items():
        values = (", ".join(f"'{each}'" for each in row) for row in rows.itertuples(index=False))
        yield f"INSERT INTO {schema}{name} VALUES ({'), ('.join(values)})"


@pytest.mark.parametrize(("engine", "schema"), [(sqlite3, ""), (duckdb, "clinic.")])
def test_declared_keys_of_a_database_file_are_used(engine, schema, tables):
    with closing(engine.connect("tables.db")) as connection:
        for statement in [*["CREATE SCHEMA clinic"] * bool(schema), *declaring(tables, schema)]:
            connection.execute(statement)
        connection.commit()
    before = Path("tables.db").read_bytes()
    found = draft("tables.db", "spec.yaml", questions=f"{schema}asks", time="asked")
    assert {each.links for each in found.tables} == {(), (f"b -> {schema}people",), (f"c -> {schema}people",)}
    assert_histories_are_right(tables)
    assert Path("tables.db").read_bytes() == before


def test_postgresql_is_read_and_its_password_is_never_written(tables, server, monkeypatch):
    for statement in ["CREATE SCHEMA clinic", *declaring(tables, "clinic.")]:
        server.query(statement)
    monkeypatch.setenv("PLACE", str(server.folder))
    monkeypatch.setenv("WHOLE", server.dsn)
    for source in (server.dsn.replace(str(server.folder), "${PLACE}"), "${WHOLE}"):
        flags = ["--questions", "clinic.asks", "--time", "asked", "--out", "spec.yaml"]
        done = CliRunner().invoke(build(), ["draft", source, *flags], catch_exceptions=False)
        assert "b -> clinic.people" in done.output
        assert PASSWORD not in done.output + Path("spec.yaml").read_text()
        assert ("PGPASSWORD" in done.output) == (PASSWORD in source)
    assert_histories_are_right(tables)
    with pytest.raises(rf.DataError) as raised:
        draft(server.dsn.replace("dbname=postgres", "dbname=absent"), **ASK)
    assert PASSWORD not in str(raised.value)


@pytest.mark.parametrize("odd", ['a "b" c.d\'; --', "{0} {x}: #\nnew, [line]", "select"])
def test_odd_names_stay_text(odd, tables):
    named = {name: rows.rename(columns={"person_id": f"{odd} id", "fee": odd}) for name, rows in tables.items()}
    named["people"] = named["people"].rename(columns={"height": odd}).assign(**{f"{odd} status": ["a", "b"] * 10})
    named["visits"] = named["visits"].rename(columns={"came": f"{odd} at"})
    folder_of({f"x{odd}": named["people"], f"x{odd} ": named["visits"], "asks": named["asks"]})
    found = draft("data", "spec.yaml", **ASK)
    assert list(found.left_out) == [f"x{odd}.{odd} status"]
    assert_histories_are_right(tables)


def test_flags_correct_links_keys_and_times(tables):
    visits = tables["visits"].rename(columns={"person_id": "b"})
    visits = visits.assign(booked=visits.came - pd.Timedelta(days=2), person_id=visits.b[::-1].to_numpy())
    tags = pd.DataFrame({"person_id": [1, 1, 2, 3], "tag": list("abab")})
    folder_of(tables | {"visits": visits, "tags": tags})
    ask = "data --questions asks --time asked --out spec.yaml"
    guessed = run(ask)
    assert "visits: 200 rows; time booked\n    person_id -> people" in guessed
    assert "--time tags=COLUMN, or tags=always" in guessed
    links = "--link visits.b=people.person_id --link visits.person_id=none"
    shown = run(f"{ask} {links} --time visits=came --time tags=always --key visits=b,came")
    assert "visits: 200 rows; key b, came; time came\n    b -> people\n" in shown
    assert "person_id -> people" not in shown.partition("visits: ")[2]
    assert "tags=always" not in shown
    assert_histories_are_right(tables)


def test_times_may_be_plain_numbers(tables):
    def day(times):
        return (times - when([0])[0]).dt.days

    visits, asks = tables["visits"], tables["asks"]
    tables["visits"] = visits.assign(came=day(visits.came)).rename(columns={"came": "day"})
    tables["asks"] = asks.assign(asked=day(asks.asked))
    tables["visits"] = tables["visits"].drop_duplicates(["person_id", "day"]).query("day % 3 != 1")
    draft(folder_of(tables), "spec.yaml", **ASK)
    assert_histories_are_right(tables)


def test_only_an_unedited_draft_is_replaced(tables):
    spec = Path("spec.yaml")
    draft(folder_of(tables), spec, **ASK)
    spec.write_text(edited := draft("data", spec, **ASK).text.replace("last: ", "last: 1"))
    for path in (spec, Path("data/visits.parquet"), Path("data/asks.parquet")):
        before = path.read_bytes()
        with pytest.raises(rf.SchemaError, match="another place"):
            draft("data", path, **ASK)
        assert path.read_bytes() == before
    assert spec.read_text() == edited


@pytest.mark.parametrize(
    ("table", "change", "asking", "message"),
    [
        ("asks", lambda rows: rows.assign(person_id=rows.person_id + 99), ASK, "--link asks.person_id="),
        ("asks", lambda rows: rows[:12], ASK, "12 questions .* needs 30"),
        ("asks", lambda rows: rows.assign(y=1), ASK, "are the same. Check --target"),
        ("asks", lambda rows: rows.assign(asked="soon"), ASK, "neither times nor numbers"),
        ("visits", lambda rows: rows.drop(columns="came"), EACH, "--time visits=COLUMN"),
        ("visits", lambda rows: rows.drop(columns="person_id"), EACH, "--link visits.COLUMN=people.person_id"),
        ("visits", lambda rows: rows, EACH | {"window": "200 days"}, "shorter --window"),
        ("visits", lambda rows: rows, ASK | {"times": {"visit": "came"}}, "no table visit.*visits"),
        ("visits", lambda rows: rows, ASK | {"times": {"visits": "fee"}}, "does not hold times"),
        ("visits", lambda rows: rows, ASK | {"links": {"visits.who": "people.person_id"}}, "no column who"),
        ("visits", lambda rows: rows, ASK | {"links": {"visits.came": "people.person_id"}}, "--link visits.came"),
        ("visits", lambda rows: rows, ASK | {"keys": {"people": "heigth"}}, "--key.*height"),
        ("visits", lambda rows: rows, ASK | {"questions": "ask"}, "ask"),
    ],
)
def test_what_cannot_be_answered_says_why_and_what_to_pass(table, change, asking, message, tables):
    folder_of(tables | {table: change(tables[table])})
    with pytest.raises((rf.DataError, rf.SchemaError), match=message):
        draft("data", "spec.yaml", **asking)
    assert not Path("spec.yaml").exists()
