"""Training by several processes at once, without locks, on one table in shared memory.

The workers are plain subprocesses, since the pools of libraries fall short:

- `multiprocessing` and `concurrent.futures` either run the user's script again in each worker, or fork held locks.
- loky does neither, but when the parent is killed its workers live on until their tasks and an idle timeout end.

The table is a mapped file without a name, so it ends with the last process that holds it, however that one ends.
`SharedMemory` has a name that can outlive them, and claims no pages, so a small /dev/shm kills a worker with SIGBUS.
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
from typing import IO, Self

import numpy as np

import relflow as rf
from relflow_embed.engine.backend import Backend, Block
from relflow_embed.engine.sgns import LINE, SHARED, PairBatch, Table, Tally, aligned, step

_SHARED_MEMORY = Path("/dev/shm")


class Processes(Backend):
    label = "processes"

    def __enter__(self) -> Self:
        """A worker takes a second to load its kernel, which it does while this process reads the input."""
        self.folder = _SHARED_MEMORY if _SHARED_MEMORY.is_dir() else Path(tempfile.gettempdir())
        self.workers: list[_Worker] = []
        with ExitStack() as stack:
            with self._checking_room(0):
                self.memory = stack.enter_context(tempfile.TemporaryFile(dir=self.folder, buffering=0))
            for number in range(self.spec.runtime.workers):
                self.workers.append(_Worker(number, self.memory))
                stack.callback(self.workers[-1].stop)
            self.kept = stack.pop_all()
        return self

    def train_one_group(self, table: Table, blocks: Iterable[Block], report: Callable[[Tally], None]) -> Table:
        self._share(table)
        feed = _Feed(iter(blocks), self.spec.runtime.pending_per_worker, self.spec.runtime.worker_metrics_q_max)
        try:
            for worker in self.workers:
                worker.start(feed, table.shape[1])
            working = len(self.workers)
            while working:
                match feed.tallies.get():
                    case None:
                        working -= 1
                    case Tally() as tally:
                        report(tally)
                    case error:
                        raise error
        finally:
            feed.stopped.set()
        with mmap.mmap(self.memory.fileno(), 0) as trained:
            table[:] = np.frombuffer(trained, np.float32).reshape(table.shape)
        return table

    def _share(self, table: Table) -> None:
        """Writing the table claims every page now, so that no worker can meet a bus error later.

        Later stretches write over it. The file never shrinks, since a slow worker may be about to map it.
        """
        with self._checking_room(table.nbytes - self.memory.seek(0, os.SEEK_END)):
            self.memory.seek(0)
            rest = table.data.cast("B")
            while rest:
                rest = rest[self.memory.write(rest) :]

    @contextmanager
    def _checking_room(self, size: int) -> Iterator[None]:
        free = shutil.disk_usage(self.folder).free
        needs = f"{size / 1e6:,.1f} MB of shared memory" if size else "shared memory"
        refusal = (
            f"The table needs {needs}, and {self.folder} has {free / 1e6:,.1f} MB free. "
            "Enlarge it (with Docker, --shm-size), or set params.runtime.parallelism.backend to inprocess."
        )
        if free < size:
            raise rf.TrainingError(refusal)
        try:
            yield
        except OSError as error:
            raise rf.TrainingError(f"{error.strerror}. {refusal}") from error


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
    """A process, and for each stretch a thread here that supplies it."""

    def __init__(self, number: int, memory: IO[bytes]) -> None:
        self.number = number
        self.thread: threading.Thread | None = None
        self.pipe, theirs = Pipe()
        program = f"from {__name__} import serve; serve({theirs.fileno()}, {memory.fileno()})"
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-c", program],
                stdin=subprocess.DEVNULL,
                pass_fds=(theirs.fileno(), memory.fileno()),
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OPENBLAS_NUM_THREADS": "1"},
                start_new_session=True,  # Ctrl-C reaches only the parent, which stops its workers
            )

    def start(self, feed: _Feed, width: int) -> None:
        (thread := threading.Thread(target=self._supply, args=(feed, width), daemon=True)).start()
        self.thread = thread

    def _supply(self, feed: _Feed, width: int) -> None:
        pending = 0
        try:
            with self._alive():
                self.pipe.send(width)
            while True:
                while pending < feed.pending and (block := feed.take()) is not None:
                    with self._alive():
                        self.pipe.send(block)
                    pending += 1
                if not pending:
                    break
                with self._alive():
                    outcome = self.pipe.recv()
                feed.put(outcome)
                pending -= 1
        except BaseException as error:
            feed.put(error)
        feed.put(None)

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
        self.process.kill()
        self.process.wait()
        if self.thread:
            self.thread.join()
        self.pipe.close()


def serve(pipe: int, memory: int) -> None:
    """The life of a worker process. Each stretch brings the width of the table, and then blocks."""
    parent = Connection(pipe)
    orders: queue.SimpleQueue[int | Block] = queue.SimpleQueue()

    def listen() -> None:
        """End the process when the parent's end of the pipe closes, even in the middle of a block."""
        try:
            while True:
                orders.put(parent.recv())
        except (EOFError, OSError):
            pass
        except Exception:
            traceback.print_exc()
        os._exit(1)

    threading.Thread(target=listen, daemon=True).start()
    # Training on no pairs loads the kernel.
    table, none = aligned(1, LINE), np.empty((0, SHARED), np.int32)
    step(table, PairBatch(none[:, :2], none, 1.0, (0.0, 0.0)))
    while True:
        if isinstance(order := orders.get(), int):
            # A mapping starts on a page, so the rows start on cache lines.
            table = np.frombuffer(mmap.mmap(memory, 0), np.float32).reshape(-1, order)
            continue
        outcome: Tally | Exception
        try:
            outcome = step(table, order.batch())
        except Exception:
            outcome = rf.TrainingError(f"A training worker failed:\n{traceback.format_exc()}")
        with suppress(OSError):
            parent.send(outcome)
