"""The passes over a schema's tree."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from relflow.contracts.tensorfield import TensorFieldBase
from relflow.draws import derive
from relflow.runtime.network.branch import BranchNetwork
from relflow.runtime.network.leaf import LeafNetwork
from relflow.runtime.network.seeding import seeded
from relflow.runtime.network.segments import total
from relflow.schema.nodes import RequestBase
from relflow.schema.tree import Schema
from relflow.structs.geometry import Items, Positions
from relflow.structs.packages import Prediction


def key_of(address: str) -> str:
    """An address as one segment of a `state_dict()` key. JSON Pointer leaves `~2` free for the dot."""
    return address.replace(".", "~2")


class Network(nn.Module):
    """Has one child module for each branch and each active leaf, named by its address."""

    def __init__(self, schema: Schema) -> None:
        super().__init__()
        self.schema = schema
        self.branches: dict[str, BranchNetwork] = {}
        for address, branch in schema.branches.items():
            with seeded(derive(schema.seed, address)):
                self.branches[address] = BranchNetwork(schema, branch)
        self.leaves: dict[str, LeafNetwork] = {leaf.address: LeafNetwork(schema, leaf) for leaf in schema.leaves}
        for address, module in (*self.branches.items(), *self.leaves.items()):
            self.add_module(key_of(address), module)

    def forward(
        self, fields: Mapping[str, TensorFieldBase], positions: Mapping[str, Positions], items: Mapping[str, Items]
    ) -> dict[str, Tensor]:
        """Every branch's `(items, d_model)` tokens."""
        tokens: dict[str, Tensor] = {}
        # Down: each item gets its ancestors' leaves, its position and its own leaves.
        for address, branch in self.schema.branches.items():
            module, count = self.branches[address], len(items[address].owner)
            terms = module.start(tokens[branch.parent.address], items[address]) if branch.ancestors else []
            for leaf in branch.leaves:
                terms.append(self.leaves[leaf.address].term(fields[leaf.address], positions[leaf.address], count))
            tokens[address] = total(terms) if terms else module.block.out.bias.new_zeros(count, self.schema.d_model)
        # Up: children come after their parents, so in reverse each branch is complete when it is reached.
        for address, branch in reversed(list(self.schema.branches.items())):
            tokens[address] = self.branches[address].block(tokens[address])
            if branch.ancestors:
                tokens[address], summary = self.branches[address].summarize(tokens[address], items[address])
                tokens[branch.parent.address] = tokens[branch.parent.address] + summary
        return tokens

    def decode(
        self, leaf: RequestBase, tokens: Mapping[str, Tensor], positions: Positions, items: Mapping[str, Items]
    ) -> Prediction:
        index, ancestors = positions.selected, []
        for branch in leaf.ancestors:
            ancestors.append(torch.index_select(tokens[branch.address], 0, index))
            index = items[branch.address].owner[index]
        return self.leaves[leaf.address].decode(ancestors, positions)
