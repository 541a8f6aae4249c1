"""Reduces Arrow's many physical layouts to the few that the rest of relflow reads."""

from typing import TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

Indices = NDArray[np.int64]
Flags = NDArray[np.bool_]
Scalar = TypeVar("Scalar", bound=np.generic)

_LIST_TYPES = {pa.list_(pa.null()).id, pa.large_list(pa.null()).id}
_SCALAR_TYPES = {
    pa.type_for_alias(name).id
    for name in ("null", "bool", "int32", "int64", "float", "double", "string", "large_string")
}


def is_view_list(datatype: pa.DataType) -> bool:
    return isinstance(datatype, (pa.ListViewType, pa.LargeListViewType))


def is_list(datatype: pa.DataType) -> bool:
    """Whether this is any kind of list. A map is not."""
    if (kind := datatype.id) in _SCALAR_TYPES or kind in _LIST_TYPES:
        return kind in _LIST_TYPES
    return any(matches(datatype) for matches in (pa.types.is_fixed_size_list, is_view_list))


def flags(array: pa.Array) -> Flags:
    """A Boolean Arrow array as NumPy, with null as false."""
    return np.asarray(array.fill_null(False).to_numpy(zero_copy_only=False), dtype=np.bool_)


def take(array: pa.Array, indices: pa.Array) -> pa.Array:
    """As `array.take`, which spends longer on its options than on a few values."""
    return pc.call_function("array_take", [array, indices])


def is_scalar(datatype: pa.DataType) -> bool:
    """Whether this is one of the usual types of a single value."""
    return datatype.id in _SCALAR_TYPES


def filled(size: int, value: int, dtype: type[Scalar]) -> NDArray[Scalar]:
    """As `np.full`, which spends longer in Python than on a few values."""
    array = np.empty(size, dtype)
    array.fill(value)
    return array


def ranks_within(sizes: Indices) -> Indices:
    """0, 1, ... within each run: sizes [2, 3] give [0, 1, 0, 1, 2]."""
    starts = (sizes.cumsum() - sizes).repeat(sizes)
    ranks: Indices = np.arange(len(starts)) - starts
    return ranks


def spans(lists: pa.Array, index: Indices) -> tuple[Indices, Indices]:
    """Where the chosen lists or maps start in `lists.values`, and their sizes. Null has size -1."""
    if isinstance(lists, pa.FixedSizeListArray):
        starts = (index + lists.offset) * lists.type.list_size
        sizes = np.full(len(index), lists.type.list_size)
    elif not len(index):
        starts = sizes = index
    else:
        offsets = lists.offsets.to_numpy()
        starts = offsets[index].astype(np.int64)
        ends = starts + lists.sizes.to_numpy()[index] if is_view_list(lists.type) else offsets[1:][index]
        sizes = ends - starts
    if lists.null_count:
        sizes = np.where(flags(lists.is_valid().take(index)), sizes, -1)
    return starts, sizes


def ordinary(array: pa.Array) -> bool:
    """Whether it is only lists, structs and single values, with no list or struct null. It needs no `plain`."""
    if isinstance(array, pa.StructArray):
        return not array.null_count and all(map(ordinary, map(array.field, range(array.type.num_fields))))
    if array.type.id in _LIST_TYPES:
        return not array.null_count and ordinary(array.values)
    return array.type.id in _SCALAR_TYPES


def single(column: pa.ChunkedArray) -> pa.Array:
    """A column as one plain array."""
    chunks = [plain(chunk) for chunk in column.chunks or [pa.nulls(0, column.type)]]
    return chunks[0] if len(chunks) == 1 else pa.concat_arrays(chunks)


def stored(array: pa.Array) -> pa.Array:
    """The values without their extension type, which only a leaf's datatype can give a meaning."""
    return plain(array.storage) if isinstance(array, pa.ExtensionArray) else array


def plain(array: pa.Array) -> pa.Array:
    """The same values without dictionaries, runs or views, and with a null struct's members null too."""
    datatype = array.type
    if datatype.id in _SCALAR_TYPES:
        return array
    if pa.types.is_dictionary(datatype):
        return plain(array.dictionary).take(array.indices)
    if pa.types.is_run_end_encoded(datatype):
        # pyarrow's own decoder refuses many types of value.
        runs = np.searchsorted(array.run_ends.to_numpy(), array.offset + np.arange(len(array)), side="right")
        return plain(array.values).take(runs)
    if pa.types.is_string_view(datatype):
        return array.cast(pa.large_string())
    if pa.types.is_binary_view(datatype):
        return array.cast(pa.large_binary())
    if pa.types.is_struct(datatype) and datatype.num_fields:
        members = [plain(array.field(number)) for number in range(datatype.num_fields)]
        if array.null_count:
            # Not flatten(), which aborts the process on a member that has no validity bitmap, such as a union.
            valid = pa.array(np.arange(len(array)), mask=flags(array.is_null()))
            members = [member.take(valid) for member in members]
        return pa.StructArray.from_arrays(members, [field.name for field in datatype], mask=_nulls(array))
    if pa.types.is_fixed_size_list(datatype) and datatype.list_size:
        width = datatype.list_size
        values = plain(array.values.slice(array.offset * width, len(array) * width))
        return pa.FixedSizeListArray.from_arrays(values, width, mask=_nulls(array))
    if is_list(datatype) or pa.types.is_map(datatype):
        return _plain_lists(array)
    return array


def _nulls(array: pa.Array) -> pa.Array | None:
    return array.is_null() if array.null_count else None


def _plain_lists(array: pa.Array) -> pa.Array:
    starts, sizes = spans(array, np.arange(len(array)))
    sizes = sizes.clip(min=0)
    offsets = np.concatenate([[0], np.cumsum(sizes)])
    if len(array) and np.array_equal(starts - starts[0], offsets[:-1]):
        values = plain(array.values.slice(starts[0], offsets[-1]))
    else:
        values = plain(array.values).take(np.repeat(starts, sizes) + ranks_within(sizes))
    if pa.types.is_map(array.type):
        keys, items = values.flatten()
        return pa.MapArray.from_arrays(pa.array(offsets, pa.int32()), keys, items, mask=_nulls(array))
    if pa.types.is_list(array.type):
        return pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), values, mask=_nulls(array))
    return pa.LargeListArray.from_arrays(pa.array(offsets, pa.int64()), values, mask=_nulls(array))
