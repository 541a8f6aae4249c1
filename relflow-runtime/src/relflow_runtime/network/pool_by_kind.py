"""A pool for a list whose items are of many kinds, such as measurements, in which each kind counts alike."""

import torch
from torch import Tensor, nn

from relflow_runtime.network.layout import KindInput
from relflow_runtime.network.segments import Segments

#: About the length of a sum over a few dozen kinds.
USUAL = 6


class KindPool(nn.Module):
    """Sums each kind's mean token, and each kind's last. In a plain mean, what is measured often drowns the rest."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.out = nn.Linear(2 * width, width, bias=False)

    def forward(self, tokens: Tensor, given: KindInput) -> Tensor:
        means = Segments(given.owners, given.starts).sum(tokens * given.weights[:, None].to(tokens.dtype))
        latest = Segments(given.last_owners, given.last_starts).sum(tokens.index_select(0, given.last))
        pooled: Tensor = self.out(torch.cat([means, latest], dim=1) / USUAL)
        return pooled
