"""`relflow report` and `relflow explain`."""

import dataclasses
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

import relflow_tools as tools
from relflow_data.dialect import Dialect
from relflow_tools.cli.evaluate import By, Weight
from relflow_tools.cli.options import (
    Accelerator,
    DataFile,
    Json,
    ModelFile,
    PredictingFile,
    Preprocess,
    print_json,
    progress_bar,
    steps,
)

_WIDEST_VALUE = 120


def report(
    model: ModelFile,
    data: DataFile,
    *,
    out: Annotated[Path, typer.Option(help="The HTML file to write.")],
    train: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="The training rows, to fit rivals on. By default, those of nest's folder."),
    ] = None,
    baseline: Annotated[
        list[str] | None,
        typer.Option(metavar="COLUMN", help="Your own predictions, as a rival. It may be repeated."),
    ] = None,
    by: By = None,
    rows: Annotated[int | None, typer.Option(help="Judge by only so many rows, drawn at random.")] = None,
    sample_weight: Weight = None,
    preprocess: Preprocess = None,
    accelerator: Accelerator = None,
    json: Json = False,
    dialect: Dialect,
) -> None:
    """Write one HTML page that says how far a model can be trusted. Give it rows that it was not trained on."""

    with progress_bar("Measuring") as advance:
        found = tools.report(
            model,
            data,
            out,
            train=train,
            baseline=baseline or (),
            by=by,
            rows=rows,
            sample_weight=sample_weight,
            accelerator=accelerator,
            preprocess=steps(preprocess),
            dialect=dialect,
            progress=advance,
        )
    if json:
        print_json(dataclasses.asdict(found))
    else:
        print(found.verdict.headline, *found.verdict.summary, sep="\n")
        for concern in found.verdict.concerns:
            print(f"- {concern.title}. {concern.text}")
    print(f"Wrote {out}.", file=sys.stderr)


def explain(
    model: PredictingFile,
    data: DataFile,
    *,
    row: Annotated[int, typer.Option(help="The row to explain, counted from 0.")],
    target: Annotated[str | None, typer.Option(help="The target, if the model has several.")] = None,
    item: Annotated[int | None, typer.Option(help="For a target in a list, the item's place there.")] = None,
    label: Annotated[str | None, typer.Option(help="For a target that ranks labels, one other than the first.")] = None,
    top: Annotated[int, typer.Option(help="How many fields and items to show.")] = 10,
    against: Annotated[Path | None, typer.Option(help="A file of typical rows, if not DATA.")] = None,
    thorough: Annotated[bool, typer.Option("--thorough", help="Try up to 64 typical values for each field.")] = False,
    preprocess: Preprocess = None,
    accelerator: Accelerator = None,
    json: Json = False,
    dialect: Dialect,
) -> None:
    """Show which fields and items moved one row's prediction."""
    from rich.console import Console
    from rich.table import Column, Table

    from relflow_tools.models.load import predicting_model

    options: dict[str, Any] = {"target": target, "item": item, "label": label, "top": top, "against": against}
    with progress_bar("Explaining") as advance:
        loaded = predicting_model(model, accelerator)
        found = tools.explain(
            loaded,
            data,
            row,
            thorough=thorough,
            preprocess=steps(preprocess),
            dialect=dialect,
            progress=advance,
            **options,
        )
    if json:
        print_json(dataclasses.asdict(found))
        return
    console = Console(markup=False, highlight=False, emoji=False)
    console.print(_plain(f"Row {row}, {found.target}: the {found.measure} is {found.prediction:,.6g}."))
    if found.without_holding is not None:
        console.print(f"Without any of the items that hold it, it is {found.without_holding:,.6g}.")
    for title, effects in {
        "Item that holds it, against none": found.holding,
        "Field, against typical values": found.fields,
        "Item, against none": found.items,
    }.items():
        table = Table(Column(title, overflow="fold"), Column("Effect", justify="right"), "Value", box=None)
        for each in effects:
            table.add_row(_plain(each.address), f"{each.effect:+,.4g}", _plain(_shown(each.value)))
        if effects:
            console.print("", table)
    for note in found.notes:
        print(note, file=sys.stderr)


def _shown(value: Any) -> str:
    if isinstance(value, dict):
        text = ", ".join(f"{name}: {_shown(member)}" for name, member in value.items())
    elif isinstance(value, list):
        text = f"[{', '.join(map(_shown, value))}]"
    else:
        text = "null" if value is None else f"{value:.6g}" if isinstance(value, float) else str(value)
    return text if len(text) <= _WIDEST_VALUE else f"{text[:_WIDEST_VALUE]}…"


def _plain(text: str) -> str:
    """Without the characters that steer a terminal."""
    return "".join(each if each.isprintable() else " " for each in text)
