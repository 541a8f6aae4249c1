"""A branch's items in the graph: where each stands in its list, and sums over the lists."""

from functools import cached_property

import numpy as np

from relflow.datatype.graph import Graph, Symbol
from relflow.schema.mask import Mask
from relflow.schema.nodes import Branch, Node
from relflow.tokens import Strata

#: Adding rows to their owners is slow, so runs of this many are summed as a dense array, and then so many runs.
_RUN = 16


def acting(node: Node, above: bool = True) -> list[Mask]:
    """The masks that reach a node in a prediction."""
    return [mask for mask in (node.reaching_masks if above else node.mask) if mask.applies(Strata.predict)]


class Items:
    """The root has an item for each record, and a struct has one for each of its parent's."""

    def __init__(self, graph: Graph, branch: Branch, parent: "Items | None", totals: bool) -> None:
        self.graph, self.branch, self.parent = graph, branch, parent
        self.axis = f"{branch.address}:items"
        self.owner: Symbol | None = None
        #: False for an item that is skipped or lies in a hidden one, if there can be any.
        self.counted: Symbol | None = None
        #: `(parents,)`: how many items of each list count, with those that were cut off, if the model is told that.
        self.totals: Symbol | None = None
        if parent is None:
            self.count = graph.input("records", np.int64, 1)
            return
        if branch.length is not None:
            self.owner = graph.input(f"{branch.address}:parent", np.int64, self.axis)
            if totals:
                self.totals = graph.input(f"{branch.address}:totals", np.int64, parent.axis)
        self.count = parent.count if self.owner is None else self.owner.size()
        if acting(branch.parent) or any(mask.skip for mask in acting(branch, above=False)):
            self.counted = graph.input(f"{branch.address}:counted", np.bool_, self.axis)

    @cached_property
    def index(self) -> Symbol:
        return self.graph.arange(self.count)

    def climb(self, scope: str, index: Symbol | None = None) -> Symbol:
        """The item of the branch at `scope` that each of these items lies in. Without `index`, for all of them."""
        if self.branch.address == scope:
            return self.index if index is None else index
        assert self.parent is not None
        if self.owner is not None:
            index = self.owner if index is None else self.owner[index]
        return self.parent.climb(scope, index)

    def spread(self, rows: Symbol) -> Symbol:
        """The row of each item's parent."""
        return rows if self.owner is None else rows[self.owner]

    def tally(self, values: Symbol) -> Symbol:
        """`(parents,)` sums of `(items,)` values."""
        assert self.owner is not None
        assert self.parent is not None
        return values.added(self.owner, self.parent.count)

    @cached_property
    def sizes(self) -> Symbol:
        """Of each list, with the items that do not count."""
        return self.tally(self.graph.full([self.count], 1, np.int64))

    @cached_property
    def places(self) -> Symbol:
        """Each item's place in its list."""
        places: Symbol = self.index - self.spread(self.sizes.cumsum() - self.sizes)
        return places

    @cached_property
    def counts(self) -> Symbol:
        return self.sizes if self.counted is None else self.tally(self.counted.cast(np.int64))

    @cached_property
    def around(self) -> tuple[Symbol, Symbol]:
        """How many items that count come before each in its list, and how many after."""
        if self.counted is None:
            return self.places, self.spread(self.counts - 1) - self.places
        ones = self.counted.cast(np.int64)
        before = ones.cumsum() - ones - self.spread(self.counts.cumsum() - self.counts)
        return before, self.spread(self.counts) - before - ones

    @cached_property
    def last(self) -> Symbol:
        """Each list's last item that counts, or -1."""
        assert self.owner is not None
        assert self.parent is not None
        return latest(
            self.index if self.counted is None else self.counted.where(self.index, -1), self.owner, self.parent.count
        )

    @cached_property
    def _runs(self) -> tuple[Symbol, Symbol]:
        """Each list is cut into runs: how many it has, and its first."""
        runs = (self.sizes + (_RUN - 1)) / _RUN
        return runs, runs.cumsum() - runs

    @cached_property
    def members(self) -> Symbol:
        """`(runs, _RUN)`: the items of each run, with -1 for padding."""
        runs, starts = self._runs
        slots, count = self.spread(starts * _RUN) + self.places, runs.sum(keepdims=True)
        return latest(self.index, slots, count * _RUN).reshape(count, _RUN)

    def joined(self, runs: Symbol, width: int) -> Symbol:
        """`(parents, width)` sums of `(runs, width)` rows."""
        assert self.parent is not None
        assert self.owner is not None
        if (self.branch.length or 0) > _RUN * _RUN:
            return runs.added(self.owner[self.members.column(0)], self.parent.count, width)
        counts, starts = self._runs
        steps = self.graph.arange(counts.greatest().clamp(1))
        return rows_or_zeros(runs, (steps < counts.unsqueeze()).where(starts.unsqueeze() + steps, -1), width).sum(1)

    def summed(self, rows: Symbol, width: int) -> Symbol:
        """`(parents, width)` sums of `(items, width)` rows."""
        return self.joined(rows_or_zeros(rows, self.members, width).sum(1), width)


def latest(values: Symbol, owners: Symbol, count: Symbol) -> Symbol:
    """For each of `count` owners, the greatest of its `(n,)` integers, or -1."""
    graph = values.graph
    return graph.op("ScatterElements", graph.full([count], -1, np.int64), owners, values, reduction="max")


def placed(rows: Symbol, slots: Symbol, count: Symbol, width: int) -> Symbol:
    """`(count, width)` zeros, with the rows in their slots. No two have the same."""
    graph = rows.graph
    return graph.op("ScatterND", graph.full([count, width], 0, rows.dtype), slots.unsqueeze(), rows)


def rows_or_zeros(rows: Symbol, index: Symbol, width: int) -> Symbol:
    """Zeros where `index` is -1."""
    return rows.graph.cat([rows, rows.alike(np.zeros((1, width)))], axis=0)[index]
