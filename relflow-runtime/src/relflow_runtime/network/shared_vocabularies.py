"""Joins the vocabularies of the fields that name the same one."""

from collections.abc import Iterable, Mapping

from relflow.errors import SchemaError
from relflow.growth.table import Table
from relflow.growth.vocabulary import Vocabulary
from relflow.schema.tree import Schema
from relflow_runtime.network.leaf import LeafNetwork


def share(schema: Schema, leaves: Mapping[str, LeafNetwork], previous: Mapping[str, LeafNetwork]) -> None:
    """Make each named vocabulary one. The `previous` leaves were in use just now, so their rows are the latest.

    If this fails, nothing has changed.
    """

    def precedence(member: LeafNetwork) -> tuple[int, bool]:
        own, address = _vocabulary(member), member.leaf.address
        return -len(own), not (address in previous and own.continues(previous[address].vocabulary))

    groups = [
        sorted((leaves[leaf.address] for leaf in members), key=precedence) for members in schema.vocabularies.values()
    ]
    for first, *others in groups:
        for other in others:
            _require_fit(other, first)
    for leaf in schema.leaves:
        if (vocabulary := leaves[leaf.address].vocabulary) is not None:
            vocabulary.rename(leaf.vocabulary_name, leaf.address)
    for group in groups:
        rows: dict[tuple[str, int, float], Table] = {}
        for member in group:
            for name, table in shared_tables(member).items():
                # Tables of one name, width and scale have one meaning.
                table.share(rows.setdefault((name, table.weight.shape[1], table.std), table))
        Vocabulary.join([_vocabulary(member) for member in group])
    freeze_shared_rows(leaves.values())


def shared_tables(leaf: LeafNetwork) -> dict[str, Table]:
    """The tables whose rows other fields may have too, by their names in the leaf. A decoder's stay its own.

    So do statistics, which follow the field's own values.
    """
    if leaf.leaf.vocabulary_name is None:
        return {}
    modules = leaf.embedder.named_modules(prefix="embedder")
    learned = ((name, each) for name, each in modules if isinstance(each, Table) and each.learned)
    return {name: each for name, each in learned if _vocabulary(leaf).grows(each)}


def freeze_shared_rows(leaves: Iterable[LeafNetwork]) -> None:
    """Let shared rows train only while none of their fields is frozen, which a field's own gate tells."""
    weights = [(table.weight, leaf.gate.requires_grad) for leaf in leaves for table in shared_tables(leaf).values()]
    frozen = {id(weight) for weight, trains in weights if not trains}
    for weight, _ in weights:
        weight.requires_grad = id(weight) not in frozen


def _vocabulary(leaf: LeafNetwork) -> Vocabulary:
    assert leaf.vocabulary is not None
    return leaf.vocabulary


def _require_fit(leaf: LeafNetwork, first: LeafNetwork) -> None:
    """Labels that a field has must have come from one vocabulary with the first's, under whatever name."""
    own, shared = _vocabulary(leaf), _vocabulary(first)
    if len(own) and not (own.name is not None and own.name == shared.name and own.begins(shared)):
        raise SchemaError(
            f"{leaf.leaf.address} and {first.leaf.address} have each learned labels of their own, so they cannot share "
            f"the vocabulary {leaf.leaf.vocabulary_name!r}. Discard those of one, with reset=True or reset()."
        )
