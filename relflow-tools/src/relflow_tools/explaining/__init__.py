"""`explain`: which fields and items moved one row's prediction.

Its names load when they are first used, since they need torch and `paths` must not.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from relflow_tools.explaining.effects import Effect, Explanation, explain

__all__ = ["Effect", "Explanation", "explain"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.effects"), name)
