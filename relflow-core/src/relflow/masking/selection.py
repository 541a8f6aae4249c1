"""Which items a branch keeps, and which positions the masks select among them."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from relflow.arrow.layouts import Flags, Indices, filled
from relflow.arrow.levels import Level
from relflow.random_draws import derive, uniform
from relflow.schema.nodes import Branch, Node
from relflow.schema.options import keys_of
from relflow.tokens import Strata


@dataclass(frozen=True, eq=False)
class Selection:
    """Flags for each item of a level."""

    hidden: Flags  # any mask selects it
    skipped: Flags
    reconstructed: Flags
    removed: Flags  # skipped by a mask that does not reconstruct, so that nothing learns from it
    enclosed: Flags  # inside a hidden item, whose count of children is a part of its hidden value

    @classmethod
    def nothing(cls, items: int) -> Self:
        none = np.zeros(items, dtype=np.bool_)
        return cls(none, none, none, none, none)

    @property
    def counted(self) -> Flags:
        """The items that the model knows to exist."""
        return ~(self.skipped | self.enclosed)

    def inherited(self, owner: Indices) -> "Selection":
        """The flags of each child item's parent."""
        if not np.count_nonzero(self.hidden):
            return self.nothing(len(owner))
        hidden = self.hidden[owner]
        return Selection(hidden, self.skipped[owner], self.reconstructed[owner], self.removed[owner], enclosed=hidden)

    def masked(self, node: Node, level: Level, strata: Strata, seed: int) -> "Selection":
        """The union of this selection and the node's own masks."""
        if not node.mask:
            return self
        hidden, skipped, reconstructed, removed = self.hidden, self.skipped, self.reconstructed, self.removed
        for number, mask in enumerate(node.mask):
            if not mask.applies(strata):
                continue
            chosen = filled(len(level), True, np.bool_)
            if mask.query is not None:
                chosen &= level.selection(keys_of(mask.query), node.address)
            if mask.rate is not None:
                chosen &= uniform(level.identity, derive(seed, node.address, number)) < mask.rate
            hidden = hidden | chosen
            skipped = skipped | chosen if mask.skip else skipped
            reconstructed = reconstructed | chosen if mask.reconstruct else reconstructed
            removed = removed | chosen if mask.skip and not mask.reconstruct else removed
        return Selection(hidden, skipped, reconstructed & ~removed, removed, self.enclosed)


def select(
    branch: Branch, level: Level, strata: Strata, seed: int, inherited: Selection | None = None
) -> Iterator[tuple[Branch, Level, Selection]]:
    """This branch and each one below it, parents first, with its items and their selection."""
    selection = (inherited or Selection.nothing(len(level))).masked(branch, level, strata, seed)
    yield branch, level, selection
    for child in branch.branches:
        items = _child_items(child, level, selection, strata, seed)
        yield from select(child, items, strata, seed, selection.inherited(items.owner))


def uncut(branch: Branch, root: Level, strata: Strata, seed: int) -> tuple[Level, Selection]:
    """All of a branch's items and their selection, as if no list had a `length`. They are not sorted."""
    if not branch.ancestors:
        return root, Selection.nothing(len(root)).masked(branch, root, strata, seed)
    parent, above = uncut(branch.parent, root, strata, seed)
    if branch.length is None:
        level = parent.struct(branch.source_keys, branch.address)
    else:
        level = parent.lists(branch.source_keys, branch.address, branch.length)
    return level, above.inherited(level.owner).masked(branch, level, strata, seed)


def _child_items(branch: Branch, parent: Level, above: Selection, strata: Strata, seed: int) -> Level:
    if branch.length is None:
        unread = strata == Strata.predict and _only_hidden(branch)
        return parent.struct(None if unread else branch.source_keys, branch.address)
    skips = any(mask.skip for mask in branch.reaching_masks)
    plain = branch.order_by is None and not skips
    level = parent.lists(branch.source_keys, branch.address, branch.length, branch.overflow if plain else None)
    if branch.order_by is not None:
        level = level.ordered(
            keys_of(branch.order_by),
            descending=branch.descending,
            missing_first=branch.overflow != "head",
            unread=_hidden_sort_keys(branch, level, above, strata, seed),
        )
    if not np.count_nonzero(level.sizes > branch.length):
        return level
    if not skips:
        return replace(level.fitted(branch.overflow), totals=np.where(above.hidden, 0, level.sizes.clip(0)))
    # Removed items must not push another item out, or count as overflow.
    every = above.inherited(level.owner).masked(branch, level, strata, seed)
    totals = np.bincount(level.owner[every.counted], minlength=len(level.sizes))
    return replace(level.fitted(branch.overflow, spare=every.removed), totals=totals)


def _only_hidden(branch: Branch) -> bool:
    """Whether predictions need nothing from the data under this struct."""
    queried = any(mask.query is not None for node in (branch, *branch.leaves) for mask in node.mask)
    if queried or branch.length is not None:
        return False
    return all(leaf.always_hidden for leaf in branch.leaves) and all(map(_only_hidden, branch.branches))


def _hidden_sort_keys(branch: Branch, level: Level, above: Selection, strata: Strata, seed: int) -> Flags | None:
    """Items whose sort key is a hidden value, which must not decide their place."""
    if not branch.reaching_masks or not branch.order_leaves:
        return None
    return above.inherited(level.owner).masked(branch, level, strata, seed).hidden
