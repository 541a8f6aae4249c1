"""`draft` itself: from tables and a question to a spec, step by step."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import relflow as rf
from relflow_data.dialect import Dialect
from relflow_data.duckdb_connection import connect
from relflow_data.locations import asking_once, location
from relflow_data.output_kinds import SPEC, signed
from relflow_data.outputs import check_writable, replacing
from relflow_tools.draft.choice import choose
from relflow_tools.draft.forms import Asking, each_entity, from_questions
from relflow_tools.draft.sources import Sources
from relflow_tools.draft.spec_file import Spec
from relflow_tools.draft.structure import Corrections
from relflow_tools.draft.tables import Table
from relflow_tools.draft.trial import try_out
from relflow_tools.nest.memory import MIN_MEMORY, Memory
from relflow_tools.nest.run import true_causes
from relflow_tools.nest.workspace import blaming

_HEADING = "Drafted by relflow. Check the times, and that no field was filled in after its row's time."


@dataclass(frozen=True)
class Found:
    """What was made of one table. `links` has its lookups, as `customer_id -> customers`, and its shared columns."""

    name: str
    rows: int
    key: tuple[str, ...]
    time: str | None
    links: tuple[str, ...]


@dataclass(frozen=True)
class Draft:
    """`text` is the spec's YAML, and `spec` the same as a dict. `left_out` has a reason for each table and column."""

    text: str
    spec: dict[str, Any]
    tables: tuple[Found, ...]
    left_out: dict[str, str]


@asking_once()
def draft(
    source: str | os.PathLike[str],
    out: str | os.PathLike[str] | None = None,
    *,
    questions: str | os.PathLike[str] | None = None,
    time: str | None = None,
    target: str = "y",
    known: str | None = None,
    each: str | None = None,
    of: str | None = None,
    predict: str | None = None,
    window: str | int | None = None,
    where: str | None = None,
    keys: Mapping[str, str | Sequence[str]] | None = None,
    links: Mapping[str, str | None] | None = None,
    times: Mapping[str, str] | None = None,
    dialect: Dialect | None = None,
    memory: str | int | None = None,
) -> Draft:
    """Writes a spec for `nest`. Ask with `questions` and `time`, or with `each`, `of`, `predict` and `window`.

    Args:
        source: A folder of tables, one file, a workbook, or a SQLite, DuckDB or PostgreSQL database.
        out: The spec's file, which replaces nothing but an unedited draft. Its paths start at its own folder.
        questions: A file, or a table of the source, with a row for each case: its keys, what else is known of it,
            when it was asked, and the answer.
        time: The column that says when each question was asked.
        target: The column of the answers, or with `each` the name to give them.
        known: An expression for when each answer was known. With it, earlier answers can be inputs.
        each: The table of the entities to ask about, or the column of `of` that names them.
        of: The table whose coming rows are asked about.
        predict: An aggregate of those rows, such as "count(*) > 0".
        window: How long after each cutoff they count, such as "30 days".
        where: A filter on them.
        keys: Corrects a table's key: `{"orders": "order_no"}`.
        links: Corrects what a column refers to: `{"orders.buyer": "customers.id"}`, or None for nothing.
        times: Corrects a table's time: `{"orders": "placed"}`, or "always" if its rows were always known.
        dialect: How text files are written.
        memory: About how much memory to use, as bytes or such as "4GB". The default is 2GB.
    """
    asking = Asking(questions, time, target, known, each, of, predict, window, where)
    path, allowed = None if out is None else location(out), Memory.of(memory)
    if path is not None:
        check_writable(path, SPEC, questions)
    # The tables and the trial each have a database of their own. Both shares count the process's fixed memory, and
    # the trial needs the larger, as it holds a wide table's columns all at once.
    half, most = (Memory(max(int(allowed.size * share), MIN_MEMORY)) for share in (0.5, 0.8))
    with true_causes(allowed), connect() as connection, rf.signals.interrupting(connection.interrupt), blaming("draft"):
        half.limit(connection)
        sources = Sources(connection, Path() if path is None else path.parent, dialect or Dialect())
        sources.add(os.fspath(source))
        corrections = Corrections(keys or {}, links or {}, times or {})
        plan = (each_entity if questions is None else from_questions)(sources, asking, corrections)
        unused = choose(plan, try_out(plan, sources, most))
    if not (plan.lists or any(not field.doubt for field in plan.fields)):
        raise rf.DataError(
            "Nothing is known of a case when it is asked about: no linked row comes before it. Correct a table's time "
            "with --time TABLE=COLUMN, or name a link with --link TABLE.COLUMN=TABLE.COLUMN."
        )
    spec = Spec(plan)
    used = [spec.source(name).origin for name in spec.tables]
    tables = {table.name: _why_unused(table, unused) for table in sources.tables if table.origin not in used}
    doubted = {column: column.doubt for table in sources.tables for column in table.columns if column.doubt}
    footer = {str(column): why for column, why in doubted.items() if column not in spec.mentioned}
    text = signed(spec.as_yaml(_HEADING, sources.left_out | tables | footer))
    if path is not None:
        with replacing(path, SPEC, questions) as partial:
            partial.write_text(text, encoding="utf-8")
    left_out = sources.left_out | tables | {str(column): why for column, why in doubted.items()}
    return Draft(text, spec.as_dict(), tuple(map(_found, sources.tables)), left_out)


def _why_unused(table: Table, unused: dict[str, str]) -> str:
    if table.name in unused:
        return unused[table.name]
    if not any(each.is_linked for each in table.columns):
        return "no link to it was found. Name one with --link"
    if table.time is None and not table.children and not table.key:
        return f"nothing says when its rows came to be. Pass --time {table.name}=COLUMN, or {table.name}=always"
    return "it is too many links away, or says nothing more that is known in time"


def _found(table: Table) -> Found:
    looking = {column for each in table.lookups for column in each.columns}
    shared = (each for each in table.columns if each.is_linked and each not in looking and each not in table.key)
    others = {each: next((one for one in each.thing if one.table is not table), each) for each in shared}
    links = (*map(str, table.lookups), *(f"{each.name} = {other}" for each, other in others.items()))
    time = (str(table.time.column) if table.time.path else table.time.column.name) if table.time else None
    return Found(table.name, table.rows, tuple(each.name for each in table.key), time, links)
