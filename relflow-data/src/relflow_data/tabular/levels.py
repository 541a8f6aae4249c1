"""Nested records as flat arrays: for the records, and for each list, its items' numbers and labels."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from relflow_data.tabular.arrays import Array, Arrays

#: Numbers are clamped to this, so that the product of two is still a finite single.
LARGEST = 1e19
#: Codes of labels are less than this.
_CODES = 2**32


@dataclass(frozen=True)
class Level:
    """The records, or all the items of one list. Items come in order, one parent's after another's.

    Attributes:
        count: How many there are.
        numbers: `(columns, items)` singles within ±LARGEST, or None if there is no such column.
        labels: For each column of labels, `(items,)` codes. Training's commonest is 0. A null or unknown label is -1.
        lists: The lists that each item has.
        owner: `(items,)` each item's parent.
        sizes: `(parents,)` the length of each list, with any items that were cut off.
        after: `(items,)` how many items follow each in its list. None if the order means nothing, as in a set.
        counted: `(items,)` flags, false for an item that is hidden. Its values are all missing. None stands for all.
        age: The row of `numbers` that says how long ago each item was, if that is known.
        matches: By the name of a column of the record, `(items,)` flags for the items that have the record's label.
    """

    count: Any
    numbers: Array = None
    labels: tuple[Array, ...] = ()
    lists: tuple["Level", ...] = ()
    owner: Array = None
    sizes: Array = None
    after: Array = None
    counted: Array = None
    age: int | None = None
    matches: Mapping[str, Array] = field(default_factory=dict)

    def listed_labels(self, records: Array = None) -> Iterator[tuple[Array, Array]]:
        """For each column of labels in the lists beneath, its codes and the record of each."""
        for items in self.lists:
            own = items.owner if records is None else records[items.owner]
            yield from ((codes, own) for codes in items.labels)
            yield from items.listed_labels(own)


def tally(codes: Array, owner: Array, arrays: Arrays) -> tuple[Array, Array, Array]:
    """Each distinct pair of an owner and a code, -1 too, and how often it comes. The owners ascend."""
    keys, counts = arrays.unique(owner * _CODES + (codes + 1))
    owners, shifted = arrays.divmod(keys, _CODES)
    return owners, shifted - 1, counts
