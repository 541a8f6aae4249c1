"""What SQLite, DuckDB and PostgreSQL each do in their own way as a table is written."""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import pyarrow as pa

from relflow_data.databases.columns import Column
from relflow_data.databases.file_reader import FileReader
from relflow_data.databases.postgresql import awaited
from relflow_data.databases.relations import name_parts
from relflow_data.duckdb_connection import identifier, literal


class Session(ABC):
    """An open transaction, for one table. `name` is that table in SQL."""

    name: str
    #: Whether names that differ only by case are different.
    cased = False
    #: Takes out the table's rows and leaves its indexes, grants and views.
    clear = "DELETE FROM"
    #: The database's own words for some of our types.
    spellings: ClassVar[Mapping[str, str]] = {"NULL": "TEXT"}

    @abstractmethod
    def run(self, sql: str) -> list[tuple[Any, ...]]: ...

    @abstractmethod
    def is_table(self) -> bool | None:
        """None if nothing has the name, and False if a view or the like has."""

    @abstractmethod
    def columns(self) -> list[Column]: ...

    @abstractmethod
    def insert(self, columns: Sequence[Column], rows: Path) -> None:
        """`rows` is an Arrow stream of `portable` values."""

    def commit(self) -> None:
        self.run("COMMIT")

    def held_as(self, column: Column) -> Column:
        """The column in the type that it has here."""
        return column

    def declared(self, column: Column) -> str:
        return self.spellings.get(column.type, column.type)

    def _into(self, columns: Sequence[Column]) -> str:
        return f"INSERT INTO {self.name} ({', '.join(identifier(each.name) for each in columns)})"

    def _selected(self, columns: Sequence[Column]) -> str:
        values = ("NULL" if each.type == "NULL" else f"c{n}::{self.declared(each)}" for n, each in enumerate(columns))
        return f"SELECT {', '.join(values)}"


class SQLite(Session):
    def __init__(self, file: FileReader, table: str) -> None:
        self._file, self._table, self.name = file, literal(table), identifier(table)
        self.run("PRAGMA busy_timeout = 5000")  # milliseconds to wait for another's transaction
        self.run("BEGIN IMMEDIATE")

    def run(self, sql: str) -> list[tuple[Any, ...]]:
        return self._file.rows(sql)

    def is_table(self) -> bool | None:
        found = self.run(f"SELECT type FROM sqlite_master WHERE name = {self._table} COLLATE NOCASE")
        return ("table",) in found if found else None

    def columns(self) -> list[Column]:
        filled = "dflt_value IS NOT NULL OR (pk AND upper(type) = 'INTEGER')"
        return [Column(*row) for row in self.run(f"SELECT name, type, {filled} FROM pragma_table_info({self._table})")]

    def insert(self, columns: Sequence[Column], rows: Path) -> None:
        self._file.rows(f"{self._into(columns)} VALUES ({', '.join('?' * len(columns))})", rows)

    def held_as(self, column: Column) -> Column:
        # A column that is declared DECIMAL would round its values to doubles.
        return Column(column.name, "TEXT") if column.bare_type in ("DECIMAL", "JSON") else column


class DuckDB(Session):
    def __init__(self, file: FileReader, table: str, *, new: bool) -> None:
        self._file, self._new = file, new
        self.run("BEGIN")
        *schema, name = name_parts(table)
        # With its catalog, since `shop.scores` is ambiguous if both the file and a schema are `shop`.
        parts = [self.run("SELECT current_database()")[0][0], ".".join(schema) or "main", name]
        self.name = ".".join(map(identifier, parts))
        self._where = " AND ".join(
            f"lower(table_{level}) = lower({literal(part)})"
            for level, part in zip(("catalog", "schema", "name"), parts, strict=True)
        )

    def run(self, sql: str) -> list[tuple[Any, ...]]:
        return self._file.rows(sql)

    def is_table(self) -> bool | None:
        found = self.run(f"SELECT table_type FROM information_schema.tables WHERE {self._where}")
        return ("BASE TABLE",) in found if found else None

    def columns(self) -> list[Column]:
        chosen = "column_name, data_type, column_default IS NOT NULL"
        return [
            Column(*row) for row in self.run(f"SELECT {chosen} FROM information_schema.columns WHERE {self._where}")
        ]

    def insert(self, columns: Sequence[Column], rows: Path) -> None:
        self._file.rows(f"{self._into(columns)} {self._selected(columns)} FROM temp.main._rf_bound", rows)

    def commit(self) -> None:
        super().commit()
        if self._new:
            self.run("CHECKPOINT")  # The file is moved into place without its log.


class PostgreSQL(Session):
    cased = True
    # DELETE would follow foreign keys into other tables. This refuses instead.
    clear = "TRUNCATE"
    spellings: ClassVar[Mapping[str, str]] = {"NULL": "TEXT", "BLOB": "BYTEA", "JSON": "JSONB"}

    def __init__(self, cursor: Any, table: str) -> None:
        self._cursor, self.name = cursor, ".".join(map(identifier, name_parts(table)))
        self._oid = f"to_regclass({literal(self.name)})"
        self.run("SET LOCAL standard_conforming_strings = on")  # Otherwise a backslash in a name could end a literal.

    def run(self, sql: str) -> list[tuple[Any, ...]]:
        awaited(self._cursor, lambda: self._cursor.execute(sql))
        return list(self._cursor.fetchall())

    def is_table(self) -> bool | None:
        found = self.run(f"SELECT relkind IN ('r', 'p') FROM pg_class WHERE oid = {self._oid}")
        return bool(found[0][0]) if found else None

    def columns(self) -> list[Column]:
        found = self.run(
            "SELECT attname::text, format_type(atttypid, atttypmod), atthasdef OR attidentity != '' "
            f"FROM pg_attribute WHERE attrelid = {self._oid} AND attnum > 0 AND NOT attisdropped ORDER BY attnum"
        )
        return [Column(*row) for row in found]

    def insert(self, columns: Sequence[Column], rows: Path) -> None:
        # The driver sends bytes that only a column of the very same type reads rightly, so it gets a table of its own.
        staging = f"relflow_{secrets.token_hex(8)}"
        with pa.OSFile(str(rows)) as file:
            awaited(self._cursor, lambda: self._cursor.adbc_ingest(staging, pa.ipc.open_stream(file), temporary=True))
        self.run(f"{self._into(columns)} {self._selected(columns)} FROM pg_temp.{staging}")

    def commit(self) -> None:
        self._cursor.connection.commit()
