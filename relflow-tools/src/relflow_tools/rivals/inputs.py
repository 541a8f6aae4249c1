"""Which columns are kept from the rivals, and why."""

from collections.abc import Iterable

import relflow as rf
from relflow_tools.explaining.paths import path_to
from relflow_tools.rivals.levels import Place
from relflow_tools.roles import Roles


def place_of(node: rf.RequestBase) -> Place:
    return tuple(str(key) for key in path_to(node) if key is not None)


def places_named(name: str) -> set[Place]:
    """Roles write a nested column with slashes, but a column's own name may have one too."""
    return {(name,), tuple(name.split("/"))}


def forbidden(schema: rf.Schema, roles: Iterable[Roles], baselines: Iterable[str]) -> dict[Place, str]:
    """What no rival may read, whatever it holds."""
    reasons: dict[Place, str] = {(name,): "a baseline" for name in baselines}
    for each in roles:
        named = {"a key": each.keys, "the cutoff": filter(None, [each.cutoff]), "a target": each.targets}
        reasons |= {place: why for why, names in named.items() for name in names for place in places_named(name)}
    hidden = [*schema.targets, *(leaf for leaf in schema.leaves if leaf.always_hidden)]
    return reasons | {place_of(leaf): "a target" for leaf in hidden}
