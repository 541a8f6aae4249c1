"""`relflow nest`."""

import dataclasses
import sys
from pathlib import Path
from typing import Annotated

import typer

import relflow as rf
import relflow_tools as tools
from relflow_data.dialect import Dialect
from relflow_tools.cli.options import Json, print_json, progress_bar

Tables = Annotated[
    list[str] | None, typer.Option(metavar="NAME=FILE", help="Read a table from this file. Repeat it for several.")
]
MemorySize = Annotated[str | None, typer.Option(metavar="SIZE", help="About how much memory to use. By default, 2GB.")]


def table_files(flags: list[str] | None) -> dict[str, str]:
    """The file that each `--table` names."""
    tables: dict[str, str] = {}
    for given in flags or ():
        name, _, file = given.partition("=")
        if not file or name in tables or "://" in name:
            shown = "" if "://" in given else f" {given}"  # A URL may hold a password.
            raise rf.SchemaError(f"--table{shown}: give each table once, as NAME=FILE, such as orders=orders.csv.")
        tables[name] = file
    return tables


def nest(
    spec: Annotated[Path, typer.Argument(metavar="SPEC", help="A YAML file that describes the records.")],
    out: Annotated[Path, typer.Option(help="A Parquet file, or a folder if SPEC has splits.")],
    dialect: Dialect,
    at: Annotated[str | None, typer.Option(metavar="TIME", help="Build records for scoring at this time.")] = None,
    table: Tables = None,
    memory: MemorySize = None,
    json: Json = False,
) -> None:
    """Build nested records from flat tables, without leaking the future."""

    tables = table_files(table)
    with progress_bar("Nesting") as advance:
        summary = tools.nest(spec, out, at=at, dialect=dialect, tables=tables, memory=memory, progress=advance)
    for note in summary.notes:
        if note.kind != "square_output":  # It was given as a warning, before the work.
            print(f"{note.place}: {note.message}", file=sys.stderr)
    if json:
        print_json(dataclasses.asdict(summary))
    else:
        for file_written in summary.files:
            print(f"{file_written.path}: {file_written.records:,} records")
