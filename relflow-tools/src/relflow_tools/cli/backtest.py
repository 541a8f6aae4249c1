"""`relflow backtest`."""

import dataclasses
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import relflow_tools as tools
from relflow_data.dialect import Dialect
from relflow_tools.cli.models import NoTrees
from relflow_tools.cli.nest import Tables, table_files
from relflow_tools.cli.options import Json, print_json

if TYPE_CHECKING:
    from relflow_tools.backtest.results import Series


def backtest(
    spec: Annotated[Path, typer.Argument(metavar="SPEC", help="A YAML file for nest, with cutoffs and targets.")],
    *,
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="An HTML page to write.")] = None,
    target: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Which of SPEC's targets to predict, if it has several.")
    ] = None,
    folds: Annotated[int, typer.Option(min=1, help="How many cutoffs to train at.")] = 4,
    keep: Annotated[
        list[str] | None, typer.Option(metavar="COLUMN", help="Use a column that would be left out.")
    ] = None,
    epochs: Annotated[int | None, typer.Option(min=1, help="Stop each fit after this many, if not earlier.")] = None,
    minutes: Annotated[float | None, typer.Option(help="End each fit within this time.")] = None,
    no_trees: NoTrees = False,
    seed: Annotated[int, typer.Option(help="Decides the training and the intervals.")] = 0,
    accelerator: Annotated[str, typer.Option(metavar="auto|cpu|cuda", help="auto takes a GPU that works.")] = "auto",
    table: Tables = None,
    memory: Annotated[str | None, typer.Option(metavar="SIZE", help="About how much memory nest may use.")] = None,
    json: Json = False,
    dialect: Dialect,
) -> None:
    """Train at several past cutoffs, each on the answers known by then, and score the model against its rivals."""
    tables = table_files(table)

    result = tools.backtest(
        spec,
        out,
        target=target or (),
        folds=folds,
        keep=keep or (),
        seed=seed,
        tables=tables,
        dialect=dialect,
        memory=memory,
        minutes=minutes,
        trees=not no_trees,
        accelerator=accelerator,
        **({} if epochs is None else {"max_epochs": epochs}),
    )
    for note in result.notes:
        print(note, file=sys.stderr)
    if json:
        print_json(dataclasses.asdict(result))
    else:
        for series in result.series:
            _print_series(series)
    if out:
        print(f"Wrote {out}.", file=sys.stderr)


def _print_series(series: "Series") -> None:
    from relflow_tools.report.html import number

    rows = [("cutoff", "known", "scored", "model", "best rival", "its score", "lead (95% interval)", "outcome")]
    for fold, contest in series.rounds:
        best, counts = contest.standings[0], (f"{fold.trained:,}", f"{contest.answers:,}")
        lead = f"{number(best.lead)} ({number(best.low)} to {number(best.high)})"
        rows.append((fold.label, *counts, number(contest.score), best.rival, number(best.score), lead, best.outcome))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    print(f"{series.address}: {series.metric}, where {'higher' if series.higher_is_better else 'lower'} is better")
    for row in rows:
        print("", *(cell.rjust(width) for cell, width in zip(row, widths, strict=True)), sep="  ")
    print(series.headline)
