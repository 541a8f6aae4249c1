"""The script of the process that opens a SQLite or DuckDB file. It imports nothing of relflow, so it starts quickly.

It first writes a line with the file's kind. Each line of its input is then JSON, with a query and any file of rows
to bind, and it answers with an Arrow stream and a line end. On a failure it exits, with the reason on stderr.
"""

import json
import os
import shutil
import sys
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import pyarrow as pa

Run = Callable[[str, pa.RecordBatchReader | None], pa.RecordBatchReader]
_NO_ROWS = pa.table({})


def _sqlite(stack: ExitStack, file: Path, batch_rows: str, writable: bool) -> Run:
    from adbc_driver_manager import AdbcConnection, AdbcStatement
    from adbc_driver_sqlite import connect

    database = stack.enter_context(connect(f"{file.as_uri()}?mode={'rwc' if writable else 'ro'}"))
    connection = stack.enter_context(AdbcConnection(database))
    if not writable:  # A writer begins its own transaction.
        connection.set_autocommit(False)  # All queries see the same rows.
    statement = stack.enter_context(AdbcStatement(connection))
    statement.set_options(**{"adbc.sqlite.query.batch_rows": batch_rows})

    def run(query: str, bound: pa.RecordBatchReader | None) -> pa.RecordBatchReader:
        statement.set_sql_query(query)
        if bound is None:
            return pa.RecordBatchReader.from_stream(statement.execute_query()[0])
        statement.bind_stream(bound)
        statement.execute_update()
        return _NO_ROWS.to_reader()

    return run


def _duckdb(stack: ExitStack, file: Path, folder: Path, writable: bool) -> Run:
    import duckdb

    config: dict[str, Any] = {
        "autoinstall_known_extensions": False,
        "autoload_known_extensions": False,
        "python_enable_replacements": False,
        "temp_directory": str(folder / "spilled"),
    }
    try:
        connection = duckdb.connect(file, read_only=not writable, config=config)
    except duckdb.IOException as error:
        if writable or f"(PID {os.getppid()})" not in str(error):
            raise
        # Our own caller has it open for writing, which in DuckDB keeps every other process out.
        connection = duckdb.connect(_copied(file, folder / "copy"), read_only=True, config=config)
    connection.execute("SET TimeZone = 'UTC'; SET enable_progress_bar = false")
    if not writable:  # A reader runs users' SQL. A writer runs only ours, and must reach its log under any name.
        connection.execute("SET enable_external_access = false")
    stack.enter_context(connection)

    def run(query: str, bound: pa.RecordBatchReader | None) -> pa.RecordBatchReader:
        if bound is not None:
            connection.register("_rf_bound", bound)
        rows: Any = connection.sql(query)  # None for a statement that gives no rows
        return pa.RecordBatchReader.from_stream(_NO_ROWS if rows is None else rows)

    return run


def _copied(file: Path, folder: Path) -> Path:
    """With its log, which holds the latest commits."""

    def versions() -> dict[Path, tuple[int, int]]:
        parts = filter(Path.exists, (file, Path(f"{file}.wal")))
        return {part: (part.stat().st_size, part.stat().st_mtime_ns) for part in parts}

    before = versions()
    folder.mkdir()
    for part in before:
        shutil.copyfile(part, folder / part.name)
    if versions() != before:
        raise OSError("another thread of this program is writing to it")
    return folder / file.name


def _serve(stack: ExitStack, file: Path, folder: Path, batch_rows: str, mode: str, blank_as: str) -> None:
    out, writable, header = sys.stdout.buffer, mode == "write", b""
    if file.exists() or not writable:
        with file.open("rb") as opened:
            header = opened.read(16)
    kind = "sqlite" if header == b"SQLite format 3\0" else "duckdb" if header[8:12] == b"DUCK" else "other"
    kind = kind if header else blank_as
    if kind == "duckdb" and not header:
        file.unlink(missing_ok=True)  # DuckDB refuses an empty file.
    out.write(f"{kind}\n".encode())
    out.flush()
    run = None
    for line in sys.stdin:
        if run is None:
            run = (
                _sqlite(stack, file, batch_rows, writable)
                if kind == "sqlite"
                else _duckdb(stack, file, folder, writable)
            )
        query, bound = json.loads(line)
        batches = run(query, bound and pa.ipc.open_stream(pa.OSFile(bound)))
        writer = pa.ipc.new_stream(out, batches.schema)
        for batch in batches:
            writer.write_batch(batch)
        writer.close()
        out.write(b"\n")
        out.flush()


if __name__ == "__main__":
    try:
        with ExitStack() as connections:  # Closing one undoes what it has not committed.
            _serve(connections, Path(sys.argv[1]), Path(sys.argv[2]), *sys.argv[3:])
    except Exception as failure:
        sys.exit(getattr(failure, "strerror", None) or str(failure))
