"""Some records as the model reads them, and the numbers that it predicts for changed copies of them."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

import relflow as rf
from relflow_data import nested_paths
from relflow_data.nested_paths import Indices
from relflow_tools.explain.readout import Readout
from relflow_tools.models.exported import Exported, Nesting
from relflow_tools.models.outputs import options_to_rank, ranked_member

#: The lengths of ranking that are tried in turn to find a label, and how many entries to ask for at once.
_WIDTHS, _ENTRIES = (2**8, 2**12, 2**16, 2**20), 2**22


@dataclass(frozen=True)
class Followed:
    """The predictions to follow: the record that each is in, its place among that record's, and its number."""

    rows: Indices
    places: Indices
    readout: Readout

    def take(self, index: Indices) -> "Followed":
        return Followed(self.rows[index], self.places[index], self.readout.take(index))


class Records:
    """Items that overflow drops are cut first, so that no change lets another in.

    A **position** is an item of the target's branch that stays. For a target outside any list, that is a record.

    Attributes:
        values: The records, once cut.
        owner: For each branch, the parent of each item.
        origin: For each branch, the place of each item in the user's list.
        outputs: The prediction at each position for the whole records, in whose lists' sizes the cut items count.
        sizes: How many positions each record has.
        bounded: Whether a label was ever out of reach, so that the most it could have stood in for its probability.
    """

    def __init__(
        self, model: "rf.Model", table: pa.Table, target: rf.RequestBase, outputs: pa.Array | None = None
    ) -> None:
        self.model, self.target, self.whole = model, target, nested_paths.as_records(table)
        self.values, self.unread, self.bounded = self.whole, 0, False
        self.owner: dict[str, Indices] = {"/": np.arange(len(table))}
        self.origin: dict[str, Indices] = {"/": np.zeros(len(table), dtype=np.int64)}
        self._cut(table)
        self.size = sum(map(len, self.owner.values()))
        self.outputs = self._predicted(table) if outputs is None else outputs
        self._rows = np.arange(len(self.outputs))
        for branch in target.ancestors:
            self._rows = self.owner[branch.address][self._rows]
        self.sizes = np.bincount(self._rows, minlength=len(table))

    def _cut(self, table: pa.Table) -> None:
        nestings = self._uncut() or self.model.encode(table, preprocess=False).nesting
        # Where each encoded item, which order_by may have moved, is among those that stay.
        places = {"/": self.owner["/"]}
        for address, branch in list(self.model.schema.branches.items())[1:]:
            nesting, above = nestings.get(address), places.get(branch.parent.address)
            if nesting is None or above is None:
                continue
            owner = above[nesting.owner]
            order = np.lexsort((nesting.origin, owner))
            places[address] = np.argsort(order)
            self.owner[address], self.origin[address] = owner[order], nesting.origin[order]
            if branch.length is not None:
                sizes = self._list_sizes(branch)
                keep = np.zeros(sizes.sum(), dtype=np.bool_)
                keep[(np.cumsum(sizes) - sizes)[owner] + nesting.origin] = True
                self.values = nested_paths.keeping(self.values, branch, keep)
                self.unread += int((~keep).sum())

    def _uncut(self) -> dict[str, Any] | None:
        """Every item's place, unless a list overflows. Only then must the model say which items it keeps."""
        found = {"/": Nesting(self.owner["/"], self.origin["/"])}
        for address, branch in list(self.model.schema.branches.items())[1:]:
            parents = len(found[branch.parent.address].owner)
            sizes = np.ones(parents, dtype=np.int64) if branch.length is None else self._list_sizes(branch)
            if sizes.max(initial=0) > (branch.length or 1):
                return None
            owner = nested_paths.owners(sizes)
            found[address] = Nesting(owner, np.arange(len(owner)) - (np.cumsum(sizes) - sizes)[owner])
        return found

    def _list_sizes(self, branch: rf.Branch) -> Indices:
        return nested_paths.unnest(nested_paths.values_at(self.values, nested_paths.path_to(branch)))[1]

    def hidden(self) -> NDArray[np.bool_]:
        """The positions at which the model predicted the target, and did not see it."""
        return np.asarray(nested_paths.values_at(self.outputs, ("inferred",)).fill_null(False))

    def at(self, positions: Indices, label: Any = None) -> Followed:
        """What to follow at these positions. Of a ranking, that is `label`, or else the likeliest of each."""
        outputs, rows = self.outputs.take(positions), self._rows[positions]
        if (ranked := ranked_member(outputs.type)) and not nested_paths.unnest(outputs.field(ranked))[1].all():
            with self._widened(1):  # A threshold may have left no label.
                outputs = self._predicted(nested_paths.as_table(self.whole)).take(positions)
        places = positions - (np.cumsum(self.sizes) - self.sizes)[rows]
        return Followed(rows, places, Readout.of(self.target.address, outputs, label))

    def baseline(self, followed: Followed) -> NDArray[np.float64]:
        """The followed numbers once the records are cut, which changed copies are compared with."""
        positions = (np.cumsum(self.sizes) - self.sizes)[followed.rows] + followed.places
        return self.numbers([self.values], self.sizes, followed, None if self.unread else self.outputs.take(positions))

    def numbers(
        self,
        copies: Sequence[pa.Array],
        sizes: Indices,
        followed: Followed,
        known: pa.Array | None = None,
        unranked: float = 0.0,
    ) -> NDArray[np.float64]:
        """The followed numbers in `copies`, which have `sizes` positions each, and whose outputs may be `known`.

        A label that is not written is looked for in ever longer rankings. If the model cannot give it at all, its
        probability is `unranked`.
        """
        table = pa.concat_tables(map(nested_paths.as_table, copies), promote_options="permissive")

        def outputs(wanted: Followed) -> pa.Array:
            rows, among = np.unique(wanted.rows, return_inverse=True)
            predicted = self._predicted(table if len(rows) == len(table) else table.take(rows))
            return predicted.take((np.cumsum(sizes[rows]) - sizes[rows])[among] + wanted.places)

        first = outputs(followed) if known is None else known
        numbers = followed.readout(first)
        if followed.readout.labels is None:
            return numbers
        ceilings = followed.readout.ceilings(first)
        for width in _WIDTHS:
            if not len(lost := np.flatnonzero(np.isnan(numbers) & (ceilings > 0))):
                break
            with self._widened(width) as widened:
                step = max(1, _ENTRIES // (width * int(sizes.max())))
                for some in np.split(lost, range(step, len(lost), step)) if widened else ():
                    longer = outputs(wanted := followed.take(some))
                    numbers[some], ceilings[some] = wanted.readout(longer), wanted.readout.ceilings(longer, width)
        self.bounded |= bool((np.isnan(numbers) & (ceilings > 0)).any())
        return np.where(np.isnan(numbers), np.where(ceilings > 0, ceilings, unranked), numbers)

    def _predicted(self, table: pa.Table) -> pa.Array:
        """The output at each position."""
        predictions = nested_paths.as_records(self.model.predict(table, preprocess=False, warn=False))
        return nested_paths.values_at(predictions, nested_paths.output_path(self.target)).drop_null()

    @contextlib.contextmanager
    def _widened(self, width: int) -> Iterator[bool]:
        """Has the target write `width` labels, and says whether its datatype can."""
        model: Any = self.model
        widened = False
        with contextlib.ExitStack() as stack:
            if isinstance(model, Exported):
                widened = stack.enter_context(model.ranking(self.target.address, width))
            elif (options := options_to_rank(self.target, width)) is not None:
                with contextlib.suppress(rf.SchemaError):
                    stack.enter_context(model.override(self.target.address, **options))
                    widened = True
            yield widened
