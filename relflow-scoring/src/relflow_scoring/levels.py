"""Which items each branch keeps, in which order, and which of them the masks select."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from relflow_scoring.columns import AbsentError, Column, Flags, Indices, UnfitError, ranks_within
from relflow_scoring.errors import DataError, closest
from relflow_scoring.manifest import Branch, Node
from relflow_scoring.manifest_entry import Keys
from relflow_scoring.sort_keys import SortKey


class Selection(NamedTuple):
    """Flags for each item of a level that masks reach."""

    hidden: Flags  # any mask selects it
    skipped: Flags
    removed: Flags  # skipped by a mask that does not reconstruct, so that it takes no other item's room
    enclosed: Flags  # inside a hidden item

    @property
    def counted(self) -> Flags:
        """The items that the model knows to exist."""
        return ~(self.skipped | self.enclosed)

    def take(self, index: Indices) -> "Selection":
        return Selection(*(flags[index] for flags in self))


class Level:
    """The kept items of one branch, in the order of their parents."""

    __slots__ = (
        "branch",
        "count",
        "counts",
        "cut",
        "first",
        "items",
        "moved",
        "owner",
        "parent",
        "selection",
        "sizes",
        "totals",
    )

    owner: Indices  # (items,) each item's parent among the parent level's items; for a list only, as are the next
    sizes: Indices  # (parents,) the size of the user's list; -1 where it is null
    counts: Indices  # (parents,) how many items each keeps
    totals: Indices  # (parents,) how many of its items count, kept or not

    def __init__(self, branch: Branch, items: Column, parent: "Level | None", first: int = 0) -> None:
        self.branch, self.items, self.count, self.parent, self.first = branch, items, len(items), parent, first
        #: Once items are sorted or dropped, each one's place among all those of the user's lists.
        self.moved: Indices | None = None
        self.selection: Selection | None = None
        #: Whether items were cut off, here or in a list above.
        self.cut: bool = parent is not None and parent.cut

    def owners(self, above: "Level | None" = None) -> Indices:
        """The item of a level `above` that each of these lies in: its record, unless another is named."""
        if self is above or self.parent is None:
            return np.arange(self.count)
        owners = self.parent.owners(above)
        return owners[self.owner] if self.branch.length else owners

    def places(self) -> tuple[Indices, Indices]:
        """Each item's parent, and its place in the user's list."""
        if not self.branch.length:
            return np.arange(self.count), np.zeros(self.count, np.int64)
        sizes = np.maximum(self.sizes, 0)
        among_all = np.arange(self.count) if self.moved is None else self.moved
        return self.owner, among_all - (sizes.cumsum() - sizes)[self.owner]

    def row(self, item: int) -> int:
        return self.first + int(self.owners()[item])

    def column(self, keys: Keys, address: str, option: str = "query") -> Column:
        """The value under `keys` in each item."""
        return self.follow(self.items, keys, address, self.row, option)

    def follow(self, column: Column, keys: Keys, address: str, row: Callable[[int], int], option: str) -> Column:
        for key in keys:
            if column.kind == "dict" or column.kind == "map":
                try:
                    column = column.member(key)
                except AbsentError as absent:
                    raise self._absent(column, key, absent, address, option) from None
                except UnfitError as unfit:
                    raise refusal(unfit, address, row) from None
            elif all_missing(column):
                return column.nulls()
            else:
                remedy = f"Use {option}=() for the value itself."
                if column.kind == "list":
                    remedy = (
                        "Wrap the field in a Branch." if option == "query" else f"Give {option}= a key outside lists."
                    )
                raise DataError(f"{address}: cannot look up {key!r} in values of type {column.type_name()}. {remedy}")
        return column

    def _absent(self, column: Column, key: str | int, absent: AbsentError, address: str, option: str) -> DataError:
        if column.kind == "map":
            return DataError(f"{address}: the map's keys are {absent.names[0]}, and {key!r} is not. Change {option}=.")
        what = f"column {key!r}" if self.parent is None else f"key {key!r} in the items of {self.branch.address}"
        if str(key) in absent.names:
            return DataError(f"{address}: the data has more than one {what}. Rename all but one.")
        hint = closest(str(key), absent.names)
        return DataError(f"{address}: the data has no {what}.{hint} Add it, as null if unknown, or change {option}=.")

    def masked(self, node: Node) -> Selection | None:
        """The union of this level's selection and the node's own masks."""
        if not node.masks:
            return self.selection
        none = np.zeros(self.count, np.bool_)
        hidden, skipped, removed, enclosed = self.selection or (none, none, none, none)
        for mask in node.masks:
            chosen = ~none if mask.query is None else self._chosen(mask.query, node.address)
            hidden = hidden | chosen
            skipped = skipped | chosen if mask.skip else skipped
            removed = removed | chosen if mask.skip and not mask.reconstruct else removed
        return Selection(hidden, skipped, removed, enclosed)

    def _chosen(self, keys: Keys, address: str) -> Flags:
        column, chosen = self.column(keys, address), np.zeros(self.count, np.bool_)
        if all_missing(column):
            return chosen
        if column.kind != "bool":
            query = keys[0] if len(keys) == 1 else keys
            raise DataError(
                f"{address}: the mask's query {query!r} has the type {column.type_name()}. Cast it to bool."
            )
        if (missing := column.missing()) is None:
            return column.numbers().astype(np.bool_)
        given = (~missing).nonzero()[0]
        chosen[given] = column.take(given).numbers()
        return chosen

    def keep(self, index: Indices) -> None:
        """Leave only these items, in this order."""
        self.items, self.count, self.owner = self.items.take(index), len(index), self.owner[index]
        self.moved = index if self.moved is None else self.moved[index]
        self.selection = self.selection and self.selection.take(index)


def all_missing(column: Column) -> bool:
    if column.kind == "null" or not len(column):
        return True
    return (missing := column.missing()) is not None and bool(missing.all())


def refusal(unfit: UnfitError, address: str, row: Callable[[int], int]) -> DataError:
    beside = "" if unfit.beside is None else f" The other is in row {row(unfit.beside):,}."
    return DataError(f"{address}: row {row(unfit.index):,} has {unfit.value!r:.120}, {unfit.reason}{beside}")


def select(root: Branch, records: Column, first: int) -> list[Level]:
    """Every branch's level, parents first. `first` is the first record's row in the user's data."""
    level = Level(root, records, None, first)
    level.selection = level.masked(root)
    return [level, *_beneath(level)]


def uncut(level: Level) -> Level:
    """All the items of a level's branch, as if no list had a length. They are not sorted."""
    if level.parent is None or not level.cut:
        return level
    return (_every_item if level.branch.length else _struct)(level.branch, uncut(level.parent))


def _beneath(parent: Level) -> Iterator[Level]:
    for branch in parent.branch.branches:
        level = _lists(branch, parent, branch.length) if branch.length else _struct(branch, parent)
        yield level
        if branch.branches:
            yield from _beneath(level)


def _struct(branch: Branch, parent: Level) -> Level:
    items = parent.items.nulls() if branch.unread else parent.column(branch.source, branch.address)
    if items.kind == "list":
        raise DataError(f"{branch.address}: the data has a list here. Say how many items to keep: Branch(length=...).")
    level = Level(branch, items, parent, parent.first)
    level.selection = parent.selection and parent.selection._replace(enclosed=parent.selection.hidden)
    level.selection = level.masked(branch)
    return level


def _every_item(branch: Branch, parent: Level) -> Level:
    lists = parent.column(branch.source, branch.address)
    if lists.kind != "list" and lists.kind != "map" and not all_missing(lists):
        remedy = "Leave out `length` for a struct." if lists.kind == "dict" else "Declare it as a leaf."
        raise DataError(
            f"{branch.address}: a Branch with a length needs a list or a map, not {lists.type_name()}. {remedy}"
        )
    try:
        items, sizes = lists.items()
    except UnfitError as unfit:
        raise refusal(unfit, branch.address, parent.row) from None
    level = Level(branch, items, parent, parent.first)
    level.sizes, level.counts = sizes, np.maximum(sizes, 0)
    level.owner = np.arange(parent.count).repeat(level.counts)
    if above := parent.selection:
        level.selection = above._replace(enclosed=above.hidden).take(level.owner)
    level.selection = level.masked(branch)
    return level


def _lists(branch: Branch, parent: Level, length: int) -> Level:
    level = _every_item(branch, parent)
    own = level.selection
    level.totals = np.bincount(level.owner[own.counted], minlength=parent.count) if own else level.counts
    if branch.order_by is not None:
        _sort(level, branch.order_by)
    if level.count > length and np.maximum.reduce(level.counts) > length:
        _fit(level, length)
    return level


def _sort(level: Level, keys: Keys) -> None:
    branch = level.branch
    # A sort key that is a hidden value must not decide its item's place.
    unread = level.selection.hidden if level.selection and branch.ordered_by_field else None
    if unread is not None and unread.all():
        return
    column = level.column(keys, branch.address, "order_by")
    title = f"{branch.address}: order_by={keys[0] if len(keys) == 1 else keys!r}"
    key = SortKey(column, unread, level.owner, level.row, title)
    if (order := key.order(descending=branch.descending, missing_first=branch.overflow != "head")) is not None:
        level.keep(order)


def _fit(level: Level, length: int) -> None:
    """At most `length` items for each parent. Removed items only get the room that the others leave."""
    owner, counts, overflow = level.owner, level.counts, level.branch.overflow
    spare = level.selection.removed if level.selection and level.selection.removed.any() else None
    demand = counts if spare is None else np.bincount(owner[~spare], minlength=len(counts))
    if overflow == "error" and (over := (demand[owner] > length).nonzero()[0]).size:
        raise DataError(
            f"{level.branch.address}: row {level.row(over[0]):,} has {demand[owner[over[0]]]:,} items, but length is "
            f"{length:,}. Raise length, or choose overflow='tail' or 'head'."
        )
    place = ranks_within(demand)
    if overflow == "tail":
        place = (demand - 1).repeat(demand) - place
    if spare is not None:
        needed, place = place, np.empty(level.count, np.int64)
        place[~spare], place[spare] = needed, demand[owner[spare]] + ranks_within(counts - demand)
    level.keep((place < length).nonzero()[0])
    level.counts, level.cut = np.minimum(counts, length), True
