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
    """The work starts at once. Whatever happens afterwards, call `end`."""

    def __init__(self, work: Callable[[Stop], Result]) -> None:
        parent, (reading, writing) = os.getpid(), os.pipe()
        self._outcome = os.fdopen(reading, "rb")
        # Python warns of any fork beside threads, such as Arrow's and torch's idle ones. The child never leaves this
        # block, and so ignores Ctrl-C.
        with os.fdopen(writing, "wb") as sent, signals.postponed(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*multi-threaded.*fork", DeprecationWarning)
            self._pid = os.fork()
            if not self._pid:
                self._serve(lambda: work(lambda: os.getppid() != parent), sent)

    def _serve(self, work: Callable[[], Result], sent: BinaryIO) -> NoReturn:
        try:
            gc.freeze()  # Collecting the parent's garbage could remove its temporary files.
            self._outcome.close()
            logger.handlers, logger.propagate = [notes := BufferingHandler(sys.maxsize)], False
            # OpenMP would wait for ever for the team of the thread that forked. A new thread gets a new team.
            result = ThreadPoolExecutor(1).submit(work).result()
            pickle.dump((result, [(each.levelno, each.getMessage()) for each in notes.buffer]), sent)
            sent.flush()
        finally:
            os._exit(0)

    def result(self) -> Result | None:
        """Waits for it, and logs what the work did. None if that failed: doing it in this process then shows why."""
        worked = None
        while not wait([self._outcome.fileno()], _PATIENCE_SECONDS):
            if worked == (worked := self._ticks()):
                return None
        try:
            result, notes = pickle.load(self._outcome)
        except (EOFError, pickle.UnpicklingError):
            return None
        for level, note in notes:
            logger.log(level, note)
        return cast(Result, result)

    def _ticks(self) -> list[str]:
        """The processor time that it has used, as the system writes it."""
        return Path(f"/proc/{self._pid}/stat").read_text().rpartition(")")[2].split()[11:13]

    def end(self) -> None:
        self._outcome.close()
        # A program that ignores SIGCHLD has no child left to wait for.
        with suppress(ProcessLookupError, ChildProcessError):
            os.kill(self._pid, signal.SIGKILL)
            os.waitpid(self._pid, 0)
