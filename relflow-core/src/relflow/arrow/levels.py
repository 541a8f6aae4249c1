"""The items of one branch in one batch, packed: indices into Arrow data, with no padding and no copy."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from relflow.address import Address
from relflow.arrow.layouts import (
    Flags,
    Indices,
    filled,
    flags,
    is_list,
    is_scalar,
    plain,
    ranks_within,
    spans,
    stored,
    take,
)
from relflow.arrow.ordering import SortKey
from relflow.errors import DataError, closest
from relflow.random_draws import scramble

Keys = tuple[str | int, ...]
Overflow = Literal["tail", "head", "error"]
_ROOT = Address()


@dataclass(frozen=True, eq=False)
class Level:
    """Items in the order of their parents, and within a parent in the order of the data, until `ordered`."""

    address: Address
    source: pa.Array
    index: Indices  # (items,) where each item is in `source`
    rows: Indices  # (items,) the row of the user's data that each item came from
    owner: Indices  # (items,) each item's parent among the parent level's items
    origin: Indices  # (items,) each item's position in the user's list
    sizes: Indices  # (parents,) the size of the user's list; -1 where it is null
    parent: "Level | None" = None
    length: int | None = None  # None at the root and in a struct, which have one item per parent
    #: `(parents,)` if any list was cut: how many items of each count, whether or not they were kept.
    totals: Indices | None = None

    @classmethod
    def root(cls, records: pa.Array, index: Indices, rows: Indices | None = None) -> Self:
        """The chosen records of a struct array. `rows` are their numbers in the user's data, if not `index`."""
        rows = index if rows is None else rows
        ones = filled(len(rows), 1, np.int64)
        level = cls(_ROOT, records, index, rows, np.arange(len(rows)), np.zeros(len(rows), np.int64), ones)
        vars(level)["counts"] = ones.copy()
        return level

    def __len__(self) -> int:
        return len(self.index)

    @cached_property
    def counts(self) -> Indices:
        """How many items each parent keeps."""
        return np.bincount(self.owner, minlength=len(self.sizes))

    @cached_property
    def shape(self) -> tuple[int, ...]:
        """Schema geometry: the rows, then the length of every list on the way here."""
        if self.parent is None:
            return (len(self),)
        return self.parent.shape if self.length is None else (*self.parent.shape, self.length)

    @cached_property
    def slots(self) -> Indices:
        """Each item's flat position in schema geometry."""
        if self.parent is None:
            return self.owner
        return self.parent.slots[self.owner] * (self.length or 1) + ranks_within(self.counts)

    @cached_property
    def identity(self) -> NDArray[np.uint64]:
        """A hash of each item's row and path, which no choice of batches changes."""
        if self.parent is None:
            return scramble(self.rows)
        return scramble(self.parent.identity[self.owner] + self.origin.astype(np.uint64))

    @cached_property
    def records(self) -> Indices:
        """Each item's record, among those of the root level."""
        return self.owner if self.parent is None else self.parent.records[self.owner]

    def column(self, keys: Keys, address: Address) -> pa.Array:
        """The value under `keys` in each item."""
        array, index = self._follow(keys, address)
        if index is not self.index:
            return array.take(index)
        if is_scalar(array.type) and self._adjacent is not None:
            return pa.concat_arrays([array.slice(*self._adjacent)])  # A copy, as `take` gives, without an offset.
        return take(array, self._indices)

    @cached_property
    def _adjacent(self) -> tuple[int, int] | None:
        """The first item's place and their number, if each follows the last in `source`."""
        first, size = int(self.index[0]) if len(self.index) else 0, len(self.index)
        if not size or self.index[-1] != first + size - 1:
            return None
        return None if np.count_nonzero(self.index[1:] <= self.index[:-1]) else (first, size)

    @cached_property
    def _indices(self) -> pa.Array:
        return pa.array(self.index)

    def selection(self, keys: Keys, address: Address) -> Flags:
        """The items whose Boolean under `keys` is true."""
        column = self.column(keys, address)
        if not pa.types.is_boolean(column.type) and column.null_count < len(column):
            query = keys[0] if len(keys) == 1 else keys
            raise DataError.at(address, f"the mask's query {query!r} has the type {column.type}. Cast it to bool.")
        return flags(column) if pa.types.is_boolean(column.type) else np.zeros(len(self), dtype=np.bool_)

    def struct(self, keys: Keys | None, address: Address) -> "Level":
        """One child item per item. Without keys, nothing is read and all its values are null."""
        owner = np.arange(len(self))
        array, index = (pa.nulls(len(self)), owner) if keys is None else self._follow(keys, address)
        if is_list(array.type):
            raise DataError.at(address, "the data has a list here. Say how many items to keep: Branch(length=...).")
        return Level(address, array, index, self.rows, owner, np.zeros_like(owner), np.ones_like(owner), self)

    def lists(self, keys: Keys, address: Address, length: int, keep: Overflow | None = None) -> "Level":
        """Every item of the lists or maps under `keys`. `fitted` then cuts them, unless `keep` says where to now."""
        array, index = self._follow(keys, address)
        array = stored(array)
        if isinstance(array, pa.MapArray):
            source = pa.StructArray.from_arrays(array.values.flatten(), ["key", "value"])
            starts, sizes = spans(array, index)
        elif is_list(array.type):
            source = array.values
            starts, sizes = spans(array, index)
        elif array.null_count == len(array):
            source, starts, sizes = pa.nulls(0), index, np.full(len(self), -1)
        else:
            remedy = "Leave out `length` for a struct." if pa.types.is_struct(array.type) else "Declare it as a leaf."
            raise DataError.at(address, f"a Branch with a length needs a list or a map, not {array.type}. {remedy}")
        counts = np.maximum(np.minimum(sizes, length) if keep in ("tail", "head") else sizes, 0)
        owner, first = np.arange(len(self)).repeat(counts), counts - counts.cumsum()
        origin = np.arange(len(owner)) + (first + sizes - counts if keep == "tail" else first).repeat(counts)
        level = Level(address, source, starts[owner] + origin, self.rows[owner], owner, origin, sizes, self, length)
        vars(level)["counts"] = counts
        return level

    def ordered(self, keys: Keys, *, descending: bool, missing_first: bool, unread: Flags | None = None) -> "Level":
        """Each parent's items, sorted by the value under `keys`. That of an `unread` item counts as missing."""
        if unread is not None and unread.all():
            return self
        array, index = self._follow(keys, self.address, "order_by")
        values = plain(stored(array.take(pa.array(index, mask=unread))))
        key = SortKey(values, self.owner, self.rows, self.address, f"order_by={keys[0] if len(keys) == 1 else keys!r}")
        order = key.order(descending=descending, missing_first=missing_first)
        return self if order is None else replace(self, index=self.index[order], origin=self.origin[order])

    def fitted(self, overflow: Overflow, spare: Flags | None = None) -> "Level":
        """At most `length` items per parent. `spare` items only get the room that the others leave."""
        assert self.length is not None
        if self.counts.max(initial=0) <= self.length:
            return self
        needed = np.ones(len(self), dtype=np.bool_) if spare is None else ~spare
        demand = np.bincount(self.owner[needed], minlength=len(self.sizes))
        if overflow == "error" and (over := np.flatnonzero(demand[self.owner] > self.length)).size:
            raise DataError.at(
                self.address,
                f"row {self.rows[over[0]]:,} has {demand[self.owner[over[0]]]:,} items, but length is "
                f"{self.length:,}. Raise length, or choose overflow='tail' or 'head'.",
                row=self.rows[over[0]],
            )
        place = np.empty(len(self), dtype=np.int64)
        place[needed] = (
            demand[self.owner[needed]] - 1 - ranks_within(demand) if overflow == "tail" else ranks_within(demand)
        )
        place[~needed] = demand[self.owner[~needed]] + ranks_within(self.counts - demand)
        keep = np.flatnonzero(place < self.length)
        return replace(
            self, index=self.index[keep], rows=self.rows[keep], owner=self.owner[keep], origin=self.origin[keep]
        )

    def _follow(self, keys: Keys, address: Address, option: str = "query") -> tuple[pa.Array, Indices]:
        array, index = self.source, self.index
        for key in keys:
            if isinstance(array, pa.StructArray) or isinstance(array := stored(array), pa.StructArray):
                array = array.field(self._member(array.type, key, address, option))
            elif pa.types.is_map(array.type):
                array, index = _lookup(array.take(index), key, address, option), np.arange(len(index))
            elif array.null_count == len(array):
                return pa.nulls(len(index)), np.arange(len(index))
            else:
                remedy = f"Use {option}=() for the value itself."
                if is_list(array.type):
                    remedy = (
                        "Wrap the field in a Branch." if option == "query" else f"Give {option}= a key outside lists."
                    )
                raise DataError.at(address, f"cannot look up {key!r} in values of type {array.type}. {remedy}")
        return array, index

    def _member(self, struct: pa.StructType, key: str | int, address: Address, option: str) -> int:
        matches: list[int] = struct.get_all_field_indices(str(key))
        if len(matches) == 1:
            return matches[0]
        what = f"column {key!r}" if self.parent is None else f"key {key!r} in the items of {self.address}"
        if matches:
            raise DataError.at(address, f"the data has more than one {what}. Rename all but one.")
        hint = closest(str(key), (field.name for field in struct))
        raise DataError.at(address, f"the data has no {what}.{hint} Add it, as null if unknown, or change {option}=.")


def _lookup(maps: pa.Array, key: str | int, address: Address, option: str) -> pa.Array:
    try:
        return plain(pc.map_lookup(maps, pa.scalar(key, maps.type.key_type), "last"))
    except (pa.ArrowException, OverflowError) as error:
        raise DataError.at(
            address, f"the map's keys are {maps.type.key_type}, and {key!r} is not. Change {option}=."
        ) from error
