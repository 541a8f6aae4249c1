"""Queries a SQLite or DuckDB file from a child process.

When a process closes any descriptor of a file, it loses all of its locks on that file. Our caller may have the database
open, and could then lose commits. So this process never opens the file, not even to see what kind it is.
"""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import pyarrow as pa

#: DuckDB's row group, so that a batch from SQLite is appended as one.
BATCH_ROWS = 122_880


class FileReader:
    """`kind` is "sqlite", "duckdb" or "other". Every failure is an OSError, after which no query is answered."""

    def __init__(self, requests: IO[bytes], replies: IO[bytes], reasons: Path) -> None:
        self._requests, self._replies, self._reasons = requests, replies, reasons
        self.kind = self._line().decode().strip()

    def stream(self, query: str, bound: Path | None = None) -> tuple[pa.Schema, Iterator[pa.RecordBatch]]:
        """Take all of the batches before the next query.

        `bound` is a file with an Arrow stream: in SQLite the query's parameters, and in DuckDB the view `_rf_bound`.
        """
        self._requests.write(json.dumps([query, bound and str(bound)]).encode() + b"\n")
        self._requests.flush()
        with self._with_reason():
            reader = pa.ipc.open_stream(self._replies)

        def batches() -> Iterator[pa.RecordBatch]:
            with self._with_reason():
                yield from reader
            self._line()  # Arrow takes a stream that breaks off between two batches for a whole one.

        return reader.schema, batches()

    def table(self, query: str, bound: Path | None = None) -> pa.Table:
        schema, batches = self.stream(query, bound)
        return pa.Table.from_batches(list(batches), schema)

    def rows(self, query: str, bound: Path | None = None) -> list[tuple[Any, ...]]:
        return list(zip(*(column.to_pylist() for column in self.table(query, bound).columns), strict=True))

    def _line(self) -> bytes:
        if not (line := self._replies.readline()):
            raise self._failure()
        return line

    @contextmanager
    def _with_reason(self) -> Iterator[None]:
        try:
            yield
        except (pa.ArrowException, OSError) as error:
            raise self._failure() from error

    def _failure(self) -> OSError:
        return OSError(self._reasons.read_text("utf-8", "replace").strip() or "the process that read it has ended")


@contextmanager
def reading(file: Path, *, writable: bool = False, blank_as: str | None = None) -> Iterator[FileReader]:
    """If it is `writable`, what the block has not committed is undone. An empty or absent file becomes `blank_as`."""
    settings = [str(BATCH_ROWS), "write" if writable else "read", blank_as or "other"]
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="relflow-")))
        script, reasons = Path(__file__).with_name("file_worker.py"), folder / "reasons"
        process = subprocess.Popen(
            [sys.executable, "-P", "-W", "ignore", script, file.resolve(), folder, *settings],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=stack.enter_context(reasons.open("wb")),
            env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path)), "PYTHONIOENCODING": "utf-8"},
        )
        try:
            assert process.stdin
            assert process.stdout
            yield FileReader(process.stdin, process.stdout, reasons)
        finally:
            # A reader may be in a long query. A writer sees its input end, and leaves the file in order.
            if not writable:
                process.kill()
            with suppress(OSError):
                process.communicate()
