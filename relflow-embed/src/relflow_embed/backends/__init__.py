"""Where training runs. A backend's module is imported only when a manifest asks for it."""

from collections.abc import Callable, Iterable
from importlib import import_module

from relflow_embed.engine.backend import Backend, Block
from relflow_embed.engine.sgns import Table, Tally, step
from relflow_embed.manifest.spec import EmbedTrainModeSpec


class InProcess(Backend):
    """Training in this process, which its seed makes repeatable."""

    label = "inprocess"

    def train_one_group(self, table: Table, blocks: Iterable[Block], report: Callable[[Tally], None]) -> Table:
        for block in blocks:
            report(step(table, block.batch()))
        return table


def backend_for(spec: EmbedTrainModeSpec) -> Backend:
    """The backend that `runtime.parallelism` names. This checks its extras, and starts nothing."""
    if spec.runtime.backend == "inprocess":
        return InProcess(spec)
    if spec.runtime.backend == "processes":
        module, name = "processes", "Processes"
    elif spec.runtime.workers == 1:
        module, name = "ray_actor", "RayActor"
    else:
        module, name = "ray_parameter_server", "RayParameterServer"
    backend: Backend = getattr(import_module(f"{__name__}.{module}"), name)(spec)
    return backend
