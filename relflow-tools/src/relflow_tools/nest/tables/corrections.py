"""Rows that repeat a key. A later one corrects the earlier from its own time on, and a copy is left out."""

import dataclasses
from collections.abc import Iterable

import relflow as rf
from relflow_tools.nest.clock import ALWAYS, NEVER
from relflow_tools.nest.expressions import column, quote
from relflow_tools.nest.tables.row_times import row_times
from relflow_tools.nest.tables.sources import Source, matching, present
from relflow_tools.nest.workspace import Workspace


def may_repeat(workspace: Workspace, rows: str, key: Iterable[str]) -> bool:
    """Whether two rows may agree in the key. Hashes are quicker to group than text."""
    return workspace.may_have(f"SELECT 1 FROM {rows} GROUP BY hash({', '.join(map(quote, key))}) HAVING count(*) > 1")


def without_repeats(workspace: Workspace, source: Source, key: list[str], place: str) -> tuple[str, bool]:
    """The rows, with one for each key and time, and whether a key may still have several."""
    rows, keys = source.sql, ", ".join(map(quote, key))
    if not may_repeat(workspace, rows if source.spec.where else f"{source.having(key)} WHERE {present(key)}", key):
        return rows, False
    time = source.spec.time and quote(column(source.spec.time, source.columns, f"tables.{source.name}.time"))
    if workspace.edition == 1:
        # A table kept the earliest row of a key, and a lookup took the first in the file.
        order = f"{time}, _rf_row" if time and place == f"tables.{source.name}" else "_rf_row"
        return first_rows(workspace, source, key, keys, order, place), False
    same = f"{keys}, {time}" if time else keys
    _refuse_conflicts(workspace, source, key, time, place)
    rows = first_rows(workspace, source, key, same, "_rf_row", place)
    return rows, bool(time) and workspace.may_have(f"SELECT 1 FROM {rows} GROUP BY {keys} HAVING count(*) > 1")


def first_rows(workspace: Workspace, source: Source, key: list[str], same: str, order: str, place: str) -> str:
    """The first of the rows that agree in the SQL `same`."""
    ranked = f"FROM {source.sql} QUALIFY row_number() OVER (PARTITION BY {same} ORDER BY {order})"
    message = f"rows of {source.name} left out for repeating an earlier row's {', '.join(key)}"
    workspace.note("duplicate_keys", place, f"({ranked} > 1) a", message, key)
    return workspace.store(f"{ranked} = 1")


def _refuse_conflicts(workspace: Workspace, source: Source, key: list[str], time: str | None, place: str) -> None:
    """Refuses rows of one key that differ, where no time says which of them came later."""
    keys, names = ", ".join(map(quote, key)), ", ".join(key)
    differ = f"count(DISTINCT row({', '.join(map(quote, workspace.columns(source.sql)))})) > 1"
    query = f"SELECT concat_ws(', ', {keys}) FROM {source.sql} GROUP BY {keys}"
    if time:
        query = f"{query}, {time} HAVING {differ} UNION ALL {query} HAVING count({time}) BETWEEN 1 AND count(*) - 1"
        why, remedy = "their times do not say which came later", "Give each a time of its own"
    else:
        query = f"{query} HAVING {differ}"
        why, remedy = "nothing says which came later", f"If one corrects the other, give {source.name} a time:"
    workspace.refuse(
        query,
        lambda example: rf.DataError(
            f"{place}: rows of {source.name} repeat the key {names}, such as {example!r}, and differ, but {why}. "
            f"{remedy}. If they are different things, add a column to the key, or use a list or a group."
        ),
    )


def corrected(workspace: Workspace, source: Source, key: list[str], place: str) -> Source:
    """The source, with the period in which each row of a key holds. Without cutoffs, only the last row does."""
    rows, repeats = without_repeats(workspace, source, key, place)
    withdrawals = _withdrawals(workspace, source, rows, key)
    if not ((repeats or withdrawals) and source.spec.time):
        return dataclasses.replace(source, sql=rows)
    time = quote(source.spec.time)
    first = "first(CASE WHEN _rf_withdrawn IS NULL THEN {} END IGNORE NULLS)" if withdrawals else "first({})"
    if withdrawals:
        rows = f"(FROM {rows} UNION ALL BY NAME SELECT *, true AS _rf_withdrawn FROM ({withdrawals}))"
    window = f"WINDOW w AS (PARTITION BY {', '.join(map(quote, key))} ORDER BY {time})"
    message = (
        f"rows of {source.name} that correct an earlier row with the same {', '.join(key)}, from their own time on"
    )
    workspace.note("corrections", place, f"(FROM {rows} {window} QUALIFY row_number() OVER w > 1) a", message, key)
    begun = f"* REPLACE ({first.format('_rf_row')} OVER w AS _rf_row), {first.format(time)} OVER w AS _rf_begun"
    if workspace.spec.cutoffs:
        known = row_times(workspace, source, source.spec.time, place).known
        query = (
            f"SELECT {begun}, CASE WHEN row_number() OVER w = 1 THEN {ALWAYS} ELSE {known} END AS _rf_from, "
            f"coalesce(lead({known}) OVER w, {NEVER}) AS _rf_to FROM {rows} {window}"
        )
    else:
        query = f"SELECT {begun} FROM {rows} {window} QUALIFY lead(true) OVER w IS NULL"
    if withdrawals:
        query = f"SELECT * EXCLUDE (_rf_withdrawn) FROM ({query}) WHERE _rf_withdrawn IS NULL"
    return dataclasses.replace(source, sql=workspace.store(query), corrected=True)


def _withdrawals(workspace: Workspace, source: Source, rows: str, key: list[str]) -> str | None:
    """The query for the versions of `rows` that the table's filter has left out, if there may be any.

    An order that is corrected to void must go. One that is corrected to paid must not be seen before that.
    """
    if not (source.spec.where and source.spec.time) or source.where or workspace.edition == 1:
        return None
    time = quote(column(source.spec.time, source.columns, f"tables.{source.name}.time"))
    same = matching({name: name for name in key})
    others = f"(FROM {source.unfiltered} a SEMI JOIN {rows} b ON {same} AND a.{time} != b.{time})"
    query = f"FROM {others} a ANTI JOIN {rows} b ON {same} AND a.{time} = b.{time}"
    return query if workspace.may_have(query) else None
