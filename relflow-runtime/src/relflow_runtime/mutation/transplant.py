"""Moves what a network has learned to another schema."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any, Self, TypeVar

from torch import nn

from relflow.errors import SchemaError
from relflow.growth.extra_state import from_bytes
from relflow.random_draws import derive
from relflow.schema.edits import options_of
from relflow.schema.nodes import Node, RequestBase
from relflow.schema.selection import enclosed, nodes_of
from relflow.schema.tree import Schema
from relflow_runtime.mutation import rebuilt_leaves
from relflow_runtime.mutation.shelf import (
    SIZE,
    VERSION,
    Link,
    Shelf,
    State,
    linked,
    links_of,
    relinked,
    same,
    state_at,
)
from relflow_runtime.network.branch import BranchNetwork
from relflow_runtime.network.leaf import LeafNetwork, key_of
from relflow_runtime.network.network import Network
from relflow_runtime.network.shared_vocabularies import shared_tables
from relflow_runtime.network.torch_state import seeded

_Key = TypeVar("_Key", str, Link)


@dataclass(frozen=True)
class Parts:
    """All that a model has learned, in use or shelved, by address."""

    branches: dict[str, BranchNetwork]
    leaves: dict[str, LeafNetwork]
    spare: dict[str, State]
    frozen: dict[str, set[str]]
    links: dict[Link, State]

    @classmethod
    def of(cls, network: Network, shelf: Shelf) -> Self:
        frozen = dict(shelf.frozen)
        leaves = shelf.leaves | network.leaves
        for address, module in leaves.items():
            trains = {name: parameter.requires_grad for name, parameter in module.named_parameters()}
            # Shared rows may be frozen for the sake of another field.
            trains |= {f"{name}.weight": module.gate.requires_grad for name in shared_tables(module)}
            frozen[address] = {name for name in {*trains, *frozen.get(address, ())} if not trains.get(name)}
        requests = network.schema.requests
        spare = {address: rebuilt_leaves.current(state, requests[address]) for address, state in shelf.spare.items()}
        held = {address: linked(leaves.get(address), spare.get(address, {})) for address in {*leaves, *spare}}
        links = dict(pair for address, own in held.items() for pair in links_of(network.schema, address, own))
        return cls(dict(network.branches), leaves, spare, frozen, links)

    def without(self, addresses: Collection[str]) -> Self:
        """These parts, less what was learned at `addresses`."""
        return replace(self, **{name: _omit(held, addresses) for name, held in vars(self).items()})

    def restoring(self, earlier: Self, addresses: Collection[str]) -> Self:
        """These parts, with the `earlier` ones at `addresses`."""
        restored = {
            name: held | {address: part for address, part in vars(earlier)[name].items() if _among(address, addresses)}
            for name, held in vars(self.without(addresses)).items()
        }
        return replace(self, **restored)

    def settled(self, schema: Schema) -> Self:
        """These parts, with each leaf's links as `links` has them, less those to fields that `schema` lacks."""
        gone = {each for link in self.links for each in link.others if each not in schema.requests}
        wanted: defaultdict[str, list[State]] = defaultdict(list)
        for link, state in _omit(self.links, gone).items():
            wanted[link.holder].append(state)
        changed = {
            address: relinked(self.state(address), wanted[address])
            for address in {*self.leaves, *self.spare}
            if not same(linked(self.leaves.get(address), self.spare.get(address, {})), relinked({}, wanted[address]))
        }
        return replace(self, leaves=_omit(self.leaves, changed), spare=self.spare | changed)

    def state(self, address: str) -> State:
        return state_at(address, self.leaves, self.spare)


def _among(key: str | Link, addresses: Collection[str]) -> bool:
    return key.ends_with(addresses) if isinstance(key, Link) else key in addresses


def _omit(held: dict[_Key, Any], addresses: Collection[str]) -> dict[_Key, Any]:
    return {key: part for key, part in held.items() if not _among(key, addresses)}


def invalidated(
    parts: Parts, before: Schema, after: Schema, addresses: Collection[str], reset: bool | None
) -> set[str]:
    """Where new options leave the learned state without a use. That is an error unless `reset` allows it."""
    old, new = nodes_of(before), nodes_of(after)
    if reset:
        return enclosed(new[address] for address in addresses)
    lost: set[str] = set()
    for address in addresses:
        if address in after.branches:
            if (before.branches[address].length is None) == (after.branches[address].length is None):
                continue
            reason, remedy = "a list and a struct have different weights", ""
        elif reset is None and (option := _structural(parts, before, after.requests[address])):
            reason = f"{option}= decides the shape or the meaning of what this field has learned"
            remedy = ", or reset=False if it still holds under the new value"
        else:
            continue
        within = enclosed([old[address]])
        if any(_has_learned(parts.state(each)) for each in within):
            raise SchemaError.at(address, f"{reason}. Pass reset=True to discard what was learned{remedy}.")
        lost |= within
    return lost


def forget_misfits(shelf: Shelf, left: Schema, schema: Schema, kept: Collection[str]) -> None:
    """Discard the decoders that began under options of `left`, and would have another meaning in `schema`."""
    for address in shelf.spare.keys() - set(kept):
        if rebuilt_leaves.structural(left, schema.requests[address], decoded=True):
            del shelf.spare[address]


def _structural(parts: Parts, before: Schema, changed: RequestBase) -> str | None:
    decoded = any(name.startswith("decoder.") for name in parts.spare.get(changed.address, ()))
    return rebuilt_leaves.structural(before, changed, decoded)


def _has_learned(state: State) -> bool:
    """Whether a leaf has met a value, or has been given labels."""
    met = "source.type" in state and from_bytes(state["source.type"]).num_columns > 0
    return met or any(tensor.any() for name, tensor in state.items() if name.endswith(SIZE))


def transplant(network: Network, shelf: Shelf, schema: Schema, parts: Parts) -> None:
    """Make `network` the network of `schema`, from `parts` where there are any. If this fails, nothing has changed."""
    parts = parts.settled(schema)
    branches = {address: parts.branches.get(address) or _branch(schema, address, parts) for address in schema.branches}
    leaves: dict[str, LeafNetwork] = {}
    spare = {address: state for address, state in parts.spare.items() if address in schema.requests}
    for leaf in schema.leaves:
        leaves[leaf.address], spare[leaf.address] = _leaf(schema, leaf, parts)
    modules: dict[str, nn.Module] = {**branches, **leaves}
    arriving = {address: each for address, each in modules.items() if network._modules.get(key_of(address)) is not each}
    like = network.branches["/"].block.out.bias
    for address, module in arriving.items():
        # A needless cast would round the statistics that are kept in double.
        cast = any(parameter.dtype != like.dtype for parameter in module.parameters())
        module.to(like.device, like.dtype if cast else None).train(network.training)
        for name, parameter in module.named_parameters():
            parameter.requires_grad &= name not in parts.frozen.get(address, ())

    nodes = nodes_of(schema)
    network.assemble(schema, branches, leaves)
    for module in leaves.values():
        _rebind(module, schema, nodes)
    shelf.leaves = {address: each for address, each in _omit(parts.leaves, leaves).items() if address in nodes}
    shelf.spare = {address: kept for address, state in spare.items() if (kept := _without_orphans(state, schema))}
    shelf.frozen = {address: names for address, names in parts.frozen.items() if address in nodes}


def _without_orphans(spare: State, schema: Schema) -> State:
    """`spare`, less what it learned by matching fields that have since been deleted."""
    orphans = {name for name in spare if name.startswith("matches.")}
    if orphans:
        declared = {key_of(address) for address in schema.requests}
        orphans = {name for name in orphans if name.split(".")[1] not in declared}
    return _omit(spare, orphans) if spare.keys() - orphans - {VERSION} else {}


def _branch(schema: Schema, address: str, parts: Parts) -> BranchNetwork:
    with seeded(derive(schema.seed, address)):
        module = BranchNetwork(schema, schema.branches[address])
    _zero_gate(module, schema.branches[address], parts)
    return module


def _leaf(schema: Schema, leaf: RequestBase, parts: Parts) -> tuple[LeafNetwork, State]:
    """The leaf's module, and the state that it has no place for."""
    old = parts.leaves.get(leaf.address)
    if old is not None and _build_inputs(old.leaf) == _build_inputs(leaf) and _paths_fit(old, schema):
        return old, parts.spare.get(leaf.address, {})
    module, state = LeafNetwork(schema, leaf), parts.state(leaf.address)
    if old is not None and old.leaf.vocabulary_name != leaf.vocabulary_name:
        state = {name: tensor.clone() for name, tensor in state.items()}  # The fields that it leaves keep their rows.
    if state:
        if module.kinds is not None:
            module.kinds.out.weight.data.zero_()  # The leaf's gate is open, and a new pool must change nothing yet.
        return module, rebuilt_leaves.carry(state, old, module)
    _zero_gate(module, leaf, parts)
    return module, {}


def _build_inputs(leaf: RequestBase) -> tuple[object, ...]:
    return (
        options_of(leaf),
        [(branch.length, branch.mask) for branch in leaf.ancestors],
        [(each.address, len(each.enclosing_scopes)) for each in leaf.matched_leaves],
    )


def _paths_fit(module: LeafNetwork, schema: Schema) -> bool:
    """Whether it has the paths for its labels that the rest of the schema asks of it."""
    targets = [key_of(target.address) for target in module.counted_for(schema)]
    return list(module.counts or ()) == targets and (module.kinds is not None) == module.tells_kinds(schema)


def _zero_gate(module: BranchNetwork | LeafNetwork, node: Node, parts: Parts) -> None:
    """Make a new node add nothing to a trained parent, so that no prediction changes before it is trained.

    Through a shared vocabulary, a field also adds to the branches above its parent.
    """
    shares = isinstance(node, RequestBase) and node.vocabulary_name is not None
    if any(branch.address in parts.branches for branch in (node.ancestors if shares else node.ancestors[:1])):
        module.gate.data.zero_()


def open_gates(network: Network) -> None:
    """Set the gates that are still zero to one, as training starts. A hidden leaf has nothing to pass.

    An optimizer takes hundreds of steps to open one, and the rest of the network overfits in the meantime.
    """
    branches = [module for address, module in network.branches.items() if address != "/"]
    leaves = [module for module in network.leaves.values() if not module.leaf.always_hidden]
    for gate in (module.gate for modules in (branches, leaves) for module in modules):
        if gate.requires_grad and not gate.any():
            gate.data.fill_(1)


def _rebind(module: LeafNetwork, schema: Schema, nodes: dict[str, Node]) -> None:
    """Replace the schema and the bound nodes that a datatype's modules hold."""
    for each in module.modules():
        for name, value in vars(each).items():
            kinds = type(value).__mro__  # isinstance is slow for pydantic's classes.
            if Schema in kinds:
                vars(each)[name] = schema
            elif Node in kinds and value._place is not None:
                vars(each)[name] = nodes.get(value.address, value)
