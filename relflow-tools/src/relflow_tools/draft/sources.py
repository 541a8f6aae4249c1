"""Lists and opens the tables of a folder, a file, a workbook or a database."""

import os
import posixpath
import re
from dataclasses import dataclass, field, replace
from pathlib import Path

import duckdb

import relflow as rf
from relflow_data.databases.catalog import Declared, catalog
from relflow_data.databases.connection_strings import concealed
from relflow_data.databases.relations import database_file, database_relation, without_password
from relflow_data.dialect import Dialect
from relflow_data.duckdb_connection import Connection, stored
from relflow_data.file_kinds import COLUMNAR, format_of, located
from relflow_data.locations import Location, Url, as_url, below, is_within, on_disk
from relflow_data.opener import relation
from relflow_data.text.workbooks import filled_sheets
from relflow_tools.draft.tables import Table

MAX_TABLES = 500


@dataclass
class Sources:
    """`home` is the spec's folder, from which its paths start. `left_out` has the reason for each such table."""

    connection: Connection
    home: Location
    dialect: Dialect
    tables: list[Table] = field(default_factory=list)
    declared: dict[str, Declared] = field(default_factory=dict)
    left_out: dict[str, str] = field(default_factory=dict)
    #: The whole connection string, of which a spec gets no password.
    _database: str = field(default="", repr=False)

    def add(self, source: str) -> None:
        path = as_url(source) or database_file(source, Path())
        if path is not None and not path.exists():
            absent = path if isinstance(path, Url) else without_password(source)
            raise rf.DataError(f"{absent} does not exist. Name a folder of tables, a workbook or a database.")
        if path is not None and (path.is_dir() or format_of(path)):
            inside: list[Location] = list(path.iterdir()) if path.is_dir() else []
            files = sorted(filter(_is_table, inside), key=str) if path.is_dir() else [path]
            found = [each for file in files for each in self._in_file(file)]
        else:
            self._database = source
            if isinstance(path, Url):
                with on_disk(path) as copy:  # It lasts until the draft is done.
                    self._database = str(copy)
            self.declared = catalog(self.connection, self._database, Path())
            found = [(name, {"database": self._in_spec(source, path), "table": name}) for name in self.declared]
        if len(found) > MAX_TABLES:
            raise rf.DataError(f"There are {len(found):,} tables, and a draft takes {MAX_TABLES}. Give it fewer.")
        for name, origin in found:
            try:
                table = self._opened(name, origin)
            except (rf.DataError, duckdb.InvalidInputException, duckdb.ConversionException) as error:
                self.left_out[name] = f"it cannot be read. {error}"
                continue
            if table.nested or not table.columns:
                self.left_out[name] = "it holds nested records, not rows" if table.nested else "it is empty"
            else:
                self.tables.append(table)
        if not self.tables:
            reasons = "".join(f" {name}: {why}." for name, why in list(self.left_out.items())[:3])
            shown = without_password(source) if path is None else path
            raise rf.DataError(f"{shown} has no tables. Name a folder of CSV or Parquet files, or a database.{reasons}")

    def table(self, given: str | os.PathLike[str]) -> Table:
        """One of the source's tables by its name or its file, or else another file."""
        for table in self.tables:
            if table.name.lower() == str(given).lower():
                return table
        [(name, origin), *more] = self._in_file(located(given)[0])
        if more:
            raise rf.DataError(f"{given} has several sheets. Save the questions as a file of their own.")
        same = next((each for each in self.tables if each.origin == origin), None)
        self.tables += [] if same else [self._opened(name, origin)]
        return same or self.tables[-1]

    def _in_file(self, file: Location) -> list[tuple[str, dict[str, str]]]:
        origin = {"file": self._from_home(file)}
        if format_of(file) == "xlsx" and len(sheets := filled_sheets(file)) > 1:
            return [(sheet, origin | {"sheet": sheet}) for sheet in sheets]
        return [(re.sub(r"(?i)\.\w+(\.(gz|zst|bz2|lz4|xz))?$", "", file.name) or file.name, origin)]

    def _in_spec(self, database: str, file: Location | None) -> str:
        """A database as the spec names it: with its `${NAME}`s, and never with a password that is written out."""
        if file is not None:
            return (
                without_password(database) if "${" in database and Path(file).is_absolute() else self._from_home(file)
            )
        return (
            database if "${" in database and concealed(database, database) == database else without_password(database)
        )

    def _from_home(self, path: Location) -> str:
        if isinstance(path, Url) or isinstance(self.home, Url):
            if isinstance(path, Url) and is_within(self.home, Url(path.scheme, path.bucket, "")):
                return posixpath.relpath(f"/{path}", f"/{self.home}")
            return str(path.resolve())
        return Path(os.path.relpath(path.resolve(), self.home.resolve())).as_posix()

    def _opened(self, name: str, origin: dict[str, str]) -> Table:
        if "file" in origin:
            dialect = replace(self.dialect, sheet=origin.get("sheet"))
            file = below(self.home.resolve(), origin["file"])
            rows = relation(self.connection, file if isinstance(file, Url) else os.path.normpath(file), dialect=dialect)
            if isinstance(file, Url) and located(file)[1] in COLUMNAR:  # A draft goes through a table many times.
                rows.create_view("_rf_stored")
                rows = self.connection.table(stored(self.connection, "FROM _rf_stored"))
        else:
            keys = {each.lower() for own in self.declared.values() for each in own.key}
            rows = database_relation(self.connection, self._database, table=name, query=None, folder=Path(), keys=keys)
        while any(each.name.lower() == name.lower() for each in self.tables):
            name += "_"
        view = f"table{len(self.tables)}_{len(self.left_out)}"
        rows.create_view(view)
        table = Table(self.connection, name, view, origin)
        table.profile()
        return table


def _is_table(path: Location) -> bool:
    """A file of data, or a folder of Parquet files that is not one of `nest`'s."""
    if path.name.startswith((".", "~$", "_")):
        return False
    if path.is_dir():
        files = path.files() if isinstance(path, Url) else path.rglob("*.parquet")
        return any(file.suffix == ".parquet" for file in files) and not (path / "train.parquet").exists()
    return format_of(path) is not None
