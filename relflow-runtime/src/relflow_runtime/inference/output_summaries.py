"""Summarises a model's predictions on a sample of rows, which later ones can be compared with."""

import pyarrow as pa

from relflow.arrow.summary import Summary
from relflow_data.predictions import summaries_of
from relflow_runtime.batching.pipeline import Feed
from relflow_runtime.inference.executor import Executor
from relflow_runtime.inference.prediction import Predictions
from relflow_runtime.splits.streamed import Split, sample

#: This takes about as long as ten steps of a fit, and gives a share to within 2%.
_SAMPLE_ROWS = 1_024


def of_predictions(model: Executor, split: Split, feed: Feed) -> dict[str, Summary]:
    """By the target's address and the member's name, such as `/churns/probability`."""
    rows, targets = (
        next(sample(split).dealt(_SAMPLE_ROWS, seed=0)),
        [leaf for leaf in model.schema.targets if leaf.always_hidden],
    )
    if not len(rows) or not targets:
        return {}
    # Not Table.from_struct_array, which aborts the process on a union.
    given = pa.table({name: rows.column(name) for name in rows.names})
    return summaries_of(Predictions(model, given, (), feed.steps, None, warn=False).table(), targets)
