"""One branch: a token for each item, and their summary for each parent."""

import torch
from torch import Tensor, nn

from relflow.network.attention import Buckets, ItemAttention
from relflow.network.segments import segment_sum, spread
from relflow.schema.nodes import Branch
from relflow.schema.tree import Schema
from relflow.structs.blocks import GatedBlock
from relflow.structs.geometry import Items

_POSITION_FEATURES = 8


def _describe(places: Tensor) -> Tensor:
    """`(n, 8)` features of a count or a position. None depends on the branch's length."""
    place = torch.arange(int(places.max()) + 1 if len(places) else 0, device=places.device, dtype=torch.float64)[
        :, None
    ]
    decays = torch.exp(-place / place.new_tensor([0.25, 1.0, 4.0, 16.0, 64.0]))
    features = torch.cat([place.log1p() / 2, decays, torch.sin(place) / 2, torch.cos(place) / 2], dim=1)
    return features.float().index_select(0, places)


class ItemPool(nn.Module):
    """Attention and a mean say what the items are like. A sum and the count say how many, which those cannot."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.score = nn.Linear(width, heads)
        self.out = nn.Linear(3 * width, width, bias=False)
        self.count = nn.Linear(_POSITION_FEATURES, width, bias=False)

    def forward(self, tokens: Tensor, owner: Tensor, counts: Tensor) -> Tensor:
        # Bounded scores need no running maximum, and the least weight stays far above zero.
        weights = torch.exp(12 * torch.tanh(self.score(tokens) / 12))  # (items, heads)
        weighted = (tokens.unflatten(1, (weights.shape[1], -1)) * weights[..., None]).flatten(1)
        mass = segment_sum(weights, owner, counts).clamp(min=1e-6)  # (parents, heads)
        attended = (segment_sum(weighted, owner, counts).unflatten(1, (mass.shape[1], -1)) / mass[..., None]).flatten(1)
        total = segment_sum(tokens, owner, counts)  # (parents, d_model)
        summary = torch.cat([attended, total / counts.clamp(min=1)[:, None], torch.asinh(total / 8)], dim=1)
        pooled: Tensor = self.out(summary) + self.count(_describe(counts).to(self.count.weight.dtype))
        return pooled


class BranchNetwork(nn.Module):
    def __init__(self, schema: Schema, branch: Branch) -> None:
        super().__init__()
        width, repeated = schema.d_model, branch.length is not None
        self.block = GatedBlock(width, width if repeated else 2 * width)
        if not branch.ancestors:
            return
        self.gate = nn.Parameter(torch.ones(width))
        self.inherit = nn.Linear(width, width, bias=False)
        self.position = nn.Linear(2 * _POSITION_FEATURES, width, bias=False) if repeated else None
        self.pool = ItemPool(width, schema.n_heads) if repeated else None
        self.layers = nn.ModuleList(ItemAttention(width, schema.n_heads) for _ in range(schema.n_layers * repeated))

    def start(self, above: Tensor, items: Items) -> Tensor:
        """What an item knows before its own fields: its ancestors' leaves, and its position."""
        tokens = spread(self.inherit(above), items.owner)  # (items, d_model)
        if self.position is None:
            return tokens
        places = torch.cat([_describe(items.before), _describe(items.after)], dim=1)
        return torch.addmm(tokens, places.to(tokens.dtype), self.position.weight.T)

    def summarize(self, tokens: Tensor, items: Items) -> tuple[Tensor, Tensor]:
        """The items' final tokens, and what they add to each parent's."""
        kept, owner = tokens, items.owner
        if items.unskipped is not None:
            kept, owner = tokens[items.unskipped], owner[items.unskipped]
        if self.layers and len(kept):
            buckets = Buckets.of(items.counts)
            for layer in self.layers:
                kept = layer(kept, buckets)
            tokens = kept if items.unskipped is None else tokens.index_copy(0, items.unskipped, kept)
        summary = segment_sum(kept, owner, items.counts) if self.pool is None else self.pool(kept, owner, items.counts)
        return tokens, self.gate * summary
