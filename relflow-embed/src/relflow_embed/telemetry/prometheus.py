"""The catalogue as gauges, served for as long as a run lasts, and then for one more scrape."""

import logging
import threading
from collections.abc import Iterator, Mapping
from typing import Any

import relflow as rf
from relflow_embed.errors import optional
from relflow_embed.telemetry.catalogue import CATALOGUE

PREFIX = "relflow_embed_"
#: Prometheus scrapes once a minute unless it is told otherwise.
WAIT_SECONDS = 65.0

logger = logging.getLogger("relflow.embed")


class Gauges:
    """A server with a registry of its own, so that the runs of one process share nothing."""

    def __init__(self, host: str, port: int, run_id: str, step: str) -> None:
        client = optional("prometheus_client", "prometheus")
        registry = client.CollectorRegistry()
        self._labels = run_id, step
        self._gauges = {
            name: client.Gauge(PREFIX + name, meaning, ["run_id", "step"], registry=registry)
            for name, meaning in CATALOGUE.items()
        }
        try:
            self._server, self._thread = client.start_http_server(port, addr=host, registry=registry)
        except (OSError, OverflowError) as error:
            raise rf.RelflowError(
                f"params.runtime.prometheus: cannot listen on {host}:{port}: {error}. Choose another port or host."
            ) from error
        self.address: tuple[str, int] = self._server.server_address[:2]
        # How often the gauges have been set, and how often they had been when the latest scrape began.
        self._version, self._scraped = 0, -1
        self._answered = threading.Condition()
        self._exposition = self._server.get_app()
        self._server.set_app(self._answer)

    def set(self, metrics: Mapping[str, float]) -> None:
        for name, value in metrics.items():
            self._gauges[name].labels(*self._labels).set(value)
        self._version += 1

    def wait_for_scrape(self, seconds: float | None) -> None:
        """Wait until the latest values have been sent. Without `seconds`, do so only if something has scraped."""
        if seconds is None:
            seconds = WAIT_SECONDS if self._scraped >= 0 else 0
        if seconds and self._scraped < self._version:
            logger.warning(
                f"The snapshot is written. Waiting up to {seconds:g} seconds for Prometheus to scrape the final "
                "metrics; params.runtime.prometheus.wait_seconds sets how long."
            )
            with self._answered:
                self._answered.wait_for(lambda: self._scraped == self._version, seconds)

    def _answer(self, request: dict[str, Any], respond: Any) -> Iterator[bytes]:
        version = self._version
        yield from self._exposition(request, respond)
        # The server has now sent the answer, so the process may end. A browser's request for an icon gets no gauges.
        if request["REQUEST_METHOD"] == "GET" and request["PATH_INFO"] != "/favicon.ico":
            with self._answered:
                self._scraped = max(self._scraped, version)
                self._answered.notify_all()

    def close(self) -> None:
        self._server.shutdown()
        self._server.server_close()
        self._thread.join()
