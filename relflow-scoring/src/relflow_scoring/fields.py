"""One leaf's values in one run, and the inputs that are collected for the graph."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn, Protocol

import numpy as np
from numpy.typing import NDArray

from relflow_scoring.columns import Column, Flags, Indices
from relflow_scoring.errors import DataError
from relflow_scoring.manifest_entry import Keys
from relflow_scoring.vocabularies import Vocabulary


class Items(Protocol):
    """What a field needs of its branch's `Level`, which is built from the fields' readers."""

    @property
    def count(self) -> int: ...

    def row(self, item: int, /) -> int: ...

    def owners(self, above: Any = None, /) -> Indices: ...

    def follow(self, column: Column, keys: Keys, address: str, row: Callable[[int], int], option: str, /) -> Column: ...


class Field:
    """The values that the model may see, none of them missing. `places` are their items, if not one each."""

    __slots__ = ("address", "level", "places", "values")

    def __init__(self, values: Column, places: Indices | None, level: Items, address: str) -> None:
        self.values, self.places, self.level, self.address = values, places, level, address

    def having(self, values: Column, index: Indices | None = None) -> "Field":
        """Other values, each in the item of the value at its `index`."""
        places = self.places if index is None else index if self.places is None else self.places[index]
        return Field(values, places, self.level, self.address)

    def items(self) -> Indices:
        return np.arange(len(self.values)) if self.places is None else self.places

    def place(self, rows: NDArray[Any], fill: int = 0) -> NDArray[Any]:
        """One row for each item, from one for each value."""
        if self.places is None:
            return rows
        placed = np.zeros((self.level.count, *rows.shape[1:]), rows.dtype)
        if fill:
            placed.fill(fill)
        placed[self.places] = rows
        return placed

    def row(self, index: int) -> int:
        return self.level.row(self.items()[index])

    def require(self, valid: Flags, reason: str) -> None:
        """Refuse the first value that is not `valid`. `reason` says what is wrong and what to do."""
        if np.count_nonzero(valid) < len(valid):
            self.refuse(int(valid.argmin()), reason)

    def refuse(self, index: int, reason: str) -> NoReturn:
        raise DataError(f"{self.address}: row {self.row(index):,} has {self.values.value(index)!r:.120}, {reason}")


class Inputs:
    """The graph's inputs, and what can only be settled once every field is read."""

    __slots__ = ("_shared", "arrays", "checks", "zones")

    def __init__(self, records: int) -> None:
        self.arrays: dict[str, NDArray[Any]] = {"records": np.array([records], np.int64)}
        #: For each input of times, its field and which of its values have a zone.
        self.zones: dict[str, tuple[Field, Flags]] = {}
        self.checks: list[Callable[[], None]] = []
        self._shared: dict[Vocabulary, list[tuple[str, dict[Any, int]]]] = {}

    def slots(self, name: str, labels: Sequence[Any], vocabulary: Vocabulary, apart: bool) -> Indices:
        """The slots for the input `name`. Unknown labels are told apart, from -2 down, if shared or `apart`."""
        slots = vocabulary.find(labels)
        if (apart or vocabulary.shared) and len(new := (slots < 0).nonzero()[0]):
            met: dict[Any, int] = {}
            slots[new] = [-2 - met.setdefault(labels[at], len(met)) for at in new.tolist()]
            self._shared.setdefault(vocabulary, []).append((name, met))
        return slots

    def settle(self) -> dict[Vocabulary, list[Any]]:
        """Give an unknown label the same number in every field, and list those of each shared vocabulary."""
        for check in self.checks:
            check()
        unknown = {}
        for vocabulary, inputs in self._shared.items():
            numbers = {}
            if vocabulary.shared:
                labels = {label for _, met in inputs for label in met}
                unknown[vocabulary] = sorted(labels, key=repr, reverse=True)
                numbers = {label: -2 - at for at, label in enumerate(unknown[vocabulary])}
            for name, met in inputs:
                slots = self.arrays[name]
                new = slots < -1
                slots[new] = np.array([numbers.get(label, -1) for label in met])[-2 - slots[new]]
        return unknown
