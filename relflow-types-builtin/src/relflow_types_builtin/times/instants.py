"""What the datatypes that hold points in time share: reading dates, timestamps and ISO 8601 text."""

import datetime
from dataclasses import replace
from typing import Annotated

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pydantic
from numpy.typing import NDArray

import relflow as rf

TYPES = (datetime.datetime, datetime.date, str)

_TIME = r"[T ]\d\d:\d\d(:\d\d(\.\d+)?)?"
_OFFSET = r"(Z|[+-]\d\d(:?\d\d)?)"
_NAIVE, _ZONED = pa.timestamp("us"), pa.timestamp("us", "UTC")
_FIRST, _END = -62_135_596_800, 253_402_300_800  # the years 1 to 9999, in seconds from 1970
_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}


def _check_zone(name: str) -> str:
    try:
        pc.local_timestamp(pa.array([0], pa.timestamp("s", name or "?")))
    except pa.ArrowInvalid:
        raise ValueError(f"timezone={name!r} is not known. Give a name such as 'UTC' or 'America/New_York'.") from None
    return name


Zone = Annotated[str, pydantic.AfterValidator(_check_zone)]


def read(field: rf.RaggedField) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
    """Each value in microseconds from 1970, and whether it has a zone. If so it counts in UTC, and else as written."""
    values = field.scalars()
    if not len(values):
        return np.zeros(0, dtype=np.int64), np.zeros(0, dtype=np.bool_)
    if not pa.types.is_temporal(values.type):
        return _parse(field)
    if pa.types.is_date(values.type):
        values = values.cast(pa.timestamp("s" if pa.types.is_date32(values.type) else "ms"))
    ticks, rate = values.cast(pa.int64()), _PER_SECOND[values.type.unit]
    seconds, rest = np.divmod(ticks.to_numpy(), rate)
    replace(field, values=ticks).require(
        (seconds >= _FIRST) & (seconds < _END),
        f"which as {values.type} is outside the years 1 to 9999. Check its unit.",
    )
    return seconds * 10**6 + rest * 10**6 // rate, np.full(len(values), values.type.tz is not None)


def _parse(field: rf.RaggedField) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
    text = field.values.cast(pa.large_string())
    field.require(
        pc.match_substring_regex(text, rf"^\d{{4}}-\d\d-\d\d({_TIME}{_OFFSET}?)?$"),
        "but text must be ISO 8601, such as 2024-03-09 or 2024-03-09T14:30:00Z. Parse other spellings first.",
    )
    zoned = np.asarray(pc.match_substring_regex(text, f"{_TIME}{_OFFSET}$"))
    text = pc.replace_substring_regex(text, r"(\.\d{6})\d+", r"\1")
    micros = np.zeros(len(text), dtype=np.int64)
    for chosen, datatype in ((zoned, _ZONED), (~zoned, _NAIVE)):
        try:
            micros[chosen] = text.filter(chosen).cast(datatype).cast(pa.int64())
        except pa.ArrowInvalid:
            index = next(index for index in np.flatnonzero(chosen) if not _exists(text[index], datatype))
            field.refuse(int(index), "but the calendar has no such time. Fix it, or make it null.")
    return micros, zoned


def _exists(text: pa.Scalar, datatype: pa.DataType) -> bool:
    try:
        text.cast(datatype)
    except pa.ArrowInvalid:
        return False
    return True
