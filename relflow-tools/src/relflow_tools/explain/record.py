"""One record as the model reads it, and what the model predicts for changed copies of it."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

import relflow as rf
from relflow_data import nested_paths
from relflow_data.nested_paths import Indices
from relflow_tools.explain.records import Followed, Records

MOST_ITEMS = 100_000


class Record(Records):
    """One record, and one prediction in it.

    Attributes:
        position: The item of the target's branch whose prediction is followed.
        prediction: The followed number for the whole record.
        cut_prediction: The same for the record once it is cut, which changed copies are compared with.
    """

    def __init__(
        self, model: "rf.Model", table: pa.Table, target: rf.RequestBase, item: int | None, label: Any
    ) -> None:
        super().__init__(model, table, target)
        if self.size > MOST_ITEMS:
            raise rf.DataError(
                f"The model reads {self.size:,} items of this row, and explain takes at most {MOST_ITEMS:,}. "
                "Choose a smaller record."
            )
        self.position = self._chosen(item)
        self.followed, output = self.at(np.array([self.position]), label), self.outputs.slice(self.position, 1)
        self.readout = self.followed.readout
        if self.readout.label is not None and not self.readout.label.is_valid:
            raise rf.DataError(f"{target.address}: the model ranks no label for this row. Choose another row.")
        self.measure = self.readout.describe(output)
        self.prediction = float(self.numbers([self.whole], self.sizes, self.followed, output, np.nan)[0])
        if label is not None and (self.bounded or np.isnan(self.prediction)):
            raise rf.DataError(
                f"{target.address}: the model does not rank {label!r} for this row. It may be misspelt, unknown to "
                "training and not in the record, or excluded. Choose a label that predict writes."
            )
        self.cut_prediction = float(self.baseline(self.followed)[0]) if self.unread else self.prediction

    def _chosen(self, item: int | None) -> int:
        """By default the last hidden position. `item` counts in the user's list, under the last parent that has it."""
        hidden = self.hidden()
        if item is not None:
            hidden = hidden & (self.origin[self.target.parent.address] == item)
        if not hidden.any():
            raise rf.DataError(
                f"{self.target.address}: the model predicts nothing for {'this row' if item is None else 'this item'}"
                ", since it is missing, dropped by overflow or not hidden. Choose another row, item or target."
            )
        return int(np.flatnonzero(hidden)[-1])

    def _followed(self, copies: Sequence[pa.Array], stays: NDArray[np.bool_]) -> NDArray[np.float64]:
        """The followed number in each copy. `stays` says which of the target's positions each copy has."""
        places, readout = stays.cumsum(axis=1)[:, self.position] - 1, self.readout.take(np.zeros(len(stays), np.int64))
        return self.numbers(copies, stays.sum(axis=1), Followed(np.arange(len(stays)), places, readout))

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
        stays = self.holders(branch) != items[:, None]  # (copies, positions)
        copies = self.values.take(np.zeros(len(items), dtype=np.int64))
        return self._followed([nested_paths.keeping(copies, branch, keep.ravel())], stays)

    def without_all(self, items: Mapping[str, Indices]) -> float:
        """The followed number with all these items of these branches left out at once."""
        values, stays = self.values, np.ones(len(self.owner[self.target.parent.address]), dtype=np.bool_)
        # Inner branches first, while their items still have their numbers.
        for address in (each for each in reversed(self.owner) if each in items):
            branch = self.model.schema.branches[address]
            values = nested_paths.keeping(values, branch, ~np.isin(np.arange(len(self.owner[address])), items[address]))
            stays &= ~np.isin(self.holders(branch), items[address])
        return float(self._followed([values], stays[None])[0])

    def holding(self) -> dict[str, Indices]:
        """For each list, the items that have the followed label in a field of the target's vocabulary."""
        found: dict[str, Indices] = {}
        for leaf in self.target.label_holders if self.readout.label is not None else ():
            scope = leaf.enclosing_scopes[-1]
            if scope.ancestors and scope.address in self.owner:
                items = np.flatnonzero(
                    self.readout.equals(nested_paths.values_at(self.values, nested_paths.path_to(leaf)))
                )
                if len(items := items[items != self.holders(scope)[self.position]]):
                    found[scope.address] = np.union1d(found.get(scope.address, items), items)
        return found

    def place(self, branch: rf.Branch, item: int) -> str:
        """An item's address with its places in the user's lists, such as /orders/3/lines/0."""
        names: list[str] = []
        for each in (branch, *branch.ancestors)[:-1]:
            names[:0] = [each.name] if each.length is None else [each.name, str(self.origin[each.address][item])]
            item = self.owner[each.address][item]
        return str(rf.Address(*names))
