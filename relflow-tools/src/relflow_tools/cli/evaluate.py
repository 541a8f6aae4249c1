"""`relflow evaluate`, and the table of metrics that `fit` and `inspect` print too."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import typer

import relflow_tools as tools
from relflow_data.dialect import Dialect
from relflow_tools.cli.options import Accelerator, DataFile, Json, ModelFile, Preprocess, print_json, steps
from relflow_tools.evaluate.metric_names import leading, ordered

Weight = Annotated[str | None, typer.Option(metavar="COLUMN", help="The column of each row's weight.")]
By = Annotated[str | None, typer.Option(metavar="COLUMN", help="Score each value or range of this column apart.")]


def evaluate(
    model: ModelFile,
    data: DataFile,
    *,
    by: By = None,
    sample_weight: Weight = None,
    preprocess: Preprocess = None,
    accelerator: Accelerator = None,
    json: Json = False,
    dialect: Dialect,
) -> None:
    """Print a model's metrics on data that has the answers."""
    from rich.console import Console

    with Console(stderr=True).status("Evaluating"):
        scores: Any = tools.evaluate(
            model,
            data,
            by=by,
            preprocess=steps(preprocess),
            sample_weight=sample_weight,
            dialect=dialect,
            accelerator=accelerator,
        )
    if json:
        print_json(scores)
    elif by is None:
        print_scores(scores)
    else:
        _print_segments(by, scores)


def print_scores(scores: Mapping[str, Mapping[str, float]]) -> None:
    """A row for each metric, the telling ones first. Rows with and without unknown labels also have a column each."""
    for address, named in scores.items():
        groups = {"all": "", "known": "known_", "unseen": "unseen_"} if "unseen_count" in named else {"": ""}
        columns = {
            title: {name: named.get(prefix + name) for name in ordered(named)} for title, prefix in groups.items()
        }
        print_columns(address, ordered(named), columns)


def print_columns(address: str, names: Sequence[str], columns: Mapping[str, Mapping[str, float | None]]) -> None:
    """A row for each of these metrics, and under each title its values."""
    width = max(22, *map(len, names), 0)
    print(f"{address:<{width + 2}}", *(f"{title:>12}" for title in columns))
    for name in names:
        print(f"  {name:<{width}}", *(f"{_cell(each.get(name)):>12}" for each in columns.values()))


def _print_segments(by: str, segments: Mapping[str, Mapping[str, Mapping[str, float]]]) -> None:
    """A row for each segment, with the leading metrics. The first segment is all rows."""
    width = max(len(name) for name in (by, *segments))
    for address, overall in next(iter(segments.values())).items():
        columns = {name: max(len(name), 10) for name in (*leading(overall), "count")}
        print(address)
        print(f"  {by:<{width}}", *(name.rjust(size) for name, size in columns.items()), sep="  ")
        for segment, scores in segments.items():
            cells = (_cell(scores[address].get(name)).rjust(size) for name, size in columns.items())
            print(f"  {segment:<{width}}", *cells, sep="  ")


def _cell(value: float | None) -> str:
    return "" if value is None else f"{value:,}" if isinstance(value, int) else f"{value:.4g}"
