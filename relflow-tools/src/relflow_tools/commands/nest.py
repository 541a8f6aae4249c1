"""`relflow nest`."""

import dataclasses
import sys
from pathlib import Path
from typing import Annotated

import typer

import relflow as rf
from relflow_tools.commands.options import Json, print_json
from relflow_tools.dialect import Dialect


def nest(
    spec: Annotated[Path, typer.Argument(metavar="SPEC", help="A YAML file that describes the records.")],
    out: Annotated[Path, typer.Option(help="A Parquet file, or a folder if SPEC has splits.")],
    dialect: Dialect,
    at: Annotated[str | None, typer.Option(metavar="TIME", help="Build records for scoring at this time.")] = None,
    table: Annotated[
        list[str] | None, typer.Option(metavar="NAME=FILE", help="Read a table from this file. Repeat it for several.")
    ] = None,
    json: Json = False,
) -> None:
    """Build nested records from flat tables, without leaking the future."""
    from relflow_tools import nesting

    tables: dict[str, str] = {}
    for given in table or ():
        name, _, file = given.partition("=")
        if not file or name in tables:
            raise rf.SchemaError(f"--table {given}: give each table once, as NAME=FILE, such as orders=orders.csv.")
        tables[name] = file
    summary = nesting.nest(spec, out, at=at, dialect=dialect, tables=tables)
    for note in summary.notes:
        print(f"{note.place}: {note.message}", file=sys.stderr)
    if json:
        print_json(dataclasses.asdict(summary))
    else:
        for file_written in summary.files:
            print(f"{file_written.path}: {file_written.records:,} records")
