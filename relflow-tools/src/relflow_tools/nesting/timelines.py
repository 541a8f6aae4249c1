"""A table's rows, numbered by key and time, so that a history or a window is a range of numbers.

One as-of join finds the end of a range, and the cost of a history is then that of the items that it keeps.

Rows have `_rf_seq` (that number), `_rf_time` and `_rf_known`, the moment after which they may be seen. A parent has
`_rf_id`, `_rf_at` (the cutoff), `_rf_until` (the cutoff less the lead) and `_rf_own` (its event's row).
"""

from collections.abc import Sequence
from dataclasses import dataclass

import relflow as rf
from relflow_tools.nesting.clock import MAX_NUMBER, MIN_NUMBER, from_number
from relflow_tools.nesting.expressions import column, parse, quote
from relflow_tools.nesting.sources import Source, is_number, present
from relflow_tools.nesting.spec import Link
from relflow_tools.nesting.tables import Database

ALWAYS = "TIMESTAMP '0001-01-01'"
NEVER = "TIMESTAMP '200000-01-01'"


def times(database: Database, source: Source, time: str | None, place: str) -> tuple[str, str]:
    """SQL for a row's time, and for when it is known: a bare date may mean any moment of its day."""
    if time is None:
        return "NULL::TIMESTAMP", ALWAYS
    name = column(time, source.columns, f"{place}.time")
    kind, sql = source.columns[name], f"{quote(name)}::TIMESTAMP"
    if not (is_number(kind) or kind.startswith(("DATE", "TIMESTAMP"))):
        raise rf.DataError(
            f"{place}: the time {source.name}.{name} is {kind}, not a date, a timestamp or a number. "
            "Pass --date-format, or convert it under derive: with strptime."
        )
    if database.spec.cutoffs:
        database.clock.meet(f"{source.name}.{name}", is_number(kind), place)
    if is_number(kind):
        sql = _plain(database, source, name, place)
    # As a cutoff, a bare date is the start of its day anyway.
    if name in source.bare and place != "cutoffs":
        raise rf.DataError(
            f"{place}: {source.bare[name]} has no time of day, though others have, so it would be seen too early. "
            "Write its time, or 23:59:59 if that is not known, or make the column a date with ::DATE under derive:."
        )
    return sql, f"({sql} + INTERVAL 1 DAY - INTERVAL 1 MICROSECOND)" if kind == "DATE" else sql


def _plain(database: Database, source: Source, name: str, place: str) -> str:
    if not database.spec.cutoffs:
        # Only the order counts, so a number may have any size.
        return f"(TIMESTAMP '1970-01-01' + to_microseconds(dense_rank() OVER (ORDER BY {quote(name)} NULLS FIRST)))"
    value = f"{quote(name)}::DOUBLE"
    if database.value(f"SELECT bool_or({value} NOT BETWEEN {MIN_NUMBER} AND {MAX_NUMBER}) FROM {source.unfiltered}"):
        raise rf.DataError(
            f"{place}: the time {source.name}.{name} has a number outside {MIN_NUMBER:.0e} to {MAX_NUMBER:.0e}. "
            "Divide it under derive:, or make it a timestamp with make_timestamp."
        )
    return from_number(quote(name))


@dataclass(frozen=True)
class Timeline:
    """`items` are `rows`, or groups of them that span `_rf_first` to `_rf_last`. `ends` has the ranges."""

    source: Source
    link: Link
    group: list[str]
    rows: str
    items: str
    ends: str

    def reach(self, keys: Sequence[str], moment: str, alias: str) -> str:
        """Joins to `p` the range `_rf_low` to `_rf_high` of the items known strictly before `moment`."""
        same = "".join(f"p.{key} = {alias}.{quote(name)} AND " for key, name in zip(keys, self.link.by, strict=True))
        return f"ASOF LEFT JOIN {self.ends} {alias} ON {same}{moment} > {alias}._rf_known"


def timeline(database: Database, source: Source, link: Link, group: Sequence[str], place: str) -> Timeline:
    group = [column(name, source.columns, f"{place}.group") for name in group]
    database.check_exact(source, group, f"{place}.group")
    time, known = times(database, source, link.time, place)
    rows = source.sql
    if link.where:
        rows = f"(FROM {rows} WHERE {parse(database.connection, link.where, source.columns, f'{place}.where').sql})"
    needed = dict.fromkeys((*link.by, *group), "missing_keys")
    if link.time and database.spec.cutoffs:
        needed[link.time] = "missing_times"
    for name, kind in needed.items():
        database.note(
            kind, place, f"{rows} WHERE {quote(name)} IS NULL", f"rows of {source.name} left out for no {name}"
        )

    keys = "".join(f"{quote(name)}, " for name in link.by)
    both = "".join(f"{quote(name)}, " for name in dict.fromkeys((*link.by, *group)))
    items = rows = database.numbered(
        f"SELECT *, {time} AS _rf_time, coalesce({known}, {ALWAYS}) AS _rf_known FROM {rows} WHERE {present(needed)}",
        list(dict.fromkeys((*link.by, *group))),
    )
    if group:
        # A group is placed by its first row, which no later row can change.
        items = database.store(
            f"SELECT *, row_number() OVER (ORDER BY {keys}_rf_known, _rf_row) AS _rf_seq FROM (SELECT {both}"
            "min(_rf_time) AS _rf_time, min(_rf_known) AS _rf_known, arg_min(_rf_row, _rf_seq) AS _rf_row, "
            f"min(_rf_seq) AS _rf_first, max(_rf_seq) AS _rf_last FROM {rows} GROUP BY ALL)"
        )
    ends = ""
    if link.by:
        ends = database.store(
            f"SELECT {keys}_rf_known, max(_rf_seq) AS _rf_high, min(min(_rf_seq)) OVER (PARTITION BY {keys[:-2]}) "
            f"AS _rf_low FROM {items} GROUP BY {keys}_rf_known"
        )
    return Timeline(source, link, group, rows, items, ends)
