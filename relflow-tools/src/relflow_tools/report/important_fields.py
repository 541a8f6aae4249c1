"""Picks, from very many fields, those worth measuring: the ones whose shuffle moves a few predictions most."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

import relflow as rf
from relflow_data import nested_paths
from relflow_tools.explain.readout import Readout
from relflow_tools.explain.samples import Tally
from relflow_tools.models.outputs import ranked_member

#: A prediction's change has none of the answers' noise, so it shows on far fewer rows than a rise in loss does.
_ROWS = 32
#: The fields whose rows are predicted in one call, which on a wide table costs as much as some 200 rows to start.
FIELDS_A_CALL = 32


def by_influence(
    model: rf.Model, records: pa.Array, nodes: Sequence[Any], shuffled: Callable[[Any], pa.Array], tally: Tally
) -> list[Any] | None:
    """The nodes by their best place for any target, or None if some target's predictions tell nothing."""
    targets, before = model.schema.targets, _predicted(model, [records])
    moved = np.zeros((len(nodes), len(targets)))
    for first in range(0, len(nodes), FIELDS_A_CALL):
        trials = []
        for node in nodes[first : first + FIELDS_A_CALL]:
            copy = shuffled(node)
            rows = _changed(node, records, copy)
            trials.append((rows, copy.take(rows[:_ROWS])))
        after, start = _predicted(model, [copy for _, copy in trials]), 0
        for at, (rows, copy) in enumerate(trials, first):
            pair, start = (before.take(rows[:_ROWS]), after.slice(start, len(copy))), start + len(copy)
            for place, leaf in enumerate(targets):
                old, new = (_numbers(leaf, nested_paths.outputs_of(leaf, each, copy)[0]) for each in pair)
                # A shuffle of `order_by` can make overflow keep other items.
                distance = np.nansum(np.square(new - old)) if len(old) == len(new) else np.inf
                moved[at, place] = distance * len(rows) / len(copy)
        tally.step()
    if not moved.any(axis=0).all():
        return None
    places = np.argsort(np.argsort(-moved, axis=0, kind="stable"), axis=0).min(axis=1)
    return [nodes[at] for at in np.argsort(places, kind="stable")]


def _predicted(model: rf.Model, copies: Sequence[pa.Array]) -> pa.Array:
    table = pa.concat_tables(map(nested_paths.as_table, copies), promote_options="permissive")
    return nested_paths.as_records(model.predict(table.combine_chunks(), preprocess=False, warn=False))


def _changed(node: Any, records: pa.Array, shuffled: pa.Array) -> nested_paths.Indices:
    """The rows in which a single value differs, so that a rare flag is not missed. For other nodes, all rows."""
    rows, path = np.arange(len(records)), nested_paths.path_to(node)
    if isinstance(node, rf.Branch) or None in path:
        return rows
    old, new = (nested_paths.values_at(each, path) for each in (records, shuffled))
    try:
        differs = pc.coalesce(pc.not_equal(old, new), pc.xor(old.is_null(), new.is_null()))
    except pa.ArrowNotImplementedError:
        return rows
    return rows[np.asarray(differs)] if differs.true_count else rows


def _numbers(leaf: rf.RequestBase, outputs: pa.Array) -> NDArray[np.float64]:
    """A number for each prediction, which moves when it does. It is zero if the output has none."""
    if (ranked := ranked_member(outputs.type)) is not None:
        entries, sizes = nested_paths.unnest(pc.struct_field(outputs, [ranked]))
        chances = entries.field("probability").to_numpy(zero_copy_only=False)
        return np.bincount(nested_paths.owners(sizes), np.square(chances), len(outputs)).astype(np.float64)
    try:
        return Readout.of(leaf.address, outputs)(outputs)
    except rf.SchemaError:
        return np.zeros(len(outputs))
