"""Python's own values, as columns and as predictions. This needs no pyarrow."""

import datetime
import itertools
import re
import struct
from collections.abc import Callable, Iterable, Mapping, Sequence
from decimal import Decimal
from typing import Any

import numpy as np
from numpy.typing import NDArray

from relflow_scoring import times
from relflow_scoring.columns import PER_SECOND, AbsentError, Column, Flags, Indices, Numbers, UnfitError, quotable
from relflow_scoring.outputs import Scalar
from relflow_scoring.vocabularies import Vocabulary

#: A subclass comes before its base.
_KINDS: dict[type, str] = {
    type(None): "null",
    bool: "bool",
    int: "int",
    float: "float",
    str: "str",
    bytes: "bytes",
    Decimal: "Decimal",
    datetime.datetime: "datetime",
    datetime.date: "date",
    datetime.time: "time",
    datetime.timedelta: "timedelta",
    list: "list",
    dict: "dict",
}
_TYPE_NAMES = {
    "int": "int64",
    "float": "double",
    "str": "string",
    "bytes": "binary",
    "Decimal": "decimal128",
    "datetime": "timestamp[us]",
    "date": "date32[day]",
    "time": "time64[us]",
    "timedelta": "duration[us]",
}
#: The kinds that one column may mix, and what they all become.
_WIDER: dict[frozenset[str], Any] = {frozenset({"int", "float"}): float, frozenset({"int", "Decimal"}): Decimal}
_ONE_TYPE = "Give the column one type, and null where a value is missing"
_NAMED_DEPTH = 4
#: Python would carry these minutes into the hour.
_LONG_OFFSET = re.compile(r"[+-]\d\d:?[6-9]\d$")
_FOUR_CENTURIES = 146_097 * 86_400 * 10**6

Everything = Callable[[], Iterable[Any]]


class Objects(Column):
    """`everything` also gives the values that were not taken, since a key that any record has is in the data."""

    __slots__ = ("everything", "gaps", "values")

    def __init__(self, values: list[Any], kind: str, gaps: bool, everything: Everything) -> None:
        self.values, self.kind, self.gaps, self.everything = values, kind, gaps, everything

    def __len__(self) -> int:
        return len(self.values)

    def type_name(self) -> str:
        return _type_name(self.values, _NAMED_DEPTH)

    def value(self, index: int) -> Any:
        return quotable(self.values[index])

    def missing(self) -> Flags | None:
        return np.array([value is None for value in self.values], np.bool_) if self.gaps else None

    def take(self, index: Indices) -> Column:
        values = self.values
        values = [values[at] for at in index.tolist()]
        return Objects(values, self.kind, self.gaps and None in values, self.everything)

    def nulls(self) -> Column:
        return Objects([None] * len(self.values), "null", bool(self.values), tuple)

    def member(self, key: str | int) -> Column:
        name = str(key)
        try:
            values = [item[name] for item in self.values]
        except (KeyError, TypeError):
            values = [None if item is None else item.get(name) for item in self.values]
        found = column_of(values, lambda: (item.get(name) for item in self._structs()))
        if found.kind == "null" and not any(name in item for item in self._structs()):
            keys = dict.fromkeys(itertools.chain.from_iterable(self._structs()))
            raise AbsentError([each for each in keys if isinstance(each, str)])
        return found

    def _structs(self) -> Iterable[Mapping[Any, Any]]:
        return (item for item in itertools.chain(self.values, self.everything()) if isinstance(item, Mapping))

    def items(self) -> tuple[Column, Indices]:
        lists = self.values
        sizes = np.array([-1 if each is None else len(each) for each in lists], np.int64)
        flat = lists[0] or [] if len(lists) == 1 else list(itertools.chain.from_iterable(filter(None, lists)))
        try:
            return column_of(flat, self._all_items), sizes
        except UnfitError as unfit:
            owner = np.arange(len(sizes)).repeat(sizes.clip(min=0)).tolist()
            unfit.index, unfit.beside = owner[unfit.index], None if unfit.beside is None else owner[unfit.beside]
            raise

    def _all_items(self) -> Iterable[Any]:
        return itertools.chain.from_iterable(e for e in self.everything() if isinstance(e, list | tuple | np.ndarray))

    def numbers(self) -> Numbers:
        if self.kind == "timedelta":
            return np.array([value / datetime.timedelta(seconds=1) for value in self.values], np.float64)
        # struct reads Python's numbers twice as fast as NumPy does.
        code = "q" if self.kind == "int" else "d"
        return np.frombuffer(struct.pack(f"{len(self.values)}{code}", *self.values), code).astype(np.float64)

    def whole(self) -> tuple[Column, Flags]:
        exact = [value.is_integer() and abs(value) < 2.0**53 for value in self.values]
        integers = [int(value) if fits else 0 for value, fits in zip(self.values, exact, strict=True)]
        return Objects(integers, "int", False, tuple), np.array(exact, np.bool_)

    def distinct(self) -> tuple[Sequence[Any], Indices | None]:
        return self.values, None

    def ranks(self) -> NDArray[Any] | None:
        if self.kind in ("bool", "int", "float"):
            return np.fromiter(self.values, np.float64 if self.kind == "float" else np.int64, len(self.values))
        if self.kind == "datetime":
            # Python compares two times of one zone by their clock, which is wrong in the hour that comes twice.
            return self.ticks()[0]
        if self.kind in ("list", "dict"):
            return None
        ranks = dict(zip(sorted(set(self.values)), itertools.count()))
        return np.fromiter(map(ranks.__getitem__, self.values), np.int64, len(self.values))

    def octets(self) -> tuple[NDArray[np.uint8], Indices]:
        spelled = self.values if self.kind == "bytes" else [str(value).encode() for value in self.values]
        return np.frombuffer(b"".join(spelled), np.uint8), np.fromiter(map(len, spelled), np.int64, len(spelled))

    def ticks(self) -> tuple[Indices, int, bool]:
        if self.kind == "date":
            days = np.array([value.toordinal() for value in self.values], np.int64) - times.EPOCH.toordinal()
            return days * 86_400, 1, False
        zoned = self.values[0].tzinfo is not None
        epoch, unit = times.EPOCH_UTC if zoned else times.EPOCH, times.MICROSECOND
        return np.array([(value - epoch) // unit for value in self.values], np.int64), PER_SECOND["us"], zoned

    def matches(self, pattern: str) -> Flags:
        # As Arrow reads a pattern: digits and word edges are ASCII's, and no line break may come before the end.
        search = re.compile(pattern.replace(r"\PL", r"(?u:[\W\d_])").replace("$", r"\Z"), re.ASCII).search
        return np.array([search(text) is not None for text in self.values], np.bool_)

    def parsed(self, zoned: bool) -> Indices:
        moments = []
        for at, text in enumerate(self.values):
            try:
                # Python has no year 0, which is like the year 400.
                moments.append(datetime.datetime.fromisoformat(f"0400{text[4:]}" if text < "0001" else text))
            except ValueError:
                raise UnfitError(at, text, "") from None
            if zoned and _LONG_OFFSET.search(text, 16):
                raise UnfitError(at, text, "")
        early: Indices = np.array([text < "0001" for text in self.values], np.int64)
        return Objects(moments, "datetime", False, tuple).ticks()[0] - early * _FOUR_CENTURIES

    def to_utc(self, micros: Indices, zone: str) -> Indices:
        found = times.zone_named(zone)
        return np.array([times.to_utc(each, found) for each in micros.tolist()], np.int64)

    def to_clock(self, micros: Indices, zone: str) -> Indices:
        found = times.zone_named(zone)
        return np.array([times.to_clock(each, found) for each in micros.tolist()], np.int64)


def column_of(values: list[Any], everything: Everything = tuple) -> Objects:
    """Values of one kind, with None for each that is missing. Raises UnfitError where Arrow could not hold them."""
    types = set(map(type, values))
    gaps = type(None) in types
    if gaps:
        types.remove(type(None))
    if not types:
        return Objects(values, "null", gaps, everything)
    kind = _KINDS.get(types.pop())
    if kind is not None and not types and _regular(kind, [v for v in values if v is not None] if gaps else values):
        return Objects(values, kind, gaps, everything)
    return _mended(values, everything)


def _regular(kind: str, values: list[Any]) -> bool:
    """Whether values of one exact type need no closer look."""
    if kind == "float":
        return bool((total := sum(values)) == total)
    if kind == "int":
        try:
            struct.pack(f"{len(values)}q", *values)
        except struct.error:
            return False
    if kind == "str":
        return "".join(values).isascii()
    if kind == "datetime":
        return len({value.tzinfo is None for value in values}) == 1
    return kind != "Decimal"


def _mended(given: list[Any], everything: Everything) -> Objects:
    values: list[Any] = []
    first: dict[str, int] = {}
    for at, each in enumerate(given):
        kind, value = _plain(at, each)
        values.append(value)
        if kind != "null":
            first.setdefault("zoned" if kind == "datetime" and value.tzinfo is not None else kind, at)
            if len(first) > 1 and frozenset(first) not in _WIDER:
                lead = min(first.values())
                raise UnfitError(
                    at, value, f"which does not go with {quotable(values[lead])!r:.120}. {_ONE_TYPE}.", lead
                )
    kind = next(iter(first), "null").replace("zoned", "datetime")
    if wider := _WIDER.get(frozenset(first)):
        for at, value in enumerate(values if wider is float else ()):
            if type(value) is int and abs(value) > 2**53:
                raise UnfitError(at, value, f"which a float cannot hold exactly. {_ONE_TYPE}.", first["float"])
        values, kind = [None if value is None else wider(value) for value in values], _KINDS[wider]
    return Objects(values, kind, None in values, everything)


def _plain(at: int, value: Any) -> tuple[str, Any]:
    """A value's kind, and the value as Python's own type. NumPy's and pandas' missing values become None."""
    if isinstance(value, np.datetime64 | np.timedelta64):
        value = value.astype("datetime64[us]" if isinstance(value, np.datetime64) else "timedelta64[us]").item()
    elif isinstance(value, np.generic):
        value = value.item()
    elif (isinstance(value, np.ndarray) and value.ndim) or isinstance(value, tuple | set | frozenset):
        value = list(value)
    elif isinstance(value, bytearray | memoryview):
        value = bytes(value)
    elif isinstance(value, Mapping):
        value = dict(value)
    kind = _KINDS.get(type(value)) or next((kind for base, kind in _KINDS.items() if isinstance(value, base)), None)
    if type(value).__name__ == "NAType" or (value.is_nan() if kind == "Decimal" else kind and value != value):
        return "null", None
    if kind is None:
        raise UnfitError(
            at, value, f"which as a {type(value).__name__} has no Arrow type. Give a number, text or a time."
        )
    if kind == "int" and not -(2**63) <= value < 2**63:
        raise UnfitError(at, value, "which does not fit. Write integers beyond 64 bits as strings.")
    if kind == "str" and not value.isascii() and re.search("[\ud800-\udfff]", value):
        raise UnfitError(at, value, "which is not valid Unicode. Decode the text with its own encoding.")
    return kind, str.__str__(value) if kind == "str" else int(value) if kind == "int" else value


def _type_name(values: list[Any], depth: int) -> str:
    try:
        column = column_of(values)
    except UnfitError:
        return "mixed"
    given = [value for value in column.values if value is not None]
    if column.kind == "list" and depth:
        return f"list<item: {_type_name(list(itertools.chain.from_iterable(given)), depth - 1)}>"
    if column.kind == "dict":
        keys = dict.fromkeys(itertools.chain.from_iterable(given)) if depth else ()
        members = (f"{key}: {_type_name([each.get(key) for each in given], depth - 1)}" for key in keys)
        return f"struct<{', '.join(members)}>"
    if column.kind == "datetime" and given[0].tzinfo is not None:
        return f"timestamp[us, tz={given[0].tzinfo}]"
    return _TYPE_NAMES.get(column.kind, column.kind)


class Builder:
    """Makes each column of a prediction as a list."""

    def nulls(self, count: int, member: Scalar) -> list[Any]:
        return [None] * count

    def values(self, values: NDArray[Any]) -> list[Any]:
        found: list[Any] = values.tolist()
        return found

    def durations(self, ticks: Indices, unit: str) -> list[Any]:
        return [times.MICROSECOND * (each * PER_SECOND["us"] // PER_SECOND[unit]) for each in ticks.tolist()]

    def labels(self, slots: Indices, vocabulary: Vocabulary, unknown: Sequence[Any]) -> list[Any]:
        known = vocabulary.labels
        return [known[slot] if slot >= 0 else None if slot == -1 else unknown[-2 - slot] for slot in slots.tolist()]

    def vectors(self, items: list[Any], count: int, width: int) -> list[Any]:
        return [items[at * width : (at + 1) * width] for at in range(count)]

    def structs(self, members: dict[str, list[Any]], count: int) -> list[Any]:
        if not members:
            return [{} for _ in range(count)]
        return [dict(zip(members, row, strict=True)) for row in zip(*members.values(), strict=True)]

    def table(self, rows: NDArray[Any], names: Sequence[str]) -> list[Any]:
        return [dict(zip(names, row, strict=True)) for row in rows.tolist()]

    def take(self, items: list[Any], index: Indices) -> list[Any]:
        return [None if at < 0 else items[at] for at in index.tolist()]

    def lists(self, items: list[Any], sizes: Indices) -> list[Any]:
        rest = iter(items)
        return [None if size < 0 else list(itertools.islice(rest, size)) for size in sizes.tolist()]
