"""The sum that starts a branch's tokens. Whatever is linear in a few features joins one matrix product."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from relflow.datatype.graph import Graph, Symbol

#: A table of so few rows is applied as a product, which is then faster than gathering them.
_FEW_ROWS = 8
#: A table of so many numbers gets a copy with the field's gate in it. A larger one is stored once for all its uses.
_COPIED = 2**20


class Terms:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._rows: list[Symbol] = []
        self._features: list[tuple[Symbol, NDArray[Any]]] = []
        self._flags: list[tuple[Symbol, NDArray[Any]]] = []  # Features that are Booleans, and are cast together.

    def add(self, rows: Symbol) -> None:
        """`(items, d_model)`."""
        self._rows.append(rows)

    def linear(self, features: Symbol, weights: Tensor | NDArray[Any]) -> None:
        """`(k, items)` features, the layout in which onnxruntime broadcasts quickly, and `(k, d_model)` weights."""
        self._features.append((features.cast(np.float32), _array(weights)))

    def chosen(self, index: Symbol, table: Tensor | NDArray[Any], among: Iterable[int]) -> None:
        """The table's row for each item, or nothing where the index is not `among` these."""
        rows = np.fromiter(among, np.int64)
        self._flags.append((index.eq(rows[:, None]), _array(table)[rows]))

    def vectors(self, vectors: Symbol, valued: Symbol, gate: Tensor) -> None:
        """What a datatype embeds, where there is a value. How it was computed decides how it is added."""
        graph, node = self.graph, self.graph.maker(vectors)
        known = [graph.constants.get(name) for name in node.inputs] if node and vectors.dtype == np.float32 else []
        if node and len(known) == 2 and set(node.attributes) <= {"transA", "transB"}:
            table, weights = known
            if node.operator in ("MatMul", "Gemm") and weights is not None:
                features = Symbol(graph, node.inputs[0], vectors.dtype)
                features = features if node.attributes.get("transA") else graph.op("Transpose", features)
                weights = weights.T if node.attributes.get("transB") else weights
                return self.linear(valued.where(features, 0), weights * _array(gate))
            if node.operator == "Gather" and table is not None and table.size <= _COPIED:
                index = Symbol(graph, node.inputs[1], np.dtype(np.int32)).cast(np.int64)  # It is one or the other.
                return self._rows_of(table * _array(gate), index, valued)
        return self.add(valued.unsqueeze().where(vectors.cast(np.float32), 0) * gate)

    def _rows_of(self, table: NDArray[Any], index: Symbol, valued: Symbol) -> None:
        """A negative index counts from the end, and -1 is then made to mean a row of zeros."""
        forward = (index < 0).where(index + len(table), index)
        if len(table) <= _FEW_ROWS:
            self.chosen(valued.where(forward, -1), table, range(len(table)))
            return
        if table[-1].any():
            index, table = forward, np.pad(table, ((0, 1), (0, 0)))
        self.add(self.graph.constant(table)[valued.where(index, -1)])

    def total(self, count: Symbol, width: int) -> Symbol:
        graph, rows = self.graph, self._rows
        others = rows[:1] if len(rows) < 2 else [graph.op("Sum", *rows)]
        parts = [self._joined(self._flags), *self._features] if self._flags else self._features
        if not parts:
            return others[0] if others else graph.full([count, width], 0, np.float32)
        return graph.op("Gemm", *self._joined(parts), *others, transA=1)

    def _joined(self, parts: list[tuple[Symbol, NDArray[Any]]]) -> tuple[Symbol, NDArray[Any]]:
        features, weights = zip(*parts, strict=True)
        return self.graph.cat(features, axis=0).cast(np.float32), np.concatenate(weights, dtype=np.float32)


def _array(values: Tensor | NDArray[Any]) -> NDArray[Any]:
    return np.asarray(values.detach().float().cpu() if isinstance(values, Tensor) else values)
