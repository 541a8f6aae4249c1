"""What an item learns from having the label of an ancestor, and what that ancestor learns from such items."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from relflow_runtime.network.layout import MatchInput
from relflow_runtime.network.segments import Segments

_COUNT_FEATURES = 3


class Match(nn.Module):
    """For one field and one above it that shares its vocabulary. It has a pool if there is a list between them."""

    def __init__(self, width: int, pooled: bool) -> None:
        super().__init__()
        self.mark = nn.Parameter(0.5 * torch.randn(width))
        self.pool = nn.Linear(3 * width + _COUNT_FEATURES, width, bias=False) if pooled else None
        if self.pool is not None:
            nn.init.normal_(self.pool.weight[:, -_COUNT_FEATURES:], std=0.5)

    def rows(self, gate: Tensor) -> Tensor:
        """What is added to an item that matches, and to one that does not."""
        return functional.pad((self.mark * gate)[None], (0, 0, 0, 1))

    def summarize(self, tokens: Tensor, given: MatchInput, gate: Tensor) -> Tensor:
        """For each ancestor: the mean, the sum, the last and the count of its matching items."""
        assert self.pool is not None
        matching = tokens.index_select(0, given.items)
        total, counts = Segments(given.owners, given.starts).sum(matching), given.counts[:, None].to(tokens.dtype)
        last = functional.pad(matching, (0, 0, 0, 1)).index_select(0, given.last)
        counted = [counts.clamp(max=1), counts.log1p(), counts.clamp(max=8) / 4]
        summary: Tensor = self.pool(
            torch.cat([total / counts.clamp(min=1), (total / 4).asinh(), last, *counted], dim=1)
        )
        return summary * gate
