"""How far two tables of predictions lie apart. Their members are known by their shape alone."""

import math
import statistics
from collections import Counter, defaultdict
from datetime import timedelta
from typing import Any

import pyarrow as pa

#: What two sides gave, and in which row.
_Pair = tuple[Any, Any, int]

#: Rounding may rank two tied labels either way. But labels that differ more often than this share and this count
#: show a real difference.
_MOST_TIES_SHARE, _MOST_TIES_COUNT = 0.5, 4


def largest_difference(expected: pa.Table, found: pa.Table, tolerance: float) -> tuple[float, str]:
    """The difference, which is infinite unless numbers alone differ, and a sentence that says where it is.

    A difference counts against the number's size, or that of a typical one in its place, where that is above 1.
    """
    if expected.schema != found.schema or len(expected) != len(found):
        return math.inf, f"The model gives {expected.schema.types!s:.300}, and the file {found.schema.types!s:.300}."
    comparison = _Comparison(tolerance)
    for row, (one, other) in enumerate(zip(expected.to_pylist(), found.to_pylist(), strict=True)):
        comparison.add("", one, other, row)
    difference, place, (one, other, row) = comparison.worst()
    return difference, f"{place}: in record {row:,}, the model gives {one!r:.80} and the file {other!r:.80}."


class _Comparison:
    def __init__(self, tolerance: float) -> None:
        self._tolerance = tolerance
        self._numbers, self._ties = defaultdict[str, list[_Pair]](list), defaultdict[str, list[_Pair]](list)
        self._labels = Counter[str]()
        self._unequal: dict[str, _Pair] = {}

    def worst(self) -> tuple[float, str, _Pair]:
        for place, ties in self._ties.items():
            if len(ties) > max(_MOST_TIES_COUNT, _MOST_TIES_SHARE * self._labels[place]):
                self._unequal.setdefault(place, ties[0])
        found: list[tuple[float, str, _Pair]] = [(math.inf, place, pair) for place, pair in self._unequal.items()]
        for place, pairs in self._numbers.items():
            typical = max(1.0, statistics.median(abs(pair[0]) for pair in pairs))
            found += [(abs(pair[0] - pair[1]) / max(typical, abs(pair[0])), place, pair) for pair in pairs]
        return max(found, key=lambda each: each[0], default=(0.0, "/", (None, None, 0)))

    def add(self, place: str, one: Any, other: Any, row: int) -> None:
        if isinstance(one, timedelta) and isinstance(other, timedelta):
            one, other = one.total_seconds(), other.total_seconds()
        if isinstance(one, dict) and isinstance(other, dict):
            for name in one:
                if name == "value" and _is_choice(one) and _is_choice(other):
                    # A label with more than half the chance has no equal.
                    tied = one["probability"] <= 0.5 + self._tolerance
                    self._label(f"{place}/value", (one[name], other[name], row), one[name] == other[name], tied)
                else:
                    self.add(f"{place}/{name}", one[name], other[name], row)
        elif isinstance(one, list) and isinstance(other, list) and all(map(_is_entry, (*one, *other))):
            self._ranked(place, one, other, row)
        elif isinstance(one, list) and isinstance(other, list) and len(one) == len(other):
            for first, second in zip(one, other, strict=True):
                self.add(place, first, second, row)
        elif isinstance(one, float) and isinstance(other, float) and math.isfinite(one) and math.isfinite(other):
            self._numbers[place].append((one, other, row))
        elif one != other and repr(one) != repr(other):  # NaN equals itself only as text.
            self._unequal.setdefault(place, (one, other, row))

    def _ranked(self, place: str, one: list[Any], other: list[Any], row: int) -> None:
        """Each rank has the same chance, and so has each label. Only the last may come or go, at a limit."""
        for first, second in zip(one, other, strict=False):
            self.add(f"{place}/probability", first["probability"], second["probability"], row)
        ours, theirs = ({each["value"]: each["probability"] for each in side} for side in (one, other))
        lowest = min((*ours.values(), *theirs.values()), default=0.0)
        for label, chance in (theirs | ours).items():
            both = label in ours and label in theirs
            self._label(place, (list(ours), list(theirs), row), both, chance <= lowest + self._tolerance)
            if both:
                self.add(f"{place}/probability", chance, theirs[label], row)

    def _label(self, place: str, pair: _Pair, same: bool, tied: bool) -> None:
        self._labels[place] += 1
        if not same and tied:
            self._ties[place].append(pair)
        elif not same:
            self._unequal.setdefault(place, pair)


def _is_choice(member: Any) -> bool:
    """A label and its chance."""
    return isinstance(member, dict) and "value" in member and isinstance(member.get("probability"), float)


def _is_entry(member: Any) -> bool:
    return _is_choice(member) and len(member) == 2
