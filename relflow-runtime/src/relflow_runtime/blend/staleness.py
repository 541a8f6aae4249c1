"""Which changes to a schema the members outlive."""

from typing import Any

from relflow.plugins.advice import Role
from relflow.schema.nodes import Node, RequestBase
from relflow.schema.tree import Schema

#: Options that change neither what the members read nor the network's scores. A new field changes none until it trains.
_HARMLESS = {"description", "embed", "weight", "batch_size", "batch_items", "dropout", "fields"}
_HARMLESS_ROLES = (Role.ranking_length, Role.ranking_filter, Role.horizons, Role.label_dropout)


def harmful_changes(before: Schema, after: Schema) -> list[str]:
    """The addresses of the nodes that are gone, or have another option that may change a score."""
    old, new = _options_that_matter(before), _options_that_matter(after)
    return [address for address in old if old[address] != new.get(address)]


def _options_that_matter(schema: Schema) -> dict[str, dict[str, Any]]:
    nodes = {str(node.address): node.model_dump(exclude=_harmless_options(node)) for node in schema.root.walk()}
    return nodes | {"/": schema.model_dump(exclude=_HARMLESS)}


def _harmless_options(node: Node) -> set[str]:
    if not isinstance(node, RequestBase):
        return _HARMLESS
    options = {node.option_for(role) or "" for role in _HARMLESS_ROLES}
    if node.always_hidden and (structural := node.extension.structural) is not None:
        # Members do not read a target, and such options only say how its scores are written.
        options |= type(node).model_fields.keys() - RequestBase.model_fields.keys() - structural.keys()
    return _HARMLESS | options - {node.option_for(Role.excludes_held) or ""}
