"""A whole schema: the bound tree of nodes, and the size of the network that reads it."""

import json
from collections.abc import Mapping
from functools import cached_property
from typing import Annotated, Any, ClassVar, Self

import pydantic

from relflow.address import Address
from relflow.errors import PluginError, RelflowError, SchemaError, closest
from relflow.plugins.advice import Role
from relflow.schema.nodes import Branch, Node, RequestBase, split
from relflow.schema.options import Count, Options, keys_of

MAX_NODES = 10_000
#: The second edition added the last item and weighted sums to the pools, and the direct path from label counts.
#: In the third, the items that `length` cuts off still count in their list's size, and for `exclude_seen`.
#: The fourth has no direct path from label counts to a number, where it cost 3% on Formula 1's validation rows.
EDITION = 4

PRESETS: dict[str, dict[str, int]] = {
    "xs": {"d_model": 64, "n_layers": 0, "n_heads": 4},
    "sm": {"d_model": 128, "n_layers": 1, "n_heads": 4},
    "md": {"d_model": 256, "n_layers": 2, "n_heads": 8},
    "lg": {"d_model": 384, "n_layers": 3, "n_heads": 8},
    "xl": {"d_model": 512, "n_layers": 4, "n_heads": 8},
}


class Schema(Options):
    """What a model reads and predicts, and its size. It takes the same keywords as `Model`, and has no weights.

    Attributes:
        d_model: The network's width: the length of the vector that stands for a value, an item or a record.
        n_layers: Layers of self-attention among a branch's items. With 0, items are only pooled.
        n_heads: Heads in attention and in pooling. It must divide `d_model`.
        batch_size: Records in one training step, for each process that trains.
        batch_items: The most items to compute at once. A batch with more is computed in parts.
        seed: Decides the initial weights.
        embed: Write each record's embedding in predictions.
        dropout: The dropout rate just before each target is predicted.
        edition: The design of the network. A saved model keeps the one that it was built with.
    """

    d_model: Annotated[Count, pydantic.Field(le=4096)] = 64
    n_layers: Annotated[int, pydantic.Field(ge=0, le=64)] = 0
    n_heads: Count = 4
    batch_size: Count = 128
    batch_items: Count = 100_000
    seed: int = 0
    embed: bool = False
    dropout: Annotated[float, pydantic.Field(ge=0.0, lt=1.0)] = 0.0
    edition: Annotated[int, pydantic.Field(ge=1, le=EDITION)] = EDITION
    fields: dict[str, pydantic.SerializeAsAny[Node]]

    _takes_fields: ClassVar[bool] = True

    def __init__(self, /, **given: Any) -> None:
        fields, options = split(given)
        super().__init__(**options, fields=fields)
        self.__dict__["fields"] = self.root.fields
        self._check()

    @classmethod
    def _title(cls) -> str:
        return "Model"

    @cached_property
    def root(self) -> Branch:
        return Branch(fields=self.fields, embed=self.embed)._placed(Address(), None)

    @cached_property
    def branches(self) -> Mapping[str, Branch]:
        """Every branch by its address, parents first, from the root."""
        return {node.address: node for node in self.root.walk() if isinstance(node, Branch)}

    @cached_property
    def requests(self) -> Mapping[str, Any]:
        """Every leaf, with its datatype's options, by its address. Inactive ones are included."""
        return {node.address: node for node in self.root.walk() if isinstance(node, RequestBase)}

    @cached_property
    def leaves(self) -> tuple[RequestBase, ...]:
        """The active leaves."""
        return tuple(request for request in self.requests.values() if request.active)

    @cached_property
    def targets(self) -> tuple[RequestBase, ...]:
        """The leaves that the model learns to predict."""
        return tuple(leaf for leaf in self.leaves if leaf.reconstructed)

    @cached_property
    def written(self) -> frozenset[str]:
        """The addresses of the nodes that predictions have anything to say about."""
        return frozenset(node.address for node in self.root.walk() if _writes(node))

    @cached_property
    def vocabularies(self) -> Mapping[str, tuple[RequestBase, ...]]:
        """The active leaves that name each shared vocabulary."""
        names = dict.fromkeys(leaf.vocabulary_name for leaf in self.leaves if leaf.vocabulary_name is not None)
        return {name: tuple(leaf for leaf in self.leaves if leaf.vocabulary_name == name) for name in names}

    @cached_property
    def counted(self) -> Mapping[str, tuple[RequestBase, ...]]:
        """For each input in a list: the record's own targets that the counts of its labels, if any, add to."""
        targets = tuple(
            leaf
            for leaf in self.targets
            if len(leaf.enclosing_scopes) == 1 and leaf.extension.components["Decoder"].score_member
        )
        inputs = (leaf for leaf in self.leaves if len(leaf.enclosing_scopes) > 1 and not leaf.always_hidden)
        tasks = {leaf.address: leaf.extension.components["Decoder"].task for leaf in targets}
        by_labels = tuple(leaf for leaf in targets if self.edition < 4 or tasks[leaf.address] in (None, "binary"))
        paths = {
            leaf.address: by_labels if leaf.extension.features in ("label", "labels") else targets for leaf in inputs
        }
        return {address: own for address, own in paths.items() if own and self.edition > 1}

    @cached_property
    def kinds(self) -> frozenset[str]:
        """The inputs of lists that a sibling refers to. If one has labels, they say what kind of item each is."""
        lists = (branch for branch in self.branches.values() if branch.length is not None and self.edition > 1)
        referred = (
            (branch, self.requests[each]) for branch in lists for leaf in branch.leaves for each in leaf.references()
        )
        return frozenset(leaf.address for branch, leaf in referred if leaf.parent is branch and not leaf.always_hidden)

    @property
    def counts_cut_items(self) -> bool:
        """Whether the items that `length` cuts off are a part of the count that a list's summary is given."""
        return self.edition > 2

    def uncut_holders(self, target: RequestBase) -> tuple[RequestBase, ...]:
        """The fields in lists whose labels `target` must never give, even those of items that `length` cuts off."""
        excludes = self.counts_cut_items and target.value_for(Role.excludes_held)
        return tuple(leaf for leaf in target.label_holders if len(leaf.enclosing_scopes) > 1) if excludes else ()

    @cached_property
    def read_uncut(self) -> Mapping[str, RequestBase]:
        """The `uncut_holders` of all targets, by address."""
        return {leaf.address: leaf for target in self.targets for leaf in self.uncut_holders(target)}

    def holds(self, leaf: RequestBase) -> bool:
        """Whether the model needs to know which labels a field's items have."""
        named = leaf.vocabulary_name is not None or (leaf.extension.features == "labels" and not leaf.always_hidden)
        return named or leaf.address in self.counted or leaf.address in self.kinds

    @cached_property
    def columns(self) -> frozenset[str]:
        """The columns of the data that this schema reads."""
        return frozenset(_columns(self.root))

    def leaf(self, address: str) -> RequestBase:
        """The active leaf at `address`, or an error that offers the nearest."""
        request: RequestBase | None = self.requests.get(address)
        if request is None or not request.active:
            hint = closest(address, (leaf.address for leaf in self.leaves))
            raise SchemaError(f"{address} is not an active leaf of this model.{hint}")
        return request

    def to_json(self) -> str:
        """The schema with every option resolved."""
        return self.model_dump_json(indent=2)

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        """The schema that `to_json` wrote. Datatypes are looked up by name among those available now."""
        try:
            return cls(**json.loads(text))
        except (json.JSONDecodeError, UnicodeDecodeError, RecursionError, TypeError) as error:
            raise SchemaError(f"This is not a schema as to_json() writes one: {error}") from error

    def _check(self) -> None:
        if self.d_model % self.n_heads:
            raise SchemaError(f"n_heads={self.n_heads} must divide d_model={self.d_model}. Change one of them.")
        if len(self.branches) + len(self.requests) > MAX_NODES:
            raise SchemaError(f"A schema has at most {MAX_NODES:,} fields. Gather columns of one kind into a list.")
        if not self.leaves:
            raise SchemaError("The model has no active leaf. Declare a field: Model.xs(name=<a datatype>).")
        for branch in self.branches.values():
            _check_order(branch)
            clash = branch.fields.get("embedding")
            if branch.embed and clash is not None and _writes(clash):
                raise SchemaError.at(
                    clash.address,
                    f"its output clashes with the embedding of {branch.address}. "
                    "Rename the field, and keep its source with query='embedding'.",
                )
        for leaf in self.leaves:
            _check_leaf(leaf)


def preset(name: str, declared: dict[str, Any]) -> Schema:
    """A schema of a standard size, which its own options override."""
    fields, options = split(declared)
    return Schema(**(PRESETS[name] | options), fields=fields)


def _check_order(branch: Branch) -> None:
    """An item's place tells of its key. Only one that is removed, or hidden with its whole list, can do without."""
    above = {each.address for each in branch.ancestors}
    for leaf in branch.order_leaves:
        for node in (leaf, *leaf.ancestors):
            masks = [mask for mask in node.mask if node is not branch or not mask.skip or mask.reconstruct]
            if masks and node.address not in above:
                raise SchemaError.at(
                    branch.address,
                    f"order_by={branch.order_by!r} reads the source of {leaf.address}, which the "
                    f"mask on {node.address} hides, so the order of the items would give the value away. "
                    "Order by another key, or mask only the other fields.",
                )


def _check_leaf(leaf: RequestBase) -> None:
    if not hasattr(leaf, "extension"):
        raise PluginError.at(
            leaf.address, f"{type(leaf).__name__} is not registered. Decorate it with Extension.register."
        )
    leaf.extension.check(leaf.address, reconstructed=leaf.reconstructed, embedded=leaf.embed)
    try:
        _check_references(leaf)
        leaf.post_bind_validate()
    except RelflowError:
        raise
    except ValueError as error:
        raise SchemaError.at(leaf.address, f"{error}") from error


def _check_references(leaf: RequestBase) -> None:
    references = leaf.references()
    if not isinstance(references, tuple | list) or not all(isinstance(address, str) for address in references):
        raise leaf.extension.fault(
            f"Request.references returned {references!r:.80}. Return a tuple of addresses.", leaf.address
        )
    for address in references:
        reachable = [each.address for branch in leaf.ancestors for each in branch.leaves if each is not leaf]
        if address not in reachable:
            raise ValueError(
                f"it cannot refer to {address!r}.{closest(address, reachable)} "
                "Give the address of another active leaf in its own branch, or in a branch that encloses it."
            )


def _writes(node: Node) -> bool:
    if isinstance(node, Branch):
        return node.embed or any(map(_writes, node.fields.values()))
    return isinstance(node, RequestBase) and node.active and (node.embed or node.reconstructed)


def _columns(branch: Branch) -> set[str]:
    paths = [node.source_keys for node in (*branch.leaves, *branch.branches)]
    paths += [keys_of(mask.query) for node in (branch, *branch.leaves) for mask in node.mask if mask.query is not None]
    # A struct branch with query=() groups columns of its parent.
    groups = [child for child in branch.branches if not child.source_keys]
    return {str(path[0]) for path in paths if path}.union(*map(_columns, groups))
