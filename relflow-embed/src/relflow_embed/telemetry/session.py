"""The one object through which a run reports its metrics."""

from collections.abc import Mapping
from types import TracebackType
from typing import Any, Self

from relflow_embed.manifest.spec import EmbedTrainModeSpec
from relflow_embed.telemetry.catalogue import CATALOGUE
from relflow_embed.telemetry.postgres import Observations, connection_options
from relflow_embed.telemetry.prometheus import Gauges


class Telemetry:
    """A context around a run. Entering refuses a wrong setup; after that, no outside failure reaches the run.

    After the exit, `report` has the live observations `written` and `dropped`, `terminal_written`, and the `error`.
    """

    def __init__(self, spec: EmbedTrainModeSpec) -> None:
        self._spec = spec
        self._gauges: Gauges | None = None
        self._observations: Observations | None = None
        self._latest: dict[str, float] = {}
        self._finished = False
        self.report: dict[str, Any] = {"written": 0, "dropped": 0, "terminal_written": False, "error": None}

    @property
    def prometheus_address(self) -> tuple[str, int] | None:
        """The host and port that serve the gauges, while any do."""
        return self._gauges.address if self._gauges else None

    def __enter__(self) -> Self:
        spec, runtime = self._spec, self._spec.runtime
        # Whatever can be refused comes before whatever would have to be undone.
        if spec.observations is not None:
            connection_options(spec.observations)
        if runtime.prometheus_port is not None:
            self._gauges = Gauges(runtime.prometheus_host, runtime.prometheus_port, runtime.run_id, spec.step)
        if spec.observations is not None:
            self._observations = Observations(spec.observations, runtime.observation_q_max, runtime.run_id, spec.step)
        return self

    def observe(self, metrics: Mapping[str, float]) -> None:
        """Update some metrics, and queue a row with the latest value of each. It never waits."""
        self._update(metrics)
        if self._observations is not None:
            self._observations.offer(self._latest)

    def finish(self, metrics: Mapping[str, float]) -> None:
        """Give the final metrics. The exit writes them, so that a failure in between still gives one terminal row."""
        self._update(metrics)
        self._finished = True

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        gauges, observations = self._gauges, self._observations
        self._gauges = self._observations = None
        finished = self._finished and kind is None
        try:
            if observations is not None:
                self.report = observations.close("finished" if finished else "failed", self._latest)
            if gauges is not None and finished:
                gauges.wait_for_scrape(self._spec.runtime.prometheus_wait_seconds)
        finally:
            if gauges is not None:
                gauges.close()

    def _update(self, metrics: Mapping[str, float]) -> None:
        if unknown := sorted(metrics.keys() - CATALOGUE.keys()):
            raise ValueError(f"The catalogue has no metric {', '.join(unknown)}. Use {', '.join(CATALOGUE)}.")
        values = {name: float(value) for name, value in metrics.items()}
        self._latest.update(values)
        if self._gauges is not None:
            self._gauges.set(values)
