"""Where packed positions belong, as the network needs to know it."""

from dataclasses import dataclass, fields, replace
from typing import Any, Self

import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Movable:
    """A value whose tensors, at any depth, can follow a model to its device."""

    def to(self, device: torch.device) -> Self:
        return replace(self, **{field.name: _moved(getattr(self, field.name), device) for field in fields(self)})


def _moved(value: Any, device: torch.device) -> Any:
    if isinstance(value, dict):
        return {key: _moved(each, device) for key, each in value.items()}
    if isinstance(value, tuple):
        return tuple(_moved(each, device) for each in value)
    return value.to(device) if hasattr(value, "to") else value


@dataclass(frozen=True, eq=False)
class Positions(Movable):
    """Which of its parent's items a leaf embeds and decodes."""

    shape: tuple[int, ...]  # the geometry that the leaf's datatype works in
    present: Tensor | None  # indices into items; None stands for all
    selected: Tensor  # indices into items, of those to decode
    slots: Tensor | None  # (items,) flat positions in `shape`; None if the leaf is packed
