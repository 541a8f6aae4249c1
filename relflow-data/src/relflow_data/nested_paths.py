"""Reads and rewrites the values at one place in nested records, a column at a time."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

import relflow as rf

#: The keys from a record to some values, with None for each step into a list.
Path: TypeAlias = tuple[str | int | None, ...]
Indices: TypeAlias = NDArray[np.int64]


def path_to(node: Any) -> Path:
    """Where a leaf's values, or a branch's whole lists, are in the data."""
    return (*items_of(node.parent), *node.source_keys) if node.ancestors else ()


def items_of(branch: rf.Branch) -> Path:
    return path_to(branch) if branch.length is None else (*path_to(branch), None)


def is_branch(node: Any) -> bool:
    """Of a schema's node, or of an exported model's."""
    return bool(node.type == "branch")


def output_path(leaf: rf.RequestBase) -> Path:
    """Where a target is in a table of predictions."""
    above = ((each.name,) if each.length is None else (each.name, None) for each in reversed(leaf.ancestors[:-1]))
    return (*(key for keys in above for key in keys), leaf.name)


def inputs_of(node: Any) -> list[Path]:
    """The places that hold what the model reads of a node. A branch's targets stay where they are."""
    if not is_branch(node):
        return [path_to(node)] if node.active and not node.always_hidden else []
    leaves = [each for each in node.walk() if not is_branch(each) and each.active]
    if node.source_keys and not any(leaf.reconstructed or leaf.always_hidden for leaf in leaves):
        return [path_to(node)] if leaves else []
    children = [*(leaf for leaf in node.leaves if not leaf.reconstructed), *node.branches]
    return list(dict.fromkeys(path for child in children for path in inputs_of(child)))


def as_records(table: pa.Table) -> pa.Array:
    return pa.StructArray.from_arrays([column.combine_chunks() for column in table.columns], table.column_names)


def as_table(records: pa.Array) -> pa.Table:
    return pa.Table.from_struct_array(records)


def unnest(lists: pa.Array) -> tuple[pa.Array, Indices]:
    """All items of some lists or maps, and how many each has."""
    if pa.types.is_null(lists.type):
        return pa.nulls(0), np.zeros(len(lists), dtype=np.int64)
    if pa.types.is_map(lists.type):
        lists = lists.cast(pa.list_(pa.struct([lists.type.key_field, lists.type.item_field])))
    return lists.flatten(), pc.list_value_length(lists).fill_null(0).to_numpy().astype(np.int64)


def owners(sizes: Indices) -> Indices:
    return np.repeat(np.arange(len(sizes)), sizes)


def values_at(array: pa.Array, path: Path) -> pa.Array:
    for key in path:
        if key is None:
            array = unnest(array)[0]
        elif pa.types.is_map(array.type):
            array = pc.map_lookup(array, pa.scalar(key, array.type.key_type), "last")
        elif pa.types.is_struct(array.type):
            array = pc.struct_field(array, [str(key)])
    return array


def rows_at(array: pa.Array, path: Path) -> Indices:
    """For each of `values_at`, the entry of `array` that it lies in."""
    rows = np.arange(len(array))
    for key in path:
        if key is None:
            array, sizes = unnest(array)
            rows = np.repeat(rows, sizes)
        else:
            array = values_at(array, (key,))
    return rows


def rewritten(array: pa.Array, path: Path, change: Callable[[pa.Array], pa.Array]) -> pa.Array:
    """`array`, with the values at `path` replaced by as many that `change` makes of them."""
    if not path:
        return change(array)
    if pa.types.is_null(array.type):
        return array
    key, rest = path[0], path[1:]
    if key is None:
        items, sizes = unnest(array)
        return _nest(rewritten(items, rest, change), sizes, array)
    changed = rewritten(values_at(array, (key,)), rest, change)
    if pa.types.is_map(array.type):
        entries, sizes = unnest(array)
        others = pc.not_equal(entries.field(0), pa.scalar(key, array.type.key_type)).to_numpy(zero_copy_only=False)
        keys = pa.repeat(pa.scalar(key, array.type.key_type), len(array))
        added = pa.StructArray.from_arrays([keys, changed], fields=list(entries.type))
        owner = np.concatenate([owners(sizes)[others], np.arange(len(array))])
        merged = pa.concat_arrays([entries.filter(others), added]).take(np.argsort(owner, kind="stable"))
        return _nest(merged, np.bincount(owner, minlength=len(array)), array)
    names = array.type.names
    members = [changed if name == str(key) else member for name, member in zip(names, array.flatten(), strict=True)]
    return pa.StructArray.from_arrays(members, names, mask=array.is_null())


def keeping(records: pa.Array, branch: rf.Branch, keep: NDArray[np.bool_]) -> pa.Array:
    """The records with only the chosen items of a branch."""

    def cut(lists: pa.Array) -> pa.Array:
        items, sizes = unnest(lists)
        return _nest(items.filter(keep), np.bincount(owners(sizes)[keep], minlength=len(lists)), lists)

    return records if keep.all() else rewritten(records, path_to(branch), cut)


def _nest(items: pa.Array, sizes: Indices, like: pa.Array) -> pa.Array:
    offsets = pa.array(np.concatenate([[0], np.cumsum(sizes)]), pa.int32())
    if pa.types.is_map(like.type):
        return pa.MapArray.from_arrays(offsets, *items.flatten(), mask=like.is_null())
    return pa.ListArray.from_arrays(offsets, items, mask=like.is_null())


def outputs_of(leaf: rf.RequestBase, predictions: pa.Array, records: pa.Array) -> tuple[pa.Array, pa.Array]:
    """A target's predictions, flat, and beside each the item of the data that it is about."""
    for branch in reversed(leaf.ancestors[:-1]):
        predictions, records = values_at(predictions, (branch.name,)), values_at(records, branch.source_keys)
        if branch.length is not None:
            # Overflow leaves a null in place of an item, and so of all lists within it.
            records = unnest(records.filter(predictions.is_valid()))[0]
            predictions = unnest(predictions)[0]
    return values_at(predictions, (leaf.name,)), records
