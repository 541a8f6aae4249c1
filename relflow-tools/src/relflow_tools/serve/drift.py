"""Counts the served records whose fields are grossly unlike those of training."""

import contextlib
import logging
import threading
from collections.abc import Callable

import pyarrow as pa

import relflow as rf
from relflow_tools.serve.records import Rows

logger = logging.getLogger("relflow.serve")

#: One record shows nothing, so they are judged this many at a time, or whenever the metrics are read.
_WINDOW, _FEWEST = 256, 20
#: A window also ends at this size, since it holds its requests decoded. If they are too few to judge, they are dropped.
_WINDOW_BYTES = 2**21


class Drift:
    """`count` is told each field that is unlike training's in a window, and how many records the window had."""

    def __init__(
        self,
        training: dict[str, rf.Summary],
        summarize: Callable[[list[Rows]], dict[str, rf.Summary]],
        count: Callable[[str, int], None],
    ) -> None:
        self._training, self._summarize, self._count = training, summarize, count
        self._window: list[Rows] = []
        self._records, self._size, self._lock = 0, 0, threading.Lock()
        self._told: set[str] = set()

    def add(self, rows: Rows, size: int) -> None:
        if self._training and len(rows):
            with self._lock:
                self._window.append(rows)
                self._records, self._size = self._records + len(rows), self._size + size
            self.judge(1 if self._size >= _WINDOW_BYTES else _WINDOW)

    def due(self, fewest: int = _FEWEST) -> bool:
        return self._records >= fewest

    def judge(self, fewest: int = _FEWEST) -> None:
        with self._lock:
            if not self.due(fewest):
                return
            window, records, self._window, self._records, self._size = self._window, self._records, [], 0, 0
        if records < _FEWEST:
            return
        # Requests that each suit the model may still not make one table.
        with contextlib.suppress(pa.ArrowException, rf.RelflowError):
            for address, summary in self._summarize(window).items():
                if address in self._training and (how := summary.unlike(self._training[address])):
                    self._count(address, records)
                    if address not in self._told:
                        self._told.add(address)
                        logger.warning(f"{address}: in {records:,} recent records, {how}")
