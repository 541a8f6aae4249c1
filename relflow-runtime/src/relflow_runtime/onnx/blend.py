"""The graph of `blend/levels.py` and `blend/module.py`: what the members read, and how their scores join in."""

from typing import Any

import numpy as np

from relflow.datatype import checks
from relflow.datatype.graph import Symbol
from relflow.schema.nodes import Branch, RequestBase
from relflow_data.tabular.arrays import Arrays
from relflow_data.tabular.forest import Forest
from relflow_data.tabular.levels import LARGEST, Level
from relflow_runtime.blend.levels import level_of
from relflow_runtime.blend.members import NETWORK, NEVER, Members, Target
from relflow_runtime.onnx.arrays import GraphArrays
from relflow_runtime.onnx.network import Passes
from relflow_runtime.onnx.trees import subset_columns

#: No label has this slot, known or not.
_NO_SLOT = np.iinfo(np.int64).min


class GraphReading:
    """Reads the fields' sources, once the network has."""

    def __init__(self, passes: Passes, codes: dict[str, np.ndarray]) -> None:
        self.passes, self.graph, self._codes = passes, passes.graph, codes
        self.arrays: Arrays = GraphArrays(passes.graph)
        self._columns: dict[str, tuple[Symbol, Symbol]] = {}

    def count(self, branch: Branch) -> Symbol:
        return self.passes.items[branch.address].count

    def nesting(self, branch: Branch) -> dict[str, Any]:
        items = self.passes.items[branch.address]
        sizes = items.counts if items.totals is None else items.totals
        return {"owner": items.owner, "sizes": sizes, "after": items.around[1], "counted": items.counted}

    def numbers(self, leaf: RequestBase) -> Symbol:
        content, valued = self._column(leaf)
        columns = self.graph.op("Transpose", self.graph.op("Flatten", content.cast(np.float64), axis=1))
        return valued.where(columns.clamp(-LARGEST, LARGEST).cast(np.float32), np.nan)

    def codes(self, leaf: RequestBase) -> Symbol:
        slots, valued = self._column(leaf)
        return self._coded(leaf, valued.where(slots, -1))

    def members(self, leaf: RequestBase) -> Level:
        if (held := self.passes.sources[leaf.address].held) is None:
            raise checks.fault(leaf, 'features="labels" needs an Export.embed that reads them. Use source.label_sets.')
        slots, owner = held
        sizes = self.graph.full([slots.size()], 1, np.int64).added(owner, self.count(leaf.parent))
        return Level(slots.size(), labels=(self._coded(leaf, slots),), owner=owner, sizes=sizes)

    def matches(self, leaf: RequestBase, above: RequestBase) -> Symbol:
        """The two share a vocabulary, in which an unknown label has a slot of its own too."""
        (slots, valued), (wanted, asked) = self._column(leaf), self._column(above)
        records = self.passes.items[leaf.parent.address].climb("/")
        same: Symbol = valued & slots.eq(asked.where(wanted, _NO_SLOT)[records])
        return same

    def _coded(self, leaf: RequestBase, slots: Symbol) -> Symbol:
        if leaf.address not in self._codes:
            return slots
        return self.graph.constant(np.append(self._codes[leaf.address], -1), np.int64)[slots.clamp(-1)]

    def _column(self, leaf: RequestBase) -> tuple[Symbol, Symbol]:
        """For each item its content, and whether it has a value."""
        if leaf.address not in self._columns:
            source = self.passes.sources[leaf.address]
            valued = source.valued
            with checks.calling(leaf, "Export.encode"):
                content = self.passes.exports[leaf.address].encode(source)
            if not isinstance(content, Symbol):
                raise checks.fault(leaf, f"Export.encode returned {content!r:.80}. Return a symbol.")
            self._columns[leaf.address] = content, valued
        return self._columns[leaf.address]


class Blender:
    """One target's `Decoded.blend`. `others` is the members' `(scores, records)` share."""

    def __init__(self, target: Target, others: Symbol) -> None:
        self.target, self.others, self.called = target, others, False

    def __call__(self, own: Symbol) -> Symbol:
        self.called = True
        graph, weight, others = own.graph, self.target.weights[NETWORK], self.others.cast(own.dtype)
        if self.target.classes is None:
            others = graph.op("Reshape", others, graph.op("Shape", own, dtype=np.int64), allowzero=1)
        else:
            lacking = graph.shape(0, 0, own.size(1) - len(self.target.classes), 0)
            others = graph.op("Transpose", graph.op("Pad", others, lacking, own.alike(NEVER * (1 - weight))))
        mixed: Symbol = own * weight + others
        return mixed


def blenders(members: Members | None, passes: Passes) -> dict[str, Blender]:
    """By address, for each target that has members."""
    if members is None:
        return {}
    reading = GraphReading(passes, members.codes)
    scores = members.scores(level_of(passes.schema.root, set(members.fields), reading), reading.arrays)
    return {address: Blender(target, target.weighted(scores[address])) for address, target in members.targets.items()}


def width_of(members: Members | None) -> int:
    """The memory that the trees take for each record, as so many scores. Their doubles count as two."""
    if members is None:
        return 0
    fitted = (each for target in members.targets.values() for each in target.members.values())
    subsets = (len(subset_columns(each)) for each in fitted if isinstance(each, Forest))
    return 2 * (len(members.plan.labelled()) + max(subsets, default=0))
