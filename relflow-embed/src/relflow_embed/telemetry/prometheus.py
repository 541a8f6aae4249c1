"""The catalogue as gauges, served for as long as a run lasts."""

from collections.abc import Mapping

import relflow as rf
from relflow_embed.errors import optional
from relflow_embed.telemetry.catalogue import CATALOGUE

PREFIX = "relflow_embed_"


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

    def set(self, metrics: Mapping[str, float]) -> None:
        for name, value in metrics.items():
            self._gauges[name].labels(*self._labels).set(value)

    def close(self) -> None:
        self._server.shutdown()
        self._server.server_close()
        self._thread.join()
