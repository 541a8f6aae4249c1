"""One branch: a token for each item, and their summary for each parent."""

from functools import cache

import torch
from torch import Tensor, nn

from relflow.datatype.residual_block import RECORD_STRENGTH, GatedBlock
from relflow.schema.nodes import Branch
from relflow.schema.tree import Schema
from relflow.structs.geometry import Items
from relflow_runtime.network import gradients
from relflow_runtime.network.attention import Buckets, ItemAttention
from relflow_runtime.network.gradients import ITEMS_IN_CACHE, SCORE_BOUND
from relflow_runtime.network.segments import Segments

POSITION_FEATURES = 8
POSITION_SCALES = (0.25, 1.0, 4.0, 16.0, 64.0)
#: A head's weights start to fall with a power of how many items come later: from none in the first head to this.
_MAX_RECENCY_DECAY = 1.5


def _table_size(longest: int) -> int:
    return 1 << (longest + 1).bit_length()


def _count_features(longest: int, like: Tensor) -> Tensor:
    """`(longest + 1, 8)` features of each count or position. None depends on a branch's length."""
    return _features(_table_size(longest), like.device)[: longest + 1].to(like.dtype)


@cache
def _features(size: int, device: torch.device) -> Tensor:
    with torch.inference_mode(False):  # Training may use them later.
        return _features_of(torch.arange(size, device=device))


def _features_of(counts: Tensor) -> Tensor:
    place = counts.double()[:, None]
    decays = torch.exp(-place / place.new_tensor(POSITION_SCALES))
    return torch.cat([place.log1p() / 2, decays, torch.sin(place) / 2, torch.cos(place) / 2], dim=1).float()


@cache
def _positions(size: int, device: torch.device) -> Tensor:
    """`(2 * size, 16)`: by turns, the features of so many items before, and of so many after."""
    with torch.inference_mode(False):
        features = _features(size, device)
        none = torch.zeros_like(features)
        return torch.cat([features, none, none, features], dim=1).view(2 * size, -1)


def _pooled(tokens: Tensor, score: nn.Linear, bias: Tensor | None, segments: Segments) -> tuple[Tensor, Tensor, Tensor]:
    scores = score(tokens) if bias is None else score(tokens) + bias.T
    weights = torch.exp(SCORE_BOUND * torch.tanh(scores / SCORE_BOUND))  # (items, heads)
    weighted = (tokens.unflatten(1, (weights.shape[1], -1)) * weights.unsqueeze(2)).flatten(1)
    return segments.sum(weights), segments.sum(weighted), segments.sum(tokens)


class ItemPool(nn.Module):
    """Attention and a mean say what the items are like. A sum and the count say how many, which those cannot.

    With `recency`, the heads lean towards later items, and their sums and the last item join the summary.
    """

    def __init__(self, width: int, heads: int, recency: bool) -> None:
        super().__init__()
        self.score = nn.Linear(width, heads)
        self.out = nn.Linear(3 * width, width, bias=False)
        self.count = nn.Linear(POSITION_FEATURES, width, bias=False)
        self.recent = nn.Linear(2 * width + heads, width, bias=False) if recency else None
        if recency:
            self.decay = nn.Parameter(torch.linspace(0, _MAX_RECENCY_DECAY, heads))

    def forward(self, tokens: Tensor, segments: Segments, items: Items) -> Tensor:
        bias = None
        if self.recent is not None:
            after = items.after if items.unskipped is None else items.after[items.unskipped]
            bias = -self.decay[:, None] * after.to(self.decay.dtype).log1p()  # (heads, items)
        mass, weighted, total = (gradients.pooled if gradients.is_faster(tokens) else _pooled)(
            tokens, self.score, bias, segments
        )
        attended = (weighted.unflatten(1, (mass.shape[1], -1)) / mass.clamp(min=1e-6).unsqueeze(2)).flatten(1)
        summary = torch.cat(
            [attended, total / items.counts.clamp(min=1).unsqueeze(1), gradients.asinh(total / 8)], dim=1
        )
        if items.totals is None:
            counted = _count_features(items.longest, self.count.weight).index_select(0, items.counts)
        else:  # No length bounds these, so they get no table.
            counted = _features_of(items.totals).to(self.count.weight.dtype)
        pooled: Tensor = self.out(summary) + self.count(counted)
        if self.recent is None:
            return pooled
        # An empty list takes any row, and then drops it.
        last = (items.starts + items.counts - 1).clamp(min=0)
        latest = (tokens.index_select(0, last) if len(tokens) else total) * (items.counts > 0).unsqueeze(1)
        recent: Tensor = self.recent(torch.cat([latest, gradients.asinh(weighted / 4), mass.log1p()], dim=1))
        return pooled + recent


class BranchNetwork(nn.Module):
    def __init__(self, schema: Schema, branch: Branch) -> None:
        super().__init__()
        width, repeated = schema.d_model, branch.length is not None
        self.block = GatedBlock(width, width) if repeated else GatedBlock(width, 2 * width, RECORD_STRENGTH)
        if not branch.ancestors:
            return
        self.gate = nn.Parameter(torch.ones(width))
        self.inherit = nn.Linear(width, width, bias=False)
        self.position = nn.Linear(2 * POSITION_FEATURES, width, bias=False) if repeated else None
        self.pool = ItemPool(width, schema.n_heads, schema.edition > 1) if repeated else None
        self.layers = nn.ModuleList(ItemAttention(width, schema.n_heads) for _ in range(schema.n_layers * repeated))

    def inherited(self, above: Tensor, items: Items) -> list[Tensor]:
        """What items know before their own fields: rows for their parents, and in a list for their positions."""
        if self.position is None:
            return [self.inherit(above)]
        both = _positions(_table_size(items.longest), above.device)[: 2 * items.longest + 2]
        return [self.inherit(above), self.position(both.to(self.position.weight.dtype))]

    def mixed(self, tokens: Tensor) -> Tensor:
        """The items' tokens after the gated MLP."""
        if not tokens.requires_grad and tokens.is_cpu and len(tokens) > ITEMS_IN_CACHE:
            return torch.cat([self.block(some) for some in tokens.split(ITEMS_IN_CACHE)])
        by_hand = not self.block.damped and tokens.requires_grad and gradients.is_faster(tokens)
        return gradients.gated(self.block, tokens) if by_hand else self.block(tokens)

    def summarize(self, tokens: Tensor, items: Items, buckets: Buckets | None) -> tuple[Tensor, Tensor]:
        """The items' final tokens, and what they add to each parent's."""
        kept, owner = tokens, items.owner
        if items.unskipped is not None:
            kept, owner = tokens[items.unskipped], owner[items.unskipped]
        if buckets is not None:
            for layer in self.layers:
                kept = layer(kept, buckets)
            tokens = kept if items.unskipped is None else tokens.index_copy(0, items.unskipped, kept)
        segments = Segments(owner, items.starts)
        summary = segments.sum(kept) if self.pool is None else self.pool(kept, segments, items)
        return tokens, self.gate * summary
