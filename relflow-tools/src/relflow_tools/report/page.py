"""Measures a model, judges it, and writes the page."""

import contextlib
import os
from collections.abc import Sequence
from dataclasses import InitVar, dataclass
from typing import Any

import relflow as rf
from relflow_data.dialect import Dialect
from relflow_data.locations import is_within, location
from relflow_data.opener import split_file, training_file
from relflow_data.output_kinds import REPORT
from relflow_data.outputs import check_writable, replacing
from relflow_tools.evaluate import metric_names
from relflow_tools.explain.samples import Progress, Rows, loaded, without_repeats
from relflow_tools.models.load import opened
from relflow_tools.report import html, plots
from relflow_tools.report.figures import Figures, Rivalry, measure
from relflow_tools.report.survival_plots import of_waits
from relflow_tools.report.verdict import Verdict, judge, resampled

#: Each field adds to the cost of starting a batch. On 300 columns, batches of 512 took two thirds of the time of 128.
_MANY_FIELDS, _WIDE_BATCH = 100, 512


@dataclass(frozen=True)
class Report:
    """What a page says. In a notebook it shows as that page."""

    verdict: Verdict
    figures: Figures
    _page: InitVar[str | None] = None

    def __post_init__(self, page: str | None) -> None:
        # It is no field, so that `asdict` and `repr` stay small.
        object.__setattr__(self, "_page", page)

    def _repr_html_(self) -> str | None:
        page = vars(self).get("_page")
        return page and html.framed(page, "Report")


@without_repeats()
def report(
    model: "rf.Model | str | os.PathLike[str]",
    data: Any,
    out: str | os.PathLike[str] | None = None,
    *,
    train: Any = None,
    baseline: str | Sequence[str] = (),
    by: str | None = None,
    sample_weight: str | None = None,
    preprocess: Any = None,
    dialect: Dialect | None = None,
    rows: int | None = None,
    seed: int = 0,
    accelerator: str | None = None,
    progress: Progress | None = None,
) -> Report:
    """Write one self-contained HTML page on how far a model can be trusted, and return what it says.

    Args:
        model: A model, or the path of a saved one. It is not changed.
        data: A file or any data that the model takes, with the answers, and which it was not trained on.
        out: The file to write. A notebook shows the page without one.
        train: The rows that the model was trained on, to fit rivals on. If `data` is the folder that `nest` wrote,
            its training split by default.
        baseline: Columns of `data` with predictions of your own, which join the rivals.
        by: A column of `data`. Each of its values, or ranges of them, is also scored apart.
        sample_weight: The column of each row's weight. By default, the one that the model was trained with.
        preprocess: The steps that the model was trained with.
        accelerator: Where to run the model: "auto", "cpu" or "cuda". By default, where it is.
        dialect: How a text file is written.
        rows: Judge every contestant by only so many rows, drawn at random. By default, by all.
        seed: Decides those rows, and the shuffles.
        progress: Is called with the steps that are done, and their total.
    """
    path = None if out is None else location(out)
    if path is not None:
        check_writable(path, REPORT, model, data, train)
    if rows is not None and rows < 1:
        raise rf.SchemaError.of_option("rows", "leaves nothing to judge by. Ask for 1 or more.", rows)
    rivalry = _rivalry(data, train, [baseline] if isinstance(baseline, str) else list(baseline), dialect)
    names = [location(each).name if isinstance(each, str | os.PathLike) else None for each in (model, data)]
    model = loaded(opened(model, accelerator))
    source = Rows(model, data, dialect, targets=True, weight=sample_weight)
    # Steps may depend on which rows share a batch.
    wide = len(model.schema.leaves) > _MANY_FIELDS and not preprocess and not model.preprocess_names
    with (
        model.override("/", batch_size=max(model.schema.batch_size, _WIDE_BATCH)) if wide else contextlib.nullcontext()
    ):
        figures, comparisons = measure(model, source, rows, sample_weight, preprocess, seed, progress, rivalry, by)
    verdict = judge(figures)
    text = html.render(
        "page.html",
        __package__,
        model_name=names[0],
        data_name=names[1],
        verdict=verdict,
        figures=figures,
        names=metric_names,
        resampled=resampled,
        curves=plots.of_history(figures.history, blended=bool(model.members)),
        plots={
            each.address: [*plots.of_target(each, comparisons.get(each.address, {})), *of_waits(model, each)]
            for each in figures.targets
        },
    )
    if path is not None:
        with replacing(path, REPORT) as partial:
            partial.write_text(text, encoding="utf-8", errors="replace")
    return Report(verdict, figures, text)


def _rivalry(data: Any, train: Any, baseline: list[str], dialect: Dialect | None) -> Rivalry | None:
    # A folder with no other split is judged on its training rows, which rivals would have memorised.
    held_out = split_file(data, "test") or split_file(data, "validate")
    if train is None:
        train = data if held_out else None
    elif _is_same(training_file(train), held_out or training_file(data)):
        raise rf.SchemaError("--train names the rows that are judged. Name those that the model was trained on.")
    return Rivalry(train, baseline, dialect) if train is not None or baseline else None


def _is_same(one: Any, other: Any) -> bool:
    if isinstance(one, str | os.PathLike) and isinstance(other, str | os.PathLike):
        return is_within(one, other) and is_within(other, one)
    return one is other
