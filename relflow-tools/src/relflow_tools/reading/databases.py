"""A table or a query of PostgreSQL, SQLite or DuckDB, as a DuckDB relation."""

import re
from pathlib import Path

import relflow as rf
from relflow_tools.reading import duckdb_files, postgresql, sqlite
from relflow_tools.reading.connection_strings import concealed, database_file, for_libpq, without_password
from relflow_tools.reading.engine import Connection, Relation, identifier, scratch, stored
from relflow_tools.reading.transfer import Transfer

__all__ = ["database_file", "database_relation", "without_password"]

#: The semicolon that ends a query, with any comments after it.
_END = re.compile(r""";[;\s]*(--[^\n'"]*\s*)*+\Z""")


def database_relation(
    connection: Connection, database: str, *, table: str | None, query: str | None, folder: Path
) -> Relation:
    """The rows of one table or query, out of core. They are copied once, and the database is never changed.

    Args:
        connection: Where the rows are kept.
        database: A connection string for PostgreSQL, or a SQLite or DuckDB file. `${NAME}` is from the environment.
        table: A name, or `schema.name`.
        query: One SELECT, in the database's own SQL.
        folder: What a file's path is relative to.
    """
    shown = without_password(database)
    if (table is None) == (query is None):
        raise rf.SchemaError(f"The database {shown} needs either table: or query:. Give one of them.")
    file = database_file(database, folder)
    read = postgresql.read if file is None else sqlite.read if _is_sqlite(file, shown) else duckdb_files.read
    address = for_libpq(database) if file is None else str(file.absolute())
    if table is None:
        # The line end closes a comment.
        rows = "(" + _END.sub("", query or "") + "\n)"
    else:
        rows = f"(SELECT * FROM {identifier(table) if read is sqlite.read else _qualified(table)})"
    transfer = Transfer(connection, f"{shown}, " + ("the query" if table is None else f"table {table}"))
    try:
        with scratch(connection) as kept:
            chosen = ", ".join(f"{sql} AS {identifier(name)}" for name, sql in read(transfer, address, rows).items())
            kept.append(stored(connection, f"SELECT {chosen} FROM {transfer.table}"))
        return connection.table(kept[-1])
    except transfer.failures as error:
        reason = concealed(str(error), database)
    # Raised out here, so that the driver's error, which may quote the password, is not even its context.
    reason = re.sub(r"^\w+: \[(libpq|SQLite)\] |^[A-Z_]+: ", "", reason).partition("\n")[0][:300].rstrip(". ")
    raise rf.DataError(
        f"{transfer.place} cannot be read ({reason}). Check that the database is open to you, "
        + ("and that the query is one SELECT that runs there." if table is None else "and the table's spelling.")
    )


def _is_sqlite(file: Path, shown: str) -> bool:
    try:
        with file.open("rb") as opened:
            header = opened.read(16)
    except OSError as error:
        raise rf.DataError(f"The database {shown} cannot be opened ({error.strerror}). Check the path.") from None
    if header != b"SQLite format 3\0" and header[8:12] != b"DUCK":
        raise rf.DataError(f"{shown} is neither a SQLite nor a DuckDB database. Name a file of data under file:.")
    return header.startswith(b"SQLite")


def _qualified(table: str) -> str:
    """A dot parts a schema from a table, unless it is within double quotes."""
    parts = re.findall(r'"((?:[^"]|"")+)"(?=\.|\Z)|([^.]+)', table)
    return ".".join(identifier(bare or quoted.replace('""', '"')) for quoted, bare in parts)
