"""A saved model's metrics on a file, or on each segment of it."""

import logging
import os
from typing import Any, overload

import numpy as np

import relflow as rf
from relflow_data.dialect import Dialect
from relflow_data.provenance import data_for
from relflow_tools.evaluate.segments import EVERY_ROW, Segments, scores_in
from relflow_tools.explain.samples import Rows, without_repeats
from relflow_tools.models.load import opened
from relflow_tools.predict.run import Steps

Scores = dict[str, dict[str, float]]

logger = logging.getLogger("relflow")

_NOTABLE_SHARE = 0.1


@overload
def evaluate(
    model: "rf.Model | str | os.PathLike[str]",
    data: Any,
    *,
    by: None = None,
    preprocess: Steps = (),
    sample_weight: str | None = None,
    dialect: Dialect | None = None,
    accelerator: str | None = None,
) -> Scores: ...
@overload
def evaluate(
    model: "rf.Model | str | os.PathLike[str]",
    data: Any,
    *,
    by: str,
    preprocess: Steps = (),
    sample_weight: str | None = None,
    dialect: Dialect | None = None,
    accelerator: str | None = None,
) -> dict[str, Scores]: ...
def evaluate(
    model: "rf.Model | str | os.PathLike[str]",
    data: Any,
    *,
    by: str | None = None,
    preprocess: Steps = (),
    sample_weight: str | None = None,
    dialect: Dialect | None = None,
    accelerator: str | None = None,
) -> Scores | dict[str, Scores]:
    """Each target's metrics by its address. A text file is read as the model's training file was.

    With `by`, a column's name, it gives those for each segment by the segment's name, starting with "(all)".
    """
    loaded = opened(model, accelerator)
    options: dict[str, Any] = {"preprocess": list(preprocess), "sample_weight": sample_weight}
    if by is None:
        return _noted(
            loaded.evaluate(data_for(loaded, data, targets=True, dialect=dialect, weight=sample_weight), **options)
        )
    rows = Rows(loaded, data, dialect, targets=True, weight=sample_weight)
    segments = Segments.of(rows.column(by, "--by"), by, rows.decimal)
    with without_repeats():
        found = {EVERY_ROW: _noted(loaded.evaluate(rows.whole, **options))}
        for name, chosen in segments:
            found[name] = scores_in(loaded, name, rows.take(np.flatnonzero(chosen)), **options)
    return found


def _noted(scores: Scores) -> Scores:
    for address, metrics in scores.items():
        if (unknown := 1 - metrics.get("coverage", 1)) > _NOTABLE_SHARE:
            logger.warning(
                f"{address}: {unknown:.0%} of the answers are labels that training never met. The loss leaves them "
                "out, so do not judge the model by it. Check their spelling and letter case."
            )
    return scores
