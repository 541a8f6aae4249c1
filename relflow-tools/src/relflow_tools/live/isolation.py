"""Runs a model's spec in a process of its own.

DuckDB's memory limit does not cover a single value, such as `repeat('x', 2000000000)`, and a function that is running
cannot be interrupted. Only a process can be held to both limits.
"""

import contextlib
import json
import os
import pickle
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Callable
from typing import IO, Any

import pyarrow as pa

import relflow as rf
from relflow_tools.live import limits

#: What a reply begins with: records in Arrow's IPC format, or an error as JSON. Nothing from there is unpickled.
RECORDS, REFUSAL = b"R", b"E"
#: The whole reply of a process that ran out of memory, and is not to be used again.
EXHAUSTED = b"M"
ERRORS = {"schema": rf.SchemaError, "data": rf.DataError}
LIMIT_ADVICE = "Give fewer rows, or check the expressions in the model's spec."

#: What Python needs to start. The process sees no other variable, and so no secret.
_INHERITED = ("PATH", "PYTHONHOME", "LD_LIBRARY_PATH", "DYLD_LIBRARY_PATH", "SYSTEMROOT", "TZDIR")
_SETTINGS = {
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    # Otherwise these reserve gigabytes of addresses, which would count as memory.
    "ARROW_DEFAULT_MEMORY_POOL": "system",
    "MALLOC_ARENA_MAX": "1",
    # DuckDB then reuses its pages from one request to the next: 25 ms against 27 for a retail customer. Without the
    # last option it would never split a large free block for a small need, and would grow by 2 MB a request.
    "DUCKDB_JE_MALLOC_CONF": "dirty_decay_ms:-1,muzzy_decay_ms:-1,tcache_max:1048576,lg_extent_max_active_fit:64",
}
_LENGTH_BYTES = 8
#: A process is replaced after so many requests, since it grows by some 15 kB with each.
REQUESTS = 5_000


def send(stream: IO[bytes], message: bytes) -> None:
    stream.write(len(message).to_bytes(_LENGTH_BYTES) + message)
    stream.flush()


def receive(stream: IO[bytes]) -> bytes:
    head = stream.read(_LENGTH_BYTES)
    message = stream.read(size := int.from_bytes(head))
    if len(head) < _LENGTH_BYTES or len(message) < size:
        raise EOFError
    return message


class Isolated:
    """Starts its process at the first request, and again after one that ended it. Threads take turns."""

    def __init__(self, roles: str) -> None:
        self._roles = roles.encode()
        self._forget()
        _INSTANCES.add(self)

    def _forget(self) -> None:
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        self._stop: Callable[[], object] = lambda: None
        self._answered = 0

    def records(self, request: Any) -> pa.Table:
        try:
            message = pickle.dumps(request, pickle.HIGHEST_PROTOCOL)
        except (pickle.PicklingError, TypeError, AttributeError, RecursionError) as error:
            raise rf.DataError(f"tables: a value cannot be read ({error!s:.200}). Give plain values.") from None
        if len(message) > limits.BYTES:
            raise rf.DataError(f"tables: the rows have more than {limits.BYTES:,} bytes. Give one entity's rows.")
        with self._lock:
            reply = self._exchange(message)
            if reply == EXHAUSTED and self._answered > 1:
                # What earlier requests left behind must not count against this one.
                self._stop()
                reply = self._exchange(message)
            if reply == EXHAUSTED:
                self._stop()
                raise rf.DataError(
                    f"Building the record takes more than {limits.MEMORY / 1e9:g}GB of memory. {LIMIT_ADVICE}"
                )
        if reply[:1] == RECORDS:
            return pa.ipc.open_stream(reply[1:]).read_all()
        kind, text = json.loads(reply[1:])
        raise ERRORS[kind](text)

    def _exchange(self, message: bytes) -> bytes:
        start, seconds = time.monotonic(), limits.SECONDS
        try:
            fresh = self._process is None or self._process.poll() is not None or self._answered >= REQUESTS
            self._answered = 1 if fresh else self._answered + 1
            process = self._start() if fresh else self._process
            assert process
            assert process.stdin
            assert process.stdout
            for each in (*[self._roles] * fresh, str(seconds).encode(), message):
                send(process.stdin, each)
            return receive(process.stdout)
        except BaseException as error:
            # After Ctrl-C too, or the next request would get this one's reply.
            self._stop()
            if not isinstance(error, EOFError | BrokenPipeError):
                raise
        if time.monotonic() - start >= seconds:
            raise rf.DataError(f"Building the record took more than {seconds:g} seconds. {LIMIT_ADVICE}")
        raise rf.DataError(f"The process that builds the record stopped, perhaps for lack of memory. {LIMIT_ADVICE}")

    def _start(self) -> "subprocess.Popen[bytes]":
        self._stop()
        environment = {name: os.environ[name] for name in _INHERITED if name in os.environ} | _SETTINGS
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", f"{__package__}.worker"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=environment | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
            # A terminal's Ctrl-C is for the caller to handle. The process ends when its input does.
            start_new_session=True,
        )
        self._stop = weakref.finalize(self, _end, self._process, os.getpid())
        return self._process


def _end(process: "subprocess.Popen[bytes]", owner: int) -> None:
    if os.getpid() == owner:
        process.kill()
        with contextlib.suppress(OSError), process:
            pass


def _after_fork() -> None:
    for each in _INSTANCES:
        each._forget()


_INSTANCES = weakref.WeakSet[Isolated]()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
