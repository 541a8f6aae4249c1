"""A DuckDB connection that stays on this machine, and the quoting of users' text in its SQL."""

import importlib
import secrets
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import duckdb
import pyarrow as pa

Connection = duckdb.DuckDBPyConnection
Relation = duckdb.DuckDBPyRelation


@contextmanager
def connect(parent: Path | None = None) -> Iterator[Connection]:
    """A connection in UTC that loads no extension, and spills to a temporary folder, in `parent` if given."""
    # pyarrow would import it on the way, and swallow a Ctrl-C that came meanwhile.
    with suppress(ImportError):
        importlib.import_module("pandas")
    with (
        tempfile.TemporaryDirectory(prefix="relflow-", dir=parent) as folder,
        duckdb.connect(
            config={
                "autoinstall_known_extensions": False,
                "autoload_known_extensions": False,
                "python_enable_replacements": False,
                "temp_directory": folder,
            }
        ) as connection,
    ):
        connection.execute("SET TimeZone = 'UTC'; SET enable_progress_bar = false")
        yield connection


def sealed(memory: int) -> Connection:
    """A connection for SQL that nobody vouches for. It has one thread, and reaches no file, network or extension."""
    connection = duckdb.connect(
        config={
            "autoinstall_known_extensions": False,
            "autoload_known_extensions": False,
            "allow_community_extensions": False,
            "allow_persistent_secrets": False,
            "python_enable_replacements": False,
            # Its folder would stay open to SQL, and rows that spilled there would outlast their query.
            "temp_directory": "",
            "memory_limit": f"{memory}B",
            "threads": 1,
        }
    )
    connection.execute(
        "SET TimeZone = 'UTC'; SET enable_progress_bar = false; SET enable_external_access = false; "
        "SET disabled_filesystems = 'LocalFileSystem'; "
        # A prepared statement must not rely on what its tables held when it was planned.
        "SET disabled_optimizers = 'statistics_propagation'; "
        # On a few hundred rows, what the optimizer adds to a plan costs more than it saves: 13 ms against 8 for retail.
        "PRAGMA disable_optimizer; SET lock_configuration = true"
    )
    return connection


def literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def identifier(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def stored(connection: Connection, query: str) -> str:
    """The name of a new table that holds the query's rows in order."""
    name = f"read_{secrets.token_hex(8)}"
    connection.execute(f"CREATE TEMP TABLE {name} AS {query}")
    return name


def appended(connection: Connection, tables: Iterable[pa.Table]) -> str:
    """The name of a new table that holds the rows of one or more Arrow tables in order."""
    name, view = "", f"rows_{secrets.token_hex(8)}"
    for table in tables:
        connection.register(view, table)
        if name:
            connection.execute(f"INSERT INTO {name} FROM {view}")
        else:
            name = stored(connection, f"FROM {view}")
        connection.unregister(view)
    return name


@contextmanager
def scratch(connection: Connection) -> Iterator[list[str]]:
    """Drops the tables that a block stores, but for those that it adds to the list."""
    listing = "SELECT table_name FROM duckdb_tables() WHERE temporary AND starts_with(table_name, 'read_')"
    kept = [name for (name,) in connection.execute(listing).fetchall()]
    yield kept
    for (name,) in connection.execute(listing).fetchall():
        if name not in kept:
            connection.execute(f"DROP TABLE {name}")


def reason(error: Exception) -> str:
    """A library's message, without its advice on options that users cannot set."""
    return str(error).partition("\n")[0].removeprefix("Invalid Input Error: ")[:200].rstrip(". ")
