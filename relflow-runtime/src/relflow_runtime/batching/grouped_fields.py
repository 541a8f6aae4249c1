"""Grouped fields as arrays with a row for each. Rows that come again and again are encoded only once."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from relflow.arrow.layouts import Flags, Indices
from relflow.arrow.levels import Level
from relflow.arrow.ragged import RaggedField
from relflow.datatype import checks
from relflow.datatype.groups import TableGroup
from relflow.datatype.tensorfield import Context
from relflow.errors import DataError
from relflow.growth.labels import Labels
from relflow.masking.projection import column_of
from relflow.schema.nodes import Branch, RequestBase
from relflow.tokens import VALUED

#: Records are encoded ahead only up to this size, and their encoding stays within it too.
MAX_CACHED_BYTES = 2**28
_BYTES_PER_VALUE = 9

Sources = Mapping[str, pa.DataType | None]


@dataclass(frozen=True, eq=False)
class GroupColumns:
    """One group's fields in one batch."""

    addresses: tuple[str, ...]
    #: `(fields, items)` encoded values, or ids into each field's `labels`, with -1 for none. Once bound, slots.
    content: NDArray[Any]
    valued: Flags  # (fields, items)
    types: tuple[pa.DataType, ...]
    labels: tuple[Labels, ...] | None
    #: If the network needs them, the ids before augmentation.
    held: Indices | None = None

    def sources(self) -> dict[str, pa.DataType]:
        """The Arrow type of each field that has a value."""
        met = np.count_nonzero(self.valued, axis=1).tolist()
        return {address: kind for address, kind, any_ in zip(self.addresses, self.types, met, strict=True) if any_}


@dataclass(frozen=True, eq=False)
class Columns:
    """All that follows from a group's data alone. Each field's labels are numbered in the order met, and null is -1."""

    content: NDArray[Any]  # (fields, items)
    valued: Flags
    types: tuple[pa.DataType, ...]
    labels: tuple[Labels, ...] | None

    @cached_property
    def _firsts(self) -> Indices:
        return np.array([0, *(len(each.exposures) for each in self.labels or ())]).cumsum()

    def take(self, items: Indices, rows: Indices) -> "Columns":
        """What encoding only these items, of these `rows` of the user's data, would give."""
        content, valued = self.content.take(items, axis=1), self.valued.take(items, axis=1)
        if self.labels is None:
            return Columns(content, valued, self.types, None)
        # All fields' labels are numbered together, one field after another.
        met = pa.array((content + self._firsts[:-1, None])[valued]).dictionary_encode()
        distinct = met.dictionary.to_numpy()
        fields = self._firsts.searchsorted(distinct, side="right") - 1
        bounds, places = fields.searchsorted(np.arange(len(content) + 1)), distinct - self._firsts[fields]
        content[valued] = (np.arange(len(distinct)) - bounds[fields]).take(met.indices.to_numpy())
        holders = rows[valued.argmax(axis=1)].tolist() if len(rows) else [None] * len(content)
        labels = (whole.some(places[bounds[at] : bounds[at + 1]], holders[at]) for at, whole in enumerate(self.labels))
        return Columns(content, valued, self.types, tuple(labels))

    def in_batch(self, leaves: Sequence[RequestBase], training: Context | None, holds: bool) -> GroupColumns:
        """Training counts the labels, and augments their ids."""
        addresses, content, valued = tuple([leaf.address for leaf in leaves]), self.content, self.valued
        if self.labels is not None and training is not None:
            content = content.copy()
            augment, whole = leaves[0].extension.components["TensorField"].augment, valued.all()
            with checks.calling(leaves[0], "TensorField.augment"):
                for leaf, labels, ids, known in zip(leaves, self.labels, content, valued, strict=True):
                    chosen = slice(None) if whole else known
                    labels.exposures[:] = np.bincount(ids[chosen])
                    ids[chosen] = augment(ids[chosen], leaf, training)
        return GroupColumns(addresses, content, valued, self.types, self.labels, self.content if holds else None)


def encode_group(leaves: Sequence[RequestBase], level: Level, sources: Sources) -> Columns:
    components = leaves[0].extension.components
    labelled, codec = issubclass(components["Group"], TableGroup), components["TensorField"]
    columns, states, types, dictionaries = [], [], [], []
    for leaf in leaves:
        field = RaggedField.packed(column_of(leaf, level, sources[leaf.address]), leaf.address, level.rows)
        types.append(field.values.type)
        states.append(field.state)
        with checks.calling(leaf, "TensorField.new", reads_data=True):
            if labelled:
                field = codec.normalize(field, leaf)
                labels, values = Labels.numbered(field)
                dictionaries.append(labels)
            else:
                values = codec.encode(field, leaf, Context(source_type=sources[leaf.address]))
            if not isinstance(values, np.ndarray) or values.shape[1:] not in ((), (1,)):
                raise checks.fault(leaf, "it has a Group, so TensorField.encode must give one number for each value.")
            whole = len(values) == len(field.placement) == len(field.state)
            columns.append(values.flatten() if whole else field.place(values.ravel(), -1 if labelled else 0))
    valued = np.array(states) == VALUED
    return Columns(np.array(columns), valued, tuple(types), tuple(dictionaries) if labelled else None)


class GroupCache:
    """The grouped fields of all the items in some records, each encoded when a batch first needs it."""

    def __init__(self, records: pa.Array) -> None:
        self.records = records
        self._room = MAX_CACHED_BYTES if records.nbytes <= MAX_CACHED_BYTES else 0
        self._starts: dict[str, Indices] = {}  # for each list, where each parent's items begin
        self._columns: dict[str, tuple[Columns | None, list[pa.DataType | None]]] = {}

    def columns(self, leaves: Sequence[RequestBase], sources: Sources) -> Columns | None:
        """None if there is no room, or some value is bad. A batch that has such a value then refuses it."""
        known = [sources[leaf.address] for leaf in leaves]
        columns, assumed = self._columns.get(leaves[0].address, (None, None))
        # A fit learns the types in its first step, and they are those of the data.
        if assumed is None or (columns and known != assumed and not _learned(known, assumed, columns.types)):
            columns = self._encode(leaves, sources) if self._room else None
        self._columns[leaves[0].address] = columns, known
        return columns

    def places(self, level: Level) -> Indices:
        """Where the items of a batch are among all."""
        if level.parent is None:
            return level.index
        parents = self.places(level.parent)
        return parents if level.length is None else self._starts[level.address][parents][level.owner] + level.origin

    def _encode(self, leaves: Sequence[RequestBase], sources: Sources) -> Columns | None:
        try:
            level = self._level(leaves[0].parent)
            if (size := _BYTES_PER_VALUE * len(level) * len(leaves)) > self._room:
                return None
            self._room -= size
            return encode_group(leaves, level, sources)
        except DataError:
            return None

    def _level(self, branch: Branch) -> Level:
        if not branch.ancestors:
            return Level.root(self.records, np.arange(len(self.records)))
        parent = self._level(branch.parent)
        if branch.length is None:
            return parent.struct(branch.source_keys, branch.address)
        level = parent.lists(branch.source_keys, branch.address, branch.length)
        self._starts[branch.address] = np.cumsum(level.counts) - level.counts
        return level


def _learned(known: Iterable[Any], assumed: Iterable[Any], own: Iterable[pa.DataType]) -> bool:
    return all(now in (before, kind) for now, before, kind in zip(known, assumed, own, strict=True))
