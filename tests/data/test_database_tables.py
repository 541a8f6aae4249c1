"""Rows go into a real PostgreSQL, SQLite and DuckDB as they are, in one transaction, and harm nothing there."""

import json
import os
import signal
import sqlite3
import subprocess
import sys
import traceback
from contextlib import closing, suppress
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal

import duckdb
import psycopg
import pyarrow as pa
import pytest

import relflow as rf
from relflow_data.databases.columns import Column, misfit
from relflow_data.databases.destination import Destination
from tests.postgresql import PASSWORD

ROWS = pa.table({"id": [1, 2], "p": [0.5, None]})


class Database:
    def __init__(self, kind, name):
        self.kind, self.name = kind, name

    def query(self, *statements):
        """The last one's rows, through the database's own client."""
        connect = {"postgresql": psycopg.connect, "sqlite": sqlite3.connect, "duckdb": duckdb.connect}[self.kind]
        with closing(connect(self.name)) as connection:
            for statement in statements:
                cursor = connection.execute(statement)
            self.names = [each[0] for each in cursor.description or ()]
            rows = cursor.fetchall() if self.names else None
            connection.commit()
            return rows

    def write(self, rows, table="scores", if_exists="fail"):
        Destination(self.name, table, if_exists).write(iter(rows if isinstance(rows, list) else [rows]))


@pytest.fixture(params=["postgresql", "sqlite", "duckdb"])
def database(request, tmp_path):
    if request.param != "postgresql":
        return Database(request.param, str(tmp_path / f"it's a shop?.{request.param}"))
    server = request.getfixturevalue("server")
    server.query("DROP SCHEMA public CASCADE; CREATE SCHEMA public")
    return Database("postgresql", server.dsn)


def test_names_and_values_stay_data(database):
    text, name = "=1'); DROP TABLE t; -- \\ é", 'A "b"; ? $1 %s \\'
    moment = datetime(2024, 3, 1, 10, 0, 0, 5, UTC)
    columns = {
        name: pa.array([text, None]).dictionary_encode(),
        "y": pa.array([{"p": 0.7, "ok": True}, None], pa.struct({"p": pa.float32(), "ok": pa.bool_()})),
        "big": pa.array([2**64 - 1, None], pa.uint64()),
        "id": [2**62 + 1, None],
        "money": [Decimal("12345678901234567.89"), None],
        "day": [date(2024, 3, 1), None],
        "wait": [timedelta(seconds=1.5), None],
        "bytes": [b"\0\xff", None],
        "none": [None, None],
        "top": [[{"value": text}], None],
        "at": pa.array([moment, None], pa.timestamp("ns", "Asia/Tokyo")),
    }
    database.write(pa.table(columns), "Sc'o\"res")
    # DuckDB's client needs pytz to give a time with a zone.
    zoned = '* REPLACE ("at"::TEXT AS "at")' if database.kind == "duckdb" else "*"
    first, second = database.query(f'SELECT {zoned} FROM "Sc\'o""res"')
    assert database.names == [name, "y.p", "y.ok", *list(columns)[2:]]
    assert set(second) == {None}
    assert (*first[:3], *map(str, first[3:7]), *first[7:10]) == (
        *(text, 0.7, True),
        *(str(2**64 - 1), str(2**62 + 1), "12345678901234567.89", "2024-03-01"),
        *(1.5, b"\0\xff", None),
    )
    assert (first[10] if database.kind == "postgresql" else json.loads(first[10])) == [{"value": text}]
    assert datetime.fromisoformat(str(first[11])) == moment
    database.write(pa.table(columns), "Sc'o\"res", "append")
    assert database.query('SELECT count(*) FROM "Sc\'o""res"') == [(4,)]


def test_a_table_changes_only_as_told_and_keeps_its_views(database):
    database.query(
        "CREATE TABLE scores (p REAL, id INTEGER PRIMARY KEY, note TEXT DEFAULT 'new')",
        "INSERT INTO scores VALUES (1, 9, 'old')",
        "CREATE VIEW seen AS SELECT id, p, note FROM scores",
    )
    refused = [
        (ROWS, "scores" if database.kind == "postgresql" else "Scores", "fail", "exists, so it stays"),
        (ROWS, "seen", "replace", "is not a table"),
        (ROWS.set_column(0, "id", [[1.5, 2.5]]), "scores", "append", "'id' is (?i:integer), and the new values are D"),
        # The key is broken only after the old rows have gone.
        (pa.table({"id": [1, 1], "p": [0.5, 0.5]}), "scores", "replace", "cannot be written"),
    ]
    for *arguments, message in refused:
        with pytest.raises(rf.RelflowError, match=message):
            database.write(*arguments)
    database.write(ROWS, if_exists="append")
    assert database.query("SELECT * FROM seen ORDER BY id") == [(1, 0.5, "new"), (2, None, "new"), (9, 1, "old")]
    database.write(ROWS[:1], if_exists="replace")
    assert database.query("SELECT * FROM seen") == [(1, 0.5, "new")]
    database.query("DROP VIEW seen")
    database.write(pa.table({"other": ["a"]})[:0], if_exists="replace")
    assert (database.query("SELECT * FROM scores"), database.names) == ([], ["other"])


#: It stops itself when the old rows have gone and the new ones are in, just before the commit.
STOPPING = """
import sys, time, pyarrow as pa
from relflow_data.databases import destination, sessions
sessions.Session.commit = sessions.PostgreSQL.commit = lambda self: print(flush=True) or time.sleep(60)
destination.Destination(sys.argv[1], "scores", "replace").write(iter([pa.table({"new": ["x" * 50] * 100_000})]))
"""


def test_a_kill_leaves_the_earlier_rows(database):
    database.query("CREATE TABLE scores AS SELECT 7 AS id")
    command = [sys.executable, "-c", STOPPING, database.name]
    with subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True) as process:
        assert process.stdout.readline()
        os.killpg(process.pid, signal.SIGKILL)
    for _ in range(1000):  # Its child may take a moment more to die, and holds the file until then.
        with suppress(duckdb.IOException):
            assert database.query("SELECT * FROM scores") == [(7,)]
            return
    pytest.fail("The file stayed locked.")


@pytest.mark.parametrize("name", ["new.duckdb", "new.sqlite"])
def test_a_failure_creates_no_file(tmp_path, name):
    batches = [pa.table({"id": range(1000)}), pa.table({"id": ["a"]})]
    with pytest.raises(rf.DataError, match="'id' is not the same in all batches"):
        Database(None, str(tmp_path / name)).write(batches)
    with pytest.raises(rf.RelflowError, match="cannot be written"):
        Database(None, str(tmp_path / name)).write(ROWS, "sqlite_x" if "sqlite" in name else "absent.scores")
    assert not list(tmp_path.iterdir())


def test_names_that_would_collide_are_refused(server, tmp_path):
    with pytest.raises(rf.SchemaError, match="would cut the name"):
        Database(None, server.dsn).write(pa.table({"é" * 31 + "aa": [1], "é" * 31 + "ab": [2]}))
    with pytest.raises(rf.SchemaError, match="ignores case"):
        Database(None, str(tmp_path / "a.sqlite")).write(pa.table({"id": [1], "ID": [2]}))


def test_replacing_follows_no_foreign_key(server):
    server.query(
        "CREATE SCHEMA crm; CREATE TABLE crm.scores (id BIGINT PRIMARY KEY, p REAL); INSERT INTO crm.scores VALUES (1);"
        "CREATE TABLE crm.calls (id BIGINT REFERENCES crm.scores ON DELETE CASCADE); INSERT INTO crm.calls VALUES (1)"
    )
    with pytest.raises(rf.DataError, match="foreign key"):
        Database(None, server.dsn).write(ROWS, "crm.scores", "replace")
    assert server.query("SELECT * FROM crm.calls") == [{"id": 1}]


@pytest.mark.parametrize("form", ["{} dbname=absent", "{} sslmode={password}", "postgresql://me:{password}@/a@b"])
def test_no_message_shows_the_password(server, form):
    with pytest.raises(rf.RelflowError) as caught:
        Database(None, form.format(server.dsn, password=PASSWORD)).write(ROWS)
    assert PASSWORD not in "".join(traceback.format_exception(caught.value))


def test_a_file_that_is_no_database_stays(tmp_path):
    (tmp_path / "mine.sqlite").write_text("mine")
    with pytest.raises(rf.SchemaError, match="so it stays"):
        Database(None, str(tmp_path / "mine.sqlite")).write(ROWS, if_exists="replace")
    assert (tmp_path / "mine.sqlite").read_text() == "mine"


def test_rows_may_come_from_the_database_that_the_caller_has_open(tmp_path):
    with closing(sqlite3.connect(tmp_path / "shop.db", isolation_level=None)) as mine:
        mine.executescript("PRAGMA journal_mode = WAL; CREATE TABLE t AS SELECT 1 AS id UNION SELECT 2")
        rows = (pa.table({"id": [number + 10]}) for (number,) in mine.execute("SELECT id FROM t"))
        Destination(str(tmp_path / "shop.db"), "t", "replace").write(rows)
        # Had this process lost its lock, the writer would have taken itself for the last, and removed the log.
        assert (tmp_path / "shop.db-wal").exists()
        assert mine.execute("SELECT id FROM t").fetchall() == [(11,), (12,)]
    with duckdb.connect(tmp_path / "shop.duckdb"), pytest.raises(rf.DataError, match="Close other connections"):
        Database(None, str(tmp_path / "shop.duckdb")).write(ROWS)


@pytest.mark.parametrize(
    ("new", "declared", "fits"),
    [
        ("DOUBLE PRECISION", "DECIMAL(5,1)", False),
        ("DOUBLE PRECISION", "numeric", True),
        ("DECIMAL(19, 2)", "numeric(30,1)", False),
        ("DECIMAL(19, 2)", "DECIMAL(30,4)", True),
        ("BIGINT", "numeric(20)", True),
    ],
)
def test_a_column_that_would_round_the_values_does_not_fit(new, declared, fits):
    assert (misfit([Column("a", new)], [Column("a", declared)], cased=False) is None) == fits
