"""Edits of a schema. Each gives a new one, which is bound and checked as any other is."""

from collections.abc import Callable, Collection
from typing import Any

from relflow.errors import SchemaError
from relflow.schema.nodes import Branch, Node, split
from relflow.schema.options import Options
from relflow.schema.tree import Schema

#: Every weight follows from these.
_UNCHANGEABLE_OPTIONS = ("d_model", "n_layers", "n_heads", "seed", "edition")


def options_of(declared: Options) -> dict[str, Any]:
    """Every option of a node or a schema, without its fields."""
    names = type(declared).model_fields.keys() - ({"fields"} if isinstance(declared, Branch | Schema) else set())
    return {name: getattr(declared, name) for name in names}


def updated(schema: Schema, addresses: Collection[str], options: dict[str, Any]) -> Schema:
    """The schema with `options` set on the nodes at `addresses`. The root's options are the schema's."""
    if not options:
        raise SchemaError("There is no option to set. Name one, as in update(address, mask=True).")
    if "type" in options or "fields" in options or split(options)[0]:
        raise SchemaError.at(
            next(iter(addresses)),
            "only options can be set. Add a field with extend(); to change a field's datatype, delete() it first.",
        )
    for name in _UNCHANGEABLE_OPTIONS if "/" in addresses else ():
        if options.get(name, getattr(schema, name)) != getattr(schema, name):
            raise SchemaError.at("/", f"{name} cannot change, since every weight depends on it. Declare a new model.")
    return _edited(schema, addresses, lambda fields: (fields, options))


def extended(schema: Schema, branch: Node, declared: dict[str, Any]) -> Schema:
    """The schema with the `declared` fields after those of `branch`."""
    if not isinstance(branch, Branch):
        raise SchemaError(f"{branch.address} is a leaf, and holds no fields. Extend {branch.parent.address} instead.")
    added, options = split(declared)
    if options:
        raise SchemaError.at(
            branch.address, f"{next(iter(options))!r} is not a datatype or a Branch. Set an option with update()."
        )
    if not added:
        raise SchemaError.at(branch.address, "there is no field to add. Name one: extend(address, name=<a datatype>).")
    if taken := sorted(added.keys() & branch.fields.keys()):
        raise SchemaError(f"{branch.address.child(taken[0])} exists already. Change it with update(), or delete() it.")
    return _edited(schema, {branch.address}, lambda fields: (fields | added, {}))


def without(schema: Schema, addresses: Collection[str]) -> Schema:
    """The schema without the nodes at `addresses`."""
    if "/" in addresses:
        raise SchemaError.at("/", "the root cannot be deleted. To forget all that was learned, use reset('/').")
    return _edited(schema, (), lambda fields: (fields, {}), addresses)


def _edited(
    schema: Schema,
    addresses: Collection[str],
    edit: Callable[[dict[str, Node]], tuple[dict[str, Node], dict[str, Any]]],
    dropped: Collection[str] = (),
) -> Schema:
    """`edit` takes the fields of each node at `addresses`, and gives its new fields and the options to set."""

    def keywords(node: Node, declared: Options) -> dict[str, Any]:
        children = node.fields if isinstance(node, Branch) else {}
        fields = {name: visit(child) for name, child in children.items() if child.address not in dropped}
        fields, options = edit(fields) if node.address in addresses else (fields, {})
        return options_of(declared) | options | ({"fields": fields} if isinstance(node, Branch) else {})

    def visit(node: Node) -> Node:
        if node.address not in addresses and not isinstance(node, Branch):
            return node
        given = keywords(node, node)
        try:
            return type(node)(**given)
        except SchemaError as error:
            raise SchemaError.at(node.address, str(error)) from None

    return Schema(**keywords(schema.root, schema))
