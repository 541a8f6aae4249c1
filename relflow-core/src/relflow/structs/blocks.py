"""The residual block that branches and decoders share."""

from torch import Tensor, nn
from torch.nn import functional


class GatedBlock(nn.Module):
    """A gated MLP. Its product lets one field scale another, which a sum of their vectors cannot."""

    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.gate = nn.Linear(width, hidden)
        self.value = nn.Linear(width, hidden)
        self.out = nn.Linear(hidden, width)

    def forward(self, tokens: Tensor) -> Tensor:
        normed = self.norm(tokens)
        change: Tensor = self.out(functional.silu(self.gate(normed)) * self.value(normed))
        return tokens + change
