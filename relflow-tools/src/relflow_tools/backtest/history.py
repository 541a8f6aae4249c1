"""Which records had their answers by a cutoff, and which are scored at it."""

from collections.abc import Sequence
from datetime import datetime
from functools import reduce

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

import relflow as rf
from relflow_data.known_answers import known_answers
from relflow_data.misspelling import suggestion
from relflow_data.roles import Roles
from relflow_tools.infer.roles import only_target
from relflow_tools.nest.spec import Spec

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
            raise rf.SchemaError(f"--target {name}: the spec has no such target. {suggestion(name, spec.targets)}")
        target = spec.stored()["targets"][name]
        if spec.cutoffs.every and not any(target.get(key) for key in ("window", "wait", "duration", "known")):
            raise rf.SchemaError(
                f"targets.{name} has no window, so nothing says when its answer became known. Make it an aggregate "
                "over a window:, or say when with known:, or use cutoffs: {each: event}."
            )
    return names


class History:
    """All of a spec's records that have the answers to `targets`. Its other targets are left out."""

    def __init__(self, records: pa.Table, spec: Spec, targets: Sequence[str]) -> None:
        roles = Roles.of(records.schema) or Roles()
        assert roles.cutoff is not None
        assert spec.cutoffs is not None
        records = records.drop_columns([name for name in roles.targets if name not in targets])
        roles = roles.model_copy(update={"targets": tuple(targets)})
        records = _answered(records, targets)
        self._records = records.sort_by(roles.cutoff).replace_schema_metadata(roles.attached(records.schema).metadata)
        self._times, self._targets = self._records[roles.cutoff], targets
        self._grid, self._roles = bool(spec.cutoffs.every), roles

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
        """The records that had an answer by then, with their answers as they stood."""
        known = known_answers(self._times, cutoff, self._roles, self._targets)
        return _answered(known.apply(self._records), self._targets)

    def between(self, cutoff: Cutoff, following: Cutoff | None) -> pa.Table:
        """The records from one cutoff up to the next, if there is one. On a grid, only those at the cutoff."""
        chosen = (pc.equal if self._grid else pc.greater_equal)(self._times, cutoff)
        return self._records.filter(chosen if following is None else pc.and_(chosen, pc.less(self._times, following)))


def _answered(records: pa.Table, targets: Sequence[str]) -> pa.Table:
    return records.filter(reduce(pc.or_, (records[name].is_valid() for name in targets)))
