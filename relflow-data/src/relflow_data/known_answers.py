"""The answers of `nest`'s records as they stood at an earlier moment: a wait is censored, and any other is null."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

import relflow as rf
from relflow_data.in_memory import take
from relflow_data.roles import Delay, Roles

Flags = NDArray[np.bool_]
Microseconds = NDArray[np.int64]

_SECONDS = {"days": 86_400, "hours": 3_600, "minutes": 60, "seconds": 1, "time": 1}
_DAY = 86_400 * 10**6
#: A wait that is this near to the time it was watched for ended at that very moment, and so was not seen to end.
_RELATIVE_ROUNDING = 1e-9


class UnknownTimingError(rf.SchemaError):
    """Nothing says when a target's answers became known."""


@dataclass(frozen=True, eq=False)
class KnownAnswers:
    """What was known of each row of some records.

    Attributes:
        rows: The rows that can be trained on.
        answers: For each target, the rows whose answer was known, if only in part.
        watched: For each time to an event, how long each row had been watched, in the unit of its duration.
    """

    rows: Flags
    answers: dict[str, Flags]
    watched: dict[str, NDArray[np.float64]]

    def sparing(self, spared: Flags) -> Self:
        """The same, but the `spared` rows stay as they are."""
        return replace(
            self,
            rows=self.rows | spared,
            answers={name: known | spared for name, known in self.answers.items()},
            watched={name: np.where(spared, np.inf, length) for name, length in self.watched.items()},
        )

    def apply(self, table: pa.Table, first: int = 0) -> pa.Table:
        """The `table` as it was known. It holds the records from row `first` on, and may lack any column."""
        part = slice(first, first + len(table))
        for name in (name for name in self.answers if name in table.column_names):
            column = table[name].combine_chunks()
            if name in self.watched and pa.types.is_struct(column.type):
                column = _censored(column, self.watched[name][part])
            column = column.take(pa.array(np.arange(len(table)), mask=~self.answers[name][part]))
            table = table.set_column(table.column_names.index(name), name, column)
        return take(table, np.flatnonzero(self.rows[part]))


def known_answers(cutoffs: Any, start: Any, roles: Roles, targets: Sequence[str], whole: bool = False) -> KnownAnswers:
    """What a model that is first asked at the cutoff `start` may learn from the records at `cutoffs`.

    Args:
        cutoffs: The records' column of cutoffs.
        start: A value of that column. With a `lead`, answers must be known that long before it, as inputs must.
        roles: Those of the records' own file.
        targets: The answers to learn.
        whole: Keep only the rows whose `targets` were all known in full, for an answer that was worked out from them.
    """
    spec, plain = roles.spec or {}, not pa.types.is_temporal(cutoffs.type)
    times, given = _microseconds(cutoffs), spec.get("targets", {})
    now = _microseconds(pa.array([start], cutoffs.type))
    now = _moved(now, (spec.get("cutoffs") or {}).get("lead"), plain, -1)[0]
    rows, answers, watched = times < now, {}, {}
    for name in targets:
        target, delay = given.get(name, {}), roles.delays.get(name, Delay())
        if _is_wait(target) and not whole:
            stop = now - now % _DAY if delay.dated else now
            watched[name] = (stop - times) / (_unit(name, target, delay) * 1e6)
            answers[name] = times < stop
        elif _is_wait(target) and not target.get("window"):
            raise UnknownTimingError(
                f"targets.{name} is a time to an event with no window, so nothing says when an answer made from it "
                "became known. Make that answer a target of its own, with a window:."
            )
        else:
            answers[name] = _arrived(times, now, target.get("window"), delay, plain)
    if answers:
        rows &= (np.all if whole else np.any)(list(answers.values()), axis=0)
    if spec.get("unknown_targets") == "drop":
        # That a record exists then tells of all its answers. A wait is never awaited: it has one from the start.
        for name, target in given.items():
            if not _is_wait(target):
                rows &= _arrived(times, now, target.get("window"), roles.delays.get(name, Delay()), plain)
    return KnownAnswers(rows, answers, watched)


def _is_wait(target: Mapping[str, Any]) -> bool:
    return bool(target.get("wait") or target.get("duration"))


def _unit(name: str, target: Mapping[str, Any], delay: Delay) -> float:
    """The seconds in one unit of a duration."""
    if unit := delay.unit or _SECONDS.get(target.get("wait", "")):
        return unit
    raise UnknownTimingError(
        f"targets.{name} has a duration of its own, and nothing says how much of it was known when. "
        "Say when the wait ended, as in known: joined + tenure * INTERVAL 1 DAY."
    )


def _arrived(times: Microseconds, now: int, window: str | float | None, delay: Delay, plain: bool) -> Flags:
    """Whether each answer was known before `now`. A window does not include its end, so it may end at `now`."""
    due = _moved(times, window, plain) + round(delay.usual * 1e6)
    arrived: Flags = due <= now if window else due < now
    if delay.slow:
        cutoffs, known = np.array(delay.slow).T * 1e6
        # Seconds as floats hold a microsecond only roughly.
        rounding = 0.5 + 2 * np.spacing(np.abs(known).max())
        pending = np.sort(cutoffs[known >= now - rounding])
        arrived &= np.searchsorted(pending, times - rounding) == np.searchsorted(pending, times + rounding, "right")
    return arrived


def _microseconds(times: Any) -> Microseconds:
    """Since 1970. A plain number counts as seconds."""
    if pa.types.is_temporal(times.type):
        return np.asarray(times.cast(pa.timestamp("us"), safe=False).cast(pa.int64()))
    fraction, whole = np.modf(np.asarray(times.cast(pa.float64(), safe=False)))
    return np.asarray(whole.astype(np.int64) * 10**6 + np.rint(fraction * 1e6).astype(np.int64))


def _moved(times: Microseconds, span: str | float | None, plain: bool, sign: int = 1) -> Microseconds:
    if not span:
        return times
    if plain:
        return times + sign * round(float(span) * 1e6)
    from relflow_data.duckdb_connection import connect  # Slow to import.

    # DuckDB adds the span, as it did for nest, so that a month is as long here as there.
    with connect() as connection:
        connection.register("times", pa.table({"t": pa.array(times, pa.timestamp("us"))}))
        moved = connection.sql("SELECT t + ?::INTERVAL * ? FROM times", params=[span, sign]).to_arrow_table()
    return _microseconds(moved[0])


def _censored(waits: pa.StructArray, watched: NDArray[np.float64]) -> pa.StructArray:
    """The waits as they stood when each had been `watched` for so long."""
    duration, observed = waits.flatten()
    ended = pc.less(duration, pa.array(watched * (1 - _RELATIVE_ROUNDING)))
    members = pc.min_element_wise(duration, pa.array(watched)).cast(duration.type), pc.and_(observed, ended)
    return pa.StructArray.from_arrays(members, fields=list(waits.type), mask=waits.is_null())
