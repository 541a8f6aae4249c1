"""Measures a model, judges it, and writes the page."""

import contextlib
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import relflow as rf
from relflow_tools.dialect import Dialect
from relflow_tools.explaining.samples import Progress, Rows, loaded, without_repeats
from relflow_tools.outputs import check_writable, replacing
from relflow_tools.reporting import html, plots
from relflow_tools.reporting.figures import Figures, Target, measure
from relflow_tools.reporting.verdict import Verdict, judge
from relflow_tools.scoring import opened

#: Each field adds to the cost of starting a batch. On 300 columns, batches of 512 took two thirds of the time of 128.
_MANY_FIELDS, _WIDE_BATCH = 100, 512
#: Metrics whose names are common knowledge. Any other is shown under its own name.
_MEANINGS = {
    "accuracy": ("Accuracy", "The share of right answers. Higher is better."),
    "auc": ("AUC", "How well it ranks: 0.5 is chance, 1 is perfect."),
    "average_precision": ("Average precision", "How well it finds the true cases. Higher is better."),
    "log_loss": ("Log loss", "The error of its probabilities. Lower is better."),
    "brier": ("Brier score", "The squared error of its probabilities. Lower is better."),
    "base_rate": ("Base rate", "The share of true answers in the data."),
    "mae": ("Mean absolute error", "The usual miss, in the data's units. Lower is better."),
    "rmse": ("Root mean squared error", "Counts large misses for more. Lower is better."),
    "coverage": ("Coverage", "The share of answers that training met."),
    "loss": ("Loss", "The error that training minimises. Lower is better."),
}


@dataclass(frozen=True)
class Report:
    verdict: Verdict
    figures: Figures


@without_repeats()
def report(
    model: "rf.Model | str | os.PathLike[str]",
    data: Any,
    out: str | os.PathLike[str],
    *,
    preprocess: Any = None,
    dialect: Dialect | None = None,
    rows: int = 10_000,
    seed: int = 0,
    accelerator: str | None = None,
    progress: Progress | None = None,
) -> Report:
    """Write one self-contained HTML page on how far a model can be trusted, and return what it says.

    Args:
        model: A model, or the path of a saved one. It is not changed.
        data: A file or any data that the model takes, with the answers, and which it was not trained on.
        out: The file to write.
        preprocess: The steps that the model was trained with.
        accelerator: Where to run the model: "auto", "cpu" or "cuda". By default, where it is.
        dialect: How a text file is written.
        rows: The most rows to judge by, drawn at random.
        seed: Decides those rows, and the shuffles.
        progress: Is called with the steps that are done, and their total.
    """
    path = Path(out).expanduser()
    check_writable(path, model, data)
    if rows < 1:
        raise rf.SchemaError(f"rows={rows} leaves nothing to judge by. Ask for 1 or more.")
    names = [Path(each).name if isinstance(each, str | os.PathLike) else None for each in (model, data)]
    model = loaded(opened(model, accelerator))
    source = Rows(model, data, dialect, targets=True)
    # Steps may depend on which rows share a batch.
    wide = len(model.schema.leaves) > _MANY_FIELDS and not preprocess and not model.preprocess_names
    with (
        model.override("/", batch_size=max(model.schema.batch_size, _WIDE_BATCH)) if wide else contextlib.nullcontext()
    ):
        figures, comparisons = measure(model, source, rows, preprocess, seed, progress)
    found = Report(judge(figures), figures)
    text = html.render(
        "page.html",
        __package__,
        model_name=names[0],
        data_name=names[1],
        verdict=found.verdict,
        figures=figures,
        metrics=_metrics,
        curves=plots.of_history(figures.history),
        plots={
            each.address: list(plots.of_target(each, comparisons.get(each.address, {}))) for each in figures.targets
        },
    )
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8", errors="replace")
    return found


def _metrics(target: Target) -> list[tuple[str, str, str]]:
    """The key, title and meaning of each metric over all rows, the familiar ones first."""
    others = [name for name in target.metrics if not name.startswith(("known_", "unseen_", "state_", "count"))]
    names = [name for name in dict.fromkeys([*_MEANINGS, *others]) if name in target.metrics]
    return [(name, *_MEANINGS.get(name, (name, ""))) for name in names]
