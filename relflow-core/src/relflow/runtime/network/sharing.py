"""Joins the vocabularies of the fields that name the same one."""

from collections.abc import Collection, Mapping

from relflow.errors import SchemaError
from relflow.growth.table import Table
from relflow.growth.vocabulary import Vocabulary
from relflow.runtime.network.leaf import LeafNetwork
from relflow.schema.tree import Schema


def share(schema: Schema, leaves: Mapping[str, LeafNetwork], seniors: Collection[str]) -> None:
    """Make each named vocabulary one. `seniors` were in use just now, so their rows are the latest.

    If this fails, nothing has changed.
    """
    groups = [[leaves[leaf.address] for leaf in members] for members in schema.vocabularies.values()]
    for group in groups:
        group.sort(key=lambda leaf: (-len(_vocabulary(leaf)), leaf.leaf.address not in seniors))
        for other in group[1:]:
            _require_fit(other, group[0])
    for leaf in schema.leaves:
        if (vocabulary := leaves[leaf.address].vocabulary) is not None:
            vocabulary.rename(leaf.vocabulary_name, leaf.address)
    for group in groups:
        rows: dict[tuple[str, int, float], Table] = {}
        for member in group:
            # Tables of one name, width and scale have one meaning. A decoder's stay its own.
            for name, table in member.embedder.named_modules():
                if isinstance(table, Table) and _vocabulary(member).grows(table):
                    table.share(rows.setdefault((name, table.weight.shape[1], table.std), table))
        Vocabulary.join([_vocabulary(member) for member in group])


def _vocabulary(leaf: LeafNetwork) -> Vocabulary:
    assert leaf.vocabulary is not None
    return leaf.vocabulary


def _require_fit(leaf: LeafNetwork, first: LeafNetwork) -> None:
    own, shared = _vocabulary(leaf), _vocabulary(first)
    if len(own) and not (own.name == shared.name == leaf.leaf.vocabulary_name and own.begins(shared)):
        raise SchemaError(
            f"{leaf.leaf.address} and {first.leaf.address} have each learned labels of their own, so they cannot share "
            f"the vocabulary {leaf.leaf.vocabulary_name!r}. Discard those of one, with reset=True or reset()."
        )
