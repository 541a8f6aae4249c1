"""`relflow export`."""

from pathlib import Path
from typing import Annotated

import typer

import relflow_tools as tools
from relflow_data.dialect import Dialect
from relflow_tools.cli.options import Json, ModelFile, print_json


def export(
    model: ModelFile,
    *,
    out: Annotated[Path, typer.Option(metavar="FILE.onnx", help="Where to write the file.")],
    data: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Records to check the file on. By default, made-up ones.")
    ] = None,
    json: Json = False,
    dialect: Dialect,
) -> None:
    """Write a model as an ONNX file that runs without torch, and check the file against the model."""
    facts = tools.export(model, out, data=data, dialect=dialect)
    if json:
        print_json({"out": out, **facts})
        return
    records = f"{facts['records']:,} {'made-up records' if data is None else f'records of {data}'}"
    print(f"Wrote {out} ({facts['bytes'] / 1000:,.0f} kB).")
    print(f"On {records}, its largest difference from the model is {facts['largest_difference']:.1e}.")
