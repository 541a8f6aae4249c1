"""`relflow monitor`."""

import dataclasses
import sys
from pathlib import Path
from typing import Annotated

import typer

import relflow_tools as tools
from relflow_data.dialect import Dialect
from relflow_tools.cli.options import Accelerator, DataFile, Json, PredictingFile, Preprocess, print_json, steps

#: No error has this code, so a scheduler can tell drift from a failure.
_MOVED = 7


def monitor(
    model: PredictingFile,
    data: DataFile,
    *,
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="An .html or .json file to write.")] = None,
    train: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Compare with this, and not with the model's own summary.")
    ] = None,
    preprocess: Preprocess = None,
    accelerator: Accelerator = None,
    json: Json = False,
    dialect: Dialect,
) -> None:
    """Say what has moved since training, with no answers. The exit code is 7 if anything has."""

    found = tools.monitor(
        model, data, out, train=train, preprocess=steps(preprocess), dialect=dialect, accelerator=accelerator
    )
    if json:
        print_json(dataclasses.asdict(found))
    else:
        print(found.headline)
        for shift in (shift for shift in found.shifts if shift.moved):
            print(f"  {shift.distance:.2f}  {shift.address}: {shift.change}")
    if out:
        print(f"Wrote {out}.", file=sys.stderr)
    if found.moved:
        raise typer.Exit(_MOVED)
