"""The script of the process that reads a SQLite or DuckDB file. It imports nothing of relflow, so it starts quickly.

It first writes a line with the file's kind. Each line of its input is then a query as JSON, and it answers with an
Arrow stream and a line end. On a failure it exits, with the reason on stderr.
"""

import json
import os
import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pyarrow as pa

Run = Callable[[str], pa.RecordBatchReader]


def _sqlite(file: Path, batch_rows: str) -> Run:
    from adbc_driver_manager import AdbcConnection, AdbcStatement
    from adbc_driver_sqlite import connect

    connection = AdbcConnection(connect(f"{file.as_uri()}?mode=ro"))
    connection.set_autocommit(False)  # All queries see the same rows.
    statement = AdbcStatement(connection)
    statement.set_options(**{"adbc.sqlite.query.batch_rows": batch_rows})

    def run(query: str) -> pa.RecordBatchReader:
        statement.set_sql_query(query)
        return pa.RecordBatchReader.from_stream(statement.execute_query()[0])

    return run


def _duckdb(file: Path, folder: Path) -> Run:
    import duckdb

    config: dict[str, Any] = {
        "autoinstall_known_extensions": False,
        "autoload_known_extensions": False,
        "python_enable_replacements": False,
        "temp_directory": str(folder / "spilled"),
    }
    try:
        connection = duckdb.connect(file, read_only=True, config=config)
    except duckdb.IOException as error:
        if f"(PID {os.getppid()})" not in str(error):
            raise
        # Our own caller has it open for writing, which in DuckDB keeps every other process out.
        connection = duckdb.connect(_copied(file, folder / "copy"), read_only=True, config=config)
    connection.execute("SET TimeZone = 'UTC'; SET enable_progress_bar = false; SET enable_external_access = false")
    return lambda query: pa.RecordBatchReader.from_stream(connection.sql(query))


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


def _serve(file: Path, folder: Path, batch_rows: str) -> None:
    out = sys.stdout.buffer
    with file.open("rb") as opened:
        header = opened.read(16)
    kind = "sqlite" if header == b"SQLite format 3\0" else "duckdb" if header[8:12] == b"DUCK" else "other"
    out.write(f"{kind}\n".encode())
    out.flush()
    run = None
    for line in sys.stdin:
        run = run or (_sqlite(file, batch_rows) if kind == "sqlite" else _duckdb(file, folder))
        batches = run(json.loads(line))
        writer = pa.ipc.new_stream(out, batches.schema)
        for batch in batches:
            writer.write_batch(batch)
        writer.close()
        out.write(b"\n")
        out.flush()


if __name__ == "__main__":
    try:
        _serve(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3])
    except Exception as failure:
        sys.exit(getattr(failure, "strerror", None) or str(failure))
