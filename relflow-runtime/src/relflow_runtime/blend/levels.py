"""What the members see of some records: the numbers and labels that each field's datatype offers them."""

from collections.abc import Callable, Container, Iterator
from typing import Any, Protocol

import numpy as np

from relflow.arrow.layouts import Flags, Indices
from relflow.growth.labels import Labels
from relflow.schema.nodes import Branch, RequestBase
from relflow.schema.tree import Schema
from relflow.tokens import VALUED
from relflow_data.tabular.arrays import NUMPY, Array, Arrays
from relflow_data.tabular.levels import LARGEST, Level
from relflow_runtime.batching.batch import Encoded

#: From a field's address and a batch's labels to the members' code for each, or -1.
Coder = Callable[[str, Labels], Indices]


class Reading(Protocol):
    """Some records' fields, in a batch or in an exported graph. The arrays are as a `Level` has them."""

    arrays: Arrays

    def count(self, branch: Branch) -> Any: ...

    def nesting(self, branch: Branch) -> dict[str, Array]:
        """A list's `owner`, `sizes`, `after` and `counted`."""

    def numbers(self, leaf: RequestBase) -> Array: ...

    def codes(self, leaf: RequestBase) -> Array: ...

    def members(self, leaf: RequestBase) -> Level:
        """A field with several labels at each position, as a list that has no order."""

    def matches(self, leaf: RequestBase, above: RequestBase) -> Array:
        """Whether each item has the label that its record has in `above`."""


def readable(schema: Schema) -> tuple[str, ...]:
    """The addresses of the lists and the inputs that members can learn from."""
    lists = (each for each in schema.branches.values() if not any(mask.always for mask in each.reaching_masks))
    inputs = (leaf for leaf in schema.leaves if leaf.extension.features and not leaf.always_hidden)
    return tuple(str(node.address) for node in (*lists, *inputs))


def level_of(branch: Branch, fields: Container[str], reading: Reading) -> Level:
    """The records, or a list's items, with those of their `fields` that are in it or in its structs."""
    nodes = [node for node in _own_nodes(branch) if node.address in fields]
    leaves = [node for node in nodes if isinstance(node, RequestBase)]
    numbers, single, several = (
        [leaf for leaf in leaves if leaf.extension.features == kind] for kind in ("numbers", "label", "labels")
    )
    # `nest` names an age so. Any other column that falls along the lists is taken for one too.
    numbers.sort(key=lambda leaf: not leaf.name.endswith("_ago"))
    lists = [level_of(node, fields, reading) for node in nodes if isinstance(node, Branch)]
    matches: dict[str, Array] = {}
    for leaf in single if branch.ancestors else ():
        for above in leaf.matched_leaves:
            if above.address in fields and len(above.enclosing_scopes) == 1 and above.extension.features == "label":
                matches[f"{above.address} in {leaf.address}"] = reading.matches(leaf, above)
    return Level(
        reading.count(branch),
        reading.arrays.cat([reading.numbers(leaf) for leaf in numbers]) if numbers else None,
        tuple(map(reading.codes, single)),
        (*lists, *map(reading.members, several)),
        age=0 if numbers and numbers[0].name.endswith("_ago") else None,
        matches=matches,
        **(reading.nesting(branch) if branch.ancestors else {}),
    )


def _own_nodes(branch: Branch) -> Iterator[Branch | RequestBase]:
    yield from branch.leaves
    for child in branch.branches:
        yield from _own_nodes(child) if child.length is None else (child,)


class BatchReading:
    """Reads a microbatch before it is bound, so it needs nothing that the network has learned."""

    arrays = NUMPY

    def __init__(self, part: Encoded, coder: Coder) -> None:
        self.part, self.coder = part, coder
        self._grouped = {address: (group, at) for group in part.groups for at, address in enumerate(group.addresses)}

    def count(self, branch: Branch) -> int:
        return len(self.part.nesting[branch.address].rows)

    def nesting(self, branch: Branch) -> dict[str, Array]:
        items, counted = self.part.nesting[branch.address], None
        if items.unskipped is not None:
            counted = np.zeros(len(items.owner), np.bool_)
            counted[items.unskipped] = True
        sizes = items.counts if items.totals is None else items.totals
        return {"owner": items.owner, "sizes": sizes, "after": items.around[1], "counted": counted}

    def numbers(self, leaf: RequestBase) -> Array:
        content, valued, _ = self._column(leaf)
        columns = content[None] if content.ndim == 1 else content.T
        return np.where(valued, columns.astype(np.float64).clip(-LARGEST, LARGEST), np.nan).astype(np.float32)

    def codes(self, leaf: RequestBase) -> Array:
        ids, valued, labels = self._column(leaf)
        ids = np.where(valued, ids, -1)
        return ids if labels is None else np.append(self.coder(leaf.address, labels), -1)[ids]

    def members(self, leaf: RequestBase) -> Level:
        field: Any = self.part.fields[leaf.address]
        (places, ids), slots = field.held, self.part.positions[leaf.address].slots
        owner = places if slots is None else slots.numpy().searchsorted(places)
        sizes = np.bincount(owner, minlength=self.count(leaf.parent))
        return Level(len(ids), labels=(self.coder(leaf.address, field.labels)[ids],), owner=owner, sizes=sizes)

    def matches(self, leaf: RequestBase, above: RequestBase) -> Array:
        (ids, valued, labels), (wanted, asked, theirs) = self._column(leaf), self._column(above)
        assert labels is not None
        assert theirs is not None
        numbers = dict(zip(theirs.objects.tolist(), range(len(theirs.objects)), strict=True))
        among = np.array([numbers.get(label, -1) for label in labels.objects.tolist()] + [-1])
        records = np.arange(len(ids))
        for branch in leaf.ancestors[:-1]:
            records = self.part.nesting[branch.address].owner[records]
        return among[np.where(valued, ids, -1)] == np.where(asked, wanted, -2)[records]

    def _column(self, leaf: RequestBase) -> tuple[np.ndarray, Flags, Labels | None]:
        """For each item its content and whether it has a value; and the labels, if the content is ids of those."""
        if leaf.address in self._grouped:
            group, at = self._grouped[leaf.address]
            return group.content[at], group.valued[at], None if group.labels is None else group.labels[at]
        field, slots = self.part.fields[leaf.address], self.part.positions[leaf.address].slots
        inputs = field.inputs(slots)
        return inputs.content.numpy(), inputs.state.numpy() == VALUED, getattr(field, "labels", None)
