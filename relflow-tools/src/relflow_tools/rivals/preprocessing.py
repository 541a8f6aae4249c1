"""The rows as a model's preprocess steps leave them, with every column, and where each came from."""

from typing import Any

import numpy as np
import pyarrow as pa

import relflow as rf
from relflow_data.nested_paths import Indices, path_to
from relflow_tools.rivals.levels import as_text

_ROW = "relflow.row"


def stepped(table: pa.Table, steps: Any) -> pa.Table:
    """Steps run as they do in a test, so that no noise that is meant for the model's training reaches a rival."""
    return rf.run_steps(table, steps, rf.Strata.test) if steps else table


def traced(schema: rf.Schema, table: pa.Table, steps: Any) -> tuple[pa.Table, Indices]:
    """What the steps make of the rows, and for each the row of `table` that it came from."""
    numbers = np.arange(len(table))
    if not steps:
        return table, numbers
    result = stepped(table.append_column(_ROW, pa.array(numbers)), steps)
    if not len(result):
        raise rf.DataError("The preprocess steps leave none of the rows to judge by. Check their filters.")
    if _ROW in result.column_names:
        return result.drop_columns(_ROW), result[_ROW].to_numpy()
    # Steps that leave rows in their places give the answers of shifted rows shifted alike.
    shift = np.roll(numbers, 1)
    again = stepped(table.take(shift), steps)
    answers = {path_to(leaf)[0] for leaf in schema.targets} & set(result.column_names)
    if not len(table) == len(result) == len(again) or not all(
        _same(result[name].take(shift).combine_chunks(), again[name].combine_chunks()) for name in answers
    ):
        raise rf.DataError(
            "The preprocess steps drop or move rows, and also drop the columns that they do not know, so answers "
            "cannot be paired with predictions. Have them keep the other columns."
        )
    return result, numbers


def _same(one: pa.Array, other: pa.Array) -> bool:
    """As text, NaN equals itself."""
    return bool(one.equals(other) or (pa.types.is_floating(one.type) and as_text(one).equals(as_text(other))))
