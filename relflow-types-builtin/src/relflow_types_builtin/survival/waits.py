"""Reads structs of `duration` and `observed`. Durations and horizons that are lengths of time become seconds."""

import datetime
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

import relflow as rf
from relflow_types_builtin.numbers.quantities import PER_SECOND
from relflow_types_builtin.numbers.scale import LARGEST

Doubles = NDArray[np.float64]
Horizons = Sequence[float | datetime.timedelta]

DAY = 86_400
_MEMBERS = {"duration", "observed"}
_NUMBERS = (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal, pa.types.is_null)


def _mistyped(kind: pa.DataType) -> str | None:
    if not pa.types.is_struct(kind) or not set(kind.names) >= _MEMBERS:
        return "but a TimeToEvent is a struct with the members duration and observed. Add or rename them."
    for name, other, remedy in [
        ("duration", pa.types.is_duration, "a number or a duration"),
        ("observed", pa.types.is_boolean, "a Boolean"),
    ]:
        if not any(test(kind.field(name).type) for test in (*_NUMBERS, other)):
            return f"whose {name} has the type {kind.field(name).type}. Make it {remedy}."
    return None


def doubles(values: pa.Array) -> Doubles:
    """A null comes out as NaN."""
    if pa.types.is_duration(values.type):
        return np.asarray(doubles(values.cast(pa.int64())) / PER_SECOND[values.type.unit])
    return np.asarray(values.cast(pa.float64(), safe=False))


def columns(values: pa.Array) -> tuple[Doubles, Doubles]:
    """The durations, and a 1 for each event that came."""
    if not len(values):
        return np.zeros(0), np.zeros(0)
    return doubles(values.field("duration")), doubles(values.field("observed"))


def are_waits(values: pa.Array) -> bool:
    if _mistyped(values.type) or set(values.type.names) != _MEMBERS:
        return False
    durations, events = columns(values)
    return bool(((durations >= 0) & (durations <= LARGEST) & np.isin(events, (0, 1))).all())


def read(field: rf.RaggedField, horizons: Horizons, learned: pa.DataType | None) -> tuple[Doubles, Doubles]:
    values = field.scalars()
    if not len(values):
        return columns(values)
    if problem := _mistyped(values.type):
        field.refuse(0, problem)
    durations, events = columns(values)
    unknown = "Fix it, or make the whole value null."
    field.require((durations >= 0) & (durations <= LARGEST), f"but a duration is from 0 to {LARGEST:g}. {unknown}")
    field.require(np.isin(events, (0, 1)), f"but observed is true, false, 1 or 0. {unknown}")
    timed = pa.types.is_duration(unit_of(values.type))
    if learned is not None and pa.types.is_duration(unit_of(learned)) != timed:
        field.refuse(0, f"but this field learned durations of type {unit_of(learned)}. Cast duration to that.")
    if horizons and isinstance(horizons[0], datetime.timedelta) != timed:
        kind, wanted = ("length of time", "timedeltas") if timed else ("plain number", "numbers in its unit")
        field.refuse(0, f"whose duration is a {kind}, unlike the field's horizons. Give horizons as {wanted}.")
    return durations, events


def unit_of(kind: pa.DataType | None) -> pa.DataType:
    """The type that predictions are written in: that of the struct's lengths of time, or double."""
    if kind is not None and not _mistyped(kind) and pa.types.is_duration(unit := kind.field("duration").type):
        return unit
    return pa.float64()


def step_of(kind: pa.DataType) -> int:
    """What such durations are often counted in: days if they are lengths of time, and otherwise ones."""
    return DAY if pa.types.is_duration(unit_of(kind)) else 1


def longest(unit: pa.DataType) -> float:
    """The longest wait that can be written in this type, and that Python can then hold."""
    if pa.types.is_duration(unit):
        return min(9e18 / PER_SECOND[unit.unit], datetime.timedelta.max.days * DAY / 2)
    return LARGEST


def seconds(horizons: Horizons) -> list[float]:
    return [each.total_seconds() if isinstance(each, datetime.timedelta) else each for each in horizons]


def name_of(horizon: float | datetime.timedelta) -> str:
    """As in a metric's name: `30`, or `30d` for a timedelta."""
    return f"{horizon.total_seconds() / DAY:.12g}d" if isinstance(horizon, datetime.timedelta) else f"{horizon:.12g}"
