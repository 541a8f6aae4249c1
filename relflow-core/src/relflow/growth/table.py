"""A parameter with one row for each label of a vocabulary."""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from relflow.growth.watch import unwatched
from relflow.random_draws import uniform

_ROWS_AT_ONCE = 4096
#: A table with no more values than this has a dense gradient, which is then cheaper than a sparse one.
_SMALL = 2**13
#: Up to this many values, averaging or copying a whole table is faster than picking its rows.
MAX_WHOLE_VALUES = 2**19


def extended(rows: Tensor, capacity: int) -> Tensor:
    """`rows`, with rows of zeros up to `capacity`."""
    if len(rows) >= capacity:
        return rows
    grown = zeros_like(rows, capacity)
    grown[: len(rows)] = rows
    return grown


def zeros_like(rows: Tensor, count: int | None = None) -> Tensor:
    """Zeros like `rows`, or like `count` such rows.

    Many come from NumPy, which asks Linux for huge pages, so they are faster to fill.
    """
    shape = rows.shape if count is None else torch.Size([count, *rows.shape[1:]])
    if not rows.is_cpu or shape.numel() <= MAX_WHOLE_VALUES:
        return torch.zeros_like(rows) if count is None else rows.new_zeros(shape)
    return torch.from_numpy(np.zeros(shape.numel() * rows.dtype.itemsize, np.uint8)).view(rows.dtype).view(shape)


class Table(nn.Module):
    """Rows that grow with a `Vocabulary`. Make one with `vocabulary.table(width)`.

    `weight` stays the same Parameter through growth, so optimizers and schedulers keep hold of it.
    Its first `size` rows belong to labels; the rest are spare. Set rows with `table.weight.data[slots] = ...`.
    `table(slots)` gives zeros for a negative slot. `std` is the spread of a new row.
    """

    seed: Tensor

    def __init__(self, width: int, std: float, fade: int | None = None, learned: bool = True) -> None:
        super().__init__()
        self.std, self.fade, self.learned = std, fade, learned
        self._size = [0]  # In a list, which tables that share their rows share too.
        #: Whether the optimizer updates only the rows of the batch.
        self.lazy = False
        if learned:
            self.weight = nn.Parameter(torch.zeros(0, width))
        else:
            self.register_buffer("weight", torch.zeros(0, width))
        self.register_buffer("seed", torch.randint(2**62, ()))

    @property
    def size(self) -> int:
        return self._size[0]

    @size.setter
    def size(self, size: int) -> None:
        self._size[0] = size

    def share(self, other: "Table") -> None:
        """Give up this table's rows for those of `other`."""
        self.weight, self.seed, self._size = other.weight, other.seed, other._size

    @property
    def is_sparse(self) -> bool:
        """Whether lookups give a sparse gradient."""
        return self.lazy and self.weight.numel() > _SMALL

    @property
    def is_large_and_lazy(self) -> bool:
        """Whether a step changes few of its many rows."""
        return self.learned and self.lazy and self.weight.numel() > MAX_WHOLE_VALUES

    def forward(self, slots: Tensor) -> Tensor:
        """The row of each slot, and zeros where it is -1, which stands for an unknown label."""
        if self.size and (self.weight.numel() <= _SMALL or not torch.is_grad_enabled()):
            return functional.embedding(slots.clamp(min=0), self.weight).masked_fill(slots[..., None] < 0, 0)
        distinct, inverse = slots.flatten().unique(return_inverse=True)
        known = distinct[distinct >= 0]
        rows = functional.pad(self._lookup(known), (0, 0, len(distinct) - len(known), 0))
        return rows.index_select(0, inverse).view(*slots.shape, self.weight.shape[1])  # (*slots, width)

    def rows(self, slots: Tensor | None = None) -> Tensor:
        """The rows of known `slots`, or of every label, as `(labels, width)`. Never a spare row."""
        if slots is None and not (self.is_sparse and torch.is_grad_enabled()):
            return self.weight[: self.size]
        return self._lookup(torch.arange(self.size, device=self.weight.device) if slots is None else slots)

    def _lookup(self, slots: Tensor) -> Tensor:
        return functional.embedding(slots, self.weight, sparse=self.is_sparse)

    def reserve(self, capacity: int) -> None:
        """Make room for `capacity` rows, keeping the present ones and their partial gradients."""
        if capacity <= len(self.weight):
            return
        gradient = self.weight.grad
        self._replace(extended(self.weight.detach(), capacity))
        if gradient is not None and gradient.is_sparse:
            gradient = gradient.coalesce()
            self.weight.grad = self.sparse(gradient.indices()[0], gradient.values())
        elif gradient is not None:
            self.weight.grad = extended(gradient, capacity)

    def sparse(self, slots: Tensor, values: Tensor) -> Tensor:
        """A sparse gradient for `weight`."""
        return torch.sparse_coo_tensor(slots[None], values, self.weight.shape, check_invariants=False)

    def populate(self, size: int) -> None:
        """Give the rows up to `size` their first values, which follow from the seed and the slot alone."""
        width = self.weight.shape[1]
        for start in range(self.size, size, _ROWS_AT_ONCE):
            stop = min(size, start + _ROWS_AT_ONCE)
            draws = uniform(np.arange(start * width, stop * width), int(self.seed)) - 0.5
            rows = (draws * self.std * math.sqrt(12)).reshape(-1, width)
            if self.fade is not None:
                rows *= np.minimum(self.fade / np.arange(start + 1, stop + 1), 1)[:, None] ** 0.5
            unwatched(self.weight)[start:stop] = torch.from_numpy(rows)
        self.size = size

    def _replace(self, rows: Tensor) -> None:
        self.weight.grad = None
        # Autograd remembers a parameter's shape while an old graph lives, and forgets it when the dtype changes.
        self.weight.data = rows.new_empty(0, dtype=torch.complex64)
        self.weight.data = rows

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        saved = state_dict.get(prefix + "weight")
        if saved is not None and len(saved) != len(self.weight):
            self._replace(self.weight.new_zeros(len(saved), self.weight.shape[1]))
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def extra_repr(self) -> str:
        return f"{self.size} x {self.weight.shape[1]}"


class _Rows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tables: Sequence[Table], slots: Sequence[Tensor], *weights: Tensor) -> Tensor:
        ctx.tables, ctx.slots = tables, slots
        return torch.cat([weight.index_select(0, own) for weight, own in zip(weights, slots, strict=True)])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        parts = zip(ctx.tables, ctx.slots, gradient.split([own.shape[0] for own in ctx.slots]), strict=True)
        return (
            None,
            None,
            *(
                table.sparse(slots, values)
                if table.is_sparse
                else values.new_zeros(table.weight.shape).index_copy_(0, slots, values)
                for table, slots, values in parts
            ),
        )


def rows_of(tables: Sequence[Table], slots: Tensor, sizes: list[int], holders: Tensor) -> Tensor:
    """The rows of several tables, joined. `sizes` says how many of the `slots` each has, and `holders` which."""
    weights: list[Tensor] = [table.weight for table in tables]
    if len(weights) == 1 and not torch.is_grad_enabled():
        return weights[0].index_select(0, slots)
    if max(weight.numel() for weight in weights) > _SMALL:
        rows: Tensor = _Rows.apply(tables, slots.split(sizes), *weights)  # type: ignore[no-untyped-call]
        return rows
    firsts = slots.new_tensor([0, *accumulate(weight.shape[0] for weight in weights)])
    return torch.cat(weights).index_select(0, slots + firsts.index_select(0, holders))


def touched(weight: Tensor) -> tuple[Tensor, Tensor]:
    """The distinct rows of a weight's sparse gradient, and their values."""
    gradient = weight.grad
    assert gradient is not None
    if not gradient.is_coalesced():
        # Autograd forgets that rows are in order, and looking is several times cheaper than sorting.
        ascending = gradient.is_cpu and ((rows := gradient._indices().numpy()[0])[1:] > rows[:-1]).all()
        weight.grad = gradient = gradient._coalesced_(True) if ascending else gradient.coalesce()
    return gradient._indices()[0], gradient._values()


def tables_in(module: nn.Module) -> list[Table]:
    return [each for each in module.modules() if isinstance(each, Table)]
