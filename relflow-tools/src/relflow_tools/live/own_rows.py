"""Which rows are an entity's own, and the specs that one entity's rows cannot fill."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import relflow as rf
from relflow_tools.nest.levels import Node
from relflow_tools.nest.spec import Spec
from relflow_tools.nest.tables.sources import Source

#: Columns in lower case, in the order of the entity's key.
Tie = tuple[str, ...]


@dataclass(frozen=True)
class Owned:
    """A table whose rows name their entity, in any one of the `ties`: a transfer does as sender or as receiver.

    With `only_scored`, it has everyone's events, and only those that get a record must be of one entity.
    """

    source: Source
    ties: list[Tie]
    only_scored: bool = False

    @property
    def columns(self) -> list[str]:
        named = {name for tie in self.ties for name in tie}
        return [name for name in self.source.columns if name.lower() in named]


@dataclass(frozen=True)
class Ownership:
    """The `checked` tables must be of one entity. Those named in `shared` may hold other entities' rows too."""

    checked: list[Owned]
    shared: set[str]


def ownership(spec: Spec, root: Node, sources: Mapping[str, Source], edition: int) -> Ownership:
    """A spec that reads a table both as the entity's and as everyone's is refused.

    A table that is never tied to the entity, such as a catalogue, is the caller's to give in full. So is a second
    table of one file.
    """
    home, key, events = root.line.source, _entity(spec, root), bool(spec.cutoffs and spec.cutoffs.each)
    # Beside each level: its tie if it has one, and whether its rows are the entity's, by that or through a parent.
    levels: list[tuple[Node, Tie | None, bool]] = [(root, key, True)]
    for node, tie, own in levels:
        for child in _children(node):
            by = {right.lower(): left.lower() for left, right in child.line.link.by.items()}
            direct = tuple(by[name] for name in tie) if tie and by.keys() >= set(tie) else None
            # Other entities may have rows in a group, such as that of a product.
            mixed = node.line.group and child.line.source.identity == node.line.source.identity
            above = () if mixed else _identity(node)
            levels.append((child, direct, direct is not None or bool(own and above and by.keys() >= set(above))))
    mine = {node.line.source.name for node, _, own in levels if own}
    owned: dict[str, Owned] = {}
    for node, tie, own in levels:
        source = node.line.source
        if (source.name in mine and not own) or (source.name == home.name and tie not in (None, key)):
            _refuse(node.place, source.name)
        if tie and tie not in owned.setdefault(source.name, Owned(source, [])).ties:
            owned[source.name].ties.append(tie)
    for name, each in owned.items():
        by = each.source.spec.lookup.get(home.name, {})
        if by and set(key) <= set(_lower(by.values())) and any(set(tie) - set(_lower(by)) for tie in each.ties):
            _refuse(f"tables.{name}.lookup.{home.name}", home.name)
    # Others' rows look up others' rows.
    shared = list(dict.fromkeys(node.line.source.name for node, _, own in levels if not own))
    for name in shared:
        for other in sources[name].spec.lookup:
            # Among several entities' rows, only an event can be picked out, by its time. Edition 1 went without them.
            if other == home.name and not events and edition > 1:
                _refuse(f"tables.{name}.lookup.{other}", other)
            shared += [other] if other not in shared and (events or other != home.name) else []
    shared += [name for name, each in sources.items() if each.identity == home.identity and name != home.name]
    checked = [replace(each, only_scored=name in shared) for name, each in owned.items()]
    return Ownership([each for each in checked if each.source is home or not each.only_scored], set(shared))


def check_one_entity(owned: Sequence[Owned], found: Sequence[list[dict[str, Any]]]) -> None:
    """`found` has the distinct values of each table's `columns`."""
    entity = None
    for each, rows in zip(owned, found, strict=True):
        spelled = {name.lower(): name for name in each.columns}
        place, names = f"tables.{each.source.name}", " or ".join(_shown(map(spelled.get, tie)) for tie in each.ties)
        for row in rows:
            keys = [key for tie in each.ties if None not in (key := [row[spelled[name]] for name in tie])]
            if not keys:
                raise rf.DataError(f"{place}: a row has no {names}. Give every row its entity's key.")
            entity = entity or keys[0]
            if entity not in keys:
                which = "events from that time on" if each.only_scored else "rows"
                raise rf.DataError(
                    f"{place}: the {which} are of several entities, as {names} is both {_shown(map(repr, entity))} and "
                    f"{_shown(map(repr, keys[0]))}. Give one entity's rows, or use relflow nest --at for many."
                )


def _entity(spec: Spec, root: Node) -> Tie:
    key = _identity(root)
    if key and not (spec.cutoffs and spec.cutoffs.each):
        return key
    # An event's entity is whatever its lists are joined by.
    children = [child for child in _children(root) if child is not root.candidates]
    home = root.line.source
    same = [child for child in children if child.line.source.name == home.name]
    same = same or [child for child in children if child.line.source.identity == home.identity]
    return min((_lower(child.line.link.by.values()) for child in same or children), key=len, default=key)


def _refuse(place: str, table: str) -> NoReturn:
    raise rf.SchemaError(
        f"{place}: it reads rows of {table} that belong to other entities, so one entity's rows cannot build the "
        f"record. Add a second table with the file of {table} to the spec, read that one here, and train again. "
        "Or score with relflow nest --at and predict."
    )


def _shown(parts: Iterable[object]) -> str:
    return ", ".join(map(str, parts))[:100]


def _identity(node: Node) -> Tie:
    return _lower(node.line.group or node.line.source.spec.key)


def _children(node: Node) -> list[Node]:
    return [*node.latest.values(), *node.lists.values(), *filter(None, [node.candidates])]


def _lower(names: Iterable[str]) -> Tie:
    return tuple(name.lower() for name in names)
