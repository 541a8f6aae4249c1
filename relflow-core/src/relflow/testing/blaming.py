"""Which component an exception came from."""

import inspect
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import Any

from torchmetrics import Metric

from relflow.plugins.extension import Extension

#: Their methods run on a datatype's objects too, but no author wrote them.
_LIBRARIES = ("pydantic", "torch", "torchmetrics")


def _frames(error: BaseException | None) -> Iterator[FrameType]:
    while error is not None:
        yield from (frame for frame, _ in traceback.walk_tb(error.__traceback__))
        error = error.__cause__


def _name(frame: FrameType, name: str, component: Any) -> str | None:
    code = frame.f_code
    if not inspect.isclass(component):
        return name if code is getattr(inspect.unwrap(component), "__code__", None) else None
    owner = frame.f_locals.get("cls", type(frame.f_locals.get("self")))
    runs = inspect.isclass(owner) and issubclass(owner, component) and hasattr(owner, code.co_name)
    return f"{name}.{code.co_name}" if runs else None


def component_of(error: Exception, extension: Extension) -> str | None:
    """The innermost component that the author wrote, such as "Embedder.vectors", or else the first that core called."""
    own, inherited = None, None
    for frame in _frames(error):
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        for name, component in {**extension.components, "Metric": Metric}.items():
            if package not in _LIBRARIES and (found := _name(frame, name, component)):
                own, inherited = (own, inherited or found) if package == "relflow" else (found, inherited)
    return own or inherited
