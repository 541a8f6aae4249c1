"""Builds records a part at a time. DuckDB joins, and Arrow folds the flat results into lists."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from relflow_tools.nesting.levels import Node
from relflow_tools.nesting.parts import row_bytes
from relflow_tools.nesting.tables import Database, blaming

#: The most records in a part, and those in the first, which shows how large they are.
BATCH, _FIRST = 131_072, 1_024
#: How full the next part is meant to be, since later records tend to have longer histories.
_FILL = 0.7


class _TooLargeError(Exception):
    """A part's items would not fit in its share of memory."""


class Folder:
    """Keeps from one part to the next how many records fit."""

    def __init__(self, database: Database, root: Node) -> None:
        self.database, self.root = database, root
        self._size, self._cost, self._divisible = min(_FIRST, BATCH), 0, True

    def parts(self, rows: str, count: int) -> Iterator[dict[str, pa.Array]]:
        """The columns of the `count` records in `rows`, in order. There is a part even if there is no record."""
        database, start = self.database, 0
        while True:
            size = min(self._size, count - start)
            self._cost, self._divisible = size * row_bytes(len(self.root.fields)), size > 1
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
            yield columns
            del columns
            if (start := start + size) >= count:
                return

    def _fitting(self, size: int, cost: int) -> int:
        return max(1, min(BATCH, int(_FILL * size * self.database.memory.part / max(cost, 1))))

    def _build(self, node: Node, rows: str) -> tuple[pa.Table, dict[str, pa.Array]]:
        """The ids and parents of `rows`, and their columns."""
        wanted = ", ".join(dict.fromkeys(["_rf_id", "_rf_parent", *node.fields.values()]))
        with blaming(node.place):
            table = _fetch(self.database, f"SELECT {wanted} FROM {rows}")
        columns = {name: table[value].combine_chunks() for name, value in node.fields.items()}
        table = table.select(["_rf_id", "_rf_parent"])
        for name, child in (node.latest | node.lists).items():
            with blaming(child.place):
                items = self._items(child, rows)
            try:
                found, inner = self._build(child, items)
            finally:
                self.database.drop(items)
            parents = found["_rf_parent"].to_numpy()
            offsets = np.append(np.searchsorted(parents, table["_rf_id"].to_numpy()), len(found))
            if name in node.latest:
                columns[name] = inner[name].take(pa.array(offsets[:-1], mask=np.diff(offsets) == 0))
            else:
                structs = pa.StructArray.from_arrays(list(inner.values()), list(inner))
                columns[name] = pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), structs)
        return table, columns

    def _items(self, node: Node, parents: str) -> str:
        """A table of the items of `parents`. They are counted before any is made."""
        database = self.database
        ranges = database.store(node.ranges(parents))
        try:
            count = database.value(f"SELECT coalesce(sum(_rf_high + 1 - _rf_low), 0) FROM {ranges}")
            self._cost += count * row_bytes(len(node.values))
            if self._cost > database.memory.part and self._divisible:
                raise _TooLargeError
            spread = "unnest(range(_rf_low, _rf_high + 1)) AS _rf_item"
            return node.store(database, f"SELECT * EXCLUDE (_rf_low, _rf_high), {spread} FROM {ranges}")
        finally:
            database.drop(ranges)


def _fetch(database: Database, query: str) -> pa.Table:
    table = database.connection.sql(query).to_arrow_table()
    # DuckDB sums integers in 128 bits, which Arrow shows as decimals.
    wide = pa.decimal128(38, 0)
    return table.cast(pa.schema([each.with_type(pa.int64()) if each.type == wide else each for each in table.schema]))
