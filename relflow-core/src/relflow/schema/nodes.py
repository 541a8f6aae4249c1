"""The two kinds of node in a schema: leaves, which datatypes define, and branches."""

import inspect
from collections.abc import Iterator
from functools import cached_property
from itertools import takewhile
from typing import Annotated, Any, ClassVar, Literal, Never, Self

import pydantic

from relflow.address import Address
from relflow.arrow.levels import Keys, Overflow
from relflow.errors import SchemaError
from relflow.plugins.advice import Role
from relflow.plugins.extension import Extension
from relflow.plugins.registry import datatype, public_name
from relflow.schema.mask import Mask, Masks
from relflow.schema.options import Count, Options, Query, keys_of

MAX_DEPTH = 32
MAX_LENGTH = 1_000_000


class Node(Options):
    """What leaves and branches share. A schema binds a copy of each node to its place in the tree."""

    type: str
    query: Query | None = None
    mask: Masks = ()
    embed: bool = False
    description: str | None = None

    _place: "tuple[Address, Branch | None] | None" = pydantic.PrivateAttr(default=None)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Node) and self.model_dump() == other.model_dump()

    def __hash__(self) -> int:
        return hash(self.type)

    def _bound(self) -> "tuple[Address, Branch | None]":
        if self._place is None:
            raise SchemaError(f"This {self._title()} has no place in a tree. Take it from model.schema.")
        return self._place

    @cached_property
    def address(self) -> Address:
        return self._bound()[0]

    @property
    def name(self) -> str:
        """The name that the parent gave this node. The root's is empty."""
        return self.address.names[-1] if self.ancestors else ""

    @cached_property
    def parent(self) -> "Branch":
        if not self.ancestors:
            raise SchemaError("The root has no parent.")
        return self.ancestors[0]

    @cached_property
    def ancestors(self) -> "tuple[Branch, ...]":
        """The parent, its parent, and so on to the root."""
        parent = self._bound()[1]
        return () if parent is None else (parent, *parent.ancestors)

    @cached_property
    def source_keys(self) -> Keys:
        """The keys that lead from the parent's item to this node's data."""
        return keys_of(self.name if self.query is None else self.query)

    @cached_property
    def reaching_masks(self) -> tuple[Mask, ...]:
        """This node's masks and those of its ancestors."""
        return tuple(mask for node in (self, *self.ancestors) for mask in node.mask)

    def _placed(self, address: Address, parent: "Branch | None") -> Self:
        # Not model_copy(), which would keep what the properties above cached at another place.
        options = {name: getattr(self, name) for name in self.__class__.model_fields}
        node = self.model_construct(self.model_fields_set, **options)
        node.__pydantic_private__ = {**(self.__pydantic_private__ or {}), "_place": (address, parent)}
        return node


class RequestBase(Node):
    """The options of a leaf. Each datatype subclasses this as its `Request`.

    Attributes:
        query: The key, or the tuple of keys, that holds the value. By default, the field's name.
        mask: True for a target, a rate, or one or more `Mask`.
        embed: Write this leaf's embedding in predictions.
        weight: The factor on this leaf's loss.
        active: False declares the leaf without using it.
        pooling: How a target mixes what is known of its own item and of the levels above: with learned weights
            ("query"), or equally ("mean").
        description: A note, saved with the schema.
        vocabulary: For a datatype with labels, a name. Fields that give the same one share their labels.
    """

    extension: ClassVar[Extension]

    weight: Annotated[float, pydantic.Field(ge=0.0, allow_inf_nan=False)] = 1.0
    active: bool = True
    pooling: Literal["query", "mean"] = "query"
    #: Given and saved as `vocabulary`, a name that a datatype may have its own use for.
    vocabulary_name: Annotated[str, pydantic.Field(min_length=1, strict=True)] | None = None

    def __init__(self, /, *unnamed: Never, **options: Any) -> None:
        if "vocabulary" in options and "vocabulary" not in type(self).model_fields:
            options["vocabulary_name"] = options.pop("vocabulary")
        super().__init__(*unnamed, **options)

    @pydantic.model_serializer(mode="wrap")
    def _as_given(self, serialize: pydantic.SerializerFunctionWrapHandler) -> Any:
        options = serialize(self)
        name = options.pop("vocabulary_name", None)
        key = "vocabulary_name" if "vocabulary" in type(self).model_fields else "vocabulary"
        return options if name is None else {**options, key: name}

    @classmethod
    def _title(cls) -> str:
        return public_name(cls.extension.name) if hasattr(cls, "extension") else cls.__name__

    @classmethod
    def option_for(cls, role: Role) -> str | None:
        """The name of this datatype's option that has `role`, if it has one."""
        return next((name for name, option in cls.model_fields.items() if role in option.metadata), None)

    def value_for(self, role: Role) -> Any:
        """The value of the option that has `role`, or None if there is no such option."""
        name = self.option_for(role)
        return None if name is None else getattr(self, name)

    @cached_property
    def reconstructed(self) -> bool:
        """Whether a reconstructing mask reaches this leaf, which makes it a target."""
        return any(mask.reconstruct for mask in self.reaching_masks)

    @cached_property
    def always_hidden(self) -> bool:
        return any(mask.always for mask in self.reaching_masks)

    @cached_property
    def enclosing_scopes(self) -> "tuple[Branch, ...]":
        """The root, and then each list that this leaf lies in."""
        return tuple(each for each in reversed(self.ancestors) if each.length is not None or not each.ancestors)

    @cached_property
    def label_holders(self) -> "tuple[RequestBase, ...]":
        """The leaves whose labels the model can see and which name this one's vocabulary. It may be among them."""
        if self.vocabulary_name is None:
            return ()
        leaves = (node for node in self.ancestors[-1].walk() if isinstance(node, RequestBase) and node.active)
        return tuple(leaf for leaf in leaves if leaf.vocabulary_name == self.vocabulary_name and not leaf.always_hidden)

    @cached_property
    def matched_leaves(self) -> "tuple[RequestBase, ...]":
        """The holders that this leaf's labels are compared with: those above it, and earlier ones in its own item."""
        if not self.label_holders or self.always_hidden:
            return ()
        *above, own = (scope.address for scope in self.enclosing_scopes)
        earlier = takewhile(lambda leaf: leaf.address != self.address, self.label_holders)
        beside = [leaf for leaf in earlier if leaf.enclosing_scopes[-1].address == own]
        return (*(leaf for leaf in self.label_holders if leaf.enclosing_scopes[-1].address in above), *beside)

    def references(self) -> tuple[str, ...]:
        """The addresses of the leaves whose input this field reads, as `context.references[address]`.

        Each is another active leaf, directly in this field's branch or in one that encloses it.
        """
        return ()

    def post_bind_validate(self) -> None:
        """Check options against the bound tree, and raise ValueError if they do not fit."""


class Branch(Node):
    """A list or map of items if it has a `length`, and otherwise a struct. Its other keywords are its fields.

    Attributes:
        length: The most items to keep of one list.
        overflow: Keep the last items ("tail") or the first ("head"), or refuse a longer list ("error").
        order_by: The key in each item, or the tuple of keys, to sort a list by before overflow. It need not be a field.
        descending: Sort from the greatest key to the least.
        fields: Fields under any name, including those that are not Python identifiers.
        mask: As for a leaf, but it selects whole items, with everything in them.
        embed: Write each item's embedding in predictions.
    """

    type: Literal["branch"] = "branch"
    length: Annotated[Count, pydantic.Field(le=MAX_LENGTH)] | None = None
    overflow: Overflow = "tail"
    order_by: Query | None = None
    descending: pydantic.StrictBool = False
    fields: dict[str, pydantic.SerializeAsAny[Node]]

    _takes_fields: ClassVar[bool] = True

    def __init__(self, /, *unnamed: Never, **given: Any) -> None:
        fields, options = split(given)
        Options.__init__(self, *unnamed, **options, fields=fields)

    @pydantic.model_validator(mode="after")
    def check_order(self) -> Self:
        if self.order_by is not None and self.length is None:
            raise ValueError("order_by= sorts a list, and a Branch without a length is a struct. Give it length=.")
        if self.descending and self.order_by is None:
            raise ValueError("descending=True has nothing to sort by. Name a key with order_by=.")
        return self

    @cached_property
    def order_leaves(self) -> tuple[RequestBase, ...]:
        """The schema's active leaves that read the data that `order_by` does, or a part of it, or more."""
        if self.order_by is None:
            return ()
        key = (*source_path(self), *map(str, keys_of(self.order_by)))
        leaves = (node for node in self.ancestors[-1].walk() if isinstance(node, RequestBase) and node.active)
        return tuple(leaf for leaf in leaves if all(a == b for a, b in zip(key, source_path(leaf), strict=False)))

    @cached_property
    def leaves(self) -> tuple[RequestBase, ...]:
        """The active leaves directly in this branch."""
        return tuple(node for node in self.fields.values() if isinstance(node, RequestBase) and node.active)

    @cached_property
    def groups(self) -> tuple[tuple[RequestBase, ...], ...]:
        """The leaves that are embedded together, by datatype: inputs that no mask reaches and nothing else reads."""
        below = (node for node in self.walk() if isinstance(node, RequestBase) and node.active)
        referred = {address for leaf in below for address in leaf.references()}
        groups: dict[str, list[RequestBase]] = {}
        for leaf in self.leaves:
            plain = not (leaf.reaching_masks or leaf.embed or leaf.references() or leaf.address in referred)
            if plain and leaf.extension.packed and "Group" in leaf.extension.components:
                groups.setdefault(leaf.type, []).append(leaf)
        return tuple(map(tuple, groups.values()))

    @cached_property
    def ungrouped(self) -> tuple[RequestBase, ...]:
        grouped = {leaf.address for group in self.groups for leaf in group}
        return tuple(leaf for leaf in self.leaves if leaf.address not in grouped)

    @cached_property
    def branches(self) -> "tuple[Branch, ...]":
        return tuple(node for node in self.fields.values() if isinstance(node, Branch))

    def walk(self) -> Iterator[Node]:
        """This branch and everything in it, parents first."""
        yield self
        for node in self.fields.values():
            yield from node.walk() if isinstance(node, Branch) else (node,)

    def _placed(self, address: Address, parent: "Branch | None") -> Self:
        if len(address.names) > MAX_DEPTH:
            raise SchemaError.at(address, f"branches nest at most {MAX_DEPTH} deep. Reach through structs with query=.")
        branch = super()._placed(address, parent)
        branch.__dict__["fields"] = {
            name: node._placed(address.child(name), branch) for name, node in self.fields.items()
        }
        return branch


def source_path(node: Node) -> tuple[str | None, ...]:
    """The keys from a record to the node's data, with None for each step into a list."""
    if not node.ancestors:
        return ()
    step = (None,) if isinstance(node, Branch) and node.length is not None else ()
    return (*source_path(node.parent), *map(str, node.source_keys), *step)


def _declares_field(value: object) -> bool:
    return isinstance(value, Node) or (inspect.isclass(value) and issubclass(value, Node))


def split(given: dict[str, Any]) -> tuple[dict[str, Node], dict[str, Any]]:
    """Sort keywords into fields and options by their values, so that no name is reserved."""
    fields = {name: value for name, value in given.items() if _declares_field(value)}
    options = {name: value for name, value in given.items() if name not in fields}
    named = options.pop("fields", {})
    if not isinstance(named, dict):
        raise SchemaError(f"fields= takes a dict from names to datatypes, not a {named.__class__.__name__}.")
    if twice := sorted(fields.keys() & named.keys()):
        raise SchemaError(f"The field {twice[0]!r} is both a keyword and in fields=. Declare it once.")
    return {name: node_from(name, value) for name, value in {**fields, **named}.items()}, options


def node_from(name: object, value: Any) -> Node:
    """A node from a class, an instance, or the dict that one was saved as."""
    if not isinstance(name, str) or not name:
        raise SchemaError(
            f"A field's name is a string that is not empty, unlike {name!r}. Name its source with query=."
        )
    try:
        if isinstance(value, dict) and isinstance(value.get("type"), str):
            value = (Branch if value["type"] == "branch" else datatype(value["type"]))(**value)
        elif inspect.isclass(value) and _declares_field(value):
            value = value()
    except SchemaError as error:
        raise SchemaError(f"In the field {name!r}: {error}") from None
    if not isinstance(value, Node):
        raise SchemaError(f"The field {name!r} is {value!r:.80}. A field is a datatype or a Branch.")
    return value
