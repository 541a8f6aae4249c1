"""The sample as a tree of columns, each with all its values flat, and the names that a user gives them."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

import relflow as rf
from relflow_data.misspelling import closest
from relflow_tools.infer.missing_markers import marker_of

MAX_DEPTH = 32
MAX_COLUMNS = 10_000


@dataclass(frozen=True, eq=False)
class Column:
    """
    Attributes:
        title: The name that says what the values are. The items of a list of scalars take their list's.
        query: Where the values are in the parent's item, if the name does not say.
        owners: For the root and each enclosing list, outermost first, the item that each value lies in.
    """

    address: rf.Address
    title: str
    query: str | tuple[()] | None
    values: pa.Array
    owners: Mapping[str, NDArray[np.int64]]

    @cached_property
    def present(self) -> pa.Array:
        return self.values.drop_null()

    @cached_property
    def distinct(self) -> int:
        return len(self.present.unique())

    @cached_property
    def marker(self) -> int | None:
        """The number that seems to stand for a missing value."""
        return marker_of(self.present)

    @property
    def listed(self) -> bool:
        return isinstance(self.values, pa.ListArray | pa.LargeListArray)

    @property
    def nested(self) -> bool:
        return bool(pa.types.is_nested(self.values.type))

    @cached_property
    def sizes(self) -> NDArray[np.int64]:
        return np.asarray(pc.list_value_length(self.values).fill_null(0), dtype=np.int64)

    @cached_property
    def children(self) -> "tuple[Column, ...]":
        items, owners = self.values, self.owners
        if not self.listed and not pa.types.is_struct(items.type):
            return ()
        if len(self.address.names) > MAX_DEPTH:
            raise rf.DataError(f"{self.address}: data nests at most {MAX_DEPTH} deep. Flatten it.")
        if self.listed:
            parents, items = np.repeat(np.arange(len(items)), self.sizes), _plain(items.flatten())
            owners = {level: each[parents] for level, each in owners.items()} | {self.address: np.arange(len(items))}
            if not pa.types.is_struct(items.type):
                return (Column(self.address.child("value"), self.title, (), items, owners),)
        names = items.type.names
        for name, count in Counter(names).items():
            if count > 1:
                raise rf.DataError(f"{self.address}: {count} columns are called {name!r}. Rename all but one.")
        blank = "unnamed".ljust(1 + max((len(name) for name in names if name.startswith("unnamed")), default=0), "_")
        return tuple(
            Column(self.address.child(name or blank), name, None if name else "", _plain(member), owners)
            for name, member in zip(names, items.flatten(), strict=True)
        )

    def walk(self) -> "Iterator[Column]":
        """Everything in this column, parents first."""
        for child in self.children:
            yield child
            yield from child.walk()

    def holds(self, other: "Column") -> bool:
        """Whether `other` is this column or lies in it."""
        return other.address.names[: len(self.address.names)] == self.address.names


def root_of(table: pa.Table) -> Column:
    members = [pa.concat_arrays([_plain(chunk) for chunk in column.chunks]) for column in table.columns]
    records = pa.StructArray.from_arrays(members, table.column_names)
    root = Column(rf.Address(), "", None, records, {"/": np.arange(len(table))})
    if sum(1 for _ in root.walk()) > MAX_COLUMNS:
        raise rf.DataError(f"The data has more than {MAX_COLUMNS:,} columns. Gather those of one kind into a list.")
    return root


def _plain(values: pa.Array) -> pa.Array:
    """One layout for each kind of value, with NaN as null."""
    kind = values.type
    if pa.types.is_dictionary(kind):
        return _plain(_plain(values.dictionary).take(values.indices))
    if pa.types.is_run_end_encoded(kind):
        return _plain(pc.run_end_decode(values))
    if isinstance(values, pa.ExtensionArray) and not kind.extension_name.startswith("pandas."):
        return _plain(values.storage)
    if pa.types.is_string_view(kind) or pa.types.is_binary_view(kind):
        return values.cast(pa.large_string() if pa.types.is_string_view(kind) else pa.large_binary())
    if pa.types.is_floating(kind):
        values = values.cast(pa.float32()) if pa.types.is_float16(kind) else values
        return pc.if_else(missing, None, values) if (missing := pc.is_nan(values)).true_count else values
    if pa.types.is_map(kind):
        entry = pa.struct([kind.key_field.with_name("key"), kind.item_field.with_name("value")])
        entries = pa.StructArray.from_arrays(values.values.flatten(), fields=list(entry))
        return pa.ListArray.from_arrays(np.asarray(values.offsets), entries, mask=values.is_null())
    if isinstance(values, pa.FixedSizeListArray | pa.ListViewArray | pa.LargeListViewArray):
        offsets = np.concatenate([[0], np.cumsum(pc.list_value_length(values).fill_null(0), dtype=np.int64)])
        return pa.LargeListArray.from_arrays(offsets, values.flatten(), mask=values.is_null())
    return values


def find(root: Column, given: str, flag: str) -> Column:
    """The column that a name or an address means. A nested name will do if only one column has it."""
    columns = {str(column.address): column for column in root.walk()}
    for address in (rf.Address(given), given, f"/{given}"):
        if address in columns:
            return columns[address]
    named = [column for column in columns.values() if column.address.names[-1] == given]
    if len(named) == 1:
        return named[0]
    if named:
        raise rf.SchemaError(f"{flag} {given} could be {' or '.join(each.address for each in named)}. Give one.")
    known = columns if "/" in given else [column.address.names[-1] for column in columns.values()]
    raise rf.SchemaError(f"{flag} {given}: the data has no such column.{closest(given, known)}")
