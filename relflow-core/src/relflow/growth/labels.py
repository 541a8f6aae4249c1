"""The labels of one batch, numbered without looking at any model."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from relflow.address import Address
from relflow.arrow.layouts import Indices
from relflow.arrow.ragged import RaggedField

#: Up to so many values are numbered in Python. Starting Arrow's kernel took 2% of one retail record's prediction.
_FEW = 128
#: The types whose values are Python's own strings and integers.
_PLAIN = {
    pa.type_for_alias(name).id
    for name in ("string", "large_string", *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)))
}


@dataclass(frozen=True, eq=False)
class Labels:
    """A batch-local dictionary. A data worker can make it, and it stays valid however the model grows.

    It has the field's `address`, and its distinct labels in the order met as the Arrow array `dictionary`.
    `exposures` says how often this training batch has each.
    """

    address: Address
    dictionary: pa.Array
    exposures: Indices
    row: int | None  # a row of the user's data that has the first label
    #: While a shared vocabulary is bound: the number of each unknown label that the batch's fields have.
    unknown_numbers: dict[Any, int] | None = None

    @classmethod
    def collect(cls, *fields: RaggedField, exposed: RaggedField | None = None) -> Self:
        """The labels in `fields`. In training, `exposed` is `context.pristine`, which holds them all and is counted."""
        filled = [field for field in (fields if exposed is None else (exposed,)) if len(field.values)]
        if not filled:
            return cls(fields[0].address, pa.nulls(0), np.zeros(0, dtype=np.int64), None)
        values = filled[0].values if len(filled) == 1 else pa.concat_arrays([field.values for field in filled])
        encoded = pc.call_function("dictionary_encode", [_hashable(values)])
        dictionary, ids = encoded.dictionary, encoded.indices
        if exposed is None:
            exposures = np.zeros(len(dictionary), np.int64)
        else:
            exposures = np.bincount(ids.to_numpy(), minlength=len(dictionary))
        row = None if filled[0].rows is None else int(filled[0].rows[0])
        labels = cls(filled[0].address, dictionary, exposures, row)
        vars(labels)["_numbered"] = values, ids
        return labels

    @staticmethod
    def numbered(field: RaggedField) -> "tuple[Labels, Indices]":
        """The labels of one field, with no exposures, and the id of each of its values."""
        values = field.values
        if 0 < len(values) <= _FEW and values.type.id in _PLAIN:
            met: dict[Any, int] = {}
            ids = np.array([met.setdefault(value, len(met)) for value in values.to_pylist()], np.int64)
            objects, row = np.array(list(met), object), None if field.rows is None else int(field.rows[0])
            return _Objects(field.address, objects, row, lambda: pa.array(list(met), values.type)), ids
        labels = Labels.collect(field)
        ids = labels.ids(values)
        vars(labels).pop("_numbered", None)
        return labels, ids

    def __reduce__(self) -> Any:
        return Labels, (self.address, self.dictionary, self.exposures, self.row)

    @cached_property
    def objects(self) -> NDArray[np.object_]:
        """The dictionary as Python's own values."""
        if self.dictionary.type.id in _PLAIN:
            # to_pylist makes an Arrow scalar of each on the way.
            return np.asarray(self.dictionary.to_numpy(zero_copy_only=False), dtype=object)
        return np.fromiter(self.dictionary.to_pylist(), dtype=object)

    def with_unknown_numbers(self, unknown_numbers: dict[Any, int]) -> Self:
        """These labels, to be numbered alike with those of other fields where they are unknown."""
        labels = object.__new__(type(self))
        vars(labels).update(vars(self), unknown_numbers=unknown_numbers)
        return labels

    def some(self, places: Indices, row: int | None) -> "Labels":
        """The labels at `places`, as those of one batch, with no exposures yet."""
        return _Objects(self.address, self.objects[places], row, lambda: self.dictionary.take(places))

    def ids(self, values: pa.Array) -> Indices:
        """The place of each value in the dictionary."""
        if not len(values):
            return np.zeros(0, dtype=np.int64)
        # Usually they are the very values that were collected, which need not be hashed twice.
        collected, ids = vars(self).get("_numbered", (None, None))
        if values is collected:
            return np.array(ids.to_numpy(), np.int64)
        return np.array(pc.index_in(_hashable(values), self.dictionary), np.int64)


class _Objects(Labels):
    """Looking labels up needs only their objects, so the Arrow array is made when one of them is new."""

    def __init__(
        self, address: Address, objects: NDArray[np.object_], row: int | None, make: Callable[[], pa.Array]
    ) -> None:
        vars(self).update(
            address=address, objects=objects, exposures=np.zeros(len(objects), np.int64), row=row, _make=make
        )

    @cached_property
    def dictionary(self) -> pa.Array:
        return vars(self)["_make"]()


def _hashable(values: pa.Array) -> pa.Array:
    """Arrow has no hash kernels for its narrow decimals."""
    narrow = pa.types.is_decimal(values.type) and values.type.bit_width < 128
    return values.cast(pa.decimal128(values.type.precision, values.type.scale)) if narrow else values
