"""The effect of each field: how far a prediction moves when other records' values take the place of its own.

A **draw** is one choice of such values, by its number. What it gives a record depends on no record beside it.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

import relflow as rf
from relflow_data import nested_paths
from relflow_data.nested_paths import Indices
from relflow_tools.explain.kinds import Kind, commonest
from relflow_tools.explain.pool import Pool
from relflow_tools.explain.records import Followed, Records

MAX_DRAWS, MAX_FIELDS = 64, 300
#: Changed copies are predicted together until they take this much.
_BYTES_AT_ONCE = 2**24


@dataclass(frozen=True)
class Field:
    """A leaf or a branch, or a leaf's values of one kind, with the typical values for each place that it is read at."""

    node: Any
    kind: Kind | None
    pools: dict[nested_paths.Path, Pool]

    @property
    def address(self) -> str:
        return str((self.kind or self.node).address)

    def held_by(self, records: pa.Array) -> NDArray[np.bool_]:
        """Which records have a place for it. An empty list has none for its items' fields."""
        held = np.ones(len(records), dtype=np.bool_)
        for path in self.pools:
            rows = nested_paths.rows_at(records, path)
            held &= np.bincount(rows[self.kind.chosen(records)] if self.kind else rows, minlength=len(records)) > 0
        return held

    def redrawn(self, records: pa.Array, draws: Indices) -> pa.Array:
        """`records`, each with the values of its draw. A field whose kind a label names keeps to that label."""
        for path, pool in self.pools.items():
            rows = nested_paths.rows_at(records, path)
            groups = pool.groups(self.kind.labels(records)) if self.kind else np.zeros_like(rows)
            # Counted from the end, so that every record's latest item gets the same value.
            turns = _ranks((rows * len(pool.sizes) + groups)[::-1])[::-1]
            turns = turns + draws[rows] * np.maximum(pool.sizes // MAX_DRAWS, 1)[groups]
            values = self.kind.taken(records, pool, groups, turns) if self.kind else pool.take(groups, turns)
            records = nested_paths.rewritten(records, path, lambda _, values=values: values)  # type: ignore[misc]
        return records


def fields_of(model: "rf.Model", target: rf.RequestBase, typical: pa.Array, seed: int, notes: list[str]) -> list[Field]:
    """All that `typical` has values for. A field whose kind a label names is also tried for each common label alone."""
    nodes = [
        node
        for node in list(model.schema.root.walk())[1:]
        if (paths := nested_paths.inputs_of(node))
        and node.address != target.address
        and all(len(nested_paths.values_at(typical, path)) for path in paths)
    ]
    if len(nodes) > MAX_FIELDS:
        notes.append(f"Only the first {MAX_FIELDS} of {len(nodes):,} fields were tried.")
    wholes = {}
    for node in nodes[:MAX_FIELDS]:
        kind = Kind.of(model, node)
        # One seed gives every path of a branch the same items.
        labels, paths = kind.labels(typical) if kind else None, nested_paths.inputs_of(node)
        pools = {path: Pool(nested_paths.values_at(typical, path), labels, seed) for path in paths}
        wholes[node.address] = Field(node, kind, pools)
    kinds = commonest([each.kind for each in wholes.values() if each.kind], typical)
    return [*wholes.values(), *(Field(each.leaf, each, wholes[each.leaf.address].pools) for each in kinds)]


def tried(records: Records, followed: Followed, trials: Iterable[tuple[Field, Indices]]) -> list[NDArray[np.float64]]:
    """For each field and its draws, the `(draws, followed)` numbers. They are NaN where a record lacks the field."""
    results: list[NDArray[np.float64]] = []
    for group in _gathered(records, followed, trials):
        copies, sizes, rows, index, first = [], [], [], [], 0
        for changed, draws, held, among in group:
            copies.append(changed)
            sizes.append(np.tile(records.sizes[held], draws))
            starts = first + len(held) * np.arange(draws)[:, None]
            rows.append((starts + np.searchsorted(held, followed.rows[among])).ravel())
            index.append(np.tile(among, draws))
            first += len(changed)
        wanted, numbers = followed.take(np.concatenate(index)), np.zeros(0)
        if first:
            wanted = Followed(np.concatenate(rows), wanted.places, wanted.readout)
            numbers = records.numbers([each for each in copies if len(each)], np.concatenate(sizes), wanted)
        for _, draws, _, among in group:
            own, numbers = np.split(numbers, [draws * len(among)])
            results.append(np.full((draws, len(followed.rows)), np.nan))
            results[-1][:, among] = own.reshape(draws, len(among))
    return results


def _gathered(
    records: Records, followed: Followed, trials: Iterable[tuple[Field, Indices]]
) -> Iterator[list[tuple[pa.Array, int, Indices, Indices]]]:
    """Each trial's copies, how many draws they are of, the records that were copied, and what is followed in those."""
    group, size = [], 0
    for field, draws in trials:
        among = np.flatnonzero(field.held_by(records.values)[followed.rows])
        held = np.unique(followed.rows[among])
        changed = records.values.take(np.tile(held, len(draws)))
        changed = field.redrawn(changed, np.repeat(draws, len(held))) if len(held) else changed
        group.append((changed, len(draws), held, among))
        if (size := size + changed.nbytes) >= _BYTES_AT_ONCE:
            yield group
            group, size = [], 0
    if group:
        yield group


def _ranks(keys: Indices) -> Indices:
    """How many equal keys come before each."""
    order = np.argsort(keys, kind="stable")
    ranks = np.empty(len(keys), dtype=np.int64)
    ranks[order] = np.arange(len(keys)) - np.searchsorted(keys[order], keys[order])
    return ranks
