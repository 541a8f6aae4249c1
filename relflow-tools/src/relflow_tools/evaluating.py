"""A saved model's metrics on a file."""

import logging
import os
from typing import Any

import relflow as rf
from relflow_tools.dialect import Dialect
from relflow_tools.provenance import data_for
from relflow_tools.scoring import Steps, opened

logger = logging.getLogger("relflow")

_NOTABLE_SHARE = 0.1


def evaluate(
    model: "rf.Model | str | os.PathLike[str]",
    data: Any,
    *,
    preprocess: Steps = (),
    sample_weight: str | None = None,
    dialect: Dialect | None = None,
    accelerator: str | None = None,
) -> dict[str, dict[str, float]]:
    """Each target's metrics by its address. A text file is read as the model's training file was."""
    loaded = opened(model, accelerator)
    rows = data_for(loaded, data, targets=True, dialect=dialect)
    scores = loaded.evaluate(rows, preprocess=list(preprocess), sample_weight=sample_weight)
    for address, metrics in scores.items():
        if (unknown := 1 - metrics.get("coverage", 1)) > _NOTABLE_SHARE:
            logger.warning(
                f"{address}: {unknown:.0%} of the answers are labels that training never met. The loss leaves them "
                "out, so do not judge the model by it. Check their spelling and letter case."
            )
    return scores
