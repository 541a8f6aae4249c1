"""Rows on their way from a database into DuckDB, a batch at a time."""

import importlib
from collections.abc import Iterable, Sequence
from typing import Any

import duckdb
import pyarrow as pa

import relflow as rf
from relflow_data.duckdb_connection import Connection, stored


class Access:
    """`place` says which table is read or written, and `failures` what the libraries in use raise."""

    def __init__(self, place: str) -> None:
        self.place = place
        self.failures: tuple[type[Exception], ...] = (duckdb.Error, pa.ArrowException, OSError)

    def driver(self, name: str) -> Any:
        try:
            module = importlib.import_module(f"adbc_driver_{name}.dbapi")
        except ImportError:
            raise rf.SchemaError(f"{self.place} needs a driver. Run: pip install adbc-driver-{name}") from None
        self.failures += (module.Error,)
        return module


class Transfer(Access):
    """The rows arrive in `table`, with the columns `c0`, `c1` and so on, so that DuckDB has no name to change."""

    def __init__(self, connection: Connection, place: str) -> None:
        super().__init__(place)
        self.connection, self.table = connection, ""

    def aliases(self, names: Sequence[str]) -> list[str]:
        """What the columns are called on the way. Names that DuckDB cannot tell apart are refused."""
        seen: dict[str, str] = {}
        for name in names:
            if name.lower() in seen:
                raise rf.DataError(
                    f"{self.place} has the columns {seen[name.lower()]!r} and {name!r}, and names must differ by more "
                    "than case. Rename one with AS in a query:."
                )
            seen[name.lower()] = name
        return [f"c{number}" for number in range(len(names))]

    def receive(self, schema: pa.Schema, batches: Iterable[pa.RecordBatch]) -> None:
        self.connection.register("_rf_arriving", schema.empty_table())
        try:
            self.table = stored(self.connection, "FROM _rf_arriving")
            for batch in batches:
                self.connection.register("_rf_arriving", pa.table(batch))
                self.connection.execute(f"INSERT INTO {self.table} FROM _rf_arriving")
        finally:
            self.connection.unregister("_rf_arriving")

    def measure(self, aggregates: str) -> tuple[Any, ...]:
        return self.connection.execute(f"SELECT {aggregates} FROM {self.table}").fetchall()[0]

    def refusal(self, column: str, problem: str) -> rf.DataError:
        return rf.DataError(f"{self.place}, column {column!r}: {problem}")
