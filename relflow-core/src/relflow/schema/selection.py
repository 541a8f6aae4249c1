"""Finds the nodes of a schema by address, by type or by a predicate."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

from relflow.errors import SchemaError, closest
from relflow.schema.nodes import Branch, Node
from relflow.schema.tree import Schema

Selector: TypeAlias = "str | Node | type[Node] | Callable[[Any], object] | Iterable[Selector]"


def nodes_of(schema: Schema) -> dict[str, Node]:
    return {node.address: node for node in schema.root.walk()}


def matching(schema: Schema, selector: Selector, among: tuple[Node, ...] | None = None) -> tuple[Node, ...]:
    """The nodes that `selector` matches, in schema order. A type or a predicate never matches the root."""
    nodes = nodes_of(schema)
    among = tuple(nodes.values()) if among is None else among
    found = _addresses(nodes, [node for node in among if node.ancestors], selector)
    return tuple(node for node in among if node.address in found)


def required(schema: Schema, selector: Selector) -> tuple[Node, ...]:
    """As `matching`, but to match nothing is an error."""
    if found := matching(schema, selector):
        return found
    raise SchemaError(f"{_named(selector)} matches no field of this model. print(model) shows the fields.")


def enclosed(nodes: Iterable[Node]) -> set[str]:
    """The addresses of `nodes` and of everything in them."""
    return {each.address for node in nodes for each in (node.walk() if isinstance(node, Branch) else (node,))}


def _addresses(nodes: dict[str, Node], fields: list[Node], selector: Selector) -> set[str]:
    if isinstance(selector, Node):
        selector = selector.address
    if isinstance(selector, str):
        if selector not in nodes:
            raise SchemaError(f"{selector} is not an address in this model.{closest(selector, nodes)}")
        return {selector}
    if inspect.isclass(selector):
        if issubclass(selector, Node):
            return {node.address for node in fields if isinstance(node, selector)}
    elif callable(selector):
        return {node.address for node in fields if selector(node)}
    elif isinstance(selector, Iterable):
        return {address for each in selector for address in _addresses(nodes, fields, each)}
    raise SchemaError(
        f"{selector!r:.80} selects no nodes. Pass an address, a node, a datatype, a predicate, or a list of those."
    )


def _named(selector: Selector) -> str:
    if isinstance(selector, list | tuple):
        return ", ".join(map(_named, selector)) or "An empty selection"
    if inspect.isclass(selector) and issubclass(selector, Node):
        return selector._title()
    return "The predicate" if callable(selector) else "The selection"
