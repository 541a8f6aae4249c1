"""Self-attention among the items of each parent, without padding to the branch's length."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from relflow.datatype.residual_block import GatedBlock
from relflow.structs.geometry import Movable


@dataclass(frozen=True, eq=False)
class Buckets(Movable):
    """Parents grouped by their count of items to within a factor of two, which bounds the padding."""

    index: Tensor  # (padded items,) the item at each place of each bucket
    real: tuple[Tensor, ...]  # for each bucket, (parents, longest) bool
    back: Tensor  # (items,) each item's place in `index`

    @classmethod
    def of(cls, counts: Tensor) -> Self:
        starts = counts.cumsum(0) - counts
        octave = torch.where(counts > 0, counts.clamp(min=4).log2().ceil(), -1)
        index, real = [], []
        for each in octave[octave >= 0].unique():
            first, sizes = starts[octave == each, None], counts[octave == each, None]
            places = torch.arange(int(sizes.max()), device=counts.device)
            real.append(places < sizes)
            index.append((first + torch.minimum(places, sizes - 1)).flatten())
        items, places = torch.cat(index), torch.cat([bits.flatten() for bits in real]).nonzero()[:, 0]
        return cls(items, tuple(real), places[items[places].argsort()])


class ItemAttention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm = nn.LayerNorm(width)
        self.project = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)
        self.block = GatedBlock(width, width)

    def forward(self, tokens: Tensor, buckets: Buckets) -> Tensor:
        padded = self.project(self.norm(tokens)).index_select(0, buckets.index)
        mixed = []
        for bucket, real in zip(padded.split([bits.numel() for bits in buckets.real]), buckets.real, strict=True):
            # Each (parents, heads, longest, width / heads).
            query, key, value = bucket.view(*real.shape, 3, self.heads, -1).permute(2, 0, 3, 1, 4)
            attended = functional.scaled_dot_product_attention(query, key, value, attn_mask=real[:, None, None, :])
            mixed.append(attended.transpose(1, 2).reshape(real.numel(), -1))
        result: Tensor = self.block(tokens + self.out(torch.cat(mixed).index_select(0, buckets.back)))
        return result
