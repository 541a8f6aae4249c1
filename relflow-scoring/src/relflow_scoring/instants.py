"""ISO 8601 text, which both a field of times and a sort key may hold."""

from collections.abc import Callable
from typing import NoReturn

import numpy as np

from relflow_scoring.columns import Column, Flags, Indices, UnfitError

_TIME = r"[T ]\d\d:\d\d(:\d\d(\.\d+)?)?"
_OFFSET = r"(Z|[+-]\d\d(:?\d\d)?)"
INSTANT = rf"^\d{{4}}-\d\d-\d\d({_TIME}{_OFFSET}?)?$"
ZONED = f"{_TIME}{_OFFSET}$"


def parse(text: Column, instant: Flags, zoned: Flags, refuse: Callable[[int, str], NoReturn]) -> Indices:
    """Each `instant` in microseconds from 1970: in UTC if it is `zoned`, and else as written. The rest are 0."""
    micros = np.zeros(len(text), np.int64)
    for chosen, has_zone in ((zoned, True), (instant & ~zoned, False)):
        if len(index := chosen.nonzero()[0]):
            try:
                micros[index] = (text if len(index) == len(text) else text.take(index)).parsed(has_zone)
            except UnfitError as unfit:
                refuse(index[unfit.index], "but the calendar has no such time. Fix it, or make it null.")
    return micros
