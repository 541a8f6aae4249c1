"""State that one leaf holds for the sake of others, and that is discarded with either side."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass

from relflow.runtime.mutation.shelf import State
from relflow.runtime.network.leaf import LeafNetwork, key_of
from relflow.schema.tree import Schema

_PREFIXES = ("counts.", "kinds.")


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
    return {name: tensor.data for name, tensor in (*spare.items(), *own) if name.startswith(_PREFIXES)}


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
    rest = {name: tensor for name, tensor in state.items() if not name.startswith(_PREFIXES)}
    return rest | {name: tensor for each in links for name, tensor in each.items()}


def same(first: State, second: State) -> bool:
    return first.keys() == second.keys() and all(first[name].is_set_to(second[name]) for name in first)


def _under(state: State, prefix: str) -> State:
    return {name: tensor for name, tensor in state.items() if name.startswith(prefix)}
