"""Writes rows to a table of SQLite, DuckDB or PostgreSQL, in one transaction."""

import itertools
import re
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pyarrow as pa

import relflow as rf
from relflow_data.databases import postgresql, sessions
from relflow_data.databases.columns import Column, misfit, portable
from relflow_data.databases.connection_strings import database_file, file_kind, for_libpq, reason_of, without_password
from relflow_data.databases.file_reader import reading
from relflow_data.databases.relations import name_parts
from relflow_data.databases.transfer import Access
from relflow_data.duckdb_connection import identifier
from relflow_data.source import gathered

#: PostgreSQL cuts a longer name without an error.
_LONGEST_NAME_BYTES = 63
#: The first so many rows decide the columns' types.
_GROUP_ROWS = 1000


class Destination:
    """A table to write.

    Args:
        database: As for `database_relation`. A file is created if its name says which kind it is to be.
        table: A name, or `schema.name`.
        if_exists: What to do if the table is there already: "fail", "replace" or "append".
    """

    def __init__(self, database: str, table: str, if_exists: str = "fail") -> None:
        self._database, self._table, self._if_exists = database, table, if_exists
        self._access = Access(f"{without_password(database)}, table {table}")
        #: None for a server.
        self.file = database_file(database, Path())
        if if_exists not in ("fail", "replace", "append"):
            raise rf.SchemaError.of_option("if_exists", "is none of fail, replace and append.", if_exists)
        if not name_parts(table):
            raise rf.SchemaError.of_option("table", "is no name. Give one, such as scores.", table)
        self._check_names(name_parts(table))

    def write(self, tables: Iterator[pa.Table]) -> None:
        """There must be a table, though it may be empty.

        The rows wait in a temporary file until all have come. So no lock is held while they are worked out, and they
        may be read from the same database.
        """
        groups = map(portable, gathered(tables, lambda rows, size: rows >= _GROUP_ROWS))
        columns, first = next(groups)
        self._check_names([each.name for each in columns])
        with self._session() as session:
            self._preparation(session, columns)  # to refuse before most of the work is done
        with tempfile.TemporaryDirectory(prefix="relflow-") as folder:
            rows = Path(folder, "rows")
            with pa.OSFile(str(rows), "w") as file, pa.ipc.new_stream(file, first.schema) as stream:
                for later, values in itertools.chain([(columns, first)], groups):
                    self._check_alike(columns, later)
                    stream.write_table(values.cast(first.schema))
            with self._session(commit=True) as session:
                for statement in self._preparation(session, columns):
                    session.run(statement)
                session.insert(columns, rows)

    def _check_names(self, names: Sequence[str]) -> None:
        for name in names:
            if not name or "\0" in name:
                raise rf.SchemaError(f"{self._access.place}: no database takes the name {name!r}. Choose another.")
            if self.file is None and len(name.encode()) > _LONGEST_NAME_BYTES:
                raise rf.SchemaError(
                    f"{self._access.place}: PostgreSQL would cut the name {name!r} to {_LONGEST_NAME_BYTES} bytes. "
                    "Shorten it. A postprocess step can rename a column."
                )

    def _check_alike(self, columns: Sequence[Column], later: Sequence[Column]) -> None:
        for one, other in itertools.zip_longest(columns, later):
            if one != other and not (one and other == Column(one.name, "NULL")):
                raise rf.DataError(
                    f"{self._access.place}: the column {(one or other).name!r} is not the same in all batches. "
                    "Give each column one place and one type."
                )

    def _preparation(self, session: sessions.Session, columns: Sequence[Column]) -> list[str]:
        """The statements after which the table is ready for the rows."""
        place, columns, seen = self._access.place, [session.held_as(each) for each in columns], set()
        for name in (each.name if session.cased else each.name.lower() for each in columns):
            if name in seen:
                aside = "" if session.cased else ", since this database ignores case"
                raise rf.SchemaError(f"{place} would have two columns called {name!r}{aside}. Rename one.")
            seen.add(name)
        declared = ", ".join(f"{identifier(each.name)} {session.declared(each)}" for each in columns)
        create = f"CREATE TABLE {session.name} ({declared})"
        if (is_table := session.is_table()) is None:
            return [create]
        if not is_table:
            raise rf.SchemaError(
                f"{place} exists and is not a table, so it stays. Choose another name.", option="table"
            )
        if self._if_exists == "fail":
            problem = f"{place} exists, so it stays. Choose another name, or pass"
            raise rf.SchemaError(
                f'{problem} if_exists="replace" or "append".',
                option="if_exists",
                command_message=f"{problem} --if-exists replace or --if-exists append.",
            )
        why = misfit(columns, session.columns(), cased=session.cased)
        if self._if_exists == "replace":
            return [f"DROP TABLE {session.name}", create] if why else [f"{session.clear} {session.name}"]
        if why:
            raise rf.SchemaError(f"{place} cannot be appended to: {why}. Change the table, or write to another.")
        return []

    @contextmanager
    def _session(self, *, commit: bool = False) -> Iterator[sessions.Session]:
        with self._working_file(commit) as file:
            try:
                with ExitStack() as stack:
                    session = self._on_server(stack) if file is None else self._in_file(stack, file)
                    yield session
                    if commit:
                        session.commit()
            except self._access.failures as error:
                reason = reason_of(error, self._database)
                remedy = "Check that the database is open to you, and that its rules and views allow the change."
                if re.search("is locked|set lock", reason):
                    remedy = "Close other connections to the file, this program's too, and try again."
                # The driver's error may quote the password, so no traceback shows it.
                raise rf.DataError(f"{self._access.place} cannot be written ({reason}). {remedy}") from None

    @contextmanager
    def _working_file(self, commit: bool) -> Iterator[Path | None]:
        """A new file appears only once it is whole, and a trial gets one that is thrown away."""
        file, kind = self.file, file_kind(self._database)
        # To SQLite an empty file is a database, which someone may have open.
        if file is None or (file.exists() and (file.stat().st_size or kind == "sqlite")):
            yield file
        elif kind is None:
            raise rf.SchemaError(f"{file} does not say which database to create. End it in .duckdb or .sqlite.")
        elif commit:
            with rf.replacing(file, rf.DataError) as partial:
                yield partial
        else:
            with tempfile.TemporaryDirectory(prefix="relflow-") as folder:
                yield Path(folder, file.name)

    def _on_server(self, stack: ExitStack) -> sessions.Session:
        connection = stack.enter_context(postgresql.connected(self._access, for_libpq(self._database)))
        return sessions.PostgreSQL(stack.enter_context(connection.cursor()), self._table)

    def _in_file(self, stack: ExitStack, file: Path) -> sessions.Session:
        opened = stack.enter_context(reading(file, writable=True, blank_as=file_kind(self._database)))
        if opened.kind == "sqlite":
            self._access.driver("sqlite")  # Says how to install it, if it is missing.
            return sessions.SQLite(opened, self._table)
        if opened.kind == "duckdb":
            return sessions.DuckDB(opened, self._table, new=file != self.file)
        raise rf.SchemaError(f"{file} is neither a SQLite nor a DuckDB database, so it stays. Name another file.")
