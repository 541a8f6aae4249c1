"""Fields whose values mean one thing for each label of a sibling, as the numbers of long data do."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

import relflow as rf
from relflow_data import nested_paths
from relflow_data.nested_paths import Indices
from relflow_tools.explain.pool import Pool, joined
from relflow_tools.models.exported import has_vocabulary

#: The labels that are named, for one field and for all fields together.
_MAX_KINDS_OF_A_FIELD, _MAX_KINDS = 16, 32


@dataclass(frozen=True)
class Kind:
    """The values of `leaf` whose `sibling` has `label`. Without a label, all of them."""

    leaf: rf.RequestBase
    sibling: rf.RequestBase
    label: pa.Scalar | None = None

    @classmethod
    def of(cls, model: "rf.Model", node: Any) -> Self | None:
        """If `node` refers to a visible sibling that has labels."""
        for other in map(model.schema.leaf, () if nested_paths.is_branch(node) else node.references()):
            labelled = has_vocabulary(model, other)
            if labelled and other.parent.address == node.parent.address and not other.always_hidden:
                return cls(node, other)
        return None

    @property
    def address(self) -> str:
        return f"{self.leaf.address}" + ("" if self.label is None else f"[{self.sibling.name}={self.label.as_py()}]")

    def labels(self, records: pa.Array) -> pa.Array:
        labels = nested_paths.values_at(records, nested_paths.path_to(self.sibling))
        return labels.dictionary_decode() if pa.types.is_dictionary(labels.type) else labels

    def values(self, records: pa.Array) -> pa.Array:
        return nested_paths.values_at(records, nested_paths.path_to(self.leaf))

    def chosen(self, records: pa.Array) -> NDArray[np.bool_]:
        """Which of `values` are of this kind."""
        labels = self.labels(records)
        if self.label is None:
            return np.ones(len(labels), dtype=np.bool_)
        return np.asarray(pc.equal(labels, self.label).fill_null(False))

    def redrawn(self, records: pa.Array, pool: pa.Array, seed: int) -> pa.Array:
        """`records`, with values that `pool` has for the same label. Those of a label that it lacks stay.

        They are drawn without replacement while the pool lasts, so drawing from `records` shuffles them.
        """
        offered = Pool(self.values(pool), self.labels(pool), seed)
        groups = offered.groups(self.labels(records))
        # The values of one label have consecutive turns.
        values = self.taken(records, offered, groups, np.argsort(np.argsort(groups, kind="stable")))
        return nested_paths.rewritten(records, nested_paths.path_to(self.leaf), lambda _: values)

    def taken(self, records: pa.Array, pool: Pool, groups: Indices, turns: Indices) -> pa.Array:
        """`values`, of which those of this kind are the pool's at these turns, if it has any of their label."""
        index, changed = np.arange(len(groups)), np.flatnonzero(self.chosen(records) & (pool.sizes[groups] > 0))
        index[changed] = len(groups) + np.arange(len(changed))
        return joined(self.values(records), pool.take(groups[changed], turns[changed])).take(index)


def commonest(wholes: list[Kind], records: pa.Array) -> list[Kind]:
    """For each of these fields, a kind for each of the labels that most of its values have."""
    found = []
    for whole in wholes:
        counted = pc.value_counts(whole.labels(records).filter(whole.values(records).is_valid()).drop_null())
        order = np.argsort(-np.asarray(counted.field("counts")), kind="stable")
        labels = counted.field("values").take(order[: min(_MAX_KINDS_OF_A_FIELD, _MAX_KINDS // len(wholes))])
        found += [Kind(whole.leaf, whole.sibling, label) for label in labels]
    return found
