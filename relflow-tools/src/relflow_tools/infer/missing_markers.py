"""Finds the number that stands for a missing value in a column, as -200 does in a sensor's log."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

#: A marker occurs this often at least, beside this many other numbers. With fewer, it is an outlier or a class.
_REPEATS, _OTHERS = 5, 6
#: The only negative number must lie this many usual steps below the next, or it may just begin the scale.
_STEPS = 10


def marker_of(present: pa.Array) -> int | None:
    """A whole number that recurs far from all others: a negative one below them, or one such as 999 above."""
    if not pa.types.is_integer(present.type) and not pa.types.is_floating(present.type):
        return None
    numbers, counts = np.unique(np.asarray(present.cast(pa.float64(), safe=False)), return_counts=True)
    if len(numbers) <= _OTHERS or not np.isfinite(numbers).all():
        return None
    low, high, steps = numbers[0], numbers[-1], np.diff(numbers)
    apart = steps[0] > high - numbers[1] or (numbers[1] >= 0 and steps[0] > _STEPS * np.median(steps))
    if counts[0] >= _REPEATS and low < 0 and low.is_integer() and apart:
        return int(low)
    nines = high.is_integer() and set(f"{high:.0f}") == {"9"}
    return int(high) if counts[-1] >= _REPEATS and nines and steps[-1] > numbers[-2] - low else None


def unmarked(values: pa.Array, marker: int | None) -> pa.Array:
    if marker is None:
        return values
    return pc.if_else(pc.equal(values.cast(pa.float64(), safe=False), float(marker)), None, values)
