"""One branch: a token for each item, and their summary for each parent."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from relflow.datatype.residual_block import RECORD_STRENGTH, GatedBlock
from relflow.schema.nodes import Branch
from relflow.schema.tree import Schema
from relflow_runtime.network.attention import ItemAttention
from relflow_runtime.network.item_pool import POSITION_FEATURES, ItemPool
from relflow_runtime.network.layout import Layout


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

    def inherited(self, above: Tensor, layout: Layout) -> list[Tensor]:
        """What items know before their own fields: rows for their parents, and in a list for their positions."""
        parents, position = functional.linear(above, self.inherit.weight), self.position
        if position is None or layout.lists is None:
            return [parents]
        return [parents, functional.linear(layout.lists.positions.to((weight := position.weight).dtype), weight)]

    def summarize(self, tokens: Tensor, layout: Layout) -> tuple[Tensor, Tensor]:
        """The items' final tokens, and a summary for each parent, which `gate` has yet to scale."""
        unskipped, pool = layout.unskipped, self.pool
        kept = tokens if unskipped is None else tokens[unskipped]
        if pool is None:  # A struct has one item for each parent.
            return tokens, tokens if unskipped is None else torch.zeros_like(tokens).index_copy(0, unskipped, kept)
        if layout.buckets is not None:
            for layer in self.layers:
                kept = layer(kept, layout.buckets)
            tokens = kept if unskipped is None else tokens.index_copy(0, unskipped, kept)
        return tokens, pool(kept, layout.lists)
