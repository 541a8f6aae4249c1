"""`relflow infer`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

import relflow_tools as tools
from relflow_data.dialect import Dialect
from relflow_data.output_kinds import SCHEMA, signed
from relflow_data.outputs import check_writable, replacing
from relflow_tools.cli.options import DataFile, Json, print_json


def infer(
    data: DataFile,
    *,
    target: Annotated[
        list[str] | None,
        typer.Option(
            metavar="COLUMN",
            help="What to predict. Repeat it for several. By default, the only target of nest's records.",
        ),
    ] = None,
    keep: Annotated[list[str] | None, typer.Option(metavar="COLUMN", help="Use a column that is left out.")] = None,
    drop: Annotated[list[str] | None, typer.Option(metavar="COLUMN", help="Leave a column out.")] = None,
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="Write the schema here, not to stdout.")] = None,
    as_json: Json = False,
    dialect: Dialect,
) -> None:
    """Propose a schema to edit, with a reason beside each choice."""
    from relflow_tools.infer.schema_file import printable

    if out:
        check_writable(out, SCHEMA, data)
    proposal = tools.infer(data, target or (), keep=keep or (), drop=drop or (), dialect=dialect)
    if out:
        with replacing(out, SCHEMA, data) as partial:
            partial.write_text(signed(proposal.yaml), encoding="utf-8")
        for address, reason in proposal.left_out.items():
            print(printable(f"Left out {address}: {reason}."), file=sys.stderr)
        for name, reason in proposal.settings.items():
            print(f"Chose {name} {getattr(proposal.schema, name)}: {reason}.", file=sys.stderr)
    for address, remark in proposal.remarks.items():
        print(printable(f"Check {address}: {remark}."), file=sys.stderr)
    if out:
        print(f"Wrote {out}.", file=sys.stderr)
    if as_json:
        schema = proposal.schema.model_dump(mode="json")
        members = ("reasons", "left_out", "settings", "remarks")
        print_json({"schema": schema, **{name: getattr(proposal, name) for name in members}})
    elif not out:
        print(signed(proposal.yaml), end="")
