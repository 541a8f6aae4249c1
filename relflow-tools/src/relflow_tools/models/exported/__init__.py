"""An exported file in a model's place, for the tools that only predict. Nothing here imports torch."""

from relflow_tools.models.exported.model import Exported, as_model
from relflow_tools.models.exported.outline import Outline

__all__ = ["Exported", "Outline", "as_model"]
