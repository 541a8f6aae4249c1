"""The graph of `relflow_data.tabular.arrays`. The members' own code runs on these, and is recorded."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from relflow.datatype.graph import Graph, Symbol
from relflow_data.tabular.arrays import Arrays, Groups
from relflow_data.tabular.forest import Forest
from relflow_runtime.onnx import trees
from relflow_runtime.onnx.label_matches import tallied


class GraphGroups(Groups):
    def __init__(self, owner: Symbol, count: Symbol) -> None:
        self.owner, self.count, self.graph = owner, count, owner.graph

    def sums(self, values: Symbol, weights: Symbol | None = None) -> Symbol:
        if weights is not None:
            values = self.graph.op("Flatten", weights.unsqueeze(1) * values, axis=2)
        return self._scattered("add", values.cast(np.float64), 0).cast(np.float32)

    def maxima(self, values: Symbol) -> Symbol:
        found = self._scattered("max", _is_nan(values).where(-np.inf, values), -np.inf)
        empty: Symbol = found.eq(-np.inf)
        return empty.where(np.nan, found)

    def _scattered(self, how: str, values: Symbol, empty: float) -> Symbol:
        """A spare group at the end takes the items that have none."""
        graph = self.graph
        owners = graph.op("Expand", self.owner, graph.op("Shape", values, dtype=np.int64))
        start = graph.full([values.size(), self.count + 1], empty, values.dtype)
        found = graph.op("ScatterElements", start, owners, values, axis=1, reduction=how)
        return graph.op("Slice", found, [0], [-1], [1])


class GraphArrays(Arrays):
    def __init__(self, graph: Graph) -> None:
        self.graph = graph

    def cat(self, matrices: Sequence[Symbol]) -> Symbol:
        return self.graph.cat(matrices, axis=0)

    def row(self, values: Symbol) -> Symbol:
        return values.cast(np.float32).unsqueeze(0)

    def doubles(self, values: Symbol) -> Symbol:
        return values.cast(np.float64)

    def constant(self, values: np.ndarray) -> Symbol:
        return self.graph.constant(values)

    def arange(self, count: Symbol) -> Symbol:
        return self.graph.arange(count)

    def take(self, values: Symbol, items: Symbol) -> Symbol:
        return self.graph.op("Gather", values, items, axis=-1)

    def pick(self, values: Symbol, items: Symbol) -> Symbol:
        padded = self.graph.op("Pad", values, [0, 0, 0, 1], values.alike(np.nan))
        return self.graph.op("GatherElements", padded, _is_nan(items).where(-1, items).cast(np.int64), axis=1)

    def where(self, condition: Symbol, chosen: Any, otherwise: Any) -> Symbol:
        return condition.where(chosen, otherwise)

    def equal(self, one: Symbol, other: Any) -> Symbol:
        same: Symbol = one.eq(other)
        return same

    def isnan(self, values: Symbol) -> Symbol:
        return _is_nan(values)

    def groups(self, owner: Symbol, count: Symbol) -> GraphGroups:
        return GraphGroups(owner, count)

    def unique(self, keys: Symbol) -> tuple[Symbol, Symbol]:
        """Here they descend, which makes no difference to these groups."""
        return tallied(keys)

    def divmod(self, keys: Symbol, divisor: int) -> tuple[Symbol, Symbol]:
        quotients = keys / divisor
        return quotients, keys - quotients * divisor

    def log(self, values: Symbol) -> Symbol:
        return self.graph.op("Log", values)

    def sqrt(self, values: Symbol) -> Symbol:
        return self.graph.op("Sqrt", values)

    def log_softmax(self, scores: Symbol) -> Symbol:
        return self.graph.op("LogSoftmax", scores, axis=0)

    def forest(self, forest: Forest, features: Symbol) -> Symbol:
        return trees.scores(forest, features)


def _is_nan(values: Symbol) -> Symbol:
    return values.graph.op("IsNaN", values, dtype=np.bool_)
