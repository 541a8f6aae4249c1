"""`relflow draft`."""

import dataclasses
import shlex
from pathlib import Path
from typing import Annotated, Any

import typer

import relflow as rf
import relflow_tools as tools
from relflow_data.databases.connection_strings import concealed
from relflow_data.dialect import Dialect
from relflow_tools.cli.nest import MemorySize
from relflow_tools.cli.options import Json, print_json

_QUESTIONS, _EACH, _CORRECTIONS = "With a table of questions", "Or about each entity", "To correct a guess"


def _flag(metavar: str, text: str, panel: str) -> Any:
    return typer.Option(metavar=metavar, help=text, rich_help_panel=panel)


def _pairs(flag: str, given: list[str] | None, example: str) -> dict[str, str]:
    pairs = {}
    for each in given or ():
        name, _, value = each.partition("=")
        if not (name and value) or name in pairs:
            raise rf.SchemaError(f"{flag} {each}: write each once, as in {flag} {example}.")
        pairs[name] = value
    return pairs


def draft(
    source: Annotated[
        str, typer.Argument(metavar="SOURCE", help="A folder of tables, a file, a workbook or a database.")
    ],
    out: Annotated[Path, typer.Option(metavar="SPEC", help="The YAML file to write. An edited one is never replaced.")],
    dialect: Dialect,
    *,
    questions: Annotated[str | None, _flag("FILE", "A row for each case: keys, time and answer.", _QUESTIONS)] = None,
    time: Annotated[
        list[str] | None,
        _flag(
            "COLUMN", "When each was asked. As TABLE=COLUMN or TABLE=always, it corrects a table's time.", _QUESTIONS
        ),
    ] = None,
    target: Annotated[str, _flag("COLUMN", "The answers; with --each, their name.", _QUESTIONS)] = "y",
    known: Annotated[
        str | None, _flag("SQL", "When each answer was known. Earlier ones are then inputs.", _QUESTIONS)
    ] = None,
    each: Annotated[str | None, _flag("TABLE", "The entities: a table, or a column of --of.", _EACH)] = None,
    of: Annotated[str | None, _flag("TABLE", "The table whose coming rows are asked about.", _EACH)] = None,
    predict: Annotated[str | None, _flag("SQL", "An aggregate of those rows, such as 'count(*) > 0'.", _EACH)] = None,
    window: Annotated[str | None, _flag("LENGTH", "For how long they count, such as '30 days'.", _EACH)] = None,
    where: Annotated[str | None, _flag("SQL", "A filter on those rows.", _EACH)] = None,
    key: Annotated[list[str] | None, _flag("TABLE=COLUMN,...", "A table's key.", _CORRECTIONS)] = None,
    link: Annotated[
        list[str] | None, _flag("TABLE.COLUMN=TABLE.COLUMN", "What a column refers to, or =none.", _CORRECTIONS)
    ] = None,
    memory: MemorySize = None,
    json: Json = False,
) -> None:
    """Write a spec for nest, from raw tables and a question."""
    if len(asked := [each for each in time or () if "=" not in each]) > 1:
        raise rf.SchemaError("--time names one column. For another table's, write --time TABLE=COLUMN.")
    links = _pairs("--link", link, "orders.buyer=customers.id")
    found = tools.draft(
        source,
        out,
        questions=questions,
        time=next(iter(asked), None),
        target=target,
        known=known,
        each=each,
        of=of,
        predict=predict,
        window=window,
        where=where,
        keys={
            name: [*map(str.strip, columns.split(","))]
            for name, columns in _pairs("--key", key, "orders=order_no").items()
        },
        links={own: None if other.lower() == "none" else other for own, other in links.items()},
        times=_pairs("--time", [each for each in time or () if "=" in each], "orders=placed"),
        dialect=dialect,
        memory=memory,
    )
    if json:
        print_json({"spec": out, "tables": list(map(dataclasses.asdict, found.tables)), "left_out": found.left_out})
        return
    lines = []
    for table in found.tables:
        facts = {"key": ", ".join(table.key), "time": table.time}
        lines += ["; ".join([f"{table.name}: {table.rows:,} rows", *(f"{a} {b}" for a, b in facts.items() if b)])]
        lines += [f"    {each}" for each in table.links]
    if found.left_out:
        lines += ["", "Left out:", *(f"    {name}: {reason}" for name, reason in found.left_out.items())]
    if concealed(source, source) != source:
        lines += ["", "The spec holds no password. Set PGPASSWORD for nest, or write ${NAME} in its place."]
    lines += ["", f"Wrote {out}. Read it, and then run:", f"    relflow nest {shlex.quote(str(out))} --out records"]
    print("\n".join("".join(each if each.isprintable() else "?" for each in line) for line in lines))
