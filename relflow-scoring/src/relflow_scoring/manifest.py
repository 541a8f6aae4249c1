"""The manifest, checked and compiled once into the nodes and readers that every prediction uses."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from relflow_scoring.drift import Training
from relflow_scoring.errors import ModelFileError
from relflow_scoring.graph import Graph
from relflow_scoring.manifest_entry import DamagedError, Entry, Keys
from relflow_scoring.outputs import Member, member_of
from relflow_scoring.readers import Reader, Times, reader_of
from relflow_scoring.vocabularies import Vocabulary

FORMAT = 2
#: Far more than any model has, and far less than would exhaust Python's stack.
MAX_DEPTH = 64


@dataclass(frozen=True)
class Mask:
    query: Keys | None
    skip: bool
    reconstruct: bool


class Node:
    def __init__(self, entry: Entry, parent: "Branch | None") -> None:
        self.name: str = entry.get("name", str, None) or ""
        self.address: str = entry.get("address", str)
        self.source = entry.keys("source") or ()
        self.masks = [Mask(m.keys("query"), m.flag("skip"), m.flag("reconstruct")) for m in entry.entries("masks")]
        self.embedding: str | None = entry.get("embedding", str, None)
        self.writes = entry.flag("writes")
        self.reaching: list[Mask] = [*self.masks, *(parent.reaching if parent else ())]
        self.always_hidden = any(mask.query is None for mask in self.reaching)


class Leaf(Node):
    def __init__(self, entry: Entry, parent: "Branch", vocabularies: list[Vocabulary]) -> None:
        super().__init__(entry, parent)
        self.type: str = entry.get("type", str)
        self.state: str | None = entry.get("state", str, None)
        self.states: str | None = entry.get("states", str, None)
        self.readers: list[Reader] = [reader_of(each, entry, vocabularies) for each in entry.entries("inputs")]
        #: For `exclude_seen`: the reader of the labels of all items, cut off or not, and the input for their records.
        self.seen: tuple[Reader, str] | None = None
        if entry.get("seen", dict, None) is not None:
            seen = entry.entry("seen")
            self.seen = reader_of(seen, entry, vocabularies), seen.get("records", str)
        self.members: list[Member] = [member_of(each, vocabularies, MAX_DEPTH) for each in entry.entries("members")]


class Branch(Node):
    def __init__(self, entry: Entry, parent: "Branch | None", vocabularies: list[Vocabulary]) -> None:
        super().__init__(entry, parent)
        self.depth: int = parent.depth + 1 if parent else 0
        if self.depth > MAX_DEPTH:
            raise DamagedError(f"its branches nest more than {MAX_DEPTH} deep")
        self.length = entry.size("length") if parent else None
        self.overflow: str | None = entry.get("overflow", str, None)
        if self.length and self.overflow not in ("tail", "head", "error"):
            raise entry.damaged("overflow")
        self.order_by = entry.keys("order_by")
        self.descending, self.ordered_by_field = entry.flag("descending"), entry.flag("ordered_by_field")
        self.parent: str | None = entry.get("parent", str, None)
        self.counted: str | None = entry.get("counted", str, None)
        self.totals: str | None = entry.get("totals", str, None) if self.length else None
        self.fields: list[Branch | Leaf] = []
        for each in entry.entries("fields"):
            if (kind := each.get("kind", str)) not in ("branch", "leaf"):
                raise each.damaged("kind")
            self.fields.append((Branch if kind == "branch" else Leaf)(each, self, vocabularies))
        self.leaves = [node for node in self.fields if isinstance(node, Leaf)]
        self.branches: list[Branch] = [node for node in self.fields if isinstance(node, Branch)]
        self.written: list[Branch | Leaf] = [node for node in self.fields if node.writes]
        queried = any(mask.query is not None for node in (self, *self.leaves) for mask in node.masks)
        #: Whether this is a struct from whose data a prediction needs nothing.
        self.unread: bool = (
            not (queried or self.length)
            and all(leaf.always_hidden for leaf in self.leaves)
            and all(branch.unread for branch in self.branches)
        )

    def walk(self) -> Iterator["Branch"]:
        yield self
        for branch in self.branches:
            yield from branch.walk()


class Manifest:
    def __init__(self, graph: Graph) -> None:
        if "relflow" not in graph.metadata:
            raise ModelFileError(f"{graph.title} is an ONNX file, but not relflow's. Write one with `relflow export`.")
        try:
            self.document: dict[str, Any] = json.loads(graph.metadata["relflow"])
            entry = Entry(self.document)
            if not 1 <= (found := entry.get("format", int)) <= FORMAT:
                raise ModelFileError(
                    f"{graph.title} has format {found}, and this version reads up to {FORMAT}. Upgrade relflow-scoring."
                )
            if found > 1 and not graph.checked:
                raise DamagedError("it does not end with its checksum")
            self._compile(entry)
            self._match(graph)
        except (DamagedError, ValueError, TypeError, ArithmeticError, RecursionError) as error:
            raise damaged(graph, error) from error

    def _compile(self, entry: Entry) -> None:
        self.vocabularies = [Vocabulary(each) for each in entry.entries("vocabularies")]
        self.root = Branch(entry.entry("root"), None, self.vocabularies)
        self.attends = entry.flag("attends")
        self.widest: int = entry.get("widest", int, None) or 0
        self.provenance: dict[str, Any] = entry.get("provenance", dict, None) or {}
        summary = entry.entry("summary")
        self.summary = {address: Training(summary.entry(address)) for address in summary.content}
        self.input_schema: str = entry.get("input_schema", str)
        self.output_schema: str = entry.get("output_schema", str)
        self.branches = list(self.root.walk())
        self.leaves = [leaf for branch in self.branches for leaf in branch.leaves]
        for leaf in (leaf for leaf in self.leaves if leaf.address in self.summary):
            known = (getattr(reader, "vocabulary", None) for reader in leaf.readers if not reader.member)
            self.summary[leaf.address].vocabulary = next((each for each in known if each is not None), None)

    def _match(self, graph: Graph) -> None:
        """Refuse a manifest that does not describe this graph."""
        readers = [reader for leaf in self.leaves for reader in leaf.readers]
        given = {"records", *(name for reader in readers for name in reader.names())}
        given |= {leaf.state for leaf in self.leaves if leaf.state}
        given |= {name for branch in self.branches for name in (branch.parent, branch.counted, branch.totals) if name}
        given |= {name for leaf in self.leaves if leaf.seen for name in (*leaf.seen[0].names(), leaf.seen[1])}
        for name in graph.inputs - given:
            raise DamagedError(f"nothing gives the input {name!r:.80}")
        wanted = {node.embedding for node in (*self.branches, *self.leaves)} | {leaf.states for leaf in self.leaves}
        wanted |= {name for leaf in self.leaves for member in leaf.members for name in member.outputs()}
        for absent in wanted - {None, *graph.outputs}:
            raise DamagedError(f"the graph has no output {absent!r:.80}")
        if len({node.address for node in (*self.branches, *self.leaves)}) < len(self.branches) + len(self.leaves):
            raise DamagedError("two fields have one address")
        for branch in self.branches:
            self._match_times(branch)

    def _match_times(self, branch: Branch) -> None:
        around = [each for each in self.branches if branch in each.walk()]
        known = {r.name for each in around for leaf in each.leaves for r in leaf.readers if isinstance(r, Times)}
        for reader in (reader for leaf in branch.leaves for reader in leaf.readers):
            if isinstance(reader, Times) and reader.like not in (None, *known):
                raise DamagedError(f"no input of times encloses {reader.name!r:.80} under the name {reader.like!r:.80}")


def damaged(graph: Graph, error: Exception) -> ModelFileError:
    return ModelFileError(f"{graph.title} is damaged: {error!s:.400}. Export the model again.")
