"""Counts the served records whose fields are grossly unlike those of training."""

import contextlib
import logging
from collections.abc import Callable

import pyarrow as pa

import relflow as rf

logger = logging.getLogger("relflow.serve")

#: One record shows nothing, so they are judged this many at a time, or whenever the metrics are read.
_WINDOW, _FEWEST = 256, 20


class Drift:
    """`count` is told each field that is unlike training's in a window, and how many records the window had."""

    def __init__(
        self,
        training: dict[str, rf.Summary],
        summarize: Callable[[pa.Table], dict[str, rf.Summary]],
        count: Callable[[str, int], None],
    ) -> None:
        self._training, self._summarize, self._count = training, summarize, count
        self._window: list[pa.Table] = []
        self._told: set[str] = set()

    def add(self, table: pa.Table) -> None:
        if self._training and len(table):
            self._window.append(table)
            self.judge(_WINDOW)

    def judge(self, fewest: int = _FEWEST) -> None:
        if (records := sum(map(len, self._window))) < fewest:
            return
        window, self._window = self._window, []
        # Requests that each suit the model may still not make one table.
        with contextlib.suppress(pa.ArrowException, rf.RelflowError):
            for address, summary in self._summarize(pa.concat_tables(window, promote_options="permissive")).items():
                if address in self._training and (how := summary.unlike(self._training[address])):
                    self._count(address, records)
                    if address not in self._told:
                        self._told.add(address)
                        logger.warning(f"{address}: in {records:,} recent records, {how}")
