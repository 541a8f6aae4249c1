"""Lays a branch's bound fields out for the network. Whatever depends on their values is decided here, on the CPU."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray
from torch import Tensor

from relflow.arrow.layouts import Indices, filled
from relflow.datatype.tensorfield import TensorFieldBase
from relflow.schema.nodes import Branch
from relflow.structs.geometry import Positions
from relflow.structs.packages import TensorInput
from relflow.tokens import NULL, STATES, VALUED
from relflow_runtime.batching.batch import Nesting
from relflow_runtime.batching.grouped_fields import GroupColumns
from relflow_runtime.network.attention import Buckets
from relflow_runtime.network.item_pool import Lists
from relflow_runtime.network.layout import Input, LabelInput, Layout, LeafInput, ValueInput
from relflow_runtime.network.leaf import LeafNetwork
from relflow_runtime.network.segments import Lookup

#: With fewer items than this, finding what they share costs more than it saves.
MIN_ITEMS_TO_DEDUPLICATE = 512
#: Integers up to this many times their count are numbered through a table, which spares hashing them.
_SPARSEST = 16
_UNKNOWN = np.array([-1])

#: The rows that each item looks up, and how many rows there are. None if there is a vector for each item.
Shared = tuple[Indices, int] | None
Placed = tuple[Input, Shared]


def branch_layout(branch: Branch, items: Nesting, placed: Sequence[Placed], attends: bool, learning: bool) -> Layout:
    terms, lists, unskipped = [(items.owner, len(items.counts))] if branch.ancestors else [], None, items.unskipped
    if branch.length is not None:
        pooled = slice(None) if unskipped is None else unskipped
        lists = Lists.of(items.owner[pooled], items.around[1][pooled], items.counts, items.totals)
        terms += [(places, lists.positions.shape[0] // 2) for places in items.around]
    terms += [shared for _, shared in placed if shared is not None]
    return Layout(
        owner=torch.from_numpy(items.owner),
        unskipped=None if unskipped is None else torch.from_numpy(unskipped),
        inputs=tuple(given for given, _ in placed),
        lookup=Lookup.of(terms, learning) if terms else None,
        lists=lists,
        buckets=Buckets.of(torch.from_numpy(items.counts)) if attends and lists and items.counts.any() else None,
    )


def place_leaf(leaf: LeafNetwork, field: TensorFieldBase, positions: Positions, items: int) -> Placed:
    index, device = positions.present, field.state.device
    if positions.slots is not None:
        index = positions.slots if index is None else positions.slots[index]
    inputs, places = field.inputs(None if index is None else index.to(device)), None
    if leaf.embedder.pointwise:
        inputs, places = _distinct(inputs)
    states = inputs.state.cpu().numpy()
    if positions.present is not None:
        # Skipped positions take the last row, of zeros.
        present, places = np.arange(len(states)) if places is None else places, np.full(items, len(states))
        places[positions.present.numpy()] = present
    valued = torch.from_numpy((states == VALUED).nonzero()[0]).to(device)
    inputs = TensorInput(inputs.state, inputs.content, inputs.members, valued)
    state = int(states[0]) if len(states) and not np.count_nonzero(states != states[0]) else None
    given = LeafInput(leaf.leaf.address, inputs, state, shared=places is not None)
    return given, None if places is None else (places, len(states) + 1)


def _distinct(inputs: TensorInput) -> tuple[TensorInput, Indices | None]:
    """Each different input once, and every position's place among them, where that saves work."""
    content = inputs.content
    if inputs.state.shape[0] < MIN_ITEMS_TO_DEDUPLICATE or not (
        isinstance(content, Tensor) and content.ndim == 1 and content.is_cpu
    ):
        return inputs, None
    codes, count = numbered(content.numpy())
    if 2 * count > len(content):
        return inputs, None
    places, count = numbered(codes * STATES + inputs.state.numpy())
    holders = np.empty(count, np.int64)
    holders[places] = np.arange(len(places))
    chosen = torch.from_numpy(holders)
    return TensorInput(inputs.state.index_select(0, chosen), content.index_select(0, chosen), inputs.members), places


def numbered(keys: NDArray[Any]) -> tuple[Indices, int]:
    """A number for each key, the same for equal ones, and how many numbers there are.

    They go by the keys' size or by the order met. So a key that is both larger and met later has a larger number.
    """
    if keys.dtype.kind == "i" and len(keys) and keys.min() >= 0 and (most := int(keys.max())) < _SPARSEST * len(keys):
        met = np.zeros(most + 1, np.bool_)
        met[keys] = True
        (distinct,) = met.nonzero()
        numbers = np.empty(most + 1, np.int64)
        numbers[distinct] = np.arange(len(distinct))
        return numbers[keys], len(distinct)
    encoded = pa.array(keys).dictionary_encode()
    return encoded.indices.to_numpy().astype(np.int64), len(encoded.dictionary)


def place_values(group: GroupColumns) -> Placed:
    content, valued, shared = group.content, group.valued, None
    nulls = bool(np.count_nonzero(valued) < valued.size)
    if (encoded := _repeating(content)) is not None:
        # A last row stands for null in every field.
        size = max(len(each.dictionary) for each in encoded) + 1
        index = np.array([each.indices.to_numpy() for each in encoded], dtype=np.int64)
        index = (np.where(valued, index, size - 1) if nulls else index) + size * np.arange(len(encoded))[:, None]
        content, valued = np.zeros((len(encoded), size), content.dtype), np.ones((len(encoded), size), np.bool_)
        for own, each in zip(content, encoded, strict=True):
            own[: len(each.dictionary)] = each.dictionary.to_numpy(zero_copy_only=False)
        valued[:, -1], shared = False, (index, content.size)
    states = np.zeros((len(content), STATES, content.shape[1]), dtype=np.float32)
    states[:, VALUED] = valued
    if nulls or shared:
        states[:, NULL] = ~valued
    given = ValueInput(group.addresses[0], torch.from_numpy(content), torch.from_numpy(states), nulls, bool(shared))
    return given, shared


def _repeating(content: NDArray[Any]) -> list[pa.DictionaryArray] | None:
    """Each field's distinct values, if sharing them saves work."""
    if content.shape[1] < MIN_ITEMS_TO_DEDUPLICATE:
        return None
    encoded = []
    for column in content:
        encoded.append(pa.array(column).dictionary_encode())
        if 2 * len(encoded[-1].dictionary) > len(column):
            return None
    return encoded


def place_labels(group: GroupColumns, slots: Sequence[Indices], learning: bool) -> tuple[GroupColumns, Placed]:
    """From each field's `slots` for its labels: the group with slots as its content, and its place."""
    sizes, each = [len(own) for own in slots], np.arange(len(slots))
    # One more label, which is unknown, stands for every id of -1.
    flat, fields, ids = np.concatenate([*slots, _UNKNOWN]), each.repeat(sizes), group.content
    if len(slots) > 1:
        ids = np.where(ids < 0, -1, ids + np.cumsum([0, *sizes[:-1]])[:, None])
    (known,) = (flat >= 0).nonzero()
    if learning:  # The optimizer wants only the rows that augmentation has left, and in order.
        used = np.zeros(len(flat), dtype=np.bool_)
        used[ids] = True
        known = known[used[known]]
        known = known[(fields[known] << 40 | flat[known]).argsort()]
    rows = filled(len(flat), -1, np.int64)
    rows[known] = np.arange(len(known))
    index, holders = rows[ids], fields[known]
    if np.count_nonzero(lacking := index < 0):
        index = np.where(lacking, (len(known) + STATES * each)[:, None] + ~group.valued, index)
    counts = np.bincount(holders, minlength=len(slots)).tolist()
    given = LabelInput(group.addresses[0], torch.from_numpy(flat[known]), counts, torch.from_numpy(holders))
    bound = GroupColumns(group.addresses, flat[ids], group.valued, group.types, group.labels, group.held)
    return bound, (given, (index, len(known) + STATES * len(slots)))
