"""Agreement among the ranks of a running Trainer.

A process group can outlive a fit, and one rank may then predict alone. So ranks are only
consulted between `join` and `leave`.
"""

from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

Value = TypeVar("Value")

_size = 1


def join(size: int) -> None:
    global _size  # noqa: PLW0603
    _size = size


def leave() -> None:
    join(1)


def size() -> int:
    return _size


def gather(value: Value) -> list[Value]:
    """Every rank's `value`, in rank order; `[value]` in one process. All ranks must call it together."""
    if _size == 1:
        return [value]
    values: list[Any] = [None] * _size
    dist.all_gather_object(values, value)
    return values


def concatenate(rows: Tensor, sizes: list[int]) -> Tensor:
    """Every rank's `rows`, in rank order, where `sizes` says how many each has."""
    padded = rows.new_zeros(max(sizes), *rows.shape[1:])
    padded[: len(rows)] = rows
    parts = [torch.empty_like(padded) for _ in sizes]
    dist.all_gather(parts, padded)
    return torch.cat([part[:count] for part, count in zip(parts, sizes, strict=True)])
