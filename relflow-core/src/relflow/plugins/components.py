"""What each component of an extension must look like, checked when it is registered."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Call:
    """How the runtime calls a function: these by position, those by name."""

    positional: tuple[str, ...] = ()
    named: tuple[str, ...] = ()
    annotated: bool = False

    def fault(self, function: Callable[..., Any]) -> str | None:
        signature = inspect.signature(function)
        expected = ", ".join((*self.positional, *self.named))
        try:
            signature.bind(*self.positional, **dict.fromkeys(self.named))
        except TypeError as error:
            return f"cannot be called as the runtime does ({error}). Give it the parameters ({expected})."
        bare = [p.name for p in signature.parameters.values() if p.name in self.named and p.annotation is p.empty]
        if self.annotated and bare:
            return f"has no type annotation on {', '.join(bare)}. Annotate the parameters ({expected})."
        return None


_CONSTRUCTOR = Call(("self",), ("schema", "address"), annotated=True)
_NEW = Call(named=("input", "target", "present", "trainable", "inferred", "address", "schema", "strata", "context"))

#: For each class: its base, and the methods that it needs.
CLASSES: dict[str, tuple[str, dict[str, Call]]] = {
    "Request": ("RequestBase", {}),
    "TensorField": ("TensorFieldBase", {"new": _NEW}),
    "Embedder": (
        "EmbedderBase",
        {"__init__": _CONSTRUCTOR, "forward": Call(("self", "inputs")), "bind": Call(("self", "field", "strata"))},
    ),
    "Group": ("LinearGroup or TableGroup", {}),
    "Decoder": ("DecoderBase", {"__init__": _CONSTRUCTOR, "decode": Call(("self", "pooled"))}),
    "Export": ("ExportBase", {"embed": Call(("self", "source")), "write": Call(("self", "decoded"))}),
}
FUNCTIONS: dict[str, Call] = {
    "loss": Call(named=("module", "prediction", "batch", "strata"), annotated=True),
    "output": Call(("module", "address")),
    "write": Call(("module", "prediction", "datatype")),
    "observe": Call(("field",), ("address", "schema", "state", "learn")),
    "learn": Call(("module", "observation"), ("address", "strata")),
    "suggest": Call(("values",), ("name", "target")),
    "compare": Call(("truth", "output")),
}
NAMES = (*CLASSES, *FUNCTIONS)


def fault(name: str, component: Any) -> str | None:
    """What is wrong with `component` in the role `name`, with the fix, or None."""
    if name in FUNCTIONS:
        problem = FUNCTIONS[name].fault(component)
        return problem and f"{name} {problem}"
    base, methods = CLASSES[name]
    # The bases live in lower layers that import torch, so they are recognised by name.
    ancestors = component.__mro__ if inspect.isclass(component) else ()
    if not any(
        parent.__name__ in base.split(" or ") and parent.__module__.startswith("relflow.") for parent in ancestors
    ):
        return f"{name} must be a subclass of relflow.{base}."
    if inspect.isabstract(component):
        return f"{name} is incomplete. Define {', '.join(sorted(component.__abstractmethods__))}."
    for method, call in methods.items():
        if problem := call.fault(getattr(component, method)):
            return f"{name}.{method} {problem}"
    return None
