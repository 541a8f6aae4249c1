"""The tree of an exported model's fields. `rf.Schema` would import their datatypes, and with them torch."""

from collections.abc import Iterator
from typing import Any


class Node:
    """A branch or a leaf, with the attributes of `rf.Branch` and `rf.RequestBase` that the tools read."""

    def __init__(self, entry: dict[str, Any], parent: "Node | None") -> None:
        #: Its part of the manifest.
        self.entry = entry
        self.name: str = entry.get("name") or ""
        self.address: str = entry["address"]
        self.length: int | None = entry.get("length") if parent else None
        self.source_keys: tuple[str | int, ...] = tuple(entry.get("source") or ())
        self.type: str = entry.get("type") or "branch"
        self.parent, self.active = parent, True
        self.ancestors: tuple[Node, ...] = (parent, *parent.ancestors) if parent else ()
        #: The keys from a record to its values. A list adds none.
        self.keys: tuple[str, ...] = (*(parent.keys if parent else ()), *map(str, self.source_keys))
        self.masks: list[dict[str, Any]] = [*(entry.get("masks") or ()), *(parent.masks if parent else ())]
        self.always_hidden = any(mask.get("query") is None for mask in self.masks)
        self.inputs: list[dict[str, Any]] = entry.get("inputs") or []
        self.reconstructed = bool(entry.get("reconstructed"))
        self.enclosing_scopes = tuple(each for each in reversed(self.ancestors) if each.length or not each.ancestors)
        fields = [Node(each, self) for each in entry.get("fields") or ()] if entry.get("kind") != "leaf" else []
        self.fields = fields
        self.leaves = [each for each in fields if each.entry["kind"] == "leaf"]
        self.branches = [each for each in fields if each.entry["kind"] != "leaf"]

    def walk(self) -> Iterator["Node"]:
        """This node and everything in it, parents first."""
        yield self
        for node in self.fields:
            yield from node.walk()

    def references(self) -> tuple[str, ...]:
        return tuple(self.entry.get("references") or ())

    @property
    def label_holders(self) -> list["Node"]:
        return [each for each in self.ancestors[-1].walk() if each.address in (self.entry.get("label_holders") or ())]


class Outline:
    """Stands in for `rf.Schema`, from a manifest that the scorer has checked."""

    def __init__(self, manifest: dict[str, Any]) -> None:
        self.root = Node(manifest["root"], None)
        self.batch_size: int = manifest.get("batch_size") or 1
        self.branches = {node.address: node for node in self.root.walk() if node.entry["kind"] != "leaf"}
        self.leaves = [leaf for branch in self.branches.values() for leaf in branch.leaves]
        self.requests = {leaf.address: leaf for leaf in self.leaves}
        #: Earlier releases did not say how the fields relate.
        self.explainable = all("references" in leaf.entry for leaf in self.leaves)
        self.targets = [leaf for leaf in self.leaves if any(mask.get("reconstruct") for mask in leaf.masks)]

    def leaf(self, address: str) -> Node:
        return self.requests[address]

    def numeric_keys(self) -> list[tuple[str, ...]]:
        """The places where integers and floats are read alike."""
        readings = ((leaf, each) for leaf in self.leaves for each in leaf.inputs if each["kind"] == "numbers")
        return [(*leaf.keys, *map(str, each.get("member") or ())) for leaf, each in readings]
