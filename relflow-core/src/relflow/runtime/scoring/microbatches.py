"""Trains on a batch that has too many items to hold the activations of, one microbatch after another."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from relflow.runtime.batching.batch import Bound


class _Carry(torch.autograd.Function):
    """Hands gradients that are already known to the one backward pass that Lightning and DDP expect."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, gradients: list[Tensor | None], *parameters: Tensor) -> Tensor:
        ctx.gradients = gradients
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *(None if gradient is None else gradient * scale for gradient in ctx.gradients)


def summed(loss_of: Callable[[Bound], Tensor], parts: Sequence[Bound], parameters: Iterable[Tensor]) -> Tensor:
    """The loss of all parts, with their gradient. Only one part's graph exists at a time."""
    if len(parts) == 1:
        return loss_of(parts[0])
    learning = [parameter for parameter in parameters if parameter.requires_grad]
    gradients: list[Tensor | None] = [None] * len(learning)
    losses = []
    for part in parts:
        loss = loss_of(part)
        if loss.requires_grad:
            more = torch.autograd.grad(loss, learning, allow_unused=True)
            gradients = [b if a is None else a if b is None else a + b for a, b in zip(gradients, more, strict=True)]
        losses.append(loss.detach())
    total: Tensor = _Carry.apply(torch.stack(losses).sum(), gradients, *learning)  # type: ignore[no-untyped-call]
    return total
