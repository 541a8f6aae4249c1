"""Time zones by Python's own database, with the answers that Arrow's kernels give."""

import bisect
import re
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from zoneinfo import ZoneInfo

EPOCH, EPOCH_UTC, MICROSECOND = datetime(1970, 1, 1), datetime(1970, 1, 1, tzinfo=UTC), timedelta(microseconds=1)

_DAY = 86_400 * 10**6
#: Two days inside the years 1 to 9999, so that no offset leads out of them.
_FIRST, _LAST = -62_135_596_800 * 10**6 + 2 * _DAY, 253_402_300_800 * 10**6 - 2 * _DAY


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
