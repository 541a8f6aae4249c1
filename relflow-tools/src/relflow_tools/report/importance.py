"""How much worse the model does when one field or branch is shuffled."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

import relflow as rf
from relflow_data import nested_paths
from relflow_tools.explain.kinds import Kind, commonest
from relflow_tools.explain.samples import Progress, Tally, drawn
from relflow_tools.report import important_fields

MOST_FIELDS = 100
#: Of more fields than that, so many are screened, and so many of those are measured. The page shows 12 at first.
_SCREENED_FIELDS, _MEASURED_FIELDS = 1000, 24
#: The rows to evaluate for all fields together, and the bounds for one.
_BUDGET, _MIN_ROWS, _MAX_ROWS = 16_000, 500, 4_000


@dataclass(frozen=True)
class Importance:
    """With `part`, it is about a field's values for one label, and `address` ends as in `value[parameter=HR]`."""

    address: str
    branch: bool
    rise: float
    part: bool = False


@dataclass(frozen=True)
class Shuffles:
    """For each target, the rise in its loss, largest first."""

    targets: dict[str, list[Importance]]
    rows: int
    untried: int
    screened: int


def shuffles(
    model: rf.Model, table: pa.Table, seed: int, progress: Progress | None, weight: str | None = None
) -> Shuffles:
    """A nested field is shuffled among all items, and a branch as whole lists among their parents.

    A field whose kind a label names is shuffled within each label, and then for each common label alone.
    """
    nodes = [node for node in model.select()[1:] if nested_paths.inputs_of(node)]
    outermost = sorted(nodes, key=lambda node: len(node.ancestors))[:_SCREENED_FIELDS]
    wholes = {node.address: kind for node in outermost if (kind := Kind.of(model, node))}
    parts = commonest(list(wholes.values())[:MOST_FIELDS], nested_paths.as_records(table)) if wholes else []
    most = int(np.clip(_BUDGET // (len(nodes) + len(parts) + 1), _MIN_ROWS, _MAX_ROWS))
    records = nested_paths.as_records(table.take(drawn(len(table), most, seed)))

    def shuffled(node: Any, kind: Kind | None = None) -> pa.Array:
        if kind := kind or wholes.get(node.address):
            return kind.redrawn(records, records, seed)
        changed = records
        for path in nested_paths.inputs_of(node):
            changed = nested_paths.rewritten(changed, path, partial(_shuffled, seed=seed))
        return changed

    tried, screened, tally = outermost[:MOST_FIELDS], 0, Tally(progress, 0)
    if len(nodes) > MOST_FIELDS:
        tally.total = -(-len(outermost) // important_fields.FIELDS_A_CALL) + _MEASURED_FIELDS + len(parts)
        if ordered := important_fields.by_influence(model, records, outermost, shuffled, tally):
            tried, screened = ordered[:_MEASURED_FIELDS], len(ordered) - _MEASURED_FIELDS
    tally.total = tally.done + len(tried) + len(parts)

    def losses(records: pa.Array) -> dict[str, float]:
        scores = model.evaluate(nested_paths.as_table(records), preprocess=False, sample_weight=weight, warn=False)
        return {address: metrics["loss"] for address, metrics in scores.items() if "loss" in metrics}

    before = losses(records)
    found: dict[str, list[Importance]] = {leaf.address: [] for leaf in model.schema.targets}
    for node, kind in [*((node, None) for node in tried), *((each.leaf, each) for each in parts)]:
        name, part, places = str((kind or node).address), kind is not None, nested_paths.inputs_of(node)
        for address, loss in losses(shuffled(node, kind)).items():
            # A target that is also an input has had its own answers shuffled.
            if address in before and nested_paths.path_to(model.schema.leaf(address)) not in places:
                found[address].append(Importance(name, isinstance(node, rf.Branch), loss - before[address], part))
        tally.step()
    ranked = {str(address): sorted(each, key=lambda one: -one.rise) for address, each in found.items()}
    return Shuffles(ranked, len(records), len(nodes) - len(tried), screened)


def _shuffled(values: pa.Array, seed: int) -> pa.Array:
    return values.take(np.random.default_rng(seed).permutation(len(values)))
