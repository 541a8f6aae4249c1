"""Where packed items and positions belong, as the network needs to know it."""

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
class Items(Movable):
    """One branch's items in one batch. Skipped items have a token, but are neither counted nor pooled."""

    owner: Tensor  # (items,) each item's parent, ascending
    counts: Tensor  # (parents,) unskipped items
    starts: Tensor  # (parents,) unskipped items before this parent's
    longest: int  # the largest of the counts
    before: Tensor  # (items,) unskipped items before this one in its parent
    after: Tensor  # (items,) and after it
    unskipped: Tensor | None  # indices into items; None stands for all
    totals: Tensor | None = None  # (parents,) the counts with the items that were cut off; None if they are the same


@dataclass(frozen=True, eq=False)
class Positions(Movable):
    """Which of its parent's items a leaf embeds and decodes."""

    shape: tuple[int, ...]  # the geometry that the leaf's datatype works in
    present: Tensor | None  # indices into items; None stands for all
    selected: Tensor  # indices into items, of those to decode
    slots: Tensor | None  # (items,) flat positions in `shape`; None if the leaf is packed
