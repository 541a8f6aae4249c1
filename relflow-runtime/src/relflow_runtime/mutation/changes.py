"""Changes to the schema of a model that has been trained."""

from abc import abstractmethod
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any, Self

from relflow.errors import SchemaError, TrainingError
from relflow.schema import edits
from relflow.schema.nodes import Node
from relflow.schema.selection import Selector, enclosed, matching, required
from relflow.schema.tree import Schema
from relflow_runtime.blend.module import Blend
from relflow_runtime.mutation.shelf import Shelf
from relflow_runtime.mutation.transplant import Parts, forget_misfits, invalidated, transplant
from relflow_runtime.network.network import Network
from relflow_runtime.network.shared_vocabularies import freeze_shared_rows
from relflow_runtime.preprocessing.last_fit import TrainedWith


class Mutable:
    """The methods of `Model` that change its schema.

    A selector is an address, a node, a datatype or Branch, a predicate on nodes, or an iterable of those.
    """

    network: Network
    blend: Blend
    shelf: Shelf
    trained_with: TrainedWith
    _overrides = 0

    @property
    @abstractmethod
    def schema(self) -> Schema: ...

    @property
    @abstractmethod
    def idle(self) -> bool:
        """Whether nothing is running the model."""

    def select(
        self, *selectors: Selector, within: "Selector | None" = None, where: "Selector | None" = None
    ) -> tuple[Node, ...]:
        """The nodes that any of `selectors` matches, or all of them, in schema order.

        Args:
            *selectors: Each is an address, a datatype, `rf.Branch`, a function from a node to a bool, or a list of
                those. Only "/" selects the root.
            within: Keep only the nodes inside these branches, at any depth.
            where: Keep only the nodes that this matches too.
        """
        nodes = matching(self.schema, selectors) if selectors else tuple(self.schema.root.walk())
        if within is not None:
            outer = {node.address for node in required(self.schema, within)}
            nodes = tuple(node for node in nodes if any(branch.address in outer for branch in node.ancestors))
        return nodes if where is None else matching(self.schema, where, among=nodes)

    def update(self, selector: Selector, /, *, reset: bool | None = None, **options: Any) -> Self:
        """Set options on the selected nodes. The options of the root, "/", are the model's.

        Args:
            selector: The nodes to change.
            reset: True discards what the nodes have learned. False keeps it, even under an option that it was built
                from, if its shapes still fit. By default it is kept, and such an option is refused.
            **options: As the node's constructor takes them.
        """
        self._require_no_override("update")
        self._update(self._parts(), selector, reset, options)
        return self

    def extend(self, address: "str | Node", /, **fields: Any) -> Self:
        """Add fields to a branch. They change no prediction until they are trained."""
        self._require_no_override("extend")
        branch, *others = required(self.schema, address)
        if others:
            raise SchemaError(f"extend() takes one branch, and {others[0].address} is a second. Pass an address.")
        return self._become(edits.extended(self.schema, branch, fields))

    def delete(self, selector: Selector, /) -> Self:
        """Remove the selected nodes, with all that they hold and have learned."""
        self._require_no_override("delete")
        return self._become(edits.without(self.schema, enclosed(required(self.schema, selector))))

    def reset(self, selector: Selector, /) -> Self:
        """Discard the vocabularies, source types and weights of the selected nodes, and of everything in them."""
        self._require_no_override("reset")
        discarded = enclosed(required(self.schema, selector))
        self._become(self.schema, discarded)
        if "/" in discarded:
            self.trained_with = TrainedWith()
        return self

    @contextmanager
    def override(self, selector: Selector, /, *, reset: bool | None = None, **options: Any) -> Iterator[Self]:
        """`update`, until the block ends.

        Training in the block is kept, except by the nodes that were reset or given another vocabulary.
        """
        self._require_idle("override")
        schema, earlier, members, revision = self.schema, self._parts(), self.blend.members, self.blend.revision
        discarded = self._update(earlier, selector, reset, options)
        # Labels that a field learns apart from the others could not be shared with them again.
        names = {address: leaf.vocabulary_name for address, leaf in self.schema.requests.items()}
        discarded |= {address for address, leaf in schema.requests.items() if leaf.vocabulary_name != names[address]}
        self._overrides += 1
        try:
            yield self
        finally:
            self._overrides -= 1
            left = self.schema
            transplant(self.network, self.shelf, schema, self._parts().restoring(earlier, discarded))
            self.blend.members = members if self.blend.revision == revision else None
            if reset is None:
                forget_misfits(self.shelf, left, schema, kept=earlier.spare)

    def _freeze(self, selectors: tuple[Selector, ...], frozen: bool) -> Self:
        if selectors:
            self._require_idle("freeze" if frozen else "unfreeze")
        parts = self._parts()
        for address in enclosed(node for each in selectors or ("/",) for node in required(self.schema, each)):
            if module := parts.branches.get(address) or parts.leaves.get(address):
                module.requires_grad_(not frozen)
            if address in self.schema.requests:
                self.shelf.frozen[address] = set(parts.spare.get(address, ())) if frozen else set()
        freeze_shared_rows(self.network.leaves.values())
        return self

    def _update(self, parts: Parts, selector: Selector, reset: bool | None, options: dict[str, Any]) -> set[str]:
        """Set the options, and return the addresses whose state was discarded."""
        addresses = dict.fromkeys(str(node.address) for node in required(self.schema, selector))
        schema = edits.updated(self.schema, addresses, options)
        discarded = invalidated(parts, self.schema, schema, addresses, reset)
        self._transplant(schema, parts, discarded)
        return discarded

    def _parts(self) -> Parts:
        return Parts.of(self.network, self.shelf)

    def _become(self, schema: Schema, discarded: Collection[str] = ()) -> Self:
        self._transplant(schema, self._parts(), discarded)
        return self

    def _transplant(self, schema: Schema, parts: Parts, discarded: Collection[str]) -> None:
        before = self.schema
        transplant(self.network, self.shelf, schema, parts.without(discarded))
        self.blend.drop_if_stale(before, schema, discarded)

    def _require_idle(self, verb: str) -> None:
        if not self.idle:
            raise TrainingError(f"{verb}() cannot change a model while a Trainer runs it. Wait until that ends.")

    def _require_no_override(self, verb: str) -> None:
        self._require_idle(verb)
        if self._overrides:
            raise SchemaError(f"{verb}() would be undone when the override ends. Call it outside the `with` block.")
