"""What /metrics shows, for one process or added up over several: requests, batches and drift."""

import contextlib
import copy
import logging
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import prometheus_client as prometheus
import pyarrow as pa

import relflow as rf
from relflow_tools.serve.records import Rows

Families = list[prometheus.Metric]

#: Of these times the earliest stands for all workers. Every other figure is a sum.
_START_TIMES = ("_created", "process_start_time_seconds")

logger = logging.getLogger("relflow.serve")

#: One record shows nothing, so they are judged this many at a time, or whenever the metrics are read.
_WINDOW_RECORDS, _FEWEST_RECORDS = 256, 20
#: A window also ends at this size, since it holds its requests decoded. If they are too few to judge, they are dropped.
_WINDOW_BYTES = 2**21


class Metrics:
    """One process's."""

    def __init__(self, queued: Callable[[], int], uploading: Callable[[], int]) -> None:
        self._registry = registry = prometheus.CollectorRegistry()
        self.requests = prometheus.Counter(
            "relflow_requests", "Requests to /predict and /score.", ["status"], registry=registry
        )
        self.seconds = prometheus.Histogram("relflow_request_seconds", "Time to answer.", registry=registry)
        buckets = [2**power for power in range(11)]
        self.rows = prometheus.Histogram(
            "relflow_batch_rows", "Records in a batch.", buckets=buckets, registry=registry
        )
        self.unlike = prometheus.Counter(
            "relflow_unlike_training",
            "Records among which a field was unlike training's.",
            ["field"],
            registry=registry,
        )
        self.refused = prometheus.Counter(
            "relflow_refused_connections", "Connections past --max-connections.", registry=registry
        )
        prometheus.Gauge("relflow_queue", "Requests in hand.", registry=registry).set_function(queued)
        prometheus.Gauge("relflow_upload_bytes", "Bytes of unfinished uploads.", registry=registry).set_function(
            uploading
        )
        prometheus.Gauge("relflow_workers", "Processes that answer requests.", registry=registry).set(1)
        prometheus.ProcessCollector(registry=registry)

    def families(self) -> Families:
        return list(self._registry.collect())


def added(workers: Iterable[Families]) -> Families:
    totals: dict[str, prometheus.Metric] = {}
    for family in (family for families in workers for family in families):
        if family.name not in totals:
            totals[family.name] = copy.copy(family)
            continue
        samples = {(each.name, *sorted(each.labels.items())): each for each in totals[family.name].samples}
        for each in family.samples:
            key = (each.name, *sorted(each.labels.items()))
            combine = min if each.name.endswith(_START_TIMES) else sum
            samples[key] = each._replace(value=combine([each.value, samples[key].value])) if key in samples else each
        totals[family.name].samples = list(samples.values())
    return list(totals.values())


def exposition(families: Families) -> bytes:
    return prometheus.generate_latest(_Collected(families))  # type: ignore[arg-type, unused-ignore]


@dataclass(frozen=True)
class _Collected:
    families: Families

    def collect(self) -> Families:
        return self.families


class Drift:
    """Counts the served records whose fields are grossly unlike those of training.

    `count` is told each such field in a window of records, and how many records the window had.
    """

    def __init__(
        self,
        training: dict[str, rf.Summary],
        summarize: Callable[[list[Rows]], dict[str, rf.Summary]],
        count: Callable[[str, int], None],
    ) -> None:
        self._training, self._summarize, self._count = training, summarize, count
        self._window: list[Rows] = []
        self._records, self._size, self._lock = 0, 0, threading.Lock()
        self._logged: set[str] = set()

    def add(self, rows: Rows, size: int) -> None:
        if self._training and len(rows):
            with self._lock:
                self._window.append(rows)
                self._records, self._size = self._records + len(rows), self._size + size
            self.judge(1 if self._size >= _WINDOW_BYTES else _WINDOW_RECORDS)

    def due(self, fewest: int = _FEWEST_RECORDS) -> bool:
        return self._records >= fewest

    def judge(self, fewest: int = _FEWEST_RECORDS) -> None:
        with self._lock:
            if not self.due(fewest):
                return
            window, records, self._window, self._records, self._size = self._window, self._records, [], 0, 0
        if records < _FEWEST_RECORDS:
            return
        # Requests that each suit the model may still not make one table.
        with contextlib.suppress(pa.ArrowException, rf.RelflowError):
            for address, summary in self._summarize(window).items():
                if address in self._training and (how := summary.unlike(self._training[address])):
                    self._count(address, records)
                    if address not in self._logged:
                        self._logged.add(address)
                        logger.warning(f"{address}: in {records:,} recent records, {how}")
