"""Training by several processes at once, without locks, on one table in shared memory.

The shared block is a file without a name, so it ends with the last process that holds it, however that one ends.
"""

import mmap
import os
import queue
import shutil
import subprocess
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import IO

import numpy as np

import relflow as rf
from relflow_embed.backends.base import Block
from relflow_embed.engine.sgns import Table, Tally, step
from relflow_embed.spec import EmbedTrainModeSpec

_SHARED_MEMORY = Path("/dev/shm")


class Processes:
    label = "processes"

    def __init__(self, spec: EmbedTrainModeSpec) -> None:
        self.runtime = spec.runtime

    def train_one_group(self, table: Table, blocks: Iterable[Block], report: Callable[[Tally], None]) -> Table:
        feed = _Feed(iter(blocks), self.runtime.pending_per_worker, self.runtime.worker_metrics_q_max)
        with _shared(table) as memory, ExitStack() as workers:
            for number in range(self.runtime.workers):
                workers.callback(_Worker(number, memory, table.shape[1], feed).stop)
            workers.callback(feed.stopped.set)
            working = self.runtime.workers
            while working:
                match feed.tallies.get():
                    case None:
                        working -= 1
                    case Tally() as tally:
                        report(tally)
                    case error:
                        raise error
            with mmap.mmap(memory.fileno(), 0) as trained:
                table[:] = np.frombuffer(trained, np.float32).reshape(table.shape)
        return table


@contextmanager
def _shared(table: Table) -> Iterator[IO[bytes]]:
    """A copy of the table. Writing it claims every page now, so that no worker can meet a bus error later."""
    folder = _SHARED_MEMORY if _SHARED_MEMORY.is_dir() else Path(tempfile.gettempdir())
    free = shutil.disk_usage(folder).free
    refusal = (
        f"The table needs {table.nbytes / 1e6:,.1f} MB of shared memory, and {folder} has {free / 1e6:,.1f} MB free. "
        "Enlarge it (with Docker, --shm-size), or set params.runtime.parallelism.backend to inprocess."
    )
    if free < table.nbytes:
        raise rf.TrainingError(refusal)
    with ExitStack() as stack:
        try:
            memory = stack.enter_context(tempfile.TemporaryFile(dir=folder, buffering=0))
            rest = table.data.cast("B")
            while rest:
                rest = rest[memory.write(rest) :]
        except OSError as error:
            raise rf.TrainingError(f"{error.strerror}. {refusal}") from error
        yield memory


class _Feed:
    """The blocks that no worker has taken yet, and the tallies that nobody has reported yet."""

    def __init__(self, blocks: Iterator[Block], pending: int, capacity: int) -> None:
        self.blocks, self.pending = blocks, pending
        self.tallies: queue.Queue[Tally | BaseException | None] = queue.Queue(capacity)
        self.stopped = threading.Event()
        self._turn = threading.Lock()

    def take(self) -> Block | None:
        with self._turn:
            return None if self.stopped.is_set() else next(self.blocks, None)

    def put(self, outcome: Tally | BaseException | None) -> None:
        """Wait for room, during which the worker gets no further block."""
        while not self.stopped.is_set():
            with suppress(queue.Full):
                return self.tallies.put(outcome, timeout=0.05)
        return None


class _Worker:
    """A process, and the thread here that supplies it."""

    def __init__(self, number: int, memory: IO[bytes], width: int, feed: _Feed) -> None:
        self.number, self.feed = number, feed
        self.pipe, theirs = Pipe()
        # A fresh interpreter: `multiprocessing` would run the user's script again, and a fork inherits held locks.
        program = f"from {__name__} import serve; serve({theirs.fileno()}, {memory.fileno()}, {width})"
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-c", program],
                stdin=subprocess.DEVNULL,
                pass_fds=(theirs.fileno(), memory.fileno()),
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OPENBLAS_NUM_THREADS": "1"},
                start_new_session=True,  # Ctrl-C reaches only the parent, which stops its workers
            )
        self.thread = threading.Thread(target=self._supply, daemon=True)
        self.thread.start()

    def _supply(self) -> None:
        pending = 0
        try:
            while True:
                while pending < self.feed.pending and (block := self.feed.take()) is not None:
                    with self._alive():
                        self.pipe.send(block)
                    pending += 1
                if not pending:
                    break
                with self._alive():
                    outcome = self.pipe.recv()
                self.feed.put(outcome)
                pending -= 1
        except BaseException as error:
            self.feed.put(error)
        self.feed.put(None)

    @contextmanager
    def _alive(self) -> Iterator[None]:
        try:
            yield
        except (EOFError, OSError):
            code = self.process.wait()
            how = f"was killed by signal {-code}" if code < 0 else f"exited with status {code}"
            raise rf.TrainingError(
                f"Training worker {self.number} (process {self.process.pid}) {how}. "
                "If the machine ran out of memory, lower params.runtime.parallelism.workers."
            ) from None

    def stop(self) -> None:
        self.feed.stopped.set()
        self.process.kill()
        self.process.wait()
        self.thread.join()
        self.pipe.close()


def serve(pipe: int, memory: int, width: int) -> None:
    """The life of a worker process. A mapping starts on a page, so the rows start on cache lines."""
    parent = Connection(pipe)
    table = np.frombuffer(mmap.mmap(memory, 0), np.float32).reshape(-1, width)
    blocks: queue.SimpleQueue[Block] = queue.SimpleQueue()

    def listen() -> None:
        """End the process when the parent's end of the pipe closes, even in the middle of a block."""
        try:
            while True:
                blocks.put(parent.recv())
        except (EOFError, OSError):
            pass
        except Exception:
            traceback.print_exc()
        os._exit(1)

    threading.Thread(target=listen, daemon=True).start()
    while True:
        outcome: Tally | Exception
        try:
            outcome = step(table, blocks.get().batch())
        except Exception:
            outcome = rf.TrainingError(f"A training worker failed:\n{traceback.format_exc()}")
        with suppress(OSError):
            parent.send(outcome)
