"""Whether new data and its predictions have moved away from training's. It needs no answers."""

from relflow_tools.monitoring.comparing import Monitoring, monitor
from relflow_tools.monitoring.shifts import Shift

__all__ = ["Monitoring", "Shift", "monitor"]
