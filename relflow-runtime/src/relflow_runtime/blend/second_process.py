"""Does one piece of work in a forked copy of this process, and hands back its result.

A thread would not do, since imports and other Python in it would hold up this one's. And a new process would first have
to import torch, and be sent the rows.
"""

import gc
import os
import pickle
import signal
import sys
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from logging.handlers import BufferingHandler
from multiprocessing.connection import wait
from pathlib import Path
from typing import BinaryIO, Generic, NoReturn, TypeVar, cast

from relflow import signals
from relflow.errors import logger

Result = TypeVar("Result")
#: Says whether the work is wanted no more.
Stop = Callable[[], bool]

#: Windows cannot fork, and macOS's own libraries may crash after it.
AVAILABLE = sys.platform == "linux"
#: A child that stands still for so long waits for a lock which some other thread held at the fork, and is given up.
_PATIENCE_SECONDS = 5.0


class SecondProcess(Generic[Result]):
    """Call `start`, and whatever happens then, `end`."""

    def __init__(self) -> None:
        self._pid: int | None = None
        reading, writing = os.pipe()
        self._received, self._sent = os.fdopen(reading, "rb"), os.fdopen(writing, "wb")

    def start(self, work: Callable[[Stop], Result]) -> None:
        """Without memory for a fork, there will be no result."""
        parent = os.getpid()
        with self._sent, signals.postponed(), warnings.catch_warnings(), suppress(OSError):
            # Python warns of any fork beside threads, such as Arrow's and torch's idle ones.
            warnings.filterwarnings("ignore", ".*multi-threaded.*fork", DeprecationWarning)
            self._pid = os.fork()
            if not self._pid:
                _serve(lambda: work(lambda: os.getppid() != parent), self._sent)

    def result(self) -> Result | None:
        """Waits for it, and repeats the work's notes and warnings. None if the work failed."""
        earlier = None
        while not wait([self._received.fileno()], _PATIENCE_SECONDS):
            used = Path(f"/proc/{self._pid}/stat").read_text().rpartition(")")[2].split()[11:13]  # processor time
            if used == earlier:
                return None
            earlier = used
        try:
            result, notes, warned = pickle.load(self._received)
        except (EOFError, pickle.UnpicklingError):
            return None
        for level, note in notes:
            logger.log(level, note)
        for warning in warned:
            warnings.warn_explicit(*warning)
        return cast(Result, result)

    def end(self) -> None:
        self._received.close()
        self._sent.close()
        if self._pid is not None:
            # A program that ignores SIGCHLD has no child left to wait for.
            with suppress(ProcessLookupError, ChildProcessError):
                os.kill(self._pid, signal.SIGKILL)
                os.waitpid(self._pid, 0)


def _serve(work: Callable[[], object], sent: BinaryIO) -> NoReturn:
    """All that the child does."""
    try:
        gc.freeze()  # Collecting the parent's garbage could remove its temporary files.
        signals.handle(signal.SIGINT, signal.SIG_IGN)  # The parent decides what Ctrl-C ends.
        signals.handle(signal.SIGTERM, signal.SIG_DFL)
        _let_go_of_connections(sent.fileno())
        logger.handlers, logger.propagate = [notes := BufferingHandler(sys.maxsize)], False
        with warnings.catch_warnings(record=True) as caught:
            # OpenMP would wait for ever for the team of the thread that forked. A new thread gets a new team.
            result = ThreadPoolExecutor(1).submit(work).result()
        warned = [(str(each.message), each.category, each.filename, each.lineno) for each in caught]
        pickle.dump((result, [(each.levelno, each.getMessage()) for each in notes.buffer], warned), sent)
        sent.flush()
    finally:
        os._exit(0)


def _let_go_of_connections(kept: int) -> None:
    """Or the parent's pipes and sockets would stay open after it has closed them."""
    nothing = os.open(os.devnull, os.O_RDWR)
    for path in list(Path("/proc/self/fd").iterdir()):
        if int(path.name) not in (1, 2, kept) and (path.is_fifo() or path.is_socket()):
            os.dup2(nothing, int(path.name))
