"""Works out a database's keys, links, times and overwritten columns, in the order that each needs the others."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import relflow as rf
from relflow_tools.draft import links, overwritten, times
from relflow_tools.draft.association import quantile
from relflow_tools.draft.histories import histories
from relflow_tools.draft.lists import fixed_by
from relflow_tools.draft.sources import Sources
from relflow_tools.draft.tables import Column, Lookup, Reached, Table, table_named
from relflow_tools.draft.times import Span

ALWAYS = "always"
#: Copied values are looked for by so many of a table's links, if each names at least so many things.
_MOST_KEYS, _FEWEST_ENTITIES = 4, 50


@dataclass(frozen=True)
class Corrections:
    """What the user says of keys, links and times. It overrides what the database declares and what the values show."""

    keys: Mapping[str, str | Sequence[str]]
    links: Mapping[str, str | None]
    times: Mapping[str, str]

    def time_of(self, table: Table) -> str | None:
        return next((time for name, time in self.times.items() if name.lower() == table.name.lower()), None)


def work_out(
    sources: Sources,
    corrections: Corrections,
    span: Span,
    example: Column,
    asked: list[Column],
    questions: Table | None,
) -> None:
    """`example` is a time of what is asked, and `asked` are the columns that say what about."""
    tables = sources.tables
    others = [each for each in tables if each is not questions]
    for name in corrections.times:
        table_named(others, name, "--time")
    for table in others:
        times.list_times(table, span, example)
        times.mark_planned(table)
        _correct_time(table, corrections.time_of(table), span)
    settled = _given_links(sources, corrections)
    links.find_things(tables, asked, settled)
    links.find_lookups(tables, questions)
    guessed = [each for each in others if corrections.time_of(each) is None]
    _choose_times(guessed, span)
    for table in others:
        overwritten.doubt_links(table, span)
    pasts = {each: histories(each, span, questions) if _may_change(each) else [] for each in others}
    # A time that turns out to be rewritten may have been taken for its table's own, and so may the next.
    for _ in range(2):
        for table in guessed:
            overwritten.doubt_times(table, pasts[table], span)
        if any(each.own_time and each.own_time.doubt for each in guessed):
            _choose_times(guessed, span)
    for table in guessed:
        overwritten.doubt_additions(table, questions)
    for table in others:
        overwritten.doubt_columns(table, pasts[table])
        _doubt_copies(table, asked, span)


def _may_change(table: Table) -> bool:
    return bool(table.children) and len(table.columns) > len(table.key)


def _correct_time(table: Table, name: str | None, span: Span) -> None:
    if name is None:
        return
    if name.lower() == ALWAYS and not table.find(name):
        table.note = "its rows are said to have been known from the start"
        for each in table.times:
            each.planned = not each.doubt
        return
    column = table.column(name, "--time")
    if column.kind not in (("integer", "number") if span.plain else ("time",)):
        wanted = "numbers, as the question's time is" if span.plain else "times. If it is text, pass --date-format"
        raise rf.DataError(f"--time {table.name}={name}: that column does not hold {wanted}.")
    column.doubt, column.planned, table.time = None, False, Reached(column)
    table.times += [column] * (column not in table.times)


def _given_links(sources: Sources, corrections: Corrections) -> set[Column]:
    """Applies the keys and links that are declared or corrected, and gives the columns whose links are settled."""
    tables, settled = sources.tables, set()

    def named(given: str) -> Column:
        table = max(
            (each for each in tables if given.lower().startswith(f"{each.name.lower()}.")),
            default=None,
            key=lambda each: len(each.name),
        )
        table = table or table_named(tables, given.rpartition(".")[0] or given, "--link")
        return table.column(given[len(table.name) + 1 :], "--link")

    for given, other in corrections.links.items():
        settled.add(own := named(given))
        if other is not None:
            if not _comparable(own, named(other)):
                raise rf.DataError(
                    f"--link {given}={other}: their types differ, as {own.kind} and {named(other).kind}. "
                    "Name other columns, or pass --text for both."
                )
            links.join(own, named(other))
    by_name = {each.name.lower(): each for each in tables}
    for table in (each for each in tables if each.name in sources.declared):
        declared = sources.declared[table.name]
        key = [table.find(each) for each in declared.key]
        table.key = [each for each in key if each] if all(key) else []
        for name, parent, referred in declared.links:
            mine, theirs = table.find(name), parent.lower() in by_name and by_name[parent.lower()].find(referred)
            if mine and theirs and mine not in settled and _comparable(mine, theirs):
                links.join(mine, theirs)
    for name, columns in corrections.keys.items():
        table = table_named(tables, name, "--key")
        table.key = [table.column(each, "--key") for each in ([columns] if isinstance(columns, str) else columns)]
    return settled


def _comparable(one: Column, other: Column) -> bool:
    return one.kind == other.kind or {one.kind, other.kind} == {"integer", "number"}


def _choose_times(tables: list[Table], span: Span) -> None:
    for table in tables:
        table.note = ""
        times.choose_time(table)
    times.inherit_times(tables, span)
    for table in tables:
        deadlines = [each for each in table.times if each.planned]
        # Nothing says when such a row came to be, but by its deadline it has. What others look up was there before.
        if table.time is None and deadlines and not table.children:
            table.time, deadlines[0].planned = Reached(deadlines[0]), False
            table.note = f"it has no earlier time than {deadlines[0].name}"
        elif table.time and not table.time.path and len(table.times) > 1:
            table.note = f"{table.time.column.name} is taken to be when a row came to be"


def _doubt_copies(table: Table, asked: list[Column], span: Span) -> None:
    """A flat table repeats an entity's own values in each of its rows. They are judged as a table of their own."""
    keys = [each for each in table.columns if (each.is_linked or each in asked) and each.distinct >= _FEWEST_ENTITIES]
    for key in [each for each in keys if table.time and not each.unique][:_MOST_KEYS]:
        # A column that is nearly always null agrees with itself by chance.
        fixed = [each for each in fixed_by(key) if not (each.doubt or each.is_linked) and each.share_filled > 0.1]
        for each in (each for each in fixed if each in table.times and not each.planned):
            own = table.own_time
            if own and quantile(each.values - own.values, 0.9) > times.BRIEF * span.length:
                each.doubt = f"it belongs to a {key.name}, and may have been rewritten, as it comes long after its row"
        copied = [each for each in fixed if each not in table.times]
        if not copied:
            continue
        values = ", ".join(f"max({each.sql}) AS {each.sql}" for each in copied)
        rows = f"SELECT {key.sql}, {values} FROM {table.view} WHERE {key.sql} IS NOT NULL GROUP BY ALL ORDER BY 1"
        table.connection.execute(f"CREATE OR REPLACE TEMP TABLE entities AS {rows}")
        entities = Table(table.connection, table.name, "entities", {})
        entities.profile()
        entities.key = [entities.column(key.name, "draft")]
        entities.children = [Lookup([(key, entities.key[0])])]
        if pasts := histories(entities, span, None, copied):
            overwritten.doubt_columns(entities, pasts)
        for each in copied:
            each.doubt = judged.doubt if (judged := entities.find(each.name)) else None
