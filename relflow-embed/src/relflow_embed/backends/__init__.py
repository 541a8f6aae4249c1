"""Where training runs. A backend's module is imported only when a manifest asks for it."""

from importlib import import_module

from relflow_embed.engine.backend import Backend
from relflow_embed.manifest.spec import EmbedTrainModeSpec


def backend_for(spec: EmbedTrainModeSpec) -> Backend:
    """The backend that `runtime.parallelism` names. This checks its extras, and starts nothing."""
    module, name = {
        "inprocess": ("inprocess", "InProcess"),
        "processes": ("processes", "Processes"),
        "ray": ("ray_actor", "RayActor") if spec.runtime.workers == 1 else ("ray_ps", "RayParameterServer"),
    }[spec.runtime.backend]
    backend: Backend = getattr(import_module(f"{__name__}.{module}"), name)(spec)
    return backend
