"""Summarises a model's predictions on a sample of rows, which later ones can be compared with."""

from collections.abc import Iterator

import pyarrow as pa
import pyarrow.compute as pc

from relflow.arrow.layouts import is_list
from relflow.arrow.summary import Summary
from relflow_runtime.batching.pipeline import Feed
from relflow_runtime.inference.executor import Executor
from relflow_runtime.inference.output import RESERVED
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
    given = pa.Table.from_struct_array(rows.compact().records)
    output = Predictions(model, given, (), feed.steps, None, warn=False).table().to_struct_array().combine_chunks()
    found: dict[str, Summary] = {}
    for leaf in targets:
        values = output
        for node in (*reversed(leaf.ancestors[:-1]), leaf):
            values = pc.struct_field(values, [node.name])
            values = (values.flatten() if is_list(values.type) else values).drop_null()
        found |= {f"{leaf.address}/{name}": Summary.of(each, len(rows)) for name, each in _members(values)}
    return found


def _members(outputs: pa.StructArray) -> Iterator[tuple[str, pa.Array]]:
    """The single values. If there are none, those in the first entry of each list, such as the best label."""
    own = {name: pc.struct_field(outputs, [name]) for name in outputs.type.names if name not in RESERVED}
    if single := {name: values for name, values in own.items() if not pa.types.is_nested(values.type)}:
        yield from single.items()
        return
    for name, values in own.items():
        if is_list(values.type) and pa.types.is_struct(values.type.value_type):
            first = pc.list_slice(values, 0, 1).flatten()
            yield from ((f"{name}/{member}", each) for member, each in _members(first))
