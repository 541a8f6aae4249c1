"""Finds the lists that one entity's rows cannot fill."""

from collections.abc import Hashable, Iterable

import relflow as rf
from relflow_tools.nesting.levels import Node
from relflow_tools.nesting.spec import Spec


def check_own_rows(spec: Spec, root: Node) -> None:
    """Refuses a spec that reads a table both as the entity's own rows and as everyone's.

    A table that is never tied to the entity, such as a catalogue, is the caller's to give in full.
    """
    tie = _identity(root)
    if not tie or (spec.cutoffs and spec.cutoffs.each):
        # An event's entity is whatever its lists are joined by.
        joins = [_lower(child.line.link.by.values()) for child in _children(root) if child is not root.candidates]
        same = [
            _lower(child.line.link.by.values())
            for child in _children(root)
            if child.line.source.identity == root.line.source.identity
        ]
        tie = min(same or joins, key=len, default=tie)
    levels: list[tuple[Node, set[str] | None]] = [(root, tie)]
    for node, tied in levels:
        levels += [(child, _tie(node, tied, child)) for child in _children(node)]
    owned: set[Hashable] = {node.line.source.identity for node, tied in levels if tied is not None}
    for node, tied in levels:
        if tied is None and node.line.source.identity in owned:
            raise rf.SchemaError(
                f"{node.place}: it reads rows of {node.line.source.name} that belong to other entities, so one "
                "entity's rows cannot build the record. Score with relflow nest --at and predict, or train a model "
                "that takes these rows from a table of their own."
            )


def _tie(parent: Node, tied: set[str] | None, child: Node) -> set[str] | None:
    """The child's columns that keep its rows to one entity, if it has any."""
    by = child.line.link.by
    for above in () if tied is None else (tied, _identity(parent)):
        if above and above <= _lower(by.values()):
            return {left.lower() for left, right in by.items() if right.lower() in above}
    return None


def _identity(node: Node) -> set[str]:
    return _lower(node.line.group or node.line.source.spec.key)


def _children(node: Node) -> list[Node]:
    return [*node.latest.values(), *node.lists.values(), *filter(None, [node.candidates])]


def _lower(names: Iterable[str]) -> set[str]:
    return {name.lower() for name in names}
