"""The residual block that branches and decoders share."""

import torch
from torch import Tensor, nn
from torch.nn import functional

#: A block that runs once a record can memorise records. Damped, it learns only after the linear path has.
RECORD_STRENGTH = 0.3


class GatedBlock(nn.Module):
    """A gated MLP. Its product lets one field scale another, which a sum of their vectors cannot."""

    strength: Tensor

    def __init__(self, width: int, hidden: int, strength: float = 1.0) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.gate = nn.Linear(width, hidden)
        self.value = nn.Linear(width, hidden)
        self.out = nn.Linear(hidden, width)
        self.damped = strength != 1
        self.register_buffer("strength", torch.tensor(strength))

    def forward(self, tokens: Tensor) -> Tensor:
        normed = self.norm(tokens)
        gate, value = self.gate(normed), self.value(normed)
        # In place where it can be, since filling a fresh tensor costs as much as the arithmetic.
        hidden = functional.silu(gate) * value if torch.is_grad_enabled() else functional.silu(gate, True).mul_(value)
        change: Tensor = self.out(hidden)
        return tokens.addcmul(change, self.strength) if self.damped else tokens + change
