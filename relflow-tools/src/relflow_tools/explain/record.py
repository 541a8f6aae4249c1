"""One record as the model reads it, and what the model predicts for changed copies of it."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

import relflow as rf
from relflow_data import nested_paths
from relflow_data.nested_paths import Indices
from relflow_tools.explain.readout import Readout
from relflow_tools.predict.rankings import options_to_rank, ranked_member

MOST_ITEMS = 100_000
#: The lengths of ranking that are tried in turn to find a label, and how many entries to ask for at once.
_WIDTHS, _ENTRIES = (2**8, 2**12, 2**16, 2**20), 2**22


class Record:
    """Items that overflow drops are cut first, so that leaving one out lets no other in.

    Attributes:
        owner: For each branch, the parent of each item.
        origin: For each branch, the place of each item in the user's list.
        position: The item of the target's branch whose prediction is followed.
        prediction: The followed number for the whole record, in whose lists' sizes the cut items still count.
        baseline: The same for the record once it is cut, which changed copies are compared with.
        bounded: Whether a label was ever out of reach, so that the most it could have stood in for its probability.
    """

    def __init__(
        self, model: rf.Model, table: pa.Table, batch: Any, target: rf.RequestBase, item: int | None, label: Any
    ) -> None:
        self.model, self.target, self.values = model, target, nested_paths.as_records(table)
        self.owner: dict[str, Indices] = {}
        self.origin: dict[str, Indices] = {}
        self.unread, self.bounded = 0, False
        whole = self.values
        kept = self._cut(batch)
        self.size = sum(map(len, self.owner.values()))
        if self.size > MOST_ITEMS:
            raise rf.DataError(
                f"The model reads {self.size:,} items of this row, and explain takes at most {MOST_ITEMS:,}. "
                "Choose a smaller record."
            )
        outputs = self._outputs(nested_paths.as_table(whole))
        self.position = self._chosen(outputs.take(kept), item)
        place = int(kept[self.position])
        output = outputs.slice(place, 1)
        if (ranked := ranked_member(output.type)) and not output.field(ranked)[0].as_py():
            with self._widened(1):  # A threshold may have left no label.
                output = self._outputs(nested_paths.as_table(whole)).slice(place, 1)
        self.readout = Readout.of(target.address, output, label)
        self.measure = self.readout.describe(output)
        self.prediction = float(self._followed([whole], np.ones((1, len(outputs)), np.bool_), np.nan, place)[0])
        if label is not None and (self.bounded or np.isnan(self.prediction)):
            raise rf.DataError(
                f"{target.address}: the model does not rank {label!r} for this row. It may be misspelt, unknown to "
                "training and not in the record, or excluded. Choose a label that predict writes."
            )
        self.baseline = float(self.predictions([self.values])[0]) if self.unread else self.prediction

    def _cut(self, batch: Any) -> Indices:
        """Cut `values`, and say where the target's positions that stay are among its outputs for the whole record."""
        kept = np.zeros(1, dtype=np.int64)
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
                sizes = nested_paths.unnest(nested_paths.values_at(self.values, nested_paths.path_to(branch)))[1]
                keep = np.zeros(sizes.sum(), dtype=np.bool_)
                keep[(np.cumsum(sizes) - sizes)[owner] + nesting.origin] = True
                self.values, self.unread = (
                    nested_paths.keeping(self.values, branch, keep),
                    self.unread + int((~keep).sum()),
                )
                if address == self.target.enclosing_scopes[-1].address:
                    kept = np.flatnonzero(keep)
        return kept

    def _chosen(self, outputs: pa.Array, item: int | None) -> int:
        """By default the last hidden position. `item` counts in the user's list, under the last parent that has it."""
        hidden = nested_paths.values_at(outputs, ("inferred",)).fill_null(False).to_numpy(zero_copy_only=False)
        if item is not None:
            hidden = hidden & (self.origin[self.target.parent.address] == item)
        if not hidden.any():
            raise rf.DataError(
                f"{self.target.address}: the model predicts nothing for {'this row' if item is None else 'this item'}"
                ", since it is missing, dropped by overflow or not hidden. Choose another row, item or target."
            )
        return int(np.flatnonzero(hidden)[-1])

    def _outputs(self, table: pa.Table) -> pa.Array:
        predictions = nested_paths.as_records(self.model.predict(table, preprocess=False, warn=False))
        return nested_paths.outputs_of(self.target, predictions, nested_paths.as_records(table))[0]

    @contextlib.contextmanager
    def _widened(self, width: int) -> Iterator[bool]:
        """Has the target write `width` labels, and says whether its datatype has the option for that."""
        options, widened = options_to_rank(self.target, width), False
        with contextlib.ExitStack() as stack:
            if options is not None:
                with contextlib.suppress(rf.SchemaError):
                    stack.enter_context(self.model.override(self.target.address, **options))
                    widened = True
            yield widened

    def _followed(
        self, copies: Sequence[pa.Array], stays: NDArray[np.bool_], unranked: float, position: int
    ) -> NDArray[np.float64]:
        """The followed number in each copy. `stays` says which of the target's positions each copy has.

        A label that is not written is looked for in ever longer rankings. If the model cannot give it at all, its
        probability is `unranked`.
        """
        table = pa.concat_tables(map(nested_paths.as_table, copies), promote_options="permissive")

        def outputs(rows: Indices) -> pa.Array:
            places = stays[rows].cumsum().reshape(len(rows), -1)[:, position] - 1
            return self._outputs(table.take(rows)).take(places)

        first = outputs(np.arange(len(table)))
        numbers = self.readout(first)
        if self.readout.label is None:
            return numbers
        ceilings = self.readout.ceilings(first)
        for width in _WIDTHS:
            if not len(lost := np.flatnonzero(np.isnan(numbers) & (ceilings > 0))):
                break
            with self._widened(width) as widened:
                step = max(1, _ENTRIES // (width * stays.shape[1]))
                for rows in np.split(lost, range(step, len(lost), step)) if widened else ():
                    longer = outputs(rows)
                    numbers[rows], ceilings[rows] = self.readout(longer), self.readout.ceilings(longer, width)
        self.bounded |= bool((np.isnan(numbers) & (ceilings > 0)).any())
        return np.where(np.isnan(numbers), np.where(ceilings > 0, ceilings, unranked), numbers)

    def copies(self, count: int) -> pa.Array:
        return self.values.take(np.zeros(count, dtype=np.int64))

    def predictions(self, copies: Sequence[pa.Array]) -> NDArray[np.float64]:
        """The followed number in each copy, which has the same items as the record on the way to the target."""
        shape = sum(map(len, copies)), len(self.owner[self.target.parent.address])
        return self._followed(copies, np.ones(shape, dtype=np.bool_), 0.0, self.position)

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
        return self._followed(
            [nested_paths.keeping(self.copies(len(items)), branch, keep.ravel())], stays, 0.0, self.position
        )

    def without_all(self, items: Mapping[str, Indices]) -> float:
        """The followed number with all these items of these branches left out at once."""
        values, stays = self.values, np.ones(len(self.owner[self.target.parent.address]), dtype=np.bool_)
        # Inner branches first, while their items still have their numbers.
        for address in (each for each in reversed(self.owner) if each in items):
            branch = self.model.schema.branches[address]
            values = nested_paths.keeping(values, branch, ~np.isin(np.arange(len(self.owner[address])), items[address]))
            stays &= ~np.isin(self.holders(branch), items[address])
        return float(self._followed([values], stays[None], 0.0, self.position)[0])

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
