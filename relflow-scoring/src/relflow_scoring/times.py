"""ISO 8601 text, and time zones by Python's own database with the answers that Arrow's kernels give."""

import bisect
import re
from collections.abc import Callable
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from typing import NoReturn
from zoneinfo import ZoneInfo

import numpy as np

from relflow_scoring.columns import Column, Flags, Indices, UnfitError

EPOCH, EPOCH_UTC, MICROSECOND = datetime(1970, 1, 1), datetime(1970, 1, 1, tzinfo=UTC), timedelta(microseconds=1)

_DAY = 86_400 * 10**6
#: Two days inside the years 1 to 9999, so that no offset leads out of them.
_FIRST, _LAST = -62_135_596_800 * 10**6 + 2 * _DAY, 253_402_300_800 * 10**6 - 2 * _DAY

_TIME = r"[T ]\d\d:\d\d(:\d\d(\.\d+)?)?"
_OFFSET = r"(Z|[+-]\d\d(:?\d\d)?)"
INSTANT = rf"^\d{{4}}-\d\d-\d\d({_TIME}{_OFFSET}?)?$"
ZONED = f"{_TIME}{_OFFSET}$"


def zone_named(name: str) -> tzinfo:
    if fixed := re.fullmatch(r"([+-])(\d\d):?(\d\d)", name):
        return timezone(int(f"{fixed[1]}1") * timedelta(hours=int(fixed[2]), minutes=int(fixed[3])))
    return UTC if name == "UTC" else ZoneInfo(name)


def to_clock(micros: int, zone: tzinfo) -> int:
    moment = (EPOCH_UTC + min(max(micros, _FIRST), _LAST) * MICROSECOND).astimezone(zone)
    return micros + (moment.utcoffset() or timedelta()) // MICROSECOND


def to_utc(micros: int, zone: tzinfo) -> int:
    reading = EPOCH + min(max(micros, _FIRST), _LAST) * MICROSECOND
    before, after = ((zone.utcoffset(reading.replace(fold=fold)) or timedelta()) // MICROSECOND for fold in (0, 1))
    if after <= before:
        return micros - before
    # The clock jumped over this reading, at some moment between these two.
    moments = range(micros - after, micros - before + 1)
    return moments[bisect.bisect_left(moments, micros, key=lambda moment: to_clock(moment, zone))]


def parse_instants(text: Column, instant: Flags, zoned: Flags, refuse: Callable[[int, str], NoReturn]) -> Indices:
    """Each `instant` in microseconds from 1970: in UTC if it is `zoned`, and else as written. The rest are 0."""
    micros = np.zeros(len(text), np.int64)
    for chosen, has_zone in ((zoned, True), (instant & ~zoned, False)):
        if len(index := chosen.nonzero()[0]):
            try:
                micros[index] = (text if len(index) == len(text) else text.take(index)).parsed(has_zone)
            except UnfitError as unfit:
                refuse(index[unfit.index], "but the calendar has no such time. Fix it, or make it null.")
    return micros
