"""The table that the rivals' trees read. Its features are worked out as those of a model's own trees are."""

import itertools
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from relflow_data.nested_paths import Indices, owners
from relflow_data.tabular import aggregates, levels
from relflow_data.tabular.planning import plan_for
from relflow_tools.explain.samples import drawn
from relflow_tools.rivals import memory
from relflow_tools.rivals.levels import Flags, Level, Place

#: Features are chosen from this many training records, or from those that have about this many items.
_PLANNING_ROWS, _PLANNING_ITEMS = 2_048, 300_000
#: Bounds the memory that working out features takes.
_ITEMS_AT_ONCE = 100_000
#: The matrix, the rows that are taken from it for a fit, and the trees' own copy.
_COPIES = 3


@dataclass(frozen=True)
class Features:
    """`matrix` is `(features, rows)`, and `labelled` are the features that hold codes of labels."""

    matrix: NDArray[np.float32]
    labelled: list[int]


def features(records: Level, ages: Collection[Place] = ()) -> Features:
    """Whatever is chosen, such as the commonest labels, is chosen by the training rows alone."""
    reader, count = _Reader(records, ages), len(records)
    sizes = sum((np.bincount(chain[-1].record, minlength=count) for chain in records.chains()), np.ones(count, int))
    trained = np.flatnonzero(records.trained)
    most = min(_PLANNING_ROWS, int(_PLANNING_ITEMS / sizes[trained].mean()) + 2)
    plan = plan_for(reader.level(records, trained[drawn(len(trained), most, seed=0)]))
    labelled = plan.labelled()
    memory.require(_COPIES * 4 * len(labelled) * count)
    matrix = np.empty((max(len(labelled), 1), count), np.float32)
    starts = np.unique((sizes.cumsum() - sizes) // _ITEMS_AT_ONCE, return_index=True)[1]
    for start, end in itertools.pairwise([*starts, count]):
        matrix[:, start:end] = aggregates.features(reader.level(records, np.arange(start, end)), plan)
    return Features(matrix, np.flatnonzero(labelled).tolist())


def singles(numbers: np.ndarray) -> NDArray[np.float32]:
    return numbers.clip(-levels.LARGEST, levels.LARGEST).astype(np.float32)


class _Reader:
    """Gives some of the records in the form that the aggregates take."""

    def __init__(self, records: Level, ages: Collection[Place]) -> None:
        self.records, self.ages = records, ages
        #: By a list's `id`: which of its items have their record's label, in a column of the same name.
        self.matches: dict[int, dict[str, Flags]] = {id(chain[-1]): {} for chain in records.chains()}
        for *_, items in records.chains():
            for (place, own), (inner, labels) in itertools.product(records.labels.items(), items.labels.items()):
                if place[-1] == inner[-1]:
                    codes = labels.among(own.values)
                    self.matches[id(items)][f"{place} in {inner}"] = (codes >= 0) & (codes == own.codes[items.record])

    def level(self, items: Level, chosen: Indices, **nesting: Indices) -> levels.Level:
        age, labels = items.age(self.ages), [each.codes[chosen] for each in items.labels.values()]
        # In a list, a label that training never met keeps its code, so that it still counts as a distinct one.
        if items is self.records:
            known = (each.known for each in items.labels.values())
            labels = [np.where(codes < most, codes, -1) for codes, most in zip(labels, known, strict=True)]
        return levels.Level(
            len(chosen),
            np.stack([singles(each[chosen]) for each in items.numbers.values()]) if items.numbers else None,
            tuple(labels),
            tuple(self._within(each, chosen) for each in items.lists),
            age=None if age is None else list(items.numbers).index(age),
            matches={name: flags[chosen] for name, flags in self.matches.get(id(items), {}).items()},
            **nesting,
        )

    def _within(self, items: Level, parents: Indices) -> levels.Level:
        starts, ends = items.owner.searchsorted(parents), items.owner.searchsorted(parents, "right")
        sizes = ends - starts
        owner = owners(sizes)
        after = sizes.cumsum()[owner] - 1 - np.arange(len(owner))
        return self.level(items, ends[owner] - 1 - after, owner=owner, sizes=sizes, after=after)
