"""The members of a target's prediction, and how each is made from the graph's outputs."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from relflow_scoring.columns import PER_SECOND, Indices
from relflow_scoring.manifest_entry import DamagedError, Entry
from relflow_scoring.vocabularies import Vocabulary, vocabulary_of

_DTYPES = {"float": "float32", "double": "float64", "halffloat": "float16", "bool": "bool"} | {
    name: name for bits in (8, 16, 32, 64) for name in (f"int{bits}", f"uint{bits}")
}


class Builder(Protocol):
    """Makes the columns of a prediction: lists for records, and Arrow arrays for a table."""

    def nulls(self, count: int, member: "Scalar") -> Any: ...
    def values(self, values: NDArray[Any]) -> Any: ...
    def durations(self, ticks: Indices, unit: str) -> Any: ...
    def labels(self, slots: Indices, vocabulary: Vocabulary, unknown: Sequence[Any]) -> Any: ...
    def vectors(self, items: Any, count: int, width: int) -> Any: ...
    def structs(self, members: dict[str, Any], count: int) -> Any: ...
    def table(self, rows: NDArray[Any], names: Sequence[str]) -> Any: ...
    def take(self, items: Any, index: Indices) -> Any: ...
    def lists(self, items: Any, sizes: Indices) -> Any: ...


Outputs = Mapping[str, NDArray[Any]]
Unknown = Mapping[Vocabulary, Sequence[Any]]


class Scalar:
    def __init__(self, entry: Entry, vocabularies: list[Vocabulary]) -> None:
        self.name: str = entry.get("name", str, None) or ""
        self.type: str = entry.get("type", str)
        self.output: str | None = entry.get("output", str, None)
        self.width = entry.size("width")
        self.vocabulary = None if entry.get("vocabulary", int, None) is None else vocabulary_of(entry, vocabularies)
        self.unit = duration[1] if (duration := re.fullmatch(r"duration\[(s|ms|us|ns)\]", self.type)) else None
        if self.output and not (self.vocabulary or self.unit or self.type in _DTYPES):
            raise entry.damaged("type")

    def outputs(self) -> Iterator[str]:
        yield from (self.output,) if self.output else ()

    def build(self, outputs: Outputs, count: int, unknown: Unknown, builder: Builder) -> Any:
        if not self.output:
            return builder.nulls(count, self)
        values = outputs[self.output].reshape(count * (self.width or 1))
        if self.vocabulary:
            built = builder.labels(values, self.vocabulary, unknown.get(self.vocabulary, ()))
        elif self.unit:
            given = ~np.isnan(values)
            ticks = np.rint(values[given].astype(np.float64) * PER_SECOND[self.unit]).astype(np.int64)
            built = builder.take(builder.durations(ticks, self.unit), np.where(given, given.cumsum() - 1, -1))
        else:
            built = builder.values(values.astype(_DTYPES[self.type], copy=False))
        return builder.vectors(built, count, self.width) if self.width else built


class Struct:
    def __init__(self, entry: Entry, vocabularies: list[Vocabulary], depth: int) -> None:
        self.name: str = entry.get("name", str, None) or ""
        self.members: list[Member] = [member_of(each, vocabularies, depth - 1) for each in entry.entries("members")]

    def outputs(self) -> Iterator[str]:
        for member in self.members:
            yield from member.outputs()

    def build(self, outputs: Outputs, count: int, unknown: Unknown, builder: Builder) -> Any:
        return builder.structs({m.name: m.build(outputs, count, unknown, builder) for m in self.members}, count)


class Entries:
    def __init__(self, entry: Entry, vocabularies: list[Vocabulary], depth: int) -> None:
        self.name: str = entry.get("name", str, None) or ""
        self.entries: Member = member_of(entry.entry("entries"), vocabularies, depth - 1)
        self.kept: str | None = entry.get("kept", str, None)
        self._inner = list(self.entries.outputs())

    def outputs(self) -> Iterator[str]:
        yield from self._inner
        yield from (self.kept,) if self.kept else ()

    def build(self, outputs: Outputs, count: int, unknown: Unknown, builder: Builder) -> Any:
        if self.kept:
            kept = outputs[self.kept]
            inner, sizes = {name: outputs[name][kept] for name in self._inner}, np.add.reduce(kept, 1, np.int64)
        else:
            each = outputs[self._inner[0]].shape[1] if self._inner else 0
            inner = {name: outputs[name].reshape(count * each, *outputs[name].shape[2:]) for name in self._inner}
            sizes = np.full(count, each)
        total = len(inner[self._inner[0]]) if inner else int(sizes.sum())
        return builder.lists(self.entries.build(inner, total, unknown, builder), sizes)


Member = Scalar | Struct | Entries


def member_of(entry: Entry, vocabularies: list[Vocabulary], depth: int) -> Member:
    if not depth:
        raise DamagedError("the members of a prediction nest too deeply")
    if "entries" in entry:
        return Entries(entry, vocabularies, depth)
    return Struct(entry, vocabularies, depth) if "members" in entry else Scalar(entry, vocabularies)
