"""Sums over runs of rows, and sums of looked-up rows. Each is the other's gradient."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from relflow.arrow.layouts import Indices
from relflow.structs.geometry import Movable


def bags(rows: Tensor, index: Tensor, starts: Tensor, weights: Tensor | None = None) -> Tensor:
    """The sum of `rows[index]` over each run of `index`, without a gradient."""
    # Several times faster than index_add on a CPU, and deterministic on a GPU.
    rows = rows.detach() if rows.requires_grad else rows
    return torch.embedding_bag(rows.contiguous(), index, starts, per_sample_weights=weights)[0]


@dataclass(frozen=True, eq=False)
class Segments(Movable):
    """Runs of rows."""

    owner: Tensor  # (items,) ascending
    starts: Tensor  # (parents,) where each run begins
    index: Tensor  # (items,) 0, 1, 2 and so on

    @classmethod
    def of(cls, owner: Indices, starts: Indices) -> Self:
        return cls(torch.from_numpy(owner), torch.from_numpy(starts), torch.from_numpy(np.arange(len(owner))))

    def sum(self, rows: Tensor, weights: Tensor | None = None) -> Tensor:
        """`(parents, width)` sums of `(items, width)` rows, each times its weight."""
        weights = None if weights is None else weights.to(rows.dtype)
        if not rows.requires_grad:
            return bags(rows, self.index, self.starts, weights)
        summed: Tensor = _Sum.apply(rows, self, weights)  # type: ignore[no-untyped-call]
        return summed


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, segments: Segments, weights: Tensor | None) -> Tensor:
        ctx.owner, ctx.weights = segments.owner, weights
        return bags(rows, segments.index, segments.starts, weights)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        spread = gradient.contiguous().index_select(0, ctx.owner)
        return spread if ctx.weights is None else spread.mul_(ctx.weights[:, None]), None, None


@dataclass(frozen=True, eq=False)
class Lookup(Movable):
    """Gives each item the sum of a few rows. A vector that many items share is then computed once."""

    index: Tensor  # (items * terms,) the rows of one item after another
    starts: Tensor  # (items,)
    readers: tuple[Tensor, Tensor] | None  # the same for the gradient: the items of one row after another, and starts

    @classmethod
    def of(cls, terms: Sequence[tuple[Indices, int]], learning: bool) -> Self:
        """From each term's `(items,)` or `(n, items)` rows, and how many it has. Their rows are joined in order."""
        width = sum([len(rows) if rows.ndim == 2 else 1 for rows, _ in terms])
        index, column, size = np.empty((terms[0][0].shape[-1], width), dtype=np.int64), 0, 0
        columns = index.T
        for rows, count in terms:
            end = column + (len(rows) if rows.ndim == 2 else 1)
            np.add(rows, size, columns[column:end])
            column, size = end, size + count
        starts = torch.from_numpy(np.arange(0, index.size, width))
        return cls(torch.from_numpy(index.ravel()), starts, _readers(terms) if learning else None)

    def __call__(self, rows: Tensor) -> Tensor:
        if not rows.requires_grad:
            return bags(rows, self.index, self.starts)
        summed: Tensor = _Lookup.apply(rows, self)  # type: ignore[no-untyped-call]
        return summed


def _readers(terms: Sequence[tuple[Indices, int]]) -> tuple[Tensor, Tensor]:
    items, counts = [], []
    for rows, count in terms:
        # NumPy sorts short integers by radix, a byte at a time, which is ten times as fast.
        order = rows.astype(np.min_scalar_type(count)).ravel().argsort(kind="stable")
        items.append(order if len(order) == rows.shape[-1] else np.tile(np.arange(rows.shape[1]), len(rows))[order])
        counts.append(np.bincount(rows.ravel(), minlength=count))
    sizes = np.concatenate(counts)
    return torch.from_numpy(np.concatenate(items)), torch.from_numpy(sizes.cumsum() - sizes)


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
