"""Sums over runs of rows, and copies of a row along a run. Each is the other's gradient."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


def _sum(rows: Tensor, counts: Tensor) -> Tensor:
    # Several times faster than index_add on a CPU, and deterministic on a GPU.
    index = torch.arange(len(rows), device=rows.device)
    return functional.embedding_bag(index, rows.detach().contiguous(), counts.cumsum(0) - counts, mode="sum")


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, owner: Tensor, counts: Tensor) -> Tensor:
        ctx.save_for_backward(owner)
        return _sum(rows, counts)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient.contiguous().index_select(0, *ctx.saved_tensors), None, None


class _Spread(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, owner: Tensor) -> Tensor:
        ctx.save_for_backward(owner)
        ctx.parents = len(rows)
        return rows.index_select(0, owner)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _sum(gradient, torch.bincount(ctx.saved_tensors[0], minlength=ctx.parents)), None


def segment_sum(rows: Tensor, owner: Tensor, counts: Tensor) -> Tensor:
    """`(parents, width)` sums of `(items, width)` rows, where `owner` ascends and `counts` tallies it."""
    summed: Tensor = _Sum.apply(rows, owner, counts)  # type: ignore[no-untyped-call]
    return summed


def spread(rows: Tensor, owner: Tensor) -> Tensor:
    """Each parent's row for each of its items, where `owner` ascends."""
    copies: Tensor = _Spread.apply(rows, owner)  # type: ignore[no-untyped-call]
    return copies
