"""Narrows large tables to the rows that some records can reach, so that a trial's cost follows its sample."""

from collections import defaultdict
from collections.abc import Iterable
from graphlib import TopologicalSorter

from relflow_data.duckdb_connection import stored
from relflow_tools.draft.lists import Listing
from relflow_tools.draft.spec_file import Plan
from relflow_tools.draft.tables import Column, Lookup, Reached, Table

#: A smaller table is quicker to take whole.
_LARGE = 50_000
#: Lists of others' rows can reach a whole table. A spread of so many of its rows shows what they are worth.
_OF_OTHERS = 250_000


def needed_rows(plan: Plan, tables: list[Table], drawn: str) -> dict[Table, str]:
    """For each of `tables` that is worth it, the SQL condition for its rows. `drawn` is that for the records'."""
    question, needs = plan.question, defaultdict[Table, list[str]](list)

    def follow(rows: str, table: Table, by: list[tuple[Reached, Reached]], inner: list[Listing], is_own: bool) -> None:
        own, theirs = max(by, key=lambda pair: pair[1].column.distinct)
        found = _naming(own, rows, theirs) if table.rows > _LARGE else "true"
        if not is_own and table.rows > _OF_OTHERS:
            links = ", ".join(each.sql for each in table.columns if each.is_linked or each is own.column) or "0"
            found += f" AND hash({links}) % {table.rows // _OF_OTHERS + 1} = 0"
        needs[table].append(found)
        follow_lists(found, inner)

    def follow_lists(rows: str, lists: list[Listing]) -> None:
        for each in lists:
            if each.table:
                follow(rows, each.table, each.by, each.lists, each.is_own)

    needs[question.root].append(drawn)
    if question.events:
        follow(drawn, question.events, plan.target_by, [], is_own=True)
    follow_lists(drawn, plan.lists)
    # Those that look a table up come before it.
    children = {
        table: [each for each in tables if any(one.parent is table for one in each.lookups)] for table in tables
    }
    for table in TopologicalSorter(children).static_order():
        for lookup in (each for each in table.lookups if each.parent in tables and each.parent.rows > _LARGE):
            needs[lookup.parent].append(_looked_up(lookup, _any(needs[table])))
    return {table: _any(needs[table]) for table in tables if table.rows > _LARGE and "true" not in needs[table]}


def _any(conditions: list[str]) -> str:
    return " OR ".join(f"({each})" for each in dict.fromkeys(conditions)) or "false"


def _among(columns: Iterable[Column], theirs: Iterable[Column], rows: str) -> str:
    """The condition that `columns` have values that `theirs` have in those rows. The most telling pair is enough."""
    pairs = list(zip(columns, theirs, strict=True))
    own, other = max(pairs, key=lambda pair: pair[1].distinct)
    values = stored(own.table.connection, f"SELECT DISTINCT {other.sql} FROM {other.table.view} WHERE {rows}")
    return f"{own.sql} IN (FROM {values})"


def _looked_up(lookup: Lookup, rows: str) -> str:
    return _among((other for _, other in lookup.pairs), lookup.columns, rows)


def _naming(own: Reached, rows: str, theirs: Reached) -> str:
    """The condition for the rows whose `own` column names what those rows of the level above do."""
    for lookup in theirs.path:
        rows = _looked_up(lookup, rows)
    found = _among([own.column], [theirs.column], rows)
    for lookup in reversed(own.path):
        found = _among(lookup.columns, (other for _, other in lookup.pairs), found)
    return found
