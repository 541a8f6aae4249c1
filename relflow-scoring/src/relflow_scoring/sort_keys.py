"""Sorts the items of each list by a key."""

from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from relflow_scoring import times
from relflow_scoring.columns import Column, Flags, Indices
from relflow_scoring.errors import DataError

#: The other spellings of ISO 8601 that sort as text: a month, and a time of day.
_SORTS_AS_TEXT = r"^(\d{4}-\d\d|\d\d:\d\d:\d\d(\.\d+)?)$"
_WORDS = (
    "jan(uary)?|feb(ruary)?|mar(ch)?|apr(il)?|may|june?|july?|aug(ust)?|sep(t|tember)?|oct(ober)?|nov(ember)?|"
    "dec(ember)?|(mon|tue|tues|wed|wednes|thu|thurs|fri|sat|satur|sun)(day)?|am|pm|st|nd|rd|th|utc|gmt"
)
_FILLER = rf"(\d[etz]|\PL|{_WORDS})*"
#: Digits among nothing but signs and calendar words; or a date at the start; or a time anywhere. They are two
#: patterns where one could say it, since Python's engine would take quadratic time on that one.
_ONLY_FILLER, _DIGIT = rf"(?i)^{_FILLER}$", r"\d"
_DATE_OR_TIME = r"^\d{1,4}[/.-]\d\d?[/.-]\d{1,4}\b|\b\d\d?:\d\d\b"


class SortKey:
    """One value for each item, of which the `unread` count as missing. The items of one owner are adjacent."""

    def __init__(
        self, column: Column, unread: Flags | None, owner: Indices, row: Callable[[int], int], title: str
    ) -> None:
        missing = column.missing()
        self.missing = missing if unread is None else unread if missing is None else missing | unread
        self.given = None if self.missing is None else (~self.missing).nonzero()[0]
        self.values = column if self.given is None else column.take(self.given)
        self.owner, self.row, self.title = owner, row, title

    def order(self, *, descending: bool, missing_first: bool) -> Indices | None:
        """The stable permutation that sorts each owner's items, or None if they are in order."""
        if not len(self.values):
            return None
        keys = self._text() if self.values.kind == "str" else self.values.ranks()
        if keys is None:
            raise DataError(
                f"{self.title} has the type {self.values.type_name()}, which has no order. "
                "Name one number, time or text in each item."
            )
        if descending:
            keys = -keys if keys.dtype.kind == "f" else ~keys
        if self.missing is None:
            if not np.count_nonzero((keys[1:] < keys[:-1]) & (self.owner[1:] == self.owner[:-1])):
                return None
            return np.lexsort((keys, self.owner))
        placed = np.zeros(len(self.owner), keys.dtype)
        placed[self.given] = keys
        return np.lexsort((placed, ~self.missing if missing_first else self.missing, self.owner))

    def _text(self) -> NDArray[Any]:
        """ISO 8601 as microseconds, and other text as its rank. Each verdict rests on one list alone."""
        text = self.values
        instant = text.matches(times.INSTANT)
        zoned, other = instant & text.matches(times.ZONED), (~instant).nonzero()[0]
        words = text.take(other)
        if len(other):
            unsafe = words.matches(_ONLY_FILLER) & words.matches(_DIGIT) | words.matches(_DATE_OR_TIME)
            unsafe &= ~words.matches(_SORTS_AS_TEXT)
            if unsafe.any():
                self._refuse(
                    other[unsafe][0],
                    "which as text would sort letter by letter. Cast it to a number or a timestamp, "
                    "or write it in ISO 8601, such as 2024-03-09T14:30:00Z.",
                )
        kinds, owner = instant.astype(np.int8) + zoned, self.owner if self.given is None else self.owner[self.given]
        if (mixed := ((kinds[1:] != kinds[:-1]) & (owner[1:] == owner[:-1])).nonzero()[0]).size:
            self._refuse(
                mixed[0],
                f"which has no order with {text.value(mixed[0] + 1)!r:.80} in the same list. "
                "Write all as times with a zone or all without, and make an unknown one null.",
            )
        keys = times.parse_instants(text, instant, zoned, self._refuse)
        if len(other) and (ranks := words.ranks()) is not None:
            keys[other] = ranks
        return keys

    def _refuse(self, index: int, reason: str) -> NoReturn:
        row = self.row(index if self.given is None else self.given[index])
        raise DataError(f"{self.title} is {self.values.value(index)!r:.80} in row {row:,}, {reason}")
