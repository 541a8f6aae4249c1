"""One record as the model reads it, and what the model predicts for changed copies of it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

import relflow as rf
from relflow_tools.explaining import paths
from relflow_tools.explaining.paths import Indices
from relflow_tools.explaining.readout import Readout

MOST_ITEMS = 100_000


class Record:
    """Items that overflow drops are cut first, so that leaving one out lets no other in.

    Attributes:
        owner: For each branch, the parent of each item.
        origin: For each branch, the place of each item in the user's list.
        position: The item of the target's branch whose prediction is followed.
    """

    def __init__(self, model: rf.Model, table: pa.Table, batch: Any, target: rf.RequestBase, item: int | None) -> None:
        self.model, self.target, self.values = model, target, paths.as_records(table)
        self.owner: dict[str, Indices] = {}
        self.origin: dict[str, Indices] = {}
        self.unread = 0
        self._cut(batch)
        self.size = sum(map(len, self.owner.values()))
        if self.size > MOST_ITEMS:
            raise rf.DataError(
                f"The model reads {self.size:,} items of this row, and explain takes at most {MOST_ITEMS:,}. "
                "Choose a smaller record."
            )
        outputs = self._outputs([self.values])
        self.position = self._chosen(outputs, item)
        output = outputs.slice(self.position, 1)
        self.readout = Readout.of(target.address, output)
        self.measure, self.prediction = self.readout.describe(output), float(self.readout(output)[0])

    def _cut(self, batch: Any) -> None:
        # Where each encoded item, which order_by may have moved, is among those that stay.
        places = {"/": np.zeros(1, dtype=np.int64)}
        self.owner["/"] = self.origin["/"] = places["/"]
        for address, branch in list(self.model.schema.branches.items())[1:]:
            nesting, above = batch.nesting.get(address), places.get(branch.parent.address)
            if nesting is None or above is None:
                continue
            owner = above[nesting.owner]
            order = np.lexsort((nesting.origin, owner))
            places[address] = np.argsort(order)
            self.owner[address], self.origin[address] = owner[order], nesting.origin[order]
            if branch.length is not None:
                sizes = paths.unnest(paths.values_at(self.values, paths.path_to(branch)))[1]
                keep = np.zeros(sizes.sum(), dtype=np.bool_)
                keep[(np.cumsum(sizes) - sizes)[owner] + nesting.origin] = True
                self.values, self.unread = paths.keeping(self.values, branch, keep), self.unread + int((~keep).sum())

    def _chosen(self, outputs: pa.Array, item: int | None) -> int:
        """By default the last hidden position. `item` counts in the user's list, under the last parent that has it."""
        hidden = paths.values_at(outputs, ("inferred",)).fill_null(False).to_numpy(zero_copy_only=False)
        if item is not None:
            hidden = hidden & (self.origin[self.target.parent.address] == item)
        if not hidden.any():
            raise rf.DataError(
                f"{self.target.address}: the model predicts nothing for {'this row' if item is None else 'this item'}"
                ", since it is missing, dropped by overflow or not hidden. Choose another row, item or target."
            )
        return int(np.flatnonzero(hidden)[-1])

    def _outputs(self, copies: Sequence[pa.Array]) -> pa.Array:
        table = pa.concat_tables(map(paths.as_table, copies), promote_options="permissive")
        predictions = paths.as_records(self.model.predict(table, preprocess=False))
        return paths.outputs_of(self.target, predictions, paths.as_records(table))[0]

    def copies(self, count: int) -> pa.Array:
        return self.values.take(np.zeros(count, dtype=np.int64))

    def predictions(self, copies: Sequence[pa.Array]) -> NDArray[np.float64]:
        """The followed number in each copy, which has the same items as the record on the way to the target."""
        return self.readout(self._outputs(copies))[self.position :: len(self.owner[self.target.parent.address])]

    def holders(self, branch: rf.Branch) -> Indices:
        """For each of the target's positions, the item of `branch` that holds it, or -1."""
        index = np.arange(len(self.owner[self.target.parent.address]))
        for above in self.target.ancestors:
            if above.address == branch.address:
                return index
            index = self.owner[above.address][index]
        return np.full(len(index), -1)

    def without(self, branch: rf.Branch, items: Indices) -> NDArray[np.float64]:
        """The followed number with each of these items left out in turn."""
        keep = np.arange(len(self.owner[branch.address])) != items[:, None]  # (copies, items)
        outputs = self._outputs([paths.keeping(self.copies(len(items)), branch, keep.ravel())])
        stays = self.holders(branch) != items[:, None]  # (copies, positions)
        return self.readout(outputs.take(stays.cumsum().reshape(stays.shape)[:, self.position] - 1))

    def place(self, branch: rf.Branch, item: int) -> str:
        """An item's address with its places in the user's lists, such as /orders/3/lines/0."""
        names: list[str] = []
        for each in (branch, *branch.ancestors)[:-1]:
            names[:0] = [each.name] if each.length is None else [each.name, str(self.origin[each.address][item])]
            item = self.owner[each.address][item]
        return str(rf.Address(*names))
