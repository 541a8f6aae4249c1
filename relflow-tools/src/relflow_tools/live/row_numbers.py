"""Numbers a request's rows, so that an event is recognised in a second table that training read from its file.

`nest` keeps an event out of its own history by its position in the file. A request's tables have no file in common.
"""

from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

import relflow as rf
from relflow_tools.live import limits
from relflow_tools.nest.tables.sources import Source

#: Rows are numbered this far apart, which leaves room for all of another table's between any two.
STEP = limits.ROWS + 1


@dataclass(frozen=True)
class Twin:
    """A second table of the `events`' file. `key` tells its rows apart, and `time` those that repeat a key."""

    events: str
    key: list[str]
    time: list[str]


def twin_of(events: Source, other: Source) -> Twin:
    return Twin(
        events.name,
        _as_given(events, events.spec.key) or _as_given(other, other.spec.key),
        _as_given(events, [events.spec.time] if events.spec.time else []),
    )


def _as_given(source: Source, names: Sequence[str]) -> list[str]:
    """The columns of a request that these are made from, or none if any comes from another table."""
    made_from = {name.lower(): reads for name, reads in source.made_from.items()}
    reads = {read for name in names for read in made_from.get(name.lower(), ())}
    return sorted(read.name for read in reads) if all(read.table == source.name for read in reads) else []


def numbered(tables: Mapping[str, pa.Table], twins: Mapping[str, Twin]) -> dict[str, pa.Table]:
    """Each table with `_rf_row`."""
    found = {}
    for name, table in tables.items():
        numbers = STEP * np.arange(1, len(table) + 1)
        if (twin := twins.get(name)) and twin.key:
            numbers = _as_in(tables[twin.events], table, twin)
        elif twin and not _same_rows(tables[twin.events], table):
            raise rf.DataError(
                f"tables.{name}: in training it had the same rows as {twin.events}, and neither has a key to find an "
                "event by. Give both the same rows, in one order."
            )
        found[name] = table.append_column("_rf_row", pa.array(numbers, pa.int64()))
    return found


def _as_in(events: pa.Table, table: pa.Table, twin: Twin) -> Any:
    """A row that `events` has too takes its number there. Any other follows the rows before it."""
    numbers = np.zeros(len(table), np.int64)
    for columns in ([*twin.key, *twin.time], twin.key):
        taken, free = set(numbers.tolist()), defaultdict[str, deque[int]](deque)
        for row, key in enumerate(_keys(events, columns), 1):
            if STEP * row not in taken:
                free[key].append(STEP * row)
        for row, key in enumerate(_keys(table, columns)):
            if not numbers[row] and free[key]:
                numbers[row] = free[key].popleft()
    return np.where(numbers, numbers, np.maximum.accumulate(numbers) + np.arange(1, len(table) + 1))


def _keys(table: pa.Table, columns: Sequence[str]) -> list[str]:
    # As text, since one table may list a key under `text:` and the other not.
    return [repr(row) for row in zip(*(table[name].cast(pa.string()).to_pylist() for name in columns), strict=True)]


def _same_rows(one: pa.Table, other: pa.Table) -> bool:
    return len(one) == len(other) and all(
        one[each].equals(other[each]) or len(one) in (one[each].null_count, other[each].null_count)
        for each in set(one.column_names) & set(other.column_names)
        if not pa.types.is_floating(one[each].type)
    )
