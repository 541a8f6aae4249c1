"""Sums over runs of rows, and sums of looked-up rows. Each is the other's gradient."""

from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

#: With fewer items than this, finding what they share costs more than it saves.
WORTH_SHARING = 512


@dataclass(frozen=True, eq=False)
class Term:
    """A vector for each item, stored once for all the items that share it."""

    rows: Tensor  # (distinct, d_model)
    index: Tensor | None = None  # (items,) each item's row; None if they are the rows themselves


def _bags(rows: Tensor, index: Tensor, starts: Tensor) -> Tensor:
    # Several times faster than index_add on a CPU, and deterministic on a GPU.
    return torch.embedding_bag(rows.detach().contiguous(), index, starts)[0]


def _order(index: Tensor, limit: int) -> Tensor:
    if index.is_cpu and limit <= 2**16:  # NumPy sorts short integers by radix, which is ten times as fast.
        return torch.from_numpy(np.argsort(index.numpy().astype(np.uint16), kind="stable"))
    return index.argsort(stable=True)


class Segments:
    """Runs of rows, where `owner` ascends and `counts` tallies it."""

    def __init__(self, owner: Tensor, counts: Tensor) -> None:
        self.owner = owner
        self.index, self.starts = torch.arange(len(owner), device=owner.device), counts.cumsum(0) - counts

    def sum(self, rows: Tensor) -> Tensor:
        """`(parents, width)` sums of `(items, width)` rows."""
        if not rows.requires_grad:
            return _bags(rows, self.index, self.starts)
        summed: Tensor = _Sum.apply(rows, self)  # type: ignore[no-untyped-call]
        return summed


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, segments: Segments) -> Tensor:
        ctx.owner = segments.owner
        return _bags(rows, segments.index, segments.starts)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient.contiguous().index_select(0, ctx.owner), None


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, index: Tensor) -> Tensor:
        ctx.save_for_backward(index)
        ctx.rows = len(rows)
        return functional.embedding_bag(index, rows.detach(), mode="sum")

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        (index,) = ctx.saved_tensors
        flat = index.flatten()
        items = torch.arange(len(index), device=index.device)[:, None].expand_as(index).flatten()
        counts = flat.bincount(minlength=ctx.rows)
        return _bags(gradient, items.index_select(0, _order(flat, ctx.rows)), counts.cumsum(0) - counts), None


def total(terms: list[Term]) -> Tensor:
    """`(items, d_model)`: the sum of all terms, with one pass over the items for all that have an index."""
    whole = [term.rows for term in terms if term.index is None]
    shared = [(term.rows, term.index) for term in terms if term.index is not None]
    if shared and not torch.is_grad_enabled() and shared[0][1].shape[0] < WORTH_SHARING:
        whole += [rows.index_select(0, index) for rows, index in shared]
    elif shared:
        firsts = accumulate((len(rows) for rows, _ in shared), initial=0)
        index = torch.stack([index + first for (_, index), first in zip(shared, firsts, strict=False)], dim=1)
        whole.append(_Lookup.apply(torch.cat([rows for rows, _ in shared]), index))  # type: ignore[no-untyped-call]
    return sum(whole[1:], whole[0])
