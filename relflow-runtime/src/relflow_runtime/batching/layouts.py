"""Lays a branch's bound fields out for the network. Whatever depends on their values is decided here, on the CPU."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray
from torch import Tensor

from relflow.arrow.layouts import Indices, filled
from relflow.datatype.tensorfield import TensorFieldBase
from relflow.schema.nodes import Branch
from relflow.structs.geometry import Items, Positions
from relflow.structs.packages import TensorInput
from relflow.tokens import Tokens
from relflow_runtime.batching.grouped_fields import GroupColumns
from relflow_runtime.network.attention import Buckets
from relflow_runtime.network.layout import KindInput, LabelInput, Layout, LeafInput, MatchInput, ValueInput
from relflow_runtime.network.leaf import LeafNetwork
from relflow_runtime.network.segments import Lookup

#: With fewer items than this, finding what they share costs more than it saves.
MIN_ITEMS_TO_DEDUPLICATE = 512

#: The rows that each item looks up, and how many rows there are. None if there is a vector for each item.
Shared = tuple[Indices, int] | None
Placed = tuple[LeafInput | ValueInput | LabelInput | MatchInput | KindInput, Shared]


def branch_layout(branch: Branch, items: Items, placed: Sequence[Placed], attends: bool, learning: bool) -> Layout:
    terms = [(items.owner.numpy(), len(items.counts))] if branch.ancestors else []
    if branch.length is not None:
        terms += [(2 * items.before.numpy(), 0), (2 * items.after.numpy() + 1, 2 * items.longest + 2)]
    terms += [shared for _, shared in placed if shared is not None]
    return Layout(
        items=items,
        inputs=tuple(given for given, _ in placed),
        lookup=Lookup.of(terms, learning) if terms else None,
        buckets=Buckets.of(items.counts) if attends and branch.length is not None and items.longest else None,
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
    inputs = replace(inputs, valued=torch.from_numpy((states == Tokens.valued.value).nonzero()[0]).to(device))
    state = int(states[0]) if len(states) and not np.count_nonzero(states != states[0]) else None
    given = LeafInput(leaf.leaf.address, inputs, state, shared=places is not None)
    return given, None if places is None else (places, len(states) + 1)


def _distinct(inputs: TensorInput) -> tuple[TensorInput, Indices | None]:
    """Each different input once, and every position's place among them, where that saves work."""
    content = inputs.content
    if len(inputs.state) < MIN_ITEMS_TO_DEDUPLICATE or not (
        isinstance(content, Tensor) and content.ndim == 1 and content.is_cpu
    ):
        return inputs, None
    encoded = pa.array(content.numpy()).dictionary_encode()
    if 2 * len(encoded.dictionary) > len(content):
        return inputs, None
    keys = encoded.indices.to_numpy() * np.int64(len(Tokens)) + inputs.state.numpy()
    holders = np.full(len(encoded.dictionary) * len(Tokens), -1)
    holders[keys] = np.arange(len(keys))
    chosen = torch.from_numpy(holders[holders >= 0])
    return TensorInput(inputs.state[chosen], content[chosen], inputs.members), (np.cumsum(holders >= 0) - 1)[keys]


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
    states = np.zeros((len(content), len(Tokens), content.shape[1]), dtype=np.float32)
    states[:, Tokens.valued.value], states[:, Tokens.null.value] = valued, ~valued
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


def place_labels(group: GroupColumns, slots: Sequence[Indices]) -> tuple[GroupColumns, Placed]:
    """From each field's `slots` for its labels: the group with slots as its content, and its place."""
    sizes, each = np.array([len(own) for own in slots]), np.arange(len(slots))
    # One more label, which is unknown, stands for every id of -1.
    flat, fields = np.concatenate([*slots, [-1]]), each.repeat(sizes)
    ids = np.where(group.content < 0, -1, group.content + (sizes.cumsum() - sizes)[:, None])
    used = np.zeros(len(flat), dtype=np.bool_)
    used[ids] = True
    (known,) = (used & (flat >= 0)).nonzero()
    known = known[(fields[known] << 40 | flat[known]).argsort()]
    rows = filled(len(flat), -1, np.int64)
    rows[known] = np.arange(len(known))
    index, holders = rows[ids], fields[known]
    index = np.where(index < 0, (len(known) + len(Tokens) * each)[:, None] + ~group.valued, index)
    counts = np.bincount(holders, minlength=len(slots)).tolist()
    given = LabelInput(group.addresses[0], torch.from_numpy(flat[known]), counts, torch.from_numpy(holders))
    return replace(group, content=flat[ids]), (given, (index, len(known) + len(Tokens) * len(slots)))
