"""Whether new data and its predictions have moved away from training's. It needs no answers."""

from relflow_tools.monitor.run import Monitoring, monitor
from relflow_tools.monitor.shifts import Shift

__all__ = ["Monitoring", "Shift", "monitor"]
