"""The vectors of grouped fields. Each is what `LeafNetwork` gives: a gate times the content's and the state's."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from relflow.contracts import checks
from relflow.growth.table import rows_of
from relflow.runtime.network.layout import LabelInput, ValueInput
from relflow.runtime.network.leaf import LeafNetwork
from relflow.tokens import Tokens


def group_of(leaves: Sequence[LeafNetwork]) -> Any:
    """The datatype's Group for these leaves."""
    return leaves[0].leaf.extension.components["Group"]([leaf.embedder for leaf in leaves])


def _gates_and_states(leaves: Sequence[LeafNetwork]) -> tuple[Tensor, Tensor]:
    """`(fields, 1, d_model)` gates, and `(fields, states, d_model)` vectors."""
    return torch.stack([leaf.gate for leaf in leaves]).unsqueeze(1), torch.stack([leaf.states for leaf in leaves])


def value_vectors(leaves: Sequence[LeafNetwork], given: ValueInput) -> Tensor:
    """`(items, d_model)` sums over the fields, or for shared values `(fields * values, d_model)` rows."""
    gates, states = _gates_and_states(leaves)
    with checks.calling(leaves[0].leaf, "Group"):
        group = group_of(leaves)
        features, weights = group.features(given.content), group.weights()
    checks.linear_group(leaves[0].leaf, features, weights, given.content.shape, gates.shape[2])
    if given.nulls:
        features = features * given.states[..., :1]
    # A state is one more feature.
    features, weights = (
        torch.cat([features, given.states], dim=2).to(weights.dtype),
        torch.cat([weights, states], dim=1),
    )
    if given.shared:
        return torch.bmm(features.transpose(0, 1), weights * gates).flatten(0, 1)
    return features.flatten(1) @ (weights * gates).flatten(0, 1)


def label_rows(leaves: Sequence[LeafNetwork], given: LabelInput) -> list[Tensor]:
    """The rows of the known labels, and those of each field's states."""
    gates, states = _gates_and_states(leaves)
    with checks.calling(leaves[0].leaf, "Group"):
        rows = rows_of(group_of(leaves).tables(), given.slots, given.sizes, given.fields)
    gate, states = gates.view(len(leaves), -1), states * gates
    valued = states[:, Tokens.valued]
    if len(leaves) > 1:
        gate, valued = gate.index_select(0, given.fields), valued.index_select(0, given.fields)
    return [torch.addcmul(valued, rows, gate), states.flatten(0, 1)]
