"""What the values that an exported model reads look like: their summaries, and how many are unknown labels."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

import relflow as rf
from relflow_tools.explaining import paths
from relflow_tools.exported.outline import Node
from relflow_tools.writing import jsonable


def summaries(root: Node, table: pa.Table) -> dict[str, rf.Summary]:
    """As `Model.summarize`, for rows that the model has taken."""
    found = _columns(root, paths.as_records(table)) if table.num_columns else ()
    return {node.address: rf.Summary.of(values, len(table), lengths=bool(node.length)) for node, values in found}


def unknown_labels(root: Node, vocabularies: list[Any], table: pa.Table) -> Iterator[tuple[str, int, int, bool]]:
    """For each field of labels: its address, its values, the unknown ones, and whether its vocabulary is shared."""
    for node, values in _columns(root, paths.as_records(table)) if table.num_columns else ():
        for reading in (each for each in node.inputs if each["kind"] in ("labels", "label_sets")):
            vocabulary = vocabularies[reading["vocabulary"]]
            known = set(vocabulary["labels"])
            given = jsonable(paths.values_at(values, tuple(reading.get("member") or ())).to_pylist())
            sets = [each if isinstance(each, list) else [each] for each in given if each is not None]
            unknown = sum(any(label is not None and label not in known for label in each) for each in sets)
            yield node.address, len(sets), unknown, bool(vocabulary.get("shared"))


def _columns(branch: Node, items: pa.Array) -> Iterator[tuple[Node, pa.Array]]:
    """The values that each leaf is shown, and the lengths of each list."""
    for leaf in (each for each in branch.leaves if not each.always_hidden):
        if len(shown := _shown(leaf, items)):
            yield leaf, paths.values_at(shown, leaf.source_keys)
    for child in (each for each in branch.branches if not each.always_hidden):
        within = paths.values_at(items, child.source_keys)
        if child.length:
            listed, sizes = paths.unnest(within)
            yield child, pa.array(sizes, mask=within.is_null().to_numpy(zero_copy_only=False))
            within = _kept(child, child.length, listed, sizes)
        yield from _columns(child, _shown(child, within))


def _shown(node: Node, items: pa.Array) -> pa.Array:
    for mask in node.entry.get("masks") or ():
        if pa.types.is_boolean((chosen := paths.values_at(items, tuple(mask["query"]))).type):
            items = items.filter(pc.invert(chosen.fill_null(False)))
    return items


def _kept(branch: Node, length: int, items: pa.Array, sizes: paths.Indices) -> pa.Array:
    if not (sizes > length).any():
        return items
    owners, head = paths.owners(sizes), branch.entry.get("overflow") == "head"
    if (order_by := branch.entry.get("order_by")) is not None:
        key = paths.values_at(items, tuple(order_by))
        key = key.dictionary_decode() if pa.types.is_dictionary(key.type) else key
        columns = pa.table({"owner": owners, "placed": key.is_null() if head else key.is_valid(), "key": key})
        direction = "descending" if branch.entry.get("descending") else "ascending"
        order = [("owner", "ascending"), ("placed", "ascending"), ("key", direction)]
        items = items.take(pc.sort_indices(columns, order))
    places = np.arange(len(items)) - (sizes.cumsum() - sizes)[owners]
    return items.filter((places if head else sizes[owners] - 1 - places) < length)
