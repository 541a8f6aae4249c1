"""DuckDB's intervals and infinite times, neither of which Parquet has."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

import relflow as rf

_INTERVAL = np.dtype([("months", "i4"), ("days", "i4"), ("nanoseconds", "i8")])
_MICROSECONDS_A_DAY = 86_400 * 10**6


def storable(values: pa.Array, place: str) -> pa.Array:
    """With durations in place of intervals. An infinite time is refused, since it would be written as a wrong one."""
    if pa.types.is_interval(values.type):
        parts = np.frombuffer(values.buffers()[1] or b"", _INTERVAL)[values.offset :][: len(values)]
        # A year has 365 days and a month 30, as wherever a duration is read from text.
        months = parts["months"].astype(np.int64)
        days = parts["days"] + 30 * months + 5 * np.trunc(months / 12).astype(np.int64)
        microseconds = days * _MICROSECONDS_A_DAY + parts["nanoseconds"] // 1000
        return pa.array(microseconds, pa.duration("us"), mask=values.is_null().to_numpy(zero_copy_only=False))
    _check(values, place)
    return values


def _check(values: pa.Array, place: str) -> None:
    kind = values.type
    if pa.types.is_struct(kind):
        for member in values.flatten():
            _check(member, place)
    elif pa.types.is_map(kind):
        _check(values.values, place)
    elif pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind):
        _check(values.flatten(), place)
    elif pa.types.is_interval(kind):
        raise rf.DataError(f"{place} has intervals within a list or a struct. Turn each into seconds with epoch().")
    elif pa.types.is_date32(kind) or pa.types.is_timestamp(kind):
        # DuckDB's infinities are the largest integer and its negative.
        furthest = pc.max(pc.abs(values.view(pa.int32() if kind.bit_width == 32 else pa.int64()))).as_py()
        if furthest == 2 ** (kind.bit_width - 1) - 1:
            raise rf.DataError(
                f"{place} has an infinite time. Make that null under derive:, as with CASE WHEN isfinite(t) THEN t END."
            )
