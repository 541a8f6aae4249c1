"""Trains on a batch that has too many items to hold the activations of, one part after another."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from relflow.growth import ranks
from relflow.runtime.batching.batch import Batch
from relflow.runtime.batching.encoder import Draw, Encoder
from relflow.runtime.data.rows import Rows
from relflow.runtime.network.network import Network


def level_with_other_ranks(network: Network, batch: Batch) -> None:
    """Add empty parts until every rank has as many, since ranks bind each part together."""
    for _ in range(max(ranks.gather(len(batch.rest))) - len(batch.rest)):
        batch.rest.append(Encoder.of(network)(Rows.none().level(), batch.strata, Draw(0, 0)))


class _Carry(torch.autograd.Function):
    """Hands gradients that are already known to the one backward pass that Lightning and DDP expect."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, gradients: list[Tensor | None], *parameters: Tensor) -> Tensor:
        ctx.gradients = gradients
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *(None if gradient is None else gradient * scale for gradient in ctx.gradients)


def summed(loss_of: Callable[[Batch], Tensor], batch: Batch, parameters: Iterable[Tensor]) -> Tensor:
    """The loss of all parts, with their gradient. Only one part's graph exists at a time."""
    if not batch.rest:
        return loss_of(batch)
    learning = [parameter for parameter in parameters if parameter.requires_grad]
    gradients: list[Tensor | None] = [None] * len(learning)
    losses = []
    for part in batch.parts:
        loss = loss_of(part)
        if loss.requires_grad:
            more = torch.autograd.grad(loss, learning, allow_unused=True)
            gradients = [b if a is None else a if b is None else a + b for a, b in zip(gradients, more, strict=True)]
        losses.append(loss.detach())
    total: Tensor = _Carry.apply(torch.stack(losses).sum(), gradients, *learning)  # type: ignore[no-untyped-call]
    return total
