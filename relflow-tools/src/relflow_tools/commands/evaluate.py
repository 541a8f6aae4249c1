"""`relflow evaluate`, and the table of metrics that `fit` and `inspect` print too."""

from collections.abc import Mapping
from typing import Annotated

import typer

import relflow_tools as tools
from relflow_tools.commands.options import Accelerator, DataFile, Json, ModelFile, Preprocess, print_json, steps
from relflow_tools.dialect import Dialect

Weight = Annotated[str | None, typer.Option(metavar="COLUMN", help="The column of each row's weight.")]


def evaluate(
    model: ModelFile,
    data: DataFile,
    *,
    sample_weight: Weight = None,
    preprocess: Preprocess = None,
    accelerator: Accelerator = None,
    json: Json = False,
    dialect: Dialect,
) -> None:
    """Print a model's metrics on data that has the answers."""
    from rich.console import Console

    with Console(stderr=True).status("Evaluating"):
        scores = tools.evaluate(
            model,
            data,
            preprocess=steps(preprocess),
            sample_weight=sample_weight,
            dialect=dialect,
            accelerator=accelerator,
        )
    (print_json if json else print_scores)(scores)


def print_scores(scores: Mapping[str, Mapping[str, float]]) -> None:
    """A row for each metric. Rows with only known labels, and the others, have a column each if there are both."""
    for address, named in scores.items():
        groups = {"all": "", "known": "known_", "unseen": "unseen_"} if "unseen_count" in named else {"": ""}
        print(f"{address:<24}", *(f"{title:>12}" for title in groups))
        for name in (name for name in named if not name.startswith(("known_", "unseen_"))):
            values = (named.get(prefix + name) for prefix in groups.values())
            cells = ("" if v is None else f"{v:,}" if isinstance(v, int) else f"{v:.4g}" for v in values)
            print(f"  {name:<22}", *(f"{cell:>12}" for cell in cells))
