"""Learned state that the present schema does not use, kept for when it does again."""

from typing import Any

import torch
from torch import Tensor, nn

from relflow.growth.table import Table
from relflow.runtime.network.leaf import LeafNetwork, key_of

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
