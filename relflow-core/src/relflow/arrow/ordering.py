"""Sorts the items of each list by a key."""

from dataclasses import dataclass
from typing import NoReturn

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from relflow.arrow.layouts import Flags, Indices, flags
from relflow.errors import DataError

_TIME = r"[T ]\d\d:\d\d(:\d\d(\.\d+)?)?"
_OFFSET = r"(Z|[+-]\d\d(:?\d\d)?)"
_INSTANT = rf"^\d{{4}}-\d\d-\d\d({_TIME}{_OFFSET}?)?$"
#: The other spellings of ISO 8601 that sort as text: a month, and a time of day.
_SORTS_AS_TEXT = r"^(\d{4}-\d\d|\d\d:\d\d:\d\d(\.\d+)?)$"
_WORDS = (
    "jan(uary)?|feb(ruary)?|mar(ch)?|apr(il)?|may|june?|july?|aug(ust)?|sep(t|tember)?|oct(ober)?|nov(ember)?|"
    "dec(ember)?|(mon|tue|tues|wed|wednes|thu|thurs|fri|sat|satur|sun)(day)?|am|pm|st|nd|rd|th|utc|gmt"
)
_FILLER = rf"(\PL|\d[etz]|{_WORDS})*"
#: Digits among nothing but signs and calendar words; or a date at the start; or a time anywhere.
_QUANTITY = rf"(?i)^{_FILLER}\d[etz]?{_FILLER}$|^\d{{1,4}}[/.-]\d\d?[/.-]\d{{1,4}}\b|\b\d\d?:\d\d\b"


@dataclass(frozen=True, eq=False)
class SortKey:
    """One value for each item. The items of one owner are adjacent."""

    values: pa.Array
    owner: Indices
    rows: Indices
    address: str
    title: str  # names the key in errors

    def order(self, *, descending: bool, missing_first: bool) -> Indices | None:
        """The stable permutation that sorts each owner's items, or None if they are in order. NaN is missing."""
        missing = flags(self.values.is_null(nan_is_null=True))
        if missing.all():
            return None
        # Not the flag itself, so that both sort ascending.
        late = ~missing if missing_first else missing
        try:
            keys = self._comparable(missing)
            inverted = flags((pc.greater if descending else pc.less)(keys[1:], keys[:-1])) | (late[1:] < late[:-1])
            if not (inverted & (self.owner[1:] == self.owner[:-1])).any():
                return None
            columns = pa.record_batch({"owner": self.owner, "late": late, "key": keys})
            by = [("owner", "ascending"), ("late", "ascending"), ("key", "descending" if descending else "ascending")]
            return np.asarray(pc.sort_indices(columns, sort_keys=by), dtype=np.int64)
        except (pa.ArrowNotImplementedError, pa.ArrowTypeError):
            raise DataError.at(
                self.address,
                f"{self.title} has the type {self.values.type}, which has no order. "
                "Name one number, time or text in each item.",
            ) from None

    def _comparable(self, missing: Flags) -> pa.Array:
        values, datatype = self.values, self.values.type
        if pa.types.is_string(datatype) or pa.types.is_large_string(datatype):
            return pa.array(self._text(missing), mask=missing)
        if pa.types.is_floating(datatype):
            return pa.array(values.cast(pa.float64()).to_numpy(zero_copy_only=False), mask=missing)
        if pa.types.is_decimal(datatype) and datatype.bit_width < 128:
            return values.cast(pa.decimal128(datatype.precision, datatype.scale))
        return values

    def _text(self, missing: Flags) -> Indices:
        """ISO 8601 as microseconds, and other text as its rank. Each verdict rests on one list alone."""
        text, keys = self.values, np.zeros(len(missing), dtype=np.int64)
        instant = flags(pc.match_substring_regex(text, _INSTANT))
        zoned = instant & flags(pc.match_substring_regex(text, f"{_TIME}{_OFFSET}$"))
        if (other := np.flatnonzero(~instant & ~missing)).size:
            words = text.take(other)
            unsafe = flags(pc.match_substring_regex(words, _QUANTITY))
            unsafe &= ~flags(pc.match_substring_regex(words, _SORTS_AS_TEXT))
            if unsafe.any():
                self._refuse(
                    other[unsafe][0],
                    "which as text would sort letter by letter. Cast it to a number or a timestamp, "
                    "or write it in ISO 8601, such as 2024-03-09T14:30:00Z.",
                )
            keys[other] = pc.rank(words, tiebreaker="dense")
        kinds, owner = (instant.astype(np.int8) + zoned)[~missing], self.owner[~missing]
        if (mixed := np.flatnonzero((kinds[1:] != kinds[:-1]) & (owner[1:] == owner[:-1]))).size:
            first, second = np.flatnonzero(~missing)[mixed[0] : mixed[0] + 2]
            self._refuse(
                first,
                f"which has no order with {text[second].as_py()!r:.80} in the same list. "
                "Write all as times with a zone or all without, and make an unknown one null.",
            )
        for chosen, zone in ((zoned, "UTC"), (instant & ~zoned, None)):
            keys[chosen] = self._instants(np.flatnonzero(chosen), pa.timestamp("us", zone))
        return keys

    def _instants(self, index: Indices, datatype: pa.DataType) -> pa.Array:
        try:
            text = pc.replace_substring_regex(self.values.take(index), r"(\.\d{6})\d+", r"\1")
            return text.cast(datatype).cast(pa.int64())
        except pa.ArrowInvalid:
            if len(index) == 1:
                self._refuse(index[0], "but the calendar has no such time. Fix it, or make it null.")
            # Arrow does not say which value failed, so halve until one is left.
            return pa.concat_arrays([self._instants(half, datatype) for half in np.array_split(index, 2)])

    def _refuse(self, item: int, reason: str) -> NoReturn:
        value, row = self.values[item].as_py(), self.rows[item]
        raise DataError.at(self.address, f"{self.title} is {value!r:.80} in row {row:,}, {reason}", row=row)
