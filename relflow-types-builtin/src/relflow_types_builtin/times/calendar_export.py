"""The Gregorian calendar as a graph, since ONNX has no operator for dates."""

import numpy as np

import relflow as rf

_DAY = 86_400
#: The days in one year, in four, in a century and in the four centuries after which dates and weekdays repeat.
_YEAR, _FOUR_YEARS, _CENTURY, _ERA = 365, 1_461, 36_524, 146_097
#: The days to 1970 from an era before Monday, 1 January of the year 1. No time then counts as negative.
_TO_1970 = _ERA + 719_162

#: A common year and then a leap year.
_DATES = np.arange("2023-01-01", "2025-01-01", dtype="datetime64[D]")
_MONTHS = _DATES.astype("datetime64[M]")


def places(micros: rf.Symbol) -> dict[str, rf.Symbol]:
    """For microseconds from 1970, the place in each of DateParts' cycles, from zero."""
    seconds = (micros + _TO_1970 * _DAY * 10**6) / 10**6
    in_era = seconds / _DAY % _ERA
    # An extra day comes at the end of each span, where it must not start another.
    century = (in_era / _CENTURY).clamp(0, 3)
    in_century = in_era - century * _CENTURY
    year = (in_century % _FOUR_YEARS / _YEAR).clamp(0, 3)
    in_year = in_century % _FOUR_YEARS - year * _YEAR
    leap = year.eq(3) & ((in_century < 24 * _FOUR_YEARS) | century.eq(3))
    date = leap.where(in_year + _YEAR, in_year)
    return {
        "month": micros.alike(_MONTHS.astype(np.int64) % 12)[date],
        "day_of_year": in_year,
        "day": micros.alike((_DATES - _MONTHS).astype(np.int64))[date],
        "weekday": in_era % 7,
        "hour": seconds / 3600 % 24,
        "minute": seconds / 60 % 60,
        "second": seconds % 60,
    }
