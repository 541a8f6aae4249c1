"""Where packed items and positions belong, as the network needs to know it."""

from dataclasses import dataclass, fields, replace
from typing import Self

import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class _Tensors:
    def to(self, device: torch.device) -> Self:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return replace(self, **{name: value.to(device) for name, value in values.items() if isinstance(value, Tensor)})


@dataclass(frozen=True, eq=False)
class Items(_Tensors):
    """One branch's items in one batch. Skipped items have a token, but are neither counted nor pooled."""

    owner: Tensor  # (items,) each item's parent, ascending
    counts: Tensor  # (parents,) unskipped items
    before: Tensor  # (items,) unskipped items before this one in its parent
    after: Tensor  # (items,) and after it
    unskipped: Tensor | None  # indices into items; None stands for all


@dataclass(frozen=True, eq=False)
class Positions(_Tensors):
    """Which of its parent's items a leaf embeds and decodes."""

    shape: tuple[int, ...]  # the geometry that the leaf's datatype works in
    present: Tensor | None  # indices into items; None stands for all
    selected: Tensor  # indices into items, of those to decode
    slots: Tensor | None  # (items,) flat positions in `shape`; None if the leaf is packed
