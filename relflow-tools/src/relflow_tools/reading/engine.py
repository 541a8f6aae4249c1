"""A DuckDB connection that stays on this machine, and the quoting of users' text in its SQL."""

import secrets
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

import duckdb

Connection = duckdb.DuckDBPyConnection
Relation = duckdb.DuckDBPyRelation


@contextmanager
def connect() -> Iterator[Connection]:
    """A connection in UTC that loads no extension, and spills to a temporary folder."""
    with (
        tempfile.TemporaryDirectory(prefix="relflow-") as folder,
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


def literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def identifier(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def stored(connection: Connection, query: str) -> str:
    """The name of a new table that holds the query's rows in order."""
    name = f"read_{secrets.token_hex(8)}"
    connection.execute(f"CREATE TEMP TABLE {name} AS {query}")
    return name


def reason(error: Exception) -> str:
    """A library's message, without its advice on options that users cannot set."""
    return str(error).partition("\n")[0].removeprefix("Invalid Input Error: ")[:200].rstrip(". ")
