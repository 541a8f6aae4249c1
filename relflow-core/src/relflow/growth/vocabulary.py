"""A field's labels, in the order that training met them. Several fields may share them."""

import copy
import itertools
import operator
from collections import OrderedDict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray
from torch import Tensor

from relflow.arrow.layouts import Indices
from relflow.errors import DataError
from relflow.growth import ranks
from relflow.growth.extra_state import Stored, from_bytes, to_bytes
from relflow.growth.labels import Labels
from relflow.growth.table import Table
from relflow.tokens import Strata

_FIRST_CAPACITY = 16
#: Exposures are also summed in blocks of this many slots, so that sampling need not read every count.
_BLOCK = 64
_KINDS = {str: "string", int: "integer", bool: "Boolean"}
_SHARED_REMEDY = "Cast the columns to one type, or give the fields different vocabularies."


class Exposures:
    """How often training has met each label."""

    def __init__(self) -> None:
        self.counts: Indices = np.zeros(0, dtype=np.int64)  # a whole number of blocks
        self._blocks: Indices = np.zeros(0, dtype=np.int64)
        self.total = 0

    def reserve(self, capacity: int) -> None:
        more = -(-capacity // _BLOCK) - len(self._blocks)
        if more > 0:
            self.counts = np.pad(self.counts, (0, more * _BLOCK))
            self._blocks = np.pad(self._blocks, (0, more))

    def add(self, slots: Indices, exposures: Indices) -> None:
        """`slots` are distinct."""
        self.counts[slots] += exposures
        np.add.at(self._blocks, slots // _BLOCK, exposures)
        self.total += int(exposures.sum())

    def copy_from(self, later: "Exposures") -> None:
        """Catch up with the counts that these were copied from. Counts only rise, so a block's sum shows a change."""
        self.reserve(len(later.counts))
        changed = (self._blocks != later._blocks).nonzero()[0]
        self.counts.reshape(-1, _BLOCK)[changed] = later.counts.reshape(-1, _BLOCK)[changed]
        self._blocks[changed], self.total = later._blocks[changed], later.total

    def quantiles(self, fractions: NDArray[np.float64]) -> Indices:
        """The slot at each fraction of all exposures, so uniform fractions give slots by frequency."""
        wanted = (fractions * self.total).astype(np.int64)
        ends = np.cumsum(self._blocks)
        block = np.searchsorted(ends, wanted, side="right")
        left = wanted - (ends[block] - self._blocks[block])
        within = (np.cumsum(self.counts.reshape(-1, _BLOCK)[block], axis=1) <= left[:, None]).sum(axis=1)
        slots: Indices = block * _BLOCK + within
        return slots


class _Store:
    """All that the fields of one vocabulary have in common."""

    def __init__(self, name: str | None, fields: "tuple[Vocabulary, ...]" = ()) -> None:
        self.name = name
        self.fields = fields
        self.capacity = 0
        self.chunks: list[pa.Array] = [pa.nulls(0)]
        self.slots: dict[Any, int] = {}


@dataclass(frozen=True, eq=False)
class Snapshot:
    """A vocabulary at one moment. Arrow arrays never change, so the labels are not copied."""

    chunks: tuple[pa.Array, ...]
    capacity: int
    exposures: Exposures
    copied_from: Exposures

    def state_dict(self, prefix: str) -> dict[str, Tensor]:
        labels = pa.concat_arrays(self.chunks)
        tensors = _tensors(labels, torch.from_numpy(self.exposures.counts[: len(labels)]), self.capacity)
        return {prefix + key: tensor for key, tensor in zip(Vocabulary.KEYS, tensors, strict=True)}


def _tensors(labels: pa.Array, counts: Tensor, capacity: int) -> tuple[Tensor, ...]:
    return to_bytes(pa.table({"label": labels})), counts.clone(), torch.tensor(capacity)


class WithoutVocabularies(OrderedDict[str, Tensor]):
    """A `destination` for `state_dict`. It lists the vocabularies by their keys' prefix, and has no tensor of them."""

    def __init__(self) -> None:
        super().__init__()
        self.vocabularies: dict[str, Vocabulary] = {}


class Vocabulary(Stored):
    """Labels, their slots, and one field's exposures. Slots are never reused or renumbered."""

    KEYS = ("labels", "counts", "capacity")

    def __init__(self) -> None:
        super().__init__()
        self._address = ""
        self._store = _Store(None)
        self._tables: list[Table] = []
        self._exposures = Exposures()

    def __len__(self) -> int:
        return len(self._store.slots)

    def __contains__(self, label: object) -> bool:
        return label in self._store.slots

    @property
    def name(self) -> str | None:
        """The name that it is shared under, if it is."""
        return self._store.name

    @property
    def fields(self) -> "tuple[Vocabulary, ...]":
        """This vocabulary as each field that shares it has it, this one too. They differ only in their exposures."""
        return self._store.fields if self.name is not None else (self,)

    @property
    def capacity(self) -> int:
        return self._store.capacity

    @property
    def labels(self) -> tuple[Any, ...]:
        """The labels in slot order."""
        return tuple(self._store.slots)

    @property
    def counts(self) -> Mapping[Any, int]:
        """How often training met each label in this field, before any masking. Every epoch counts again."""
        return MappingProxyType(dict(zip(self._store.slots, self.exposures.tolist(), strict=True)))

    @property
    def exposures(self) -> Tensor:
        """The counts in slot order, on the CPU. Read it; do not write to it."""
        self._exposures.reserve(self.capacity)  # The vocabulary may have grown while this field was inactive.
        return torch.from_numpy(self._exposures.counts[: len(self)])

    @property
    def total(self) -> int:
        """The sum of all exposures."""
        return self._exposures.total

    @property
    def label_type(self) -> pa.DataType:
        """The Arrow type of the labels: null until there is one."""
        return self._store.chunks[0].type

    def table(self, width: int, *, std: float = 0.1, fade: int | None = None, learned: bool = True) -> Table:
        """A new table with a row for each label, now and later. Keep it as an attribute of a module.

        Args:
            width: The numbers in a row.
            std: The spread of their first values.
            fade: After this many slots, the first values shrink with the root of the slot. Labels that come late are
                mostly rare, and then start near the zeros of an unknown one.
            learned: False for statistics, which no optimizer or average may change.
        """
        table = Table(width, std, fade, learned)
        table.reserve(self.capacity)
        table.populate(len(self))
        self._tables.append(table)
        return table

    def bind(self, labels: Labels, strata: Strata) -> Tensor:
        """The slot of each batch-local id, with -1 for an unknown label. Training admits new labels first.

        One more -1 ends the result, so that `slots[ids]` also keeps an id of -1 as it is. In a shared vocabulary
        each unknown label has a negative number of its own instead, from -2 down.
        """
        return torch.from_numpy(np.append(bind_together([self], [labels], strata)[0], -1))

    def find(self, labels: Labels) -> Indices:
        """Every label's slot, which is negative if it is unknown."""
        values = labels.objects.tolist()
        slots = self._find(labels, values)
        if (unknown_numbers := labels.unknown_numbers) is not None:
            for at in (slots < 0).nonzero()[0].tolist():
                slots[at] = -2 - unknown_numbers.setdefault(values[at], len(unknown_numbers))
        return slots

    def number_unknown(self, fields: Iterable[Labels]) -> dict[Any, int]:
        """A number for each unknown label of a batch's fields, for `Labels.with_unknown_numbers`.

        Their order follows from the labels alone. It breaks ties, so it must not tell which of them are answers.
        """
        values = itertools.chain.from_iterable(labels.objects.tolist() for labels in fields)
        unknown = set(itertools.filterfalse(self._store.slots.__contains__, values))
        return dict(zip(sorted(unknown, key=repr, reverse=True), itertools.count()))

    def admit(self, labels: Labels) -> Indices:
        """Add the labels that are new, in this process alone, count the exposures, and give every label's slot.

        Outside training, call it only while the model is `idle`.
        """
        values = labels.objects.tolist()
        slots = self._find(labels, values)
        if len(new := (slots < 0).nonzero()[0]):
            self._append(labels, new)
            slots[new] = np.arange(len(self), len(self) + len(new))
            self._store.slots.update(zip(map(values.__getitem__, new.tolist()), slots[new].tolist(), strict=True))
            if len(self) > self.capacity:
                self.reserve(1 << (len(self) - 1).bit_length())
            self._populate()
        self._exposures.add(slots, labels.exposures)
        return slots

    def reserve(self, capacity: int) -> None:
        """Allocate room for `capacity` labels. This changes no result."""
        self._store.capacity = max(self.capacity, capacity, _FIRST_CAPACITY)
        for field in self.fields:
            field._exposures.reserve(self.capacity)
            for table in field._tables:
                table.reserve(self.capacity)

    def take(self, slots: Tensor, new_labels: Sequence[Any] = ()) -> pa.Array:
        """The labels in `slots`, in the user's own type. Unknown ones come from a prediction's `new_labels`."""
        index = slots.flatten().cpu().numpy()
        if not (new := index < -1).any():
            return self._array().take(index)
        named = [new_labels[-2 - slot] for slot in index[new].tolist()]
        try:
            parts = [self._array().take(index[~new]), pa.array(named, self.label_type)]
        except (pa.ArrowException, OverflowError) as error:
            raise DataError.at(
                self._address,
                f"a label that the data holds does not fit {self.label_type}, the type that this "
                f"vocabulary learned ({error}). Train on a column of a wider type.",
            ) from error
        return pa.concat_arrays(parts).take(new.argsort(kind="stable").argsort())

    def sample(self, count: int) -> Tensor:
        """Slots drawn with replacement, in proportion to their exposures."""
        return torch.from_numpy(self._exposures.quantiles(torch.rand(count, dtype=torch.float64).numpy()))

    def store(self) -> tuple[Tensor, ...]:
        return _tensors(self._array(), self.exposures, self.capacity)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        if isinstance(destination, WithoutVocabularies):
            destination.vocabularies[prefix] = self
        else:
            super()._save_to_state_dict(destination, prefix, keep_vars)

    def snapshot(self, earlier: Snapshot | None = None) -> Snapshot:
        """The labels and counts as they are now. An `earlier` one is used up, so that only changes are copied."""
        exposures = earlier.exposures if earlier and earlier.copied_from is self._exposures else Exposures()
        self._exposures.reserve(self.capacity)
        exposures.copy_from(self._exposures)
        return Snapshot(tuple(self._store.chunks), self.capacity, exposures, self._exposures)

    def restore(self, *tensors: Tensor) -> None:
        labels, counts, capacity = tensors
        stored = from_bytes(labels)["label"].combine_chunks()
        if len(stored) <= len(self) < 2 * len(stored) and self._array()[: len(stored)].equals(stored):
            # A fit goes back to its best state: dropping the later labels is faster than reading all the others.
            for _ in range(len(self) - len(stored)):
                self._store.slots.popitem()
        else:
            self._store.slots = dict(zip(stored.to_pylist(), itertools.count()))
        self._store.chunks = [stored]
        self._store.capacity = int(capacity)
        self._exposures = Exposures()
        self._exposures.reserve(self.capacity)
        self._exposures.add(np.arange(len(self)), counts.cpu().numpy())
        for table in self._tables:
            table.size = len(self)

    def grows(self, table: Table) -> bool:
        """Whether `table` is one of this field's."""
        return any(each is table for each in self._tables)

    def begins(self, other: "Vocabulary") -> bool:
        """Whether these labels are the first of the `other`'s."""
        return self._store is other._store or all(map(operator.eq, self._store.slots, other._store.slots))

    def continues(self, other: "Vocabulary | None") -> bool:
        """Whether this is `other`, or took its place when their field was built again."""
        return other is not None and self._exposures is other._exposures

    def rename(self, name: str | None, address: str) -> None:
        """Be the vocabulary of the field at `address`. Under another name, it keeps a copy of its labels and counts."""
        self._address = address
        if name != self.name:
            before, self._store = self._store, _Store(name, (self,))
            vars(self._store).update(capacity=before.capacity, chunks=list(before.chunks), slots=dict(before.slots))
            self._exposures = copy.deepcopy(self._exposures)

    @staticmethod
    def join(fields: "Sequence[Vocabulary]") -> None:
        """Let all `fields` have the labels of the first, from now on."""
        first = fields[0]
        first._store.fields = tuple(sorted(fields, key=lambda field: field._address))
        for field in fields:
            field._store = first._store
        if first.capacity:
            first.reserve(first.capacity)
            first._populate()

    def _populate(self) -> None:
        for field in self.fields:
            for table in field._tables:
                table.populate(len(self))

    def extra_repr(self) -> str:
        return f"{len(self):,} labels"

    def _array(self) -> pa.Array:
        if len(self._store.chunks) > 1:
            self._store.chunks = [pa.concat_arrays(self._store.chunks)]
        return self._store.chunks[0]

    def _others(self) -> str:
        return " and ".join(each._address for each in self.fields if each is not self)

    def _find(self, labels: Labels, values: list[Any]) -> Indices:
        if values and self._store.slots and type(values[0]) is not type(example := next(iter(self._store.slots))):
            found, learned = (_KINDS.get(type(label), type(label).__name__.lower()) for label in (values[0], example))
            place = "the data" if labels.row is None else f"row {labels.row:,}"
            if others := self._others():
                raise DataError.at(
                    labels.address,
                    f"{place} has the {found} {values[0]!r:.80} ({labels.dictionary.type}), but it "
                    f"shares the vocabulary {self.name!r} with {others}, and that has {learned} labels such as "
                    f"{example!r:.80}. {_SHARED_REMEDY}",
                    row=labels.row,
                )
            raise DataError.at(
                labels.address,
                f"{place} has the {found} {values[0]!r:.80} ({labels.dictionary.type}), but this "
                f"field learned {learned} labels such as {example!r:.80}. "
                f"Cast the column to {self.label_type}, or discard its labels with model.reset({labels.address!r}).",
                row=labels.row,
            )
        return np.fromiter(map(self._store.slots.get, values, itertools.repeat(-1)), dtype=np.int64, count=len(values))

    def _append(self, labels: Labels, new: Indices) -> None:
        added = labels.dictionary.take(new)
        if added.type != self.label_type:
            try:
                schemas = [pa.schema({"label": datatype}) for datatype in (self.label_type, added.type)]
                common = pa.unify_schemas(schemas, promote_options="permissive").field(0).type
                self._store.chunks, added = [self._array().cast(common)], added.cast(common)
            except pa.ArrowException as error:
                remedy = (
                    f"It shares the vocabulary {self.name!r} with {others}. {_SHARED_REMEDY}"
                    if (others := self._others())
                    else f"Cast the column to {self.label_type}, "
                    f"or discard its labels with model.reset({labels.address!r})."
                )
                raise DataError.at(
                    labels.address,
                    f"no type holds both the learned {self.label_type} labels and these of type "
                    f"{added.type} ({error}). {remedy}",
                ) from error
        self._store.chunks.append(added)


def bind_together(vocabularies: Sequence[Vocabulary], labels: Sequence[Labels], strata: Strata) -> list[Indices]:
    """For each vocabulary, the slots of its labels. In training, the ranks agree on all of them in one exchange."""
    if strata != Strata.train:
        return [vocabulary.find(each) for vocabulary, each in zip(vocabularies, labels, strict=True)]
    return [
        [vocabulary.admit(each) for vocabulary, each in zip(vocabularies, theirs, strict=True)]
        for theirs in ranks.gather(labels)
    ][ranks.own()]
