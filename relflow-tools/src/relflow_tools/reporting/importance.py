"""How much worse the model does when one field or branch is shuffled."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa

import relflow as rf
from relflow_tools.explaining import paths
from relflow_tools.explaining.kinds import Kind, commonest
from relflow_tools.explaining.samples import drawn

MOST_FIELDS = 100
#: The rows to evaluate for all fields together, and the bounds for one.
_BUDGET, _FEWEST_ROWS, _MOST_ROWS = 16_000, 500, 4_000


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


def shuffles(model: rf.Model, table: pa.Table, seed: int) -> Shuffles:
    """A nested field is shuffled among all items, and a branch as whole lists among their parents.

    A field whose kind a label names is shuffled within each label, and then for each common label alone.
    """
    nodes = [node for node in model.select()[1:] if paths.inputs_of(node)]
    tried = sorted(nodes, key=lambda node: len(node.ancestors))[:MOST_FIELDS]
    wholes = {node.address: kind for node in tried if (kind := Kind.of(model, node))}
    parts = commonest(list(wholes.values()), paths.as_records(table)) if wholes else []
    most = int(np.clip(_BUDGET // (len(tried) + len(parts) + 1), _FEWEST_ROWS, _MOST_ROWS))
    records = paths.as_records(table.take(drawn(len(table), most, seed)))

    def losses(records: pa.Array) -> dict[str, float]:
        scores = model.evaluate(paths.as_table(records), preprocess=False)
        return {address: metrics["loss"] for address, metrics in scores.items() if "loss" in metrics}

    before = losses(records)
    found: dict[str, list[Importance]] = {leaf.address: [] for leaf in model.schema.targets}
    for node, kind in [*((node, wholes.get(node.address)) for node in tried), *((each.leaf, each) for each in parts)]:
        shuffled, places = records if kind is None else kind.redrawn(records, records, seed), paths.inputs_of(node)
        for path in places if kind is None else ():
            shuffled = paths.rewritten(shuffled, path, partial(_shuffled, seed=seed))
        name, part = str((kind or node).address), kind is not None and kind.label is not None
        for address, loss in losses(shuffled).items():
            # A target that is also an input has had its own answers shuffled.
            if address in before and paths.path_to(model.schema.leaf(address)) not in places:
                found[address].append(Importance(name, isinstance(node, rf.Branch), loss - before[address], part))
    ranked = {str(address): sorted(each, key=lambda one: -one.rise) for address, each in found.items()}
    return Shuffles(ranked, len(records), len(nodes) - len(tried))


def _shuffled(values: pa.Array, seed: int) -> pa.Array:
    return values.take(np.random.default_rng(seed).permutation(len(values)))
