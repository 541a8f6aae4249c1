"""The Arrow types that a model expects its data in."""

from dataclasses import dataclass, field

import pyarrow as pa

from relflow.arrow.layouts import is_list
from relflow.arrow.levels import Keys
from relflow.schema.nodes import Branch
from relflow.schema.options import keys_of
from relflow_runtime.network.network import Network
from relflow_runtime.preprocessing.last_fit import TrainedWith


@dataclass
class _Place:
    """A value in a record, and what is read from within it."""

    datatype: pa.DataType | None = None
    members: dict[str, "_Place"] = field(default_factory=dict)
    items: "_Place | None" = None

    def at(self, keys: Keys) -> "_Place":
        return self.members.setdefault(str(keys[0]), _Place()).at(keys[1:]) if keys else self

    def typed(self, trained: pa.DataType) -> pa.DataType:
        """This value's type. `trained` is what the last fit had here, or null."""
        if self.datatype is not None or pa.types.is_map(trained):
            return self.datatype or trained
        if self.items is not None:
            return pa.list_(self.items.typed(trained.value_type if is_list(trained) else pa.null()))
        if not self.members:
            return trained
        known = {member.name: member.type for member in trained} if pa.types.is_struct(trained) else {}
        return pa.struct({name: place.typed(known.get(name, pa.null())) for name, place in self.members.items()})


def input_schema(network: Network, trained: TrainedWith, targets: bool) -> pa.Schema:
    schema = network.schema
    if trained.names:
        hidden = {leaf.source_keys for leaf in schema.root.leaves if leaf.always_hidden and not targets}
        return pa.schema([column for column in trained.columns if (column.name,) not in hidden])
    record = _Place()
    _mark(record, schema.root, network, targets)
    return pa.schema(record.typed(pa.struct(trained.columns)) if record.members else [])


def _mark(item: _Place, branch: Branch, network: Network, targets: bool) -> None:
    for mask in (mask for node in (branch, *branch.leaves) for mask in node.mask):
        if mask.query is not None:
            item.at(keys_of(mask.query)).datatype = pa.bool_()
    if branch.order_by is not None:
        item.at(keys_of(branch.order_by))
    for leaf in branch.leaves:
        if targets or not leaf.always_hidden:
            item.at(leaf.source_keys).datatype = network.leaves[leaf.address].source.datatype
    for child in branch.branches:
        place = item.at(child.source_keys)
        if child.length is not None:
            place.items = place = place.items or _Place()
        _mark(place, child, network, targets)
