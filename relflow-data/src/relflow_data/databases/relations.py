"""A table or a query of PostgreSQL, SQLite or DuckDB, as a DuckDB relation."""

import os
import re
from collections.abc import Collection
from pathlib import Path

import relflow as rf
from relflow_data.databases import duckdb_files, postgresql, sqlite
from relflow_data.databases.connection_strings import database_file, for_libpq, reason_of, without_password
from relflow_data.databases.file_reader import reading
from relflow_data.databases.transfer import Transfer
from relflow_data.duckdb_connection import Connection, Relation, identifier, scratch, stored

__all__ = ["database_file", "database_relation", "name_parts", "without_password"]

#: The semicolon that ends a query, with any comments after it.
_END = re.compile(r""";[;\s]*(--[^\n'"]*\s*)*+\Z""")


def database_relation(
    connection: Connection,
    database: str,
    *,
    table: str | None,
    query: str | None,
    folder: Path,
    keys: Collection[str] = (),
) -> Relation:
    """The rows of one table or query, out of core. They are copied once, and the database is never changed.

    Args:
        connection: Where the rows are kept.
        database: A connection string for PostgreSQL, or a SQLite or DuckDB file. `${NAME}` is from the environment.
        table: A name, or `schema.name`.
        query: One SELECT, in the database's own SQL.
        folder: What a file's path is relative to.
        keys: The names, in lower case, of the columns that identify rows.
    """
    shown = without_password(database)
    if (table is None) == (query is None):
        raise rf.SchemaError(f"The database {shown} needs either table: or query:. Give one of them.")
    file = database_file(database, folder)
    if file is not None and not os.access(file, os.R_OK):
        raise rf.DataError(f"The database {shown} cannot be opened. Check the path, and that you may read the file.")
    transfer = Transfer(connection, f"{shown}, " + ("the query" if table is None else f"table {table}"))
    try:
        with scratch(connection) as kept:
            if file is None:
                columns = postgresql.read(transfer, for_libpq(database), _rows(name_parts(table), query), keys)
            else:
                columns = _read_file(transfer, file, shown, table, query)
            chosen = ", ".join(f"{sql} AS {identifier(name)}" for name, sql in columns.items())
            kept.append(stored(connection, f"SELECT {chosen} FROM {transfer.table}"))
        return connection.table(kept[-1])
    except transfer.failures as error:
        reason = reason_of(error, database)
    # Raised out here, so that the driver's error, which may quote the password, is not even its context.
    raise rf.DataError(
        f"{transfer.place} cannot be read ({reason}). Check that the database is open to you, "
        + ("and that the query is one SELECT that runs there." if table is None else "and the table's spelling.")
    )


def _read_file(transfer: Transfer, file: Path, shown: str, table: str | None, query: str | None) -> dict[str, str]:
    with reading(file) as source:
        if source.kind == "sqlite":
            return sqlite.read(transfer, source, _rows([table] if table else [], query))
        if source.kind == "duckdb":
            return duckdb_files.read(
                transfer, source, _rows(duckdb_files.with_catalog(source, name_parts(table)), query)
            )
    raise rf.DataError(f"{shown} is neither a SQLite nor a DuckDB database. Name a file of data under file:.")


def _rows(table: list[str], query: str | None) -> str:
    """A subquery, from a query or the parts of a table's name."""
    if query is None:
        return f"(SELECT * FROM {'.'.join(map(identifier, table))})"
    # The line end closes a comment.
    return "(" + _END.sub("", query) + "\n)"


def name_parts(table: str | None) -> list[str]:
    """A dot parts a schema from a table, unless it is within double quotes."""
    parts = re.findall(r'"((?:[^"]|"")+)"(?=\.|\Z)|([^.]+)', table or "")
    return [bare or quoted.replace('""', '"') for quoted, bare in parts]
