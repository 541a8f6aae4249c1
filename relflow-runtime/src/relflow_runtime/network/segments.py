"""Sums over runs of rows, and sums of looked-up rows. Each is the other's gradient."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from relflow.arrow.layouts import Indices
from relflow.structs.geometry import Movable


def bags(rows: Tensor, index: Tensor, starts: Tensor) -> Tensor:
    """The sum of `rows[index]` over each run of `index`, without a gradient."""
    # Several times faster than index_add on a CPU, and deterministic on a GPU.
    return torch.embedding_bag(rows.detach().contiguous(), index, starts)[0]


class Segments:
    """Runs of rows, where `owner` ascends and `starts` says where each run begins."""

    def __init__(self, owner: Tensor, starts: Tensor) -> None:
        self.owner, self.starts = owner, starts
        self.index = torch.arange(len(owner), device=owner.device)

    def sum(self, rows: Tensor) -> Tensor:
        """`(parents, width)` sums of `(items, width)` rows."""
        if not rows.requires_grad:
            return bags(rows, self.index, self.starts)
        summed: Tensor = _Sum.apply(rows, self)  # type: ignore[no-untyped-call]
        return summed


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, segments: Segments) -> Tensor:
        ctx.owner = segments.owner
        return bags(rows, segments.index, segments.starts)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient.contiguous().index_select(0, ctx.owner), None


@dataclass(frozen=True, eq=False)
class Lookup(Movable):
    """Gives each item the sum of a few rows. A vector that many items share is then computed once."""

    index: Tensor  # (items * terms,) the rows of one item after another
    starts: Tensor  # (items,)
    readers: tuple[Tensor, Tensor] | None  # the same for the gradient: the items of one row after another, and starts

    @classmethod
    def of(cls, terms: Sequence[tuple[Indices, int]], learning: bool) -> Self:
        """From each term's `(items,)` or `(n, items)` rows, and how many it has. Their rows are joined in order."""
        width = sum(len(rows) if rows.ndim == 2 else 1 for rows, _ in terms)
        index, column, size = np.empty((terms[0][0].shape[-1], width), dtype=np.int64), 0, 0
        for rows, count in terms:
            own = rows if rows.ndim == 2 else rows[None]
            np.add(own, size, out=index.T[column : column + len(own)])
            column, size = column + len(own), size + count
        flat = index.ravel()
        starts = torch.from_numpy(np.arange(0, len(flat), width))
        return cls(torch.from_numpy(flat), starts, _readers(flat, width, size) if learning else None)

    def __call__(self, rows: Tensor) -> Tensor:
        if not rows.requires_grad:
            return bags(rows, self.index, self.starts)
        summed: Tensor = _Lookup.apply(rows, self)  # type: ignore[no-untyped-call]
        return summed


def _readers(flat: Indices, width: int, size: int) -> tuple[Tensor, Tensor]:
    # NumPy sorts short integers by radix, which is ten times as fast.
    order = np.argsort(flat.astype(np.uint16) if size <= 2**16 else flat, kind="stable")
    counts = np.bincount(flat, minlength=size)
    return torch.from_numpy(order // width), torch.from_numpy(np.cumsum(counts) - counts)


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, lookup: Lookup) -> Tensor:
        ctx.lookup, ctx.size = lookup, len(rows)
        return bags(rows, lookup.index, lookup.starts)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        lookup = ctx.lookup
        if lookup.readers is not None:
            return bags(gradient, *lookup.readers), None
        spread = gradient.repeat_interleave(len(lookup.index) // max(len(gradient), 1), dim=0)
        return gradient.new_zeros(ctx.size, gradient.shape[1]).index_add_(0, lookup.index, spread), None
