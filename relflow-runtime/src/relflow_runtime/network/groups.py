"""The vectors of grouped fields. Each is what `LeafNetwork` gives: a gate times the content's and the state's."""

from collections.abc import Sequence

import torch
from torch import Tensor

from relflow.datatype import checks
from relflow.growth.table import rows_of
from relflow.tokens import VALUED
from relflow_runtime.network.layout import LabelInput, ValueInput
from relflow_runtime.network.leaf import LeafNetwork


class GroupNetwork:
    """Some leaves of one branch, and their datatype's Group. Every weight stays in its leaf."""

    def __init__(self, leaves: Sequence[LeafNetwork]) -> None:
        self.leaves, self.first = leaves, leaves[0].leaf
        with checks.calling(self.first, "Group"):
            self.group = self.first.extension.components["Group"]([leaf.embedder for leaf in leaves])

    def _gates_and_states(self) -> tuple[Tensor, Tensor]:
        """Gates that broadcast as `(fields, 1, d_model)`, and `(fields, states, d_model)` vectors."""
        if len(self.leaves) == 1:
            return self.leaves[0].gate, self.leaves[0].states.unsqueeze(0)
        gates, states = (
            torch.stack([leaf.gate for leaf in self.leaves]),
            torch.stack([leaf.states for leaf in self.leaves]),
        )
        return gates.unsqueeze(1), states

    def values(self, given: ValueInput) -> Tensor:
        """`(items, d_model)` sums over the fields, or for shared values `(fields * values, d_model)` rows."""
        gates, states = self._gates_and_states()
        with checks.calling(self.first, "Group"):
            features, weights = self.group.features(given.content), self.group.weights()
        checks.linear_group(self.first, features, weights, given.content.shape, gates.shape[-1])
        if given.nulls:
            features = features * given.states[:, :1]
        # A state is one more feature.
        features = torch.cat([features, given.states], dim=1)
        features = features if features.dtype == weights.dtype else features.to(weights.dtype)
        weights = torch.cat([weights, states], dim=1) * gates
        if given.shared:
            return torch.bmm(features.transpose(1, 2), weights).flatten(0, 1)
        return features.flatten(0, 1).t().mm(weights.flatten(0, 1))

    def labels(self, given: LabelInput) -> list[Tensor]:
        """The rows of the known labels, and those of each field's states."""
        with checks.calling(self.first, "Group"):
            rows = rows_of(self.group.tables, given.slots, given.sizes, given.fields)
        if len(self.leaves) == 1:
            gate: Tensor = self.leaves[0].gate
            states = self.leaves[0].states * gate
            return [torch.addcmul(states[VALUED], rows, gate), states]
        gates, states = self._gates_and_states()
        states = states * gates
        gate, valued = (each.index_select(0, given.fields) for each in (gates.squeeze(1), states.select(1, VALUED)))
        return [torch.addcmul(valued, rows, gate), states.flatten(0, 1)]
