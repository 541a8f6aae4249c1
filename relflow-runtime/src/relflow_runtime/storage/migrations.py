"""Upgrades a stored model as it is read: first core's format, a step at a time, then each field by its datatype.

No module fills in a missing tensor as it loads. To change what is stored, raise `FORMAT` and add a step to `_STEPS`.
"""

import copy
import inspect
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from relflow.address import Address
from relflow.errors import PluginError
from relflow.plugins.extension import Extension
from relflow.plugins.registry import registry
from relflow_runtime.mutation.shelf import VERSION
from relflow_runtime.network.leaf import key_of
from relflow_runtime.storage.header import FORMAT

State = dict[str, Tensor]
#: A header, or one node of its schema.
Json = dict[str, Any]


def upgrade(header: Json, state: State) -> tuple[Json, State]:
    """A header and its tensors, in use or shelved, as this relflow and its datatypes would have written them."""
    header, state = {**header, "schema": copy.deepcopy(header["schema"])}, dict(state)
    for earlier in range(header["format"], FORMAT):
        _STEPS[earlier](header, state)
    by_node: dict[str, State] = defaultdict(dict)
    for key, tensor in state.items():
        by_node[_node_of(key)][key] = tensor
    for address, options, ancestors in _nodes(header["schema"]):
        if options["type"] != "branch":
            _upgrade_field(address, options, ancestors, header["fields"][address], by_node[key_of(address)])
    return {**header, "format": FORMAT}, {key: tensor for own in by_node.values() for key, tensor in own.items()}


def _node_of(key: str) -> str:
    """The escaped address in a key such as `network./orders/sku.gate` or `shelf./city.gate`."""
    return key.partition(".")[2].partition(".")[0]


def _nodes(
    branch: Json, names: tuple[str, ...] = (), above: tuple[Json, ...] = ()
) -> Iterator[tuple[Address, Json, tuple[Json, ...]]]:
    """Each node beneath `branch`: its address, its options, and those of the branches around it, nearest first."""
    for name, node in branch["fields"].items():
        yield Address(*names, name), node, (branch, *above)
        if node["type"] == "branch":
            yield from _nodes(node, (*names, name), (branch, *above))


# Core's formats. A step changes its arguments in place, and an option that it leaves out takes its default.


def _from_format_1(header: Json, state: State) -> None:
    header["preprocess"] = []


def _from_format_2(header: Json, state: State) -> None:
    """Blocks were not damped at first, and every decoder normalised its input.

    A file of format 2 may still lack the tensors that say so, in a part that was shelved under format 1.
    """
    header["schema"]["edition"] = 1
    inner = (address for address, node, _ in _nodes(header["schema"]) if node["type"] == "branch")
    branches = {key_of(address) for address in ("/", *inner)}
    for key in list(state):
        if found := re.fullmatch(r"(.*\.ancestor_pool\.)norm\.weight", key, re.DOTALL):
            state.setdefault(found[1] + "normalizes", torch.tensor(True))
            state.setdefault(found[1] + "block.strength", torch.tensor(1.0))
        elif key.endswith(".block.out.weight") and _node_of(key) in branches:
            state.setdefault(key.removesuffix("out.weight") + "strength", torch.tensor(1.0))


def _from_format_3(header: Json, state: State) -> None:
    """Format 4 may have members beside the network, which an earlier relflow would pass over."""


#: By the format that each step upgrades to the next.
_STEPS: dict[int, Callable[[Json, State], None]] = {1: _from_format_1, 2: _from_format_2, 3: _from_format_3}


# The datatypes' versions.


def _upgrade_field(address: Address, options: Json, ancestors: tuple[Json, ...], origin: Json, state: State) -> None:
    """Show `migrate` the field's tensors together, and put each back in the network or on the shelf."""
    version, extension = origin["version"], _extension(address, options["type"], origin)
    if version == extension.version:
        return
    used, shelf = f"network.{key_of(address)}.", f"shelf.{key_of(address)}."
    # What yet another version shelved fits neither these options nor the tensors in use. Mutation discards it.
    shelved = shelf + VERSION in state and int(state[shelf + VERSION]) == version
    places = (shelf, used) if shelved else (used,)
    homes = {
        key.removeprefix(place): place
        for place in places
        for key in state
        if key.startswith((place + "embedder.", place + "decoder."))
    }
    # A new tensor joins its component. Every leaf has a gate, and every decoder a pool.
    marks = {"embedder": "gate", "decoder": "decoder.ancestor_pool.norm.weight"}
    components = {name: place for place in places for name, mark in marks.items() if place + mark in state}
    own = {name: state.pop(place + name) for name, place in homes.items()}
    changed, tensors = _migrated(extension, address, version, dict(options), own, ancestors)
    options.clear()
    options.update(changed)
    for name, tensor in tensors.items():
        if home := homes.get(name) or components.get(name.partition(".")[0]):
            state[home + name] = tensor
    if shelved:
        state[shelf + VERSION] = torch.tensor(extension.version)


def _extension(address: Address, name: str, origin: Json) -> Extension:
    """The installed datatype, if it can read a field that `origin` saved."""
    distribution, version = origin["distribution"], origin["version"]
    if name not in registry.names():
        registry.refresh()
    if name not in registry.names():
        remedy = f"Install {distribution}" if distribution else "Import the module that defines it before loading"
        raise PluginError.at(address, f"the model needs the datatype {name!r}, which is not available. {remedy}.")
    extension: Extension = registry.get(name)
    if version > extension.version or (version < extension.version and extension.migrate is None):
        raise PluginError.at(
            address,
            f"the field was saved by version {version} of the datatype {name!r}, and version "
            f"{extension.version} is installed, which cannot migrate it. Install the release of "
            f"{distribution or 'its code'} that saved it{', or a later one' if version > extension.version else ''}.",
        )
    return extension


def _migrated(
    extension: Extension, address: Address, version: int, options: Json, own: State, ancestors: tuple[Json, ...]
) -> tuple[Json, State]:
    assert extension.migrate is not None
    try:
        asked = {"ancestors": ancestors} if "ancestors" in inspect.signature(extension.migrate).parameters else {}
        changed, tensors = extension.migrate(version, options, own, **asked)
    except Exception as error:
        raise extension.fault(
            f"migrate raised {type(error).__name__}: {error}. Install the release that saved version {version}.",
            address,
        ) from error
    return changed, tensors
