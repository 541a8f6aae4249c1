"""Some rows as tensors: first encoded, which any process can do, and then bound to a model."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Final, Generic, Self, TypeVar

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray
from tensordict import TensorDict

from relflow.arrow.layouts import Indices, ranks_within
from relflow.datatype.labels import LabelField
from relflow.datatype.simple import ValueField
from relflow.datatype.tensorfield import TensorFieldBase
from relflow.growth.labels import Labels
from relflow.structs.geometry import Movable, Positions
from relflow.tokens import Strata, Tokens
from relflow_runtime.batching.grouped_fields import GroupColumns
from relflow_runtime.network.layout import CountInput, Layout, PointingInput


@dataclass(frozen=True, eq=False)
class Nesting:
    """One branch's items, and where they were in the user's data, so that output can nest as the input did.

    Skipped items have a token, but are neither counted nor pooled.
    """

    rows: Indices  # (items,)
    owner: Indices  # (items,) each item's parent, ascending
    origin: Indices  # (items,) the position in the user's list
    sizes: Indices  # (parents,) the size of that list, or -1 where it is null
    counts: Indices  # (parents,) unskipped items
    unskipped: Indices | None  # indices into items; None stands for all
    totals: Indices | None  # (parents,) the counts with the items that were cut off; None if they are the same

    @cached_property
    def around(self) -> tuple[Indices, Indices]:
        """For each item, how many unskipped ones its list has before it, and after it."""
        if self.unskipped is None:
            before = ranks_within(self.counts)
            return before, (self.counts - 1).repeat(self.counts) - before
        counted = np.bincount(self.unskipped, minlength=len(self.owner))
        before = counted.cumsum() - counted - (self.counts.cumsum() - self.counts)[self.owner]
        return before, self.counts[self.owner] - before - counted


@dataclass(frozen=True, eq=False)
class Seen:
    """A field's visible labels in all of its items, also those that `length` cuts off."""

    labels: Labels
    ids: Indices  # (n,) into the labels
    records: Indices  # (n,)


@dataclass(frozen=True, eq=False, kw_only=True)
class Encoded(Movable):
    """A microbatch: as many records as are computed at once. `microbatch[address]` is a leaf's TensorField."""

    strata: Strata
    seed: int
    fields: Mapping[str, TensorFieldBase]  # of the leaves that are in no group
    positions: Mapping[str, Positions]  # of the same
    groups: tuple[GroupColumns, ...]
    nesting: Mapping[str, Nesting]
    observations: Mapping[str, Any]
    sources: Mapping[str, pa.DataType]
    #: For those of the schema's `read_uncut` fields that lost items.
    seen: Mapping[str, Seen] = field(default_factory=dict)
    #: `(rows,)` each record's sample weight, if the run has any.
    weights: NDArray[np.float64] | None = None
    #: For each target, this microbatch's share of the positions that the whole batch selects. Absent means all.
    shares: Mapping[str, float] = field(default_factory=dict)

    @property
    def rows(self) -> Indices:
        return self.nesting["/"].rows

    def keys(self) -> list[str]:
        return [*self.fields, *(address for group in self.groups for address in group.addresses)]

    def __getitem__(self, address: str) -> Any:
        for group in () if address in self.fields else self.groups:
            if address in group.addresses:
                return _field(group, group.addresses.index(address)).to(self.device)
        return self.fields[address]

    @property
    def device(self) -> torch.device:
        return torch.device("cpu")


@dataclass(frozen=True, eq=False, kw_only=True)
class Bound(Encoded):
    """A microbatch whose labels are slots, and which is laid out for the network on its device."""

    layouts: Mapping[str, Layout]
    counts: Mapping[str, CountInput]
    #: For each decoded leaf that names a vocabulary: the labels that its records hold, and those that are unknown.
    pointing: Mapping[str, PointingInput]
    new_labels: Mapping[str, list[Any]]
    #: For each target that has members beside the network, its `Prediction.blend`.
    blends: Mapping[str, Callable[[torch.Tensor], torch.Tensor]] = field(default_factory=dict)

    @property
    def device(self) -> torch.device:
        return self.layouts["/"].owner.device


class _Values(ValueField):
    @classmethod
    def encode(cls, field: Any, request: Any, context: Any) -> Any:
        raise NotImplementedError("A group's column has been encoded already.")


def _field(group: GroupColumns, at: int) -> TensorFieldBase:
    """One column of a group, as the field would be on its own."""
    content, valued = torch.tensor(group.content[at]), torch.tensor(group.valued[at])
    answers = torch.full_like(content, 0 if group.labels is None else -1)
    return (_Values if group.labels is None else LabelField)(
        state=torch.where(valued, Tokens.valued, Tokens.null),
        content=content,
        present=torch.ones_like(valued),
        trainable=torch.zeros_like(valued),
        inferred=torch.zeros_like(valued),
        targets=TensorDict({"state": torch.full(valued.shape, Tokens.masked), "content": answers}, valued.shape),
        labels=group.labels and group.labels[at],
    )


@dataclass(frozen=True)
class Origin:
    """How a batch's rows came from the user's."""

    steps: tuple[str, ...] = ()  # in training, the names of the preprocess steps
    columns: pa.Schema | None = None  # in training, the columns that were read for them or the schema
    placement: pa.Array | None = None  # in prediction, each given row's position among those left by steps, or null


Part = TypeVar("Part", bound=Encoded, covariant=True)


class Batch(Generic[Part]):
    """The rows of one step, in one microbatch or several. `batch[address]` is a leaf's TensorField in the first.

    Not a Mapping or a dataclass, which Lightning would take apart and fail to put together.
    """

    def __init__(self, parts: "list[Part] | tuple[Part, ...]", origin: Origin = Origin()) -> None:
        self.parts: Final = tuple(parts)
        self.origin: Final = origin

    def __getitem__(self, address: str) -> Any:
        return self.parts[0][address]

    def __iter__(self) -> Iterator[str]:
        return iter(self.keys())

    def __contains__(self, address: str) -> bool:
        return address in self.keys()

    def keys(self) -> list[str]:
        return self.parts[0].keys()

    @property
    def strata(self) -> Strata:
        return self.parts[0].strata

    @property
    def nesting(self) -> Mapping[str, Nesting]:
        return self.parts[0].nesting

    @property
    def rows(self) -> Indices:
        """The rows of the user's data that this batch holds."""
        return np.concatenate([part.rows for part in self.parts])

    def changed(self, **changes: Any) -> Self:
        """A copy with these attributes changed in every microbatch."""
        return type(self)([replace(part, **changes) for part in self.parts], self.origin)

    def to(self, device: torch.device, non_blocking: bool = False) -> Self:
        """Only what is bound moves. Binding needs the rest on the CPU, and moves it then."""
        return type(self)([part.to(device) if isinstance(part, Bound) else part for part in self.parts], self.origin)
