"""Builds a leaf again under other options, around the tensors that it has learned."""

from torch import nn

from relflow.errors import SchemaError, logger
from relflow.growth.table import Table
from relflow.growth.vocabulary import Vocabulary
from relflow.schema.edits import options_of
from relflow.schema.nodes import RequestBase
from relflow.schema.tree import Schema
from relflow_runtime.mutation.shelf import SIZE, VERSION, State
from relflow_runtime.network.leaf import LeafNetwork

_DECODING = ("decoder.", "state_head.")


def carry(state: State, old: LeafNetwork | None, new: LeafNetwork) -> State:
    """Give `new` what it can use of `state`, without copying it or changing `old`. Return the rest."""
    own = new.state_dict(keep_vars=True)
    taken = {name: state[name] for name in own if name in state}
    tables = {name: each for name, each in new.named_modules() if isinstance(each, Table)}
    growing = {id(table.weight) for table in tables.values()}
    held = {id(tensor) for tensor in (*new.parameters(), *new.buffers())}
    for name, tensor in taken.items():
        fixed = slice(int(id(own[name]) in growing), None)
        if id(own[name]) in held and own[name].shape[fixed] == tensor.shape[fixed]:
            own[name].data = tensor  # Loading then finds nothing to copy.
    shared = () if old is None else _share_vocabularies(old, new)
    try:
        new.load_state_dict({name: each for name, each in taken.items() if not name.startswith(shared)}, strict=False)
    except RuntimeError as error:
        raise SchemaError.at(
            new.leaf.address,
            f"what this field has learned does not fit its new options. Pass reset=True to "
            f"discard it. ({str(error).splitlines()[-1].strip()})",
        ) from error
    for name, table in tables.items():
        table.size = int(state.get(name + SIZE, 0))
    for vocabulary in _vocabularies(new).values():
        for table in vocabulary._tables:
            table.reserve(vocabulary.capacity)
            table.populate(len(vocabulary))
    used = {*own, *(name + SIZE for name in tables), VERSION}
    return _worth_keeping({name: tensor for name, tensor in state.items() if name not in used}, state)


def _vocabularies(module: nn.Module) -> dict[str, Vocabulary]:
    return {name: each for name, each in module.named_modules() if isinstance(each, Vocabulary)}


def _share_vocabularies(old: LeafNetwork, new: LeafNetwork) -> tuple[str, ...]:
    """Hand the labels over as they are, since loading would index each again. Return the prefixes of their keys."""
    before, after = _vocabularies(old), _vocabularies(new)
    for name in before.keys() & after.keys():
        vars(after[name]).update(vars(before[name]), _tables=after[name]._tables)
    return tuple(f"{name}." for name in before.keys() & after.keys())


def _worth_keeping(unused: State, state: State) -> State:
    """A decoder that never met a target is still what the seed made it, and such a direct path is all zeros."""
    counted = (name for name in unused if name.startswith("counts.") and name.endswith(".records"))
    idle = tuple(name.removesuffix("records") for name in counted if not unused[name])
    unused = {name: tensor for name, tensor in unused.items() if not name.startswith(idle)}
    if "state_head.counts" not in state or not state["state_head.counts"].any():
        unused = {name: tensor for name, tensor in unused.items() if not name.startswith(_DECODING)}
    return unused and {**unused, VERSION: state[VERSION]}


def current(spare: State, leaf: RequestBase) -> State:
    """`spare`, unless another version of the datatype made it, and reading the file could not migrate it."""
    if not spare or int(spare[VERSION]) == leaf.extension.version:
        return spare
    logger.warning(
        f"{leaf.address}: its unused weights are discarded, since version {int(spare[VERSION])} of the datatype made "
        f"them and version {leaf.extension.version} is installed. Those parts start untrained."
    )
    return {}


def structural(schema: Schema, changed: RequestBase, decoded: bool) -> str | None:
    """An option of the datatype's own that differs in `changed`, and that the leaf's modules are built from.

    `decoded` says that it has a decoder on the shelf.
    """
    request, declared = schema.requests[changed.address], changed.extension.structural
    before, after = options_of(request), options_of(changed)
    differing = [
        name for name in sorted(before.keys() - RequestBase.model_fields.keys()) if before[name] != after[name]
    ]
    if declared is None:  # Nothing says that any option is safe to change.
        return next(iter(differing), None)
    built = {"Embedder", "Decoder"} if decoded or request.reconstructed or request.embed else {"Embedder"}
    return next((name for name in differing if declared.get(name) in built), None)
