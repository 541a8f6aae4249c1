"""Builds records a part at a time. DuckDB joins, and Arrow folds the flat results into lists."""

from collections import Counter
from collections.abc import Callable, Iterator

import numpy as np
import pyarrow as pa

from relflow_tools.nest.levels import Node
from relflow_tools.nest.memory import row_bytes
from relflow_tools.nest.tables.database import Database
from relflow_tools.nest.tables.stored_times import storable
from relflow_tools.nest.workspace import blaming

#: The most records in a part, and those in the first, which shows how large they are.
BATCH, _FIRST = 131_072, 1_024
#: How full the next part is meant to be, since later records tend to have longer histories.
_FILL = 0.7

#: The ids and parents of a level's items, and their columns.
Folded = tuple[pa.Table, dict[str, pa.Array]]


class _TooLargeError(Exception):
    """A part's items would not fit in its share of memory."""


class Folder:
    """Keeps from one part to the next how many records fit."""

    def __init__(self, database: Database, root: Node) -> None:
        self.database, self.root = database, root
        self._size, self._cost, self._divisible = min(_FIRST, BATCH), 0, True
        #: How many values were null for not being known yet, by field: in all, and in the part at hand.
        self.unknown, self._unknown = Counter[str](), Counter[str]()

    def parts(self, rows: str, count: int) -> Iterator[dict[str, pa.Array]]:
        """The columns of the `count` records in `rows`, in order. There is a part even if there is no record."""
        database, start = self.database, 0
        while True:
            size = min(self._size, count - start)
            self._cost, self._divisible = size * row_bytes(len(self.root.fields)), size > 1
            self._unknown.clear()
            part = database.store(f"FROM {rows} LIMIT {size} OFFSET {start}")
            try:
                _, columns = self._build(self.root, part)
            except _TooLargeError:
                self._size = self._fitting(size, self._cost)
                continue
            finally:
                database.drop(part)
            if size == self._size:
                self._size = self._fitting(size, max(self._cost, sum(each.nbytes for each in columns.values())))
            self.unknown += self._unknown
            yield columns
            del columns
            if (start := start + size) >= count:
                return

    def _fitting(self, size: int, cost: int) -> int:
        return max(1, min(BATCH, int(_FILL * size * self.database.memory.part / max(cost, 1))))

    def _build(self, node: Node, rows: str) -> Folded:
        with blaming(node.place):
            table = self.database.connection.sql(f"SELECT {', '.join(flat_columns(node))} FROM {rows}").to_arrow_table()
            for place, value in node.unknown.items():
                self._unknown[place] += self.database.value(f"SELECT count(*) FROM {rows} WHERE {value}")

        def below(child: Node) -> Folded:
            with blaming(child.place):
                items = self._items(child, rows)
            try:
                return self._build(child, items)
            finally:
                self.database.drop(items)

        return fold(node, table, below)

    def _items(self, node: Node, parents: str) -> str:
        """A table of the items of `parents`. They are counted before any is made."""
        database = self.database
        ranges = node.store_reach(database, parents)
        try:
            count = database.value(f"SELECT coalesce(sum(_rf_high + 1 - _rf_low), 0) FROM {ranges}")
            self._cost += count * row_bytes(len(node.values))
            if self._cost > database.memory.part and self._divisible:
                raise _TooLargeError
            return node.store_ranges(database, ranges)
        finally:
            database.drop(ranges)


def flat_columns(node: Node) -> list[str]:
    """What `fold` needs of a level's table."""
    return list(dict.fromkeys(["_rf_id", "_rf_parent", *node.fields.values()]))


def fold(node: Node, table: pa.Table, below: Callable[[Node], Folded]) -> Folded:
    """A level, from its flat rows in order of `_rf_id`. `below` folds a level under it."""
    # DuckDB sums integers in 128 bits, which Arrow shows as decimals.
    wide = pa.decimal128(38, 0)
    with blaming(node.place):
        columns = {name: table[value].combine_chunks() for name, value in node.fields.items()}
        columns |= {name: values.cast(pa.int64()) for name, values in columns.items() if values.type == wide}
        columns = {name: storable(values, f"{node.place}, field {name!r}") for name, values in columns.items()}
    table = table.select(["_rf_id", "_rf_parent"])
    for name, child in (node.latest | node.lists).items():
        found, inner = below(child)
        parents = found["_rf_parent"].to_numpy()
        offsets = np.append(np.searchsorted(parents, table["_rf_id"].to_numpy()), len(found))
        if name in node.latest:
            columns[name] = inner[name].take(pa.array(offsets[:-1], mask=np.diff(offsets) == 0))
        else:
            structs = pa.StructArray.from_arrays(list(inner.values()), list(inner))
            columns[name] = pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), structs)
    return table, columns
