"""Learned state that one leaf holds for others, and state that is set aside until the schema uses it again."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from relflow.growth.table import Table
from relflow.schema.tree import Schema
from relflow_runtime.network.leaf import LeafNetwork, key_of

State = dict[str, Tensor]

#: Ends the key of how many of a table's rows belong to labels. A vocabulary may grow while the table is shelved.
SIZE = ".size"
#: The key of the version of the datatype that made the state.
VERSION = "version"


def _state_of(module: LeafNetwork) -> State:
    """A leaf's state, which shares the module's memory."""
    sizes = {name + SIZE: torch.tensor(each.size) for name, each in module.named_modules() if isinstance(each, Table)}
    return {**module.state_dict(), **sizes, VERSION: torch.tensor(module.leaf.extension.version)}


def state_at(address: str, leaves: dict[str, LeafNetwork], spare: dict[str, State]) -> State:
    """All that is held for a leaf, in its module or beside it."""
    return spare.get(address, {}) | (_state_of(leaves[address]) if address in leaves else {})


class Shelf(nn.Module):
    """Holds inactive leaves, and the decoders of former targets. They are in `state_dict()`, and never train."""

    def __init__(self) -> None:
        super().__init__()
        #: Inactive leaves as they were, so that putting one back costs nothing.
        self.leaves: dict[str, LeafNetwork] = {}
        #: Tensors that no module holds, by the address of their leaf.
        self.spare: dict[str, State] = {}
        #: The names of each leaf's frozen parameters. Like `requires_grad`, this is not saved.
        self.frozen: dict[str, set[str]] = {}

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        for address in sorted({*self.leaves, *self.spare}):
            state = state_at(address, self.leaves, self.spare)
            destination.update({f"{prefix}{key_of(address)}.{name}": state[name] for name in sorted(state)})

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
        self.leaves, self.spare = {}, {}
        for key, tensor in state_dict.items():
            if key.startswith(prefix):
                escaped, name = key.removeprefix(prefix).split(".", 1)
                self.spare.setdefault(escaped.replace("~2", "."), {})[name] = tensor.clone()


_LINK_PREFIXES = ("counts.", "kinds.")


@dataclass(frozen=True)
class Link:
    """A direct path to a target, or a pool by kind for the fields that refer to a label."""

    holder: str
    others: tuple[str, ...]

    def ends_with(self, addresses: Collection[str]) -> bool:
        return self.holder in addresses or (bool(self.others) and all(each in addresses for each in self.others))


def linked(module: LeafNetwork | None, spare: State) -> State:
    """A leaf's tensors that belong to links."""
    own = () if module is None else (*module.named_parameters(), *module.named_buffers())
    return {name: tensor.data for name, tensor in (*spare.items(), *own) if name.startswith(_LINK_PREFIXES)}


def links_of(schema: Schema, address: str, state: State) -> Iterator[tuple[Link, State]]:
    """`linked` tensors, link by link."""
    keys = {key_of(each): each for each in schema.requests} if state else {}
    for key in {name.split(".")[1] for name in state if name.startswith("counts.")} & keys.keys():
        yield Link(address, (keys[key],)), _under(state, f"counts.{key}.")
    if pool := _under(state, "kinds."):
        readers = tuple(other for other, leaf in schema.requests.items() if address in leaf.references())
        yield Link(address, readers), pool


def relinked(state: State, links: Iterable[State]) -> State:
    """A leaf's state, with these links in place of its own."""
    rest = {name: tensor for name, tensor in state.items() if not name.startswith(_LINK_PREFIXES)}
    return rest | {name: tensor for each in links for name, tensor in each.items()}


def same(first: State, second: State) -> bool:
    return first.keys() == second.keys() and all(first[name].is_set_to(second[name]) for name in first)


def _under(state: State, prefix: str) -> State:
    return {name: tensor for name, tensor in state.items() if name.startswith(prefix)}
