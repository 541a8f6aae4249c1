"""What scoring needs of a column of values. `python_columns` and `arrow_columns` implement it."""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]
Flags = NDArray[np.bool_]
Numbers = NDArray[np.float64]

PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}

_KINDS = {
    "null": "null",
    "bool": "bool",
    "u?int": "int",
    "halffloat|float|double": "float",
    "decimal": "Decimal",
    "(large_)?string": "str",
    "(large_|fixed_size_)?binary": "bytes",
    "date": "date",
    "timestamp": "datetime",
    "time": "time",
    "duration": "timedelta",
    "(large_|fixed_size_)?list": "list",
    "struct": "dict",
    "map": "map",
}


def kind_named(datatype: str) -> str:
    """The kind of the Arrow type with this name. Most kinds are named for Python's type."""
    return next((kind for start, kind in _KINDS.items() if re.match(start, datatype)), "other")


def ranks_within(sizes: Indices) -> Indices:
    """0, 1, ... within each run: sizes [2, 3] give [0, 1, 0, 1, 2]."""
    shifts: Indices = (sizes - sizes.cumsum()).repeat(sizes)
    return shifts + np.arange(len(shifts))


def quotable(value: Any) -> Any:
    """The value for a message, or a stand-in if it is too deep or too large an integer for `repr`."""
    try:
        repr(value)
    except (RecursionError, ValueError):
        return f"a huge {type(value).__name__}"
    return value


class UnfitError(Exception):
    """A column cannot hold its value at `index`, at all or `beside` another. The caller knows their rows."""

    def __init__(self, index: int, value: Any, reason: str, beside: int | None = None) -> None:
        self.index, self.value, self.reason, self.beside = index, quotable(value), reason, beside


class AbsentError(Exception):
    """A column has no member of the name asked for, or several. `names` are those that it has."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names = names


class Column(ABC):
    """Values of one kind. It converts and compares them, and holds no rule on which are right."""

    __slots__ = ("kind",)
    kind: str

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def type_name(self) -> str:
        """The name of its Arrow type."""

    @abstractmethod
    def value(self, index: int) -> Any: ...

    @abstractmethod
    def missing(self) -> Flags | None:
        """Where it has null or NaN, or None if nowhere."""

    @abstractmethod
    def take(self, index: Indices) -> "Column": ...

    @abstractmethod
    def nulls(self) -> "Column":
        """As many nulls as it has values."""

    @abstractmethod
    def member(self, key: str | int) -> "Column":
        """Of structs or maps, the value under `key`."""

    @abstractmethod
    def items(self) -> tuple["Column", Indices]:
        """Of lists, maps or nulls: all their items, and each one's size, which is -1 for null."""

    # The rest are for a column with no missing value.

    @abstractmethod
    def numbers(self) -> Numbers:
        """Booleans, numbers, or durations in seconds."""

    @abstractmethod
    def whole(self) -> tuple["Column", Flags]:
        """Floats as integers, and which of them are exactly that."""

    @abstractmethod
    def distinct(self) -> tuple[Sequence[Any], Indices | None]:
        """Python's values, and each value's place among them. With None for the places, they are all the values."""

    @abstractmethod
    def ranks(self) -> NDArray[Any] | None:
        """Numbers that sort as the values do, or None if those have no order."""

    @abstractmethod
    def octets(self) -> tuple[NDArray[np.uint8], Indices]:
        """The bytes of text, bytes or an integer's digits, and how many each value has."""

    @abstractmethod
    def ticks(self) -> tuple[Indices, int, bool]:
        """Of dates or timestamps: their counts from 1970, how many make a second, and whether they have a zone."""

    @abstractmethod
    def matches(self, pattern: str) -> Flags:
        """Which texts hold a match of the regular expression. `\\PL` is any sign but a letter."""

    @abstractmethod
    def parsed(self, zoned: bool) -> Indices:
        """ISO 8601 text as microseconds. Raises UnfitError for a time that the calendar lacks."""

    @abstractmethod
    def to_utc(self, micros: Indices, zone: str) -> Indices:
        """Readings of a zone's clock in UTC. One that comes twice is the earlier, and a skipped one the jump's end."""

    @abstractmethod
    def to_clock(self, micros: Indices, zone: str) -> Indices:
        """Times in UTC as a zone's clock shows them."""
