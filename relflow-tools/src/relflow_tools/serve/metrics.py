"""What /metrics shows, for one process or added up over several."""

import copy
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import prometheus_client as prometheus

Families = list[prometheus.Metric]

#: Of these times the earliest stands for all workers. Every other figure is a sum.
_STARTS = ("_created", "process_start_time_seconds")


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
            combine = min if each.name.endswith(_STARTS) else sum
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
