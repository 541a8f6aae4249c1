"""Where a table's rows come from: a file, a database or a frame in memory."""

import os
from collections.abc import Hashable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import pyarrow as pa

import relflow as rf
from relflow_data.column_names import check_members, check_names
from relflow_data.databases.relations import database_file, database_relation
from relflow_data.dialect import Dialect
from relflow_data.duckdb_connection import Connection, Relation, reason
from relflow_data.file_kinds import COLUMNAR, located
from relflow_data.locations import Location, Url, as_url, below, location, on_disk
from relflow_data.misspelling import suggestion
from relflow_data.opener import open_table, relation
from relflow_tools.nest.spec import Spec, Table, file_name


@dataclass(frozen=True)
class File:
    name: str
    path: Location
    dialect: Dialect

    @property
    def identity(self) -> Hashable:
        """Equal for tables that have the same rows."""
        return self.path.resolve(), self.dialect.sheet

    @property
    def textual(self) -> bool:
        """Whether its types are worked out from how its values are written."""
        return located(self.path)[1] not in COLUMNAR

    @property
    def zones(self) -> dict[str, str]:
        return {} if self.textual else _zones(open_table(self.path).schema)

    def read(self, connection: Connection, types: pa.Schema | None = None) -> Relation:
        if not self.path.exists():
            raise rf.DataError(
                f"tables.{self.name}: {self.path} does not exist. Correct it, or pass --table {self.name}=FILE."
            )
        return relation(connection, self.path, types=types, dialect=self.dialect)


@dataclass(frozen=True, repr=False)
class Query:
    database: str
    table: str | None
    query: str | None
    folder: Location
    keys: frozenset[str]
    zones: dict[str, str] = field(default_factory=dict, compare=False)

    @property
    def identity(self) -> Hashable:
        return self

    @property
    def path(self) -> Location | None:
        if url := as_url(self.database):
            return url
        file = database_file(self.database, Path())
        return None if file is None else below(self.folder, str(file))

    def read(self, connection: Connection) -> Relation:
        with ExitStack() as stack:
            database = str(stack.enter_context(on_disk(self.path))) if isinstance(self.path, Url) else self.database
            folder = self.folder if isinstance(self.folder, Path) else Path()
            return database_relation(
                connection, database, table=self.table, query=self.query, folder=folder, keys=self.keys
            )


@dataclass(frozen=True)
class Frame:
    name: str
    frame: Any
    #: Filled in as it is read, since a stream can be opened only once.
    zones: dict[str, str] = field(default_factory=dict)
    path = None

    @property
    def identity(self) -> Hashable:
        return id(self.frame)

    def read(self, connection: Connection) -> Relation:
        place = f"tables.{self.name}"
        try:
            # A frame is streamed, since it may be a DuckDB relation that is larger than memory.
            frame = self.frame if hasattr(self.frame, "__arrow_c_stream__") else open_table(self.frame).read()
        except rf.DataError as error:
            raise rf.DataError(f"{place}: {error}") from error
        try:
            rows = pa.RecordBatchReader.from_stream(frame)
        except (pa.ArrowException, TypeError, ValueError, OverflowError) as error:
            raise rf.DataError(
                f"{place} cannot be read ({reason(error)}). Give each column one type and a name of its own."
            ) from error
        check_names(rows.schema.names, place)
        check_members(pa.struct(rows.schema), place)
        self.zones.update(_zones(rows.schema))
        return connection.from_arrow(rows)


Origin = File | Query | Frame


def _zones(schema: pa.Schema) -> dict[str, str]:
    return {each.name: each.type.tz for each in schema if pa.types.is_timestamp(each.type) and each.type.tz}


def origins(spec: Spec, folder: Location, given: Mapping[str, Any], dialect: Dialect) -> dict[str, Origin]:
    """`given` has paths and frames to read in place of what the spec names."""
    for name in given:
        if name not in spec.tables:
            raise rf.SchemaError(f"--table {name}: the spec has no such table. {suggestion(name, spec.tables)}")
    keys = frozenset(_key_names(spec.model_dump()))
    return {name: _origin(name, table, folder, given.get(name), dialect, keys) for name, table in spec.tables.items()}


def _key_names(part: Any, identifies: bool = False) -> Iterator[str]:
    """The columns, in lower case, by which a part of a spec identifies, groups or joins rows."""
    if isinstance(part, dict):
        for name, inner in part.items():
            yield from _key_names(name, identifies)
            yield from _key_names(inner, identifies or name in ("key", "by", "group", "lookup", "text"))
    elif identifies:
        yield from (str(name).lower() for name in (part if isinstance(part, list) else [part]))


def _origin(name: str, table: Table, folder: Location, given: Any, dialect: Dialect, keys: frozenset[str]) -> Origin:
    dialect = replace(dialect, null=(*dialect.null, *table.missing), sheet=table.sheet or dialect.sheet)
    if isinstance(given, str | os.PathLike):
        try:
            return File(name, location(file_name(given)), dialect)
        except ValueError as error:
            raise rf.SchemaError(f"--table {name}: {error}.") from None
    if given is not None:
        return Frame(name, given)
    if table.database:
        return Query(table.database, table.table, table.query, folder, keys)
    if table.file is None:
        raise rf.SchemaError(f"tables.{name}: give it a file: or a database:, or pass --table {name}=FILE.")
    return File(name, below(folder, table.file), dialect)
