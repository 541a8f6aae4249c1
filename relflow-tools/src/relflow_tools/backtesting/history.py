"""Which records had their answers by a cutoff, and which are scored at it."""

from collections.abc import Container, Sequence
from datetime import datetime
from functools import reduce

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

import relflow as rf
from relflow_tools.inferring.declared import only_target
from relflow_tools.nesting.clock import Clock, from_number
from relflow_tools.nesting.spec import Spec, closest
from relflow_tools.reading import connect
from relflow_tools.roles import Roles

Cutoff = datetime | float

#: Without a grid, this share of the records, the earliest, is only trained on, so that the first fold has enough.
_HEAD_START = 0.5


def chosen_targets(spec: Spec, named: Sequence[str]) -> list[str]:
    """The targets to test, each of which must say when its answer is known."""
    if spec.cutoffs is None or not spec.targets:
        raise rf.SchemaError(
            "A backtest needs cutoffs: and targets: in the spec, to know what was known when. Add them."
        )
    names = list(dict.fromkeys(name.removeprefix("/") for name in named))
    names = names or [only_target(Roles(targets=tuple(spec.targets)))]
    for name in names:
        if name not in spec.targets:
            raise rf.SchemaError(f"--target {name}: the spec has no such target. {closest(name, spec.targets)}")
        target = spec.targets[name]
        if target.duration is not None:
            raise rf.SchemaError(
                f"targets.{name} has a duration of its own, so nothing says how much of it was known at a cutoff. "
                "Give the events a table with a time, and write wait: days in place of duration and observed."
            )
        if not (target.window or target.wait or spec.cutoffs.each):
            raise rf.SchemaError(
                f"targets.{name} has no window, so nothing says when its answer became known. Make it an aggregate "
                "over a window:, or use cutoffs: {each: event}."
            )
    return names


class History:
    """All of a spec's records that have the answers to `targets`. Its other targets are left out.

    `dated` are the waits whose events have dates, and so are known only when their day ends.
    """

    def __init__(self, records: pa.Table, spec: Spec, targets: Sequence[str], dated: Container[str] = ()) -> None:
        roles = Roles.of(records.schema) or Roles()
        assert roles.cutoff is not None
        assert spec.cutoffs is not None
        records = records.drop_columns([name for name in roles.targets if name not in targets])
        roles = roles.model_copy(update={"targets": tuple(targets)})
        records = records.filter(reduce(pc.or_, (records[name].is_valid() for name in targets)))
        self._records = records.sort_by(roles.cutoff).replace_schema_metadata(roles.attached(records.schema).metadata)
        self._times, self._targets = self._records[roles.cutoff], targets
        self._grid, self._lead = bool(spec.cutoffs.every), spec.cutoffs.lead
        # Whether a record was dropped depends on every target, so its mere presence tells of all their windows.
        awaited = spec.targets if spec.unknown_targets == "drop" else targets
        # A wait is not awaited, since it can be cut off at any time.
        self._windows = [each.window for name in awaited if (each := spec.targets[name]).window and not each.wait]
        self._waits, self._dated = {name: unit for name in targets if (unit := spec.targets[name].wait)}, dated
        self._clock = Clock()
        self._clock.meet("cutoff", not pa.types.is_timestamp(self._times.type), "cutoffs")

    def cutoffs(self, most: int) -> list[Cutoff]:
        """The last times of a grid that have every target's answers, or else the starts of periods of equal size."""
        if any(self._records[name].null_count == len(self._records) for name in self._targets):
            return []
        last = min(pc.indices_nonzero(self._records[name].is_valid())[-1].as_py() for name in self._targets)
        times = self._times[: last + 1]
        if not self._grid:
            starts = np.linspace(_HEAD_START, 1, min(most, len(times)), endpoint=False)
            times = times.take((starts * len(times)).astype(np.int64))
        return list(times.unique()[-most:].to_pylist())

    def known_at(self, cutoff: Cutoff) -> pa.Table:
        """The records whose windows had ended by then, with their waits as they stood.

        With a `lead`, that is as long before the cutoff as histories end.
        """
        clock = self._clock
        now = clock.moment(cutoff, "cutoffs") + (f" - {clock.span(self._lead, 'cutoffs.lead')}" if self._lead else "")
        at = from_number("t") if clock.plain else "t"
        ended = [f"{at} < {now}", *(f"{at} + {clock.span(window, 'targets')} <= {now}" for window in self._windows)]
        stops = {name: f"date_trunc('day', {now})" if name in self._dated else now for name in self._waits}
        watched = "".join(f", {clock.between(at, stops[name], unit)}" for name, unit in self._waits.items())
        # DuckDB adds the windows, as it did for nest, so that a month is as long here as there.
        with connect() as connection:
            connection.register("times", pa.table({"t": self._times, "n": np.arange(len(self._times))}))
            query = f"SELECT n{watched} FROM times WHERE {' AND '.join(ended)} ORDER BY n"
            rows, *lengths = connection.sql(query).to_arrow_table().columns
        known = self._records.take(rows)
        for name, length in zip(self._waits, lengths, strict=True):
            cut = _cut_off(known[name].combine_chunks(), length.combine_chunks())
            known = known.set_column(known.column_names.index(name), name, cut)
        return known

    def between(self, cutoff: Cutoff, following: Cutoff | None) -> pa.Table:
        """The records from one cutoff up to the next, if there is one. On a grid, only those at the cutoff."""
        chosen = (pc.equal if self._grid else pc.greater_equal)(self._times, cutoff)
        return self._records.filter(chosen if following is None else pc.and_(chosen, pc.less(self._times, following)))


def _cut_off(waits: pa.StructArray, watched: pa.Array) -> pa.StructArray:
    """The waits as they stood when each had been `watched` for so long."""
    duration, observed = waits.flatten()
    members = pc.min_element_wise(duration, watched), pc.and_(observed, pc.less(duration, watched))
    unknown = pc.or_(waits.is_null(), pc.less_equal(watched, 0))
    return pa.StructArray.from_arrays(members, fields=list(waits.type), mask=unknown)
