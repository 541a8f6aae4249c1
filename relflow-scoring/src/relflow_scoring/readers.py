"""For each kind of input: which values it takes, what it refuses, and the arrays that it makes of them."""

import sys
from abc import ABC, abstractmethod
from functools import partial
from zoneinfo import ZoneInfoNotFoundError

import numpy as np

from relflow_scoring import times
from relflow_scoring.columns import Column, Flags, Indices, UnfitError
from relflow_scoring.errors import DataError
from relflow_scoring.fields import Field, Inputs
from relflow_scoring.manifest_entry import DamagedError, Entry
from relflow_scoring.vocabularies import Vocabulary, vocabulary_of

_LABELS = "str or int | float or bytes or bool or date or Decimal"
_LABEL_WORDS = {"str": "string", "int": "integer", "bool": "Boolean"}
#: Lists that nest deeper, or hold themselves, are refused as lists.
_DEEPEST = 16
_FIRST, _END = -62_135_596_800, 253_402_300_800  # the years 1 to 9999, in seconds from 1970


class Reader(ABC):
    #: The kinds of value that it takes, as a message lists them.
    takes: str

    def __init__(self, entry: Entry, leaf: Entry, vocabularies: list[Vocabulary]) -> None:
        self.name: str = entry.get("name", str)
        self.member = entry.keys("member") or ()
        self.reason: str | None = entry.get("reason", str, None)
        self.datatype: str = leaf.get("type", str)
        self.learned: str | None = leaf.get("learned", str, None)
        self.compile(entry, vocabularies)
        self.kinds = set(self.takes.split()) - {"or", "|"}

    def compile(self, entry: Entry, vocabularies: list[Vocabulary]) -> None:  # noqa: B027
        """Read the keys that only this kind has."""

    def names(self) -> tuple[str, ...]:
        """The graph's inputs that it gives."""
        return (self.name,)

    @abstractmethod
    def read(self, field: Field, inputs: Inputs) -> None:
        """Add its arrays. The field has at least one value."""

    @abstractmethod
    def blank(self, count: int, inputs: Inputs) -> None:
        """Add its arrays for items of which none has a value."""

    def single(self, field: Field) -> Column:
        """The values, which must be single ones of a kind that it takes."""
        values = field.values
        if values.kind not in self.kinds:
            self.check_type(field)
            field.refuse(
                0,
                f"of type {values.type_name()}, but this field takes single values of one type. "
                "Wrap the field in a Branch, with query=().",
            )
        return values

    def check_type(self, field: Field) -> None:
        """Refuse values that are not of a kind that it takes, nor lists of such."""
        inner = field
        for _ in range(_DEEPEST):
            if inner.values.kind == "list":
                inner = _flattened(inner)[0]
        if inner.values.kind not in self.kinds and inner.values.kind != "null":
            raise DataError(
                f"{field.address}: the data has the type {field.values.type_name()}, with values such as "
                f"{field.values.value(0)!r:.80}, but {self.datatype} takes {self.takes}. "
                "Cast the column, or choose another datatype."
            )

    def as_labels(self, field: Field) -> Column:
        """The values, with whole floats as integers: that is how pandas holds an integer column with a gap."""
        if self.single(field).kind != "float":
            return field.values
        integers, exact = field.values.whole()
        remedy = "Use Number, or cast to string: for a text file, fit with --text COLUMN."
        field.require(exact, f"but a float is a label only if it is an exact integer. {remedy}")
        return integers


def _flattened(field: Field) -> tuple[Field, Indices]:
    """The elements of lists that are not missing, and the lists' sizes."""
    try:
        values, sizes = field.values.items()
    except UnfitError as unfit:
        field.refuse(unfit.index, f"with {unfit.value!r:.120}, {unfit.reason}")
    owner = np.arange(len(sizes)).repeat(sizes)
    if (missing := values.missing()) is not None:
        given = (~missing).nonzero()[0]
        values, owner = values.take(given), owner[given]
    return field.having(values, owner), sizes


class Numbers(Reader):
    def compile(self, entry: Entry, vocabularies: list[Vocabulary]) -> None:
        self.width = entry.size("width", 2**16)
        low, high, most = entry.get("low", int, float, None), entry.get("high", int, float, None), sys.float_info.max
        self.low, self.high = -most if low is None else float(low), most if high is None else float(high)
        self.durations: bool | None = entry.get("durations", bool, None)
        self.takes = "int | float" if self.width else "bool | int | float | Decimal or timedelta"
        bounds = f"within ±{self.high:g}" if self.low == -self.high else f"from {self.low:g} to {self.high:g}"
        self.refusal = self.reason or (
            "but each element must be a finite number. Fix it, or make the whole vector null."
            if self.width
            else f"but a number must be finite and {bounds}. Fix it, or make it null."
        )

    def blank(self, count: int, inputs: Inputs) -> None:
        inputs.arrays[self.name] = np.zeros((count, self.width) if self.width else count)

    def read(self, field: Field, inputs: Inputs) -> None:
        if self.width:
            inputs.arrays[self.name] = field.place(self._rows(field, self.width))
            return
        values = self.single(field)
        if self.durations is not None and self.durations != (values.kind == "timedelta"):
            learned = self.learned if self.learned and not self.member else "durations" if self.durations else "numbers"
            field.refuse(0, f"of type {values.type_name()}, but this field learned {learned}. Cast the column to that.")
        numbers = values.numbers()
        if not self.low <= numbers[numbers.argmin()] or not numbers[numbers.argmax()] <= self.high:
            field.require((numbers >= self.low) & (numbers <= self.high), self.refusal)
        inputs.arrays[self.name] = field.place(numbers)

    def _rows(self, field: Field, width: int) -> np.ndarray:
        elements, sizes = _flattened(field) if field.values.kind == "list" else (field, None)
        if sizes is None or elements.values.kind not in (*self.kinds, "null"):
            self.check_type(field)
            field.refuse(0, f"but a Vector takes a flat list of {width} numbers. For a single number, use Number.")
        field.require(
            sizes == width, f"which is not of width {width}. Fix it, or use a Branch for lists of any length."
        )
        numbers = elements.values.numbers() if len(elements.values) else np.zeros(0)
        valid = (numbers >= self.low) & (numbers <= self.high)
        if np.count_nonzero(valid) < width * len(sizes):
            counts = np.bincount(elements.items()[valid], minlength=field.level.count)
            field.require(counts[field.items()] == width, self.refusal)
        return numbers.reshape(-1, width)


class Booleans(Reader):
    takes = "bool | int | float"

    def blank(self, count: int, inputs: Inputs) -> None:
        inputs.arrays[self.name] = np.zeros(count, np.bool_)

    def read(self, field: Field, inputs: Inputs) -> None:
        numbers = self.single(field).numbers()
        truths = numbers.astype(np.bool_)
        if field.values.kind != "bool":
            reason = self.reason or "but a Boolean is true, false, 1 or 0. Fix it, or use Category."
            field.require(numbers == truths, reason)
        inputs.arrays[self.name] = field.place(truths)


class Labels(Reader):
    def compile(self, entry: Entry, vocabularies: list[Vocabulary]) -> None:
        self.vocabulary, self.closed = vocabulary_of(entry, vocabularies), entry.flag("closed")
        self.takes = "str or int | float" if self.closed and self.vocabulary.kind in ("str", "int") else _LABELS

    def blank(self, count: int, inputs: Inputs) -> None:
        inputs.arrays[self.name] = np.full(count, -1, np.int64)

    def read(self, field: Field, inputs: Inputs) -> None:
        inputs.arrays[self.name] = field.place(self.slots(field, inputs, apart=False), -1)

    def slots(self, field: Field, inputs: Inputs, apart: bool) -> Indices:
        values = self.as_labels(field)
        if values.kind != self.vocabulary.kind and self.vocabulary.labels:
            self._refuse_type(field, values)
        labels, places = values.distinct()
        slots = inputs.slots(self.name, labels, self.vocabulary, apart)
        slots = slots if places is None else slots[places]
        if self.closed and slots[slots.argmin()] < 0:
            field.require(slots >= 0, self._not_among())
        return slots

    def _not_among(self) -> str:
        labels = tuple(self.vocabulary.labels)
        return self.reason or f"which is not among {labels!r:.200}. Fix it, add it to labels, or use Category."

    def _refuse_type(self, field: Field, values: Column) -> None:
        vocabulary = self.vocabulary
        if self.closed:
            field.refuse(0, f"of type {values.type_name()}, {self._not_among()}")
        found, learned = (_LABEL_WORDS.get(kind, kind.lower()) for kind in (values.kind, vocabulary.kind))
        raise DataError(
            f"{field.address}: row {field.row(0):,} has the {found} {values.value(0)!r:.80} ({values.type_name()}), "
            f"but this field learned {learned} labels such as {vocabulary.labels[0]!r:.80}. "
            f"Cast the column to {vocabulary.type}."
        )


class LabelSets(Labels):
    def compile(self, entry: Entry, vocabularies: list[Vocabulary]) -> None:
        super().compile(entry, vocabularies)
        self.items: str = entry.get("items", str)

    def names(self) -> tuple[str, ...]:
        return self.name, self.items

    def blank(self, count: int, inputs: Inputs) -> None:
        inputs.arrays[self.name] = inputs.arrays[self.items] = np.zeros(0, np.int64)

    def read(self, field: Field, inputs: Inputs) -> None:
        members = _flattened(field)[0] if field.values.kind == "list" else field
        if members.values.kind not in self.kinds:
            self.check_type(field)
        if members is field:
            field.refuse(0, "but a Set takes a list of labels. Wrap each value in a list, or use Category.")
        if not len(members.values):
            self.blank(0, inputs)
            return
        slots, items = self.slots(members, inputs, apart=True), members.items()
        # An unknown label's number is no lower than this, so no two pairs of an item and a slot have one key.
        keys = items * (len(self.vocabulary.labels) + len(slots) + 2) + slots
        first = np.sort(np.unique(keys, return_index=True)[1])
        inputs.arrays[self.name], inputs.arrays[self.items] = slots[first], items[first]


class Bytes(Reader):
    takes = "str or int | float or bytes"

    def compile(self, entry: Entry, vocabularies: list[Vocabulary]) -> None:
        self.items: str = entry.get("items", str)

    def names(self) -> tuple[str, ...]:
        return self.name, self.items

    def blank(self, count: int, inputs: Inputs) -> None:
        inputs.arrays[self.name] = inputs.arrays[self.items] = np.zeros(0, np.int64)

    def read(self, field: Field, inputs: Inputs) -> None:
        octets, sizes = self.as_labels(field).octets()
        inputs.arrays[self.name], inputs.arrays[self.items] = octets.astype(np.int64), field.items().repeat(sizes)


class Times(Reader):
    takes = "datetime or date or str"

    def compile(self, entry: Entry, vocabularies: list[Vocabulary]) -> None:
        self.clock = entry.flag("clock")
        self.timezone: str | None = entry.get("timezone", str, None)
        self.zoned: bool | None = entry.get("zoned", bool, None)
        self.like: str | None = entry.get("like", str, None)
        try:
            if self.timezone is not None:
                times.zone_named(self.timezone)
        except (ZoneInfoNotFoundError, OSError):
            raise DamagedError(
                f"the time zone {self.timezone!r:.80} is not known here, or tzdata is not installed"
            ) from None

    def blank(self, count: int, inputs: Inputs) -> None:
        inputs.arrays[self.name] = np.zeros(count, np.int64)

    def read(self, field: Field, inputs: Inputs) -> None:
        values = self.single(field)
        micros, zoned = self._parsed(field) if values.kind == "str" else self._counted(field)
        if self.zoned is not None and len(other := (zoned != self.zoned).nonzero()[0]):
            has, learned = ("no", "with") if self.zoned else ("a", "without")
            raise DataError(
                f"{field.address}: row {field.row(other[0]):,} has {values.value(other[0])}, with {has} time zone, but "
                f"this field learned times {learned} one. "
                "Convert the column, or train with timezone= to say which clock both are on."
            )
        if self.timezone is not None and self.clock and zoned.any():
            micros = np.where(zoned, values.to_clock(micros, self.timezone), micros)
        elif self.timezone is not None and not self.clock and not zoned.all():
            micros, zoned = np.where(zoned, micros, values.to_utc(micros, self.timezone)), np.ones_like(zoned)
        inputs.arrays[self.name], inputs.zones[self.name] = field.place(micros), (field, zoned)
        if self.like is not None:
            inputs.checks.append(partial(_check_alike, field, zoned, self.like, inputs.zones))

    def _counted(self, field: Field) -> tuple[Indices, Flags]:
        ticks, rate, zoned = field.values.ticks()
        seconds, rest = np.divmod(ticks, rate)
        if seconds[seconds.argmin()] < _FIRST or seconds[seconds.argmax()] >= _END:
            at = int(((seconds >= _FIRST) & (seconds < _END)).argmin())
            raise DataError(
                f"{field.address}: row {field.row(at):,} has {ticks[at]}, which as {field.values.type_name()} is "
                "outside the years 1 to 9999. Check its unit."
            )
        return ticks if rate == 10**6 else seconds * 10**6 + rest * 10**6 // rate, np.full(len(ticks), zoned)

    def _parsed(self, field: Field) -> tuple[Indices, Flags]:
        instant, zoned = field.values.matches(times.INSTANT), field.values.matches(times.ZONED)
        field.require(
            instant,
            "but text must be ISO 8601, such as 2024-03-09 or 2024-03-09T14:30:00Z. Parse other spellings first.",
        )
        return times.parse_instants(field.values, instant, zoned, field.refuse), zoned


def _check_alike(field: Field, zoned: Flags, like: str, read: dict[str, tuple[Field, Flags]]) -> None:
    """Where this field and the input `like` both have a time, both have a zone or neither does."""
    if like not in read:
        return
    other, other_zoned = read[like]
    theirs = other.place(other_zoned.astype(np.int8), -1)[field.level.owners(other.level)[field.items()]]
    field.require(
        (theirs < 0) | (theirs == zoned),
        f"but only one of it and {other.address} has a time zone. Say which zone the other is in, with timezone=.",
    )


_READERS: dict[str, type[Reader]] = {
    "numbers": Numbers,
    "booleans": Booleans,
    "labels": Labels,
    "label_sets": LabelSets,
    "times": Times,
    "bytes": Bytes,
}


def reader_of(entry: Entry, leaf: Entry, vocabularies: list[Vocabulary]) -> Reader:
    if (kind := entry.get("kind", str)) not in _READERS:
        raise entry.damaged("kind")
    return _READERS[kind](entry, leaf, vocabularies)
