"""What the network is given: tensors on its device, with every choice that depends on their values made already."""

from dataclasses import dataclass
from typing import TypeAlias

from torch import Tensor

from relflow.datatype.pointer import Candidates
from relflow.structs.geometry import Movable
from relflow.structs.packages import TensorInput
from relflow_runtime.network.attention import Buckets
from relflow_runtime.network.item_pool import Lists
from relflow_runtime.network.segments import Lookup, Segments


@dataclass(frozen=True, eq=False)
class LeafInput(Movable):
    """A leaf that is embedded on its own."""

    address: str
    inputs: TensorInput
    state: int | None  # the state of all the inputs, if they have the same
    shared: bool  # its vectors are rows for the branch's lookup, followed by a row of zeros; otherwise one an item


@dataclass(frozen=True, eq=False)
class BlankInput(Movable):
    """A leaf that gives every item only the vector of the masked state."""

    address: str


@dataclass(frozen=True, eq=False)
class ValueInput(Movable):
    """The fields of a LinearGroup."""

    address: str  # of the first
    content: Tensor  # (fields, values)
    states: Tensor  # (fields, states, values) one-hot
    nulls: bool
    shared: bool  # the values are each field's distinct ones, and become rows for the lookup, field by field


@dataclass(frozen=True, eq=False)
class LabelInput(Movable):
    """The fields of a TableGroup. The lookup's rows are the known labels, then each field's states."""

    address: str  # of the first
    slots: Tensor  # (labels,) the distinct known slots, field by field, and in training ascending
    sizes: list[int]  # how many each field has
    fields: Tensor  # (labels,) the field of each


@dataclass(frozen=True, eq=False)
class MatchInput(Movable):
    """The items in which a field has a label of a field above it. The lookup's rows are a mark, and zeros."""

    address: str
    above: str
    items: Tensor  # (matches,) ascending
    by_ancestor: Segments  # of the matches
    counts: Tensor  # (ancestors,)
    last: Tensor  # (ancestors,) a place in `items`, or one past them


@dataclass(frozen=True, eq=False)
class CountInput(Movable):
    """The counts of one field's labels, as a sparse matrix with a row for each record."""

    owners: Tensor
    places: Tensor
    values: Tensor
    records: int


@dataclass(frozen=True, eq=False)
class KindInput(Movable):
    """A list's items by the label that says what kind each is. It adds no rows to the lookup."""

    address: str
    weights: Tensor  # (items,) one over the items of its kind in its list
    by_parent: Segments  # of the items
    last: Tensor  # (kinds in all lists,) the last item of each
    last_by_parent: Segments


@dataclass(frozen=True, eq=False)
class HeldInput(Movable):
    """One field's visible labels."""

    address: str
    items: Tensor | None  # (n,) None stands for each item once
    labels: Tensor  # (n,)
    owners: Tensor  # (n,)


@dataclass(frozen=True, eq=False)
class PointingInput(Movable):
    """All of a `Held` but the tokens."""

    fields: tuple[HeldInput, ...]
    records: Tensor
    candidates: Candidates


Input: TypeAlias = LeafInput | BlankInput | ValueInput | LabelInput | MatchInput | KindInput


@dataclass(frozen=True, eq=False)
class Layout(Movable):
    """One branch. The lookup's rows are those of the parents and the positions, then those of the shared inputs."""

    owner: Tensor  # (items,) each item's parent
    unskipped: Tensor | None  # indices into items; None stands for all
    inputs: tuple[Input, ...]
    lookup: Lookup | None
    lists: Lists | None  # unless it is the root or a struct
    buckets: Buckets | None  # if the items attend to each other
