"""The passes over a schema's tree."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn import functional

from relflow.address import Address
from relflow.datatype.pointer import Held, HeldItems
from relflow.random_draws import derive
from relflow.schema.tree import Schema
from relflow.structs.geometry import Positions
from relflow.structs.packages import Prediction
from relflow_runtime.network.branch import BranchNetwork
from relflow_runtime.network.groups import GroupNetwork
from relflow_runtime.network.layout import (
    BlankInput,
    CountInput,
    KindInput,
    LabelInput,
    Layout,
    LeafInput,
    MatchInput,
    PointingInput,
    ValueInput,
)
from relflow_runtime.network.leaf import LeafNetwork, key_of
from relflow_runtime.network.shared_vocabularies import share
from relflow_runtime.network.torch_state import seeded


class Extras(Protocol):
    """What decoding needs of a bound microbatch."""

    @property
    def layouts(self) -> Mapping[str, Layout]: ...
    @property
    def counts(self) -> Mapping[str, CountInput]: ...
    @property
    def pointing(self) -> Mapping[str, PointingInput]: ...
    @property
    def new_labels(self) -> Mapping[str, Sequence[Any]]: ...


def _hidden(schema: Schema) -> set[Address]:
    """The packed leaves that are masked in every item, never skipped, and that no other leaf refers to."""
    packed = (leaf for leaf in schema.leaves if leaf.extension.packed and leaf.always_hidden)
    hidden = {leaf.address for leaf in packed if all(mask.always and not mask.skip for mask in leaf.reaching_masks)}
    return hidden - {address for leaf in schema.leaves for address in leaf.references()}


class Network(nn.Module):
    """Has one child module for each branch and each active leaf, named by its address."""

    def __init__(self, schema: Schema) -> None:
        super().__init__()
        #: While a fit runs, its own dropout in place of the schema's.
        self.dropout: float | None = None
        branches = {}
        for address, branch in schema.branches.items():
            with seeded(derive(schema.seed, address)):
                branches[address] = BranchNetwork(schema, branch)
        self.assemble(schema, branches, {leaf.address: LeafNetwork(schema, leaf) for leaf in schema.leaves})

    def assemble(self, schema: Schema, branches: dict[str, BranchNetwork], leaves: dict[str, LeafNetwork]) -> None:
        """Become the network of `schema`, with these parts. If this fails, nothing has changed."""
        share(schema, leaves, previous=vars(self).get("leaves", ()))
        self.schema, self.branches, self.leaves = schema, branches, leaves
        self._modules.clear()
        for address, module in (*branches.items(), *leaves.items()):
            self.add_module(key_of(address), module)
        self.sources = {address: leaf.source for address, leaf in leaves.items()}
        #: The leaves that give every item the vector of the masked state, whatever the data says.
        self.blank = frozenset(each for each in _hidden(schema) if leaves[each].embedder.blank_when_hidden)
        #: By the address of their first leaf.
        self.groups: dict[str, GroupNetwork] = {
            group[0].address: GroupNetwork([leaves[leaf.address] for leaf in group])
            for branch in schema.branches.values()
            for group in branch.groups
        }

    @property
    def device(self) -> torch.device:
        return self.branches["/"].block.strength.device

    def forward(self, layouts: Mapping[str, Layout]) -> dict[str, Tensor]:
        """Every branch's `(items, d_model)` tokens."""
        tokens: dict[str, Tensor] = {}
        # Down: each item gets its ancestors' leaves, its position and its own leaves.
        for address, branch in self.schema.branches.items():
            module, layout = self.branches[address], layouts[address]
            above = module.inherited(tokens[branch.parent.address], layout) if branch.ancestors else []
            whole, shared = self._embedded(layout)
            if layout.lookup is not None:
                whole.append(layout.lookup(torch.cat(above + shared)))
            if not whole:
                whole.append(module.block.out.bias.new_zeros(len(layout.owner), self.schema.d_model))
            tokens[address] = sum(whole[1:], whole[0])
        # Up: children come after their parents, so in reverse each branch is complete when it is reached.
        for address, branch in reversed(list(self.schema.branches.items())):
            module = self.branches[address]
            tokens[address] = module.block(tokens[address])
            if branch.ancestors:
                parent = branch.parent.address
                tokens[address], summary = module.summarize(tokens[address], layouts[address])
                tokens[parent] = tokens[parent].addcmul(summary, module.gate)
            for given in layouts[address].inputs:
                if isinstance(given, KindInput):
                    leaf = self.leaves[given.address]
                    assert leaf.kinds is not None
                    tokens[parent] = tokens[parent].addcmul(leaf.kinds(tokens[address], given), leaf.gate * module.gate)
                elif isinstance(given, MatchInput) and (found := self._match(given))[0].pool is not None:
                    scope = self.leaves[given.above].leaf.enclosing_scopes[-1].address
                    tokens[scope] = tokens[scope] + found[0].summarize(tokens[address], given, found[1])
        return tokens

    def _embedded(self, layout: Layout) -> tuple[list[Tensor], list[Tensor]]:
        """The vectors of a branch's fields: those with a row for each item, and the rows for its lookup."""
        whole: list[Tensor] = []
        shared: list[Tensor] = []
        for given in layout.inputs:
            if isinstance(given, LeafInput):
                (shared if given.shared else whole).append(self.leaves[given.address](given))
            elif isinstance(given, BlankInput):
                whole.append(self.leaves[given.address].blank(layout.owner.shape[0]))
            elif isinstance(given, ValueInput):
                (shared if given.shared else whole).append(self.groups[given.address].values(given))
            elif isinstance(given, MatchInput):
                match, gate = self._match(given)
                shared.append(match.rows(gate))
            elif isinstance(given, LabelInput):
                shared += self.groups[given.address].labels(given)
        return whole, shared

    def _match(self, given: MatchInput) -> tuple[Any, Tensor]:
        """Its Match, and its gate, which is closed while either field is new."""
        leaf = self.leaves[given.address]
        assert leaf.matches is not None
        return leaf.matches[key_of(given.above)], leaf.gate * self.leaves[given.above].gate

    def _held(self, given: PointingInput, tokens: Mapping[str, Tensor]) -> Held:
        fields = {}
        for each in given.fields:
            leaf = self.leaves[each.address]
            assert leaf.role is not None
            own = tokens[leaf.leaf.parent.address]
            own = own if each.items is None else own.index_select(0, each.items)
            fields[each.address] = HeldItems(own + leaf.role, each.labels, each.owners)
        return Held(fields, given.records, given.candidates)

    def decode(self, address: str, tokens: Mapping[str, Tensor], positions: Positions, extras: Extras) -> Prediction:
        node = self.leaves[address]
        index, own = positions.selected, tokens[node.leaf.parent.address]
        ancestors = [own if index.shape[0] == own.shape[0] else own.index_select(0, index)]
        for child, branch in pairwise(node.leaf.ancestors):
            index = extras.layouts[child.address].owner[index]
            ancestors.append(tokens[branch.address].index_select(0, index))
        if self.training and (dropout := self.schema.dropout if self.dropout is None else self.dropout):
            ancestors = [functional.dropout(each, dropout) for each in ancestors]
        paths = ((self.leaves[field].counts, given) for field, given in extras.counts.items())
        scores = [each[key](given) for each, given in paths if each and (key := key_of(address)) in each]
        pointing = extras.pointing.get(address)
        return node.decode(
            ancestors,
            positions,
            held=None if pointing is None else self._held(pointing, tokens),
            new_labels=extras.new_labels.get(address, ()),
            counted=sum(scores[1:], scores[0]).index_select(0, index) if scores else None,
        )
