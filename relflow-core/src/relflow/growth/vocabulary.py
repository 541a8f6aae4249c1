"""One field's labels, in the order that training met them."""

import itertools
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from relflow.arrow.layouts import Indices
from relflow.errors import DataError
from relflow.growth import ranks
from relflow.growth.exposures import Exposures
from relflow.growth.labels import Labels
from relflow.growth.stored import Stored, from_bytes, to_bytes
from relflow.growth.table import Table
from relflow.tokens import Strata

_FIRST_CAPACITY = 16
_KINDS = {str: "string", int: "integer", bool: "Boolean"}


class Vocabulary(Stored):
    """Labels, their slots and their exposures. Slots are never reused or renumbered."""

    KEYS = ("labels", "counts", "capacity")

    def __init__(self) -> None:
        super().__init__()
        self.capacity = 0
        self._tables: list[Table] = []
        self._chunks: list[pa.Array] = [pa.nulls(0)]
        self._slots: dict[Any, int] = {}
        self._exposures = Exposures()

    def __len__(self) -> int:
        return len(self._slots)

    @property
    def labels(self) -> tuple[Any, ...]:
        """The labels in slot order."""
        return tuple(self._slots)

    @property
    def counts(self) -> Mapping[Any, int]:
        """How often training met each label, before any masking. Every epoch counts again."""
        return MappingProxyType(dict(zip(self._slots, self.exposures.tolist(), strict=True)))

    @property
    def exposures(self) -> Tensor:
        """The counts in slot order, on the CPU. Read it; do not write to it."""
        return torch.from_numpy(self._exposures.counts[: len(self)])

    @property
    def total(self) -> int:
        """The sum of all exposures."""
        return self._exposures.total

    @property
    def label_type(self) -> pa.DataType:
        """The Arrow type of the labels: null until there is one."""
        return self._chunks[0].type

    def table(self, width: int, *, std: float = 0.1) -> Table:
        """A new table with a row for each label, now and later. Keep it as an attribute of a module."""
        table = Table(width, std)
        table.reserve(self.capacity)
        table.populate(len(self))
        self._tables.append(table)
        return table

    def bind(self, labels: Labels, strata: Strata) -> Tensor:
        """The slot of each batch-local id, with -1 for an unknown label. Training admits new labels first.

        One more -1 ends the result, so that `slots[ids]` also keeps an id of -1 as it is.
        """
        return torch.from_numpy(np.append(bind_together([self], [labels], strata)[0], -1))

    def find(self, labels: Labels) -> Indices:
        """Every label's slot, or -1."""
        return self._find(labels, labels.objects.tolist())

    def admit(self, labels: Labels) -> Indices:
        """Add the labels that are new, in this process alone, count the exposures, and give every label's slot."""
        values = labels.objects.tolist()
        slots = self._find(labels, values)
        if len(new := (slots < 0).nonzero()[0]):
            self._append(labels, new)
            slots[new] = np.arange(len(self), len(self) + len(new))
            self._slots.update(zip(map(values.__getitem__, new.tolist()), slots[new].tolist(), strict=True))
            if len(self) > self.capacity:
                self.reserve(1 << (len(self) - 1).bit_length())
            for table in self._tables:
                table.populate(len(self))
        self._exposures.add(slots, labels.exposures)
        return slots

    def reserve(self, capacity: int) -> None:
        """Allocate room for `capacity` labels. This changes no result."""
        self.capacity = max(self.capacity, capacity, _FIRST_CAPACITY)
        self._exposures.reserve(self.capacity)
        for table in self._tables:
            table.reserve(self.capacity)

    def take(self, slots: Tensor) -> pa.Array:
        """The labels in `slots`, in the user's own type."""
        return self._array().take(slots.flatten().cpu().numpy())

    def sample(self, count: int) -> Tensor:
        """Slots drawn with replacement, in proportion to their exposures."""
        return torch.from_numpy(self._exposures.quantiles(torch.rand(count, dtype=torch.float64).numpy()))

    def store(self) -> tuple[Tensor, ...]:
        return to_bytes(pa.table({"label": self._array()})), self.exposures.clone(), torch.tensor(self.capacity)

    def restore(self, *tensors: Tensor) -> None:
        labels, counts, capacity = tensors
        self._chunks = [from_bytes(labels)["label"].combine_chunks()]
        self._slots = dict(zip(self._chunks[0].to_pylist(), itertools.count()))
        self.capacity = int(capacity)
        self._exposures = Exposures()
        self._exposures.reserve(self.capacity)
        self._exposures.add(np.arange(len(self)), counts.cpu().numpy())
        for table in self._tables:
            table.size = len(self)

    def extra_repr(self) -> str:
        return f"{len(self):,} labels"

    def _array(self) -> pa.Array:
        if len(self._chunks) > 1:
            self._chunks = [pa.concat_arrays(self._chunks)]
        return self._chunks[0]

    def _find(self, labels: Labels, values: list[Any]) -> Indices:
        if values and self._slots and type(values[0]) is not type(example := next(iter(self._slots))):
            found, learned = (_KINDS.get(type(label), type(label).__name__.lower()) for label in (values[0], example))
            place = "the data" if labels.row is None else f"row {labels.row:,}"
            raise DataError(
                f"{labels.address}: {place} has the {found} {values[0]!r:.80} ({labels.dictionary.type}), but this "
                f"field learned {learned} labels such as {example!r:.80}. "
                f"Cast the column to {self.label_type}, or discard its labels with model.reset({labels.address!r})."
            )
        return np.fromiter(map(self._slots.get, values, itertools.repeat(-1)), dtype=np.int64, count=len(values))

    def _append(self, labels: Labels, new: Indices) -> None:
        added = labels.dictionary.take(new)
        if added.type != self.label_type:
            try:
                schemas = [pa.schema({"label": datatype}) for datatype in (self.label_type, added.type)]
                common = pa.unify_schemas(schemas, promote_options="permissive").field(0).type
                self._chunks, added = [self._array().cast(common)], added.cast(common)
            except pa.ArrowException as error:
                raise DataError(
                    f"{labels.address}: no type holds both the learned {self.label_type} labels and these of type "
                    f"{added.type} ({error}). Cast the column to {self.label_type}, "
                    f"or discard its labels with model.reset({labels.address!r})."
                ) from error
        self._chunks.append(added)


def bind_together(vocabularies: Sequence[Vocabulary], labels: Sequence[Labels], strata: Strata) -> list[Indices]:
    """For each vocabulary, the slots of its labels. In training, the ranks agree on all of them in one exchange."""
    if strata != Strata.train:
        return [vocabulary.find(each) for vocabulary, each in zip(vocabularies, labels, strict=True)]
    return [
        [vocabulary.admit(each) for vocabulary, each in zip(vocabularies, theirs, strict=True)]
        for theirs in ranks.gather(labels)
    ][ranks.own()]
