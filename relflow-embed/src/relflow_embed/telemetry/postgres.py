"""Observations, written to PostgreSQL by a thread that training never waits for."""

import logging
import os
import socket
import threading
import uuid
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any, Generic, TypeVar

from relflow_embed.errors import ManifestError, optional
from relflow_embed.manifest.spec import ObservationOutput
from relflow_embed.telemetry.catalogue import CATALOGUE

EXIT_SECONDS = 3.0
RETRY_SECONDS = 1.0
CONNECT_SECONDS = 5
NAME_BYTES = 63
COLUMNS = {
    "run_id": "text NOT NULL",
    "step": "text NOT NULL",
    "attempt": "uuid NOT NULL",
    "sequence": "bigint NOT NULL",
    "observed_at": "timestamptz NOT NULL",
    "status": "text NOT NULL",
    **dict.fromkeys(CATALOGUE, "double precision"),
}

Row = tuple[object, ...]
logger = logging.getLogger("relflow.embed")

T = TypeVar("T")


class Channel(Generic[T]):
    """A queue whose sender never waits. It holds the newest `capacity` items: one more pushes the oldest out."""

    def __init__(self, capacity: int) -> None:
        self._items: deque[T] = deque(maxlen=capacity)
        self._last: T | None = None
        self._changed = threading.Condition()

    def put(self, item: T) -> None:
        with self._changed:
            self._items.append(item)
            self._changed.notify()

    def close(self, last: T) -> None:
        """End with an item that takes no place and is never dropped."""
        with self._changed:
            self._last = last
            self._changed.notify()

    def take(self) -> tuple[list[T], T | None]:
        """Wait for something, then give all that is held, and the last item if the channel is closed."""
        with self._changed:
            self._changed.wait_for(lambda: self._items or self._last is not None)
            items = list(self._items)
            self._items.clear()
            return items, self._last


def connection_options(output: ObservationOutput) -> dict[str, Any]:
    """Check all that can be checked without a server, and give the parts of the DSN."""
    psycopg = optional("psycopg", "postgres")
    if not 0 < len(output.table.encode()) <= NAME_BYTES or "\0" in output.table:
        raise ManifestError(
            f"The observations' table, {output.table!r}, is not a name that PostgreSQL keeps whole. "
            f"Use 1 to {NAME_BYTES} bytes, none of them NUL."
        )
    remedy = "Set it to a connection string, such as postgresql://user@host/database, with special characters escaped."
    dsn = os.environ.get(output.dsn_env, "").strip()
    if not dsn:
        raise ManifestError(f"The observations' dsn_env names {output.dsn_env}, which is not set. {remedy}")
    options: dict[str, Any] | None = None
    # The parser's own message quotes the DSN, so it is neither shown nor chained.
    with suppress(psycopg.Error, UnicodeError):
        given = {"connect_timeout": CONNECT_SECONDS, **psycopg.conninfo.conninfo_to_dict(dsn)}
        options = given | {"connect_timeout": psycopg.conninfo.timeout_from_conninfo(given)}
    # A bare @ in a URL's password puts the rest of it in the host, which errors quote.
    if options is None or ("@" in options.get("host", "")[1:] and not options["host"].startswith("/")):
        raise ManifestError(f"The observations' dsn_env names {output.dsn_env}, which is malformed. {remedy}")
    return {"fallback_application_name": "relflow-embed", **options}


class Observations:
    """The rows of one run. A failure drops rows and is reported, but is never raised."""

    def __init__(self, output: ObservationOutput, capacity: int, run_id: str, step: str) -> None:
        self._options = connection_options(output)
        self._psycopg, self._sql = optional("psycopg", "postgres"), optional("psycopg.sql", "postgres")
        self._output = output
        self._key = run_id, step, uuid.uuid4()
        self._channel: Channel[Row] = Channel(capacity)
        self._offered = self._written = 0
        self._terminal_written = False
        self._error: str | None = None
        self._closing, self._abandoned = threading.Event(), threading.Event()
        self._connection: Any = None
        # A second handle on the connection's socket, with which `close` wakes a thread that a stalled server holds.
        self._socket: socket.socket | None = None
        self._socket_lock = threading.Lock()
        self._thread = threading.Thread(target=self._run, name="relflow-observations", daemon=True)
        self._thread.start()

    def offer(self, metrics: Mapping[str, float]) -> None:
        self._channel.put(self._row("running", metrics))
        self._offered += 1

    def close(self, status: str, metrics: Mapping[str, float]) -> dict[str, Any]:
        """Write what is waiting and the terminal row, and report.

        The rows get `EXIT_SECONDS`. If a connection has to be made for them, it gets its own timeout on top.
        """
        connection, seconds = self._connection, EXIT_SECONDS
        self._channel.close(self._row(status, metrics))
        self._closing.set()
        try:
            self._thread.join(seconds)
            if connection is None or self._connection is not connection:
                seconds += self._options["connect_timeout"]
                self._thread.join(self._options["connect_timeout"])
            if self._thread.is_alive():
                self._fail(f"PostgreSQL did not answer within {seconds:g} seconds of the run's end")
            written = self._written
            return {
                "written": written,
                "dropped": self._offered - written,
                "terminal_written": self._terminal_written,
                "error": self._error,
            }
        finally:
            self._abandoned.set()
            with self._socket_lock, suppress(OSError):
                if self._socket is not None:
                    self._socket.shutdown(socket.SHUT_RDWR)

    def _row(self, status: str, metrics: Mapping[str, float]) -> Row:
        return *self._key, self._offered, datetime.now(UTC), status, *(metrics.get(name) for name in CATALOGUE)

    def _run(self) -> None:
        try:
            # Connecting at once shows a wrong DSN at the start of the run.
            self._store([])
            rows, terminal = self._channel.take()
            while terminal is None:
                if self._store(rows):
                    self._written += len(rows)
                else:
                    self._closing.wait(RETRY_SECONDS)
                rows, terminal = self._channel.take()
            # The second try has a new connection, in case the first had died unnoticed. The key stops duplicates.
            if self._store([*rows, terminal]) or self._store([*rows, terminal]):
                self._written += len(rows)
                self._terminal_written = True
        finally:
            self._disconnect()

    def _store(self, rows: list[Row]) -> bool:
        if self._abandoned.is_set():
            return False
        sql = self._sql
        try:
            if self._connection is None:
                self._connect()
            if rows and not self._abandoned.is_set():
                # Literals, since with parameters a % in the table's name would be read as a placeholder.
                values = (sql.SQL("({})").format(sql.SQL(", ").join(map(sql.Literal, row))) for row in rows)
                self._connection.execute(
                    sql.SQL("INSERT INTO {} ({}) VALUES {} ON CONFLICT DO NOTHING").format(
                        sql.Identifier(self._output.table),
                        sql.SQL(", ").join(map(sql.Identifier, COLUMNS)),
                        sql.SQL(", ").join(values),
                    )
                )
        except Exception as error:
            self._fail(str(error) or type(error).__name__)
            self._disconnect()
            return False
        return True

    def _connect(self) -> None:
        sql, errors = self._sql, self._psycopg.errors
        self._connection = connection = self._psycopg.connect(autocommit=True, prepare_threshold=None, **self._options)
        with self._socket_lock:
            self._socket = socket.socket(fileno=socket.dup(connection.fileno()))
        table = sql.Identifier(self._output.table)
        # Asked first, since a role that may only insert cannot run even CREATE TABLE IF NOT EXISTS.
        if connection.execute("SELECT to_regclass(%s)", [table.as_string(connection)]).fetchone()[0] is None:
            columns = (sql.SQL("{} {}").format(sql.Identifier(name), sql.SQL(kind)) for name, kind in COLUMNS.items())
            create = sql.SQL("CREATE TABLE IF NOT EXISTS {} ({}, PRIMARY KEY (attempt, sequence))")
            # Another run may create it at the same moment.
            with suppress(errors.UniqueViolation, errors.DuplicateTable, errors.DuplicateObject):
                connection.execute(create.format(table, sql.SQL(", ").join(columns)))

    def _disconnect(self) -> None:
        with self._socket_lock:
            if self._socket is not None:
                self._socket.close()
            self._socket = None
        if self._connection is not None:
            self._connection.close()
        self._connection = None

    def _fail(self, reason: str) -> None:
        """Keep and log the first failure, which is the cause of the rest."""
        if self._error is not None or self._abandoned.is_set():
            return
        for secret in filter(None, map(self._options.get, ("password", "sslpassword"))):
            reason = reason.replace(secret, "***")
        self._error = (
            f"Cannot write observations to the table {self._output.table!r}: {reason.strip().splitlines()[0]}. "
            f"Check the server that {self._output.dsn_env} names."
        )
        logger.warning("%s The run goes on.", self._error)
