"""Tables from a real PostgreSQL, SQLite and DuckDB arrive with their values, and no password is shown."""

import socket
import sqlite3
import subprocess
import sys
import traceback
from contextlib import closing
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from urllib.parse import quote

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml

import relflow as rf
import relflow_tools
from relflow_data.databases import connection_strings, file_reader
from relflow_data.databases.relations import database_relation, without_password
from relflow_data.duckdb_connection import connect
from relflow_data.output_kinds import MODEL
from relflow_data.outputs import check_writable
from tests.postgresql import PASSWORD

UUID = "0f8fad5b-d9cb-469f-a165-70867728950e"


def read(database, folder, table=None, query=None):
    with connect() as connection:
        found = database_relation(connection, database, table=table, query=query, folder=folder)
        assert pa.table(found) == pa.table(found)
        return pa.table(found)


def in_sqlite(folder, script):
    with closing(sqlite3.connect(folder / "a shop?.db")) as connection:
        connection.executescript(script)
    return "a shop?.db"


def in_duckdb(folder, script):
    with duckdb.connect(folder / "it's.db") as connection:
        connection.execute(script)
    return "it's.db"


@pytest.fixture(params=["postgresql", "sqlite", "duckdb"])
def made(request, tmp_path):
    """Runs a script in an empty database of each kind, and names that database."""

    def make(script):
        if request.param != "postgresql":
            return (in_sqlite if request.param == "sqlite" else in_duckdb)(tmp_path, script)
        server = request.getfixturevalue("server")
        server.query(f"DROP SCHEMA public CASCADE; CREATE SCHEMA public; {script}")
        return server.dsn

    return make


def test_table_name_stays_a_name_and_a_query_keeps_its_order(made, tmp_path):
    database = made(
        """CREATE TABLE "A ""b""; --" (n int, s text); INSERT INTO "A ""b""; --" VALUES (1, '007'), (2, '')"""
    )
    assert read(database, tmp_path, 'A "b"; --').to_pydict() == {"n": [1, 2], "s": ["007", ""]}
    query = 'SELECT n FROM "A ""b""; --" ORDER BY n DESC; -- latest first'
    assert read(database, tmp_path, query=query).to_pydict() == {"n": [2, 1]}
    assert read(database, tmp_path, query='SELECT * FROM "A ""b""; --" WHERE n > 5').to_pydict() == {"n": [], "s": []}


@pytest.mark.parametrize("from_environment", [False, True])
def test_nest_joins_tables_and_queries_and_stores_no_password(made, tmp_path, monkeypatch, from_environment):
    database = made(
        "CREATE TABLE cards (card numeric(19), kind text); CREATE TABLE fees (card bigint, day date, fee int);"
        "INSERT INTO cards VALUES (9007199254740992, 'a'), (9007199254740993, 'b');"
        "INSERT INTO fees VALUES (9007199254740993, '2024-01-05', 3), (9007199254740993, '2024-03-05', 4),"
        "(9007199254740992, '2024-01-06', 5)"
    )
    monkeypatch.setenv("BANK", database)
    database = "${BANK}" if from_environment else database
    spec = {
        "tables": {
            "cards": {"database": database, "table": "cards", "key": "card"},
            "fees": {"database": database, "query": "SELECT * FROM fees", "time": "day"},
        },
        "records": {"table": "cards", "fields": ["kind"], "lists": {"fees": {"table": "fees", "fields": ["fee"]}}},
        "cutoffs": {"from": "2024-02-01", "to": "2024-02-01", "every": "1 month"},
    }
    (tmp_path / "spec.yaml").write_text(yaml.safe_dump(spec))
    summary = relflow_tools.nest(tmp_path / "spec.yaml", tmp_path / "records.parquet")
    records = pq.read_table(tmp_path / "records.parquet")
    assert {int(row["card"]): row["fees"] for row in records.to_pylist()} == {
        2**53: [{"fee": 5}],
        2**53 + 1: [{"fee": 3}],
    }
    assert (
        PASSWORD not in f"{summary!r}{records.schema.metadata}{pq.read_metadata(tmp_path / 'records.parquet').metadata}"
    )


def test_database_is_never_changed(made, tmp_path):
    database = made("CREATE TABLE t (n int); INSERT INTO t VALUES (1)")
    for query in ("DELETE FROM t", "SELECT 1; DELETE FROM t", "WITH d AS (DELETE FROM t RETURNING n) SELECT * FROM d"):
        with pytest.raises(rf.DataError, match="one SELECT"):
            read(database, tmp_path, query=query)
    assert read(database, tmp_path, "t").to_pydict() == {"n": [1]}
    with pytest.raises(rf.DataError, match=r"table absent cannot be read .*absent"):
        read(database, tmp_path, "absent")


def test_names_that_differ_only_in_case_are_refused(made, tmp_path):
    with pytest.raises(rf.DataError, match="'v' and 'V'"):
        read(made("CREATE TABLE t (n int)"), tmp_path, query='SELECT 1 AS v, 2 AS "V"')


def nested(folder, fields=("v",), **table):
    spec = {"tables": {"t": {"key": "k", **table}}, "records": {"table": "t", "fields": list(fields)}}
    relflow_tools.nest(spec, folder / "records.parquet")
    return pq.read_table(folder / "records.parquet")


def fails_elsewhere(code, file):
    return subprocess.run([sys.executable, "-c", code, file], capture_output=True, text=True, check=False).stderr


def test_sqlite_caller_keeps_its_lock(tmp_path):
    file = tmp_path / in_sqlite(tmp_path, "CREATE TABLE t (k, v); INSERT INTO t VALUES (1, 1)")
    with closing(sqlite3.connect(file, isolation_level=None)) as own:
        own.executescript("BEGIN IMMEDIATE; INSERT INTO t VALUES (2, 2)")
        assert nested(tmp_path, database=f"sqlite:///{file}".replace("?", "%3F"), table="t")["v"].to_pylist() == [1]
        with pytest.raises(rf.SchemaError, match="so it stays"):
            check_writable(file, MODEL)
        writing = "import sqlite3, sys; sqlite3.connect(sys.argv[1], timeout=0).execute('BEGIN IMMEDIATE')"
        assert "locked" in fails_elsewhere(writing, file)


def test_duckdb_caller_keeps_its_lock_and_its_latest_commit_is_read(tmp_path):
    file = tmp_path / "shop.duckdb"
    with duckdb.connect(file) as own:
        own.execute("CREATE SCHEMA shop; CREATE TABLE shop.shop.t AS SELECT 1 k, 2 v")
        assert nested(tmp_path, database=str(file), table="shop.t")["v"].to_pylist() == [2]
        assert "lock" in fails_elsewhere("import duckdb, sys; duckdb.connect(sys.argv[1])", file)


def test_query_that_fails_after_its_first_rows_is_not_taken_for_whole(tmp_path):
    query = "SELECT CASE WHEN range < 900000 THEN range ELSE error('late') END AS n FROM range(1000000)"
    with pytest.raises(rf.DataError, match="late"):
        read(in_duckdb(tmp_path, ""), tmp_path, query=query)


def test_intervals_become_durations(tmp_path):
    query = "FROM (VALUES (1, INTERVAL '36 hours'), (2, NULL), (3, -INTERVAL '1 year 1 month 1 day')) q(k, v)"
    found = nested(tmp_path, database=str(tmp_path / in_duckdb(tmp_path, "")), query=query)
    assert found["v"].to_pylist() == [timedelta(hours=36), None, -timedelta(days=396)]


@pytest.mark.parametrize("sql", ["'infinity'::DATE", "[{'at': '-infinity'::TIMESTAMPTZ}]"])
def test_infinite_time_is_kept_out_of_the_records(tmp_path, sql):
    with duckdb.connect() as own, pytest.raises(rf.DataError, match="field 'v' has an infinite time"):
        relflow_tools.nest(
            {"records": {"fields": ["v"]}}, tmp_path / "r.parquet", tables={"t": own.sql(f"SELECT {sql} v")}
        )


def test_numeric_has_a_type_for_tomorrows_values(server, tmp_path):
    query = "SELECT 7::numeric k, 20::numeric v, 0.12345678901234567 rate, 1::numeric(5) n, 1::numeric(24, 4) wide"
    found = nested(tmp_path, ["v", "rate", "n", "wide"], database=server.dsn, query=query)
    types = [found[name].type for name in ("k", "v", "rate", "n", "wide")]
    assert types == [pa.int64(), pa.float64(), pa.float64(), pa.int64(), pa.decimal128(24, 4)]


def test_sqlite_table_without_rows_has_its_declared_types(tmp_path):
    database = in_sqlite(tmp_path, "CREATE TABLE t (id INTEGER, paid TIMESTAMP, amount REAL, note TEXT)")
    assert read(database, tmp_path, "t").schema.types == [pa.int64(), pa.timestamp("us"), pa.float64(), pa.string()]


def test_serial_numbers_as_a_time_are_named_as_the_cause(tmp_path):
    spec = {
        "tables": {"t": {"time": "day"}},
        "cutoffs": {"from": 45400, "to": 45400, "every": 1},
        "records": {"group": "k", "lists": {"past": {"fields": ["days_ago"]}}},
    }
    with pytest.raises(rf.SchemaError, match=r"days_ago needs dates.*1899-12-30"):
        relflow_tools.nest(spec, tmp_path / "r.parquet", tables={"t": pa.table({"k": [1], "day": [45352]})})


def test_missing_file_is_not_created(tmp_path):
    with pytest.raises(rf.DataError, match=r"shop\.db cannot be opened"):
        read("shop.db", tmp_path, "t")
    assert not list(tmp_path.iterdir())


def test_missing_driver_names_what_to_install(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "adbc_driver_sqlite.dbapi", None)
    with pytest.raises(rf.SchemaError, match="pip install adbc-driver-sqlite"):
        read(in_sqlite(tmp_path, "CREATE TABLE t (n)"), tmp_path, "t")


def test_postgresql_values_arrive_whole(server, tmp_path):
    expected = {
        "9007199254740993::numeric": 9007199254740993,
        "123456789012345678901234567::numeric(30)": Decimal("123456789012345678901234567"),
        "9007199254740993::numeric(20, 2)": Decimal(9007199254740993),
        f"{'9' * 40}::numeric": "9" * 40,
        "-12.5::numeric(6, 2)": -12.5,
        "'NaN'::numeric": None,
        "12.5::money": 12.5,
        f"'{UUID}'::uuid": UUID,
        "'2024-03-01 10:00+02'::timestamptz": datetime(2024, 3, 1, 8, tzinfo=UTC),
        "'2024-03-01 10:00'::timestamp": datetime(2024, 3, 1, 10),
        "'1952-05-09'::date": date(1952, 5, 9),
        "'ab'::char(5)": "ab",
        "'[1]'::jsonb": "[1]",
        "'[1,3)'::int4range": "[1,3)",
        "'glad'::sales.mood": "glad",
        "ARRAY[1, 2]": [1, 2],
        "'{2024-01-01}'::date[]": [date(2024, 1, 1)],
    }
    columns = ", ".join(f"{sql} AS v{number}" for number, sql in enumerate(expected))
    server.query("CREATE SCHEMA sales; CREATE TYPE sales.mood AS ENUM ('glad')")
    server.query(f'CREATE TABLE sales."All.types" AS SELECT {columns}')
    [row] = read(server.dsn, tmp_path, 'sales."All.types"').to_pylist()
    assert dict(zip(expected, row.values(), strict=True)) == expected


@pytest.mark.parametrize(
    "sql",
    [
        "'infinity'::date",
        "'-infinity'::timestamptz",
        "'{infinity}'::date[]",
        "'{2024-01-01,-infinity}'::timestamptz[]",
        "ARRAY[1.5]",
        "row(1, 2)",
    ],
)
def test_postgresql_value_that_would_change_is_refused_by_name(server, tmp_path, sql):
    with pytest.raises(rf.DataError, match="column 'odd'"):
        read(server.dsn, tmp_path, query=f"SELECT {sql} AS odd")


def test_postgresql_function_cannot_write(server, tmp_path):
    server.query("CREATE SEQUENCE counter")
    with pytest.raises(rf.DataError, match="read-only"):
        read(server.dsn, tmp_path, query="SELECT nextval('counter')")


def test_duckdb_values_arrive_whole(tmp_path):
    script = f"CREATE SCHEMA s; CREATE TABLE s.t AS SELECT {2**100}::HUGEINT h, '{UUID}'::UUID u, 'a'::ENUM('a') e"
    assert read(in_duckdb(tmp_path, script), tmp_path, "s.t").to_pylist() == [{"h": 2**100, "u": UUID, "e": "a"}]


def test_sqlite_types_are_those_of_all_rows_and_not_of_the_first_batch(tmp_path, monkeypatch):
    monkeypatch.setattr(file_reader, "BATCH_ROWS", 2)
    database = in_sqlite(
        tmp_path,
        "CREATE TABLE t (late, amount, id, day, moment, zoned); INSERT INTO t VALUES "
        + "(NULL, 1, '', NULL, NULL, NULL), " * 3
        + "('x', 0.1, 9007199254740993, '2024-03-01', '2024-03-01 10:00', '2024-03-01T10:00:00+02:00')",
    )
    rows = [tuple(row.values()) for row in read(database, tmp_path, "t").to_pylist()]
    times = date(2024, 3, 1), datetime(2024, 3, 1, 10), datetime(2024, 3, 1, 8, tzinfo=UTC)
    assert rows == [(None, 1, None, None, None, None)] * 3 + [("x", 0.1, 9007199254740993, *times)]


@pytest.mark.parametrize("values", ["(1), ('n/a')", "(9007199254740993), (0.5)", "('2024-02-01'), ('2024-02-31')"])
def test_sqlite_column_that_no_type_holds_is_refused_by_name(tmp_path, values):
    with pytest.raises(rf.DataError, match="column 'odd'"):
        read(in_sqlite(tmp_path, f"CREATE TABLE t (odd); INSERT INTO t VALUES {values}"), tmp_path, "t")


def test_sqlite_date_among_times_is_pointed_out(tmp_path):
    database = in_sqlite(tmp_path, "CREATE TABLE t (at); INSERT INTO t VALUES ('2024-02-01 10:00'), ('2024-02-02')")
    with pytest.warns(rf.RelflowWarning, match="'2024-02-02' has no time"):
        read(database, tmp_path, "t")


@pytest.mark.parametrize(
    "database",
    [
        "postgresql://me:alpha%40omega@{quoted}/shop",
        "postgresql://me:alpha@omega@{quoted}/shop",
        "postgresql://me:alpha/omega@{quoted}/shop",
        "postgresql://me:alpha%zzomega@{quoted}/shop",
        "postgresql:///shop?host={quoted}&password=alpha@omega",
        "postgresql:///shop?host={quoted}&pass%77ord=alpha&omega=1",
        "postgresql+psycopg://me:alphaomega@{quoted}/shop",
        "me:alphaomega@{quoted}/shop",
        "host={folder} password = 'alpha \\' omega'",
        "host={folder} password=alpha omega",
        "host={folder} password='alpha omega",
        "host={folder};password=alphaomega",
    ],
)
@pytest.mark.parametrize("from_environment", [False, True])
def test_password_is_not_shown_in_any_spelling(tmp_path, monkeypatch, database, from_environment):
    database = database.format(folder=tmp_path, quoted=quote(str(tmp_path), safe=""))
    monkeypatch.setenv("SHOP", database)
    given = "${SHOP}" if from_environment else database
    with pytest.raises(rf.RelflowError) as caught:
        read(given, tmp_path, "t")
    said = "".join(traceback.format_exception(caught.value)) + repr(caught.value.__context__) + without_password(given)
    assert "alpha" not in said
    assert "omega" not in said


def test_what_is_shown_still_says_where_the_data_is():
    assert without_password("postgresql://me:secret@db:5433/shop?sslmode=require") == "postgresql://me@db:5433/shop"
    assert without_password("host=db password=secret dbname=shop") == "host=db dbname=shop"
    assert [without_password(each) for each in ("${SHOP}", "year=2024/shop.db")] == ["${SHOP}", "year=2024/shop.db"]


def test_silent_server_is_given_up_on(tmp_path_factory, monkeypatch):
    monkeypatch.setattr(connection_strings, "CONNECT_SECONDS", 1)
    with socket.create_server(("127.0.0.1", 0)) as silent, pytest.raises(rf.DataError, match="timeout"):
        read(f"postgresql://127.0.0.1:{silent.getsockname()[1]}/shop", tmp_path_factory.getbasetemp(), "t")
