"""Targets that share a vocabulary: the labels that a record holds are scored from the items that hold them."""

from dataclasses import dataclass
from typing import Any, Self

import torch
from tensordict import TensorDict
from torch import Tensor, nn

import relflow as rf

#: The share of training positions at which the held labels' counts are hidden, so that new labels can be chosen too.
_FEATURE_DROPOUT = 0.2
#: A held label starts with a chance of about one in eight.
HELD_LOGIT_BIAS = -2.0
#: Slots and the numbers of unknown labels lie within half of this on either side of zero.
_KEY_STRIDE = 2**34


def keyed(queries: Tensor, labels: Tensor) -> Tensor:
    """One number for each query and label, which sorts by the query first."""
    return queries * _KEY_STRIDE + labels


class LabelPointer(nn.Module):
    """Core's Pointer, which is also told how often each label has been an answer, and how often it was met at all."""

    def __init__(self, request: rf.RequestBase, d_model: int, vocabulary: rf.Vocabulary) -> None:
        super().__init__()
        self.pointer = rf.Pointer(request, d_model, features=3)
        self._vocabulary = (vocabulary,)  # In a tuple, so that it is not saved a second time.

    def forward(self, pooled: Tensor, held: rf.Held) -> TensorDict:
        candidates = held.candidates
        known = candidates.labels >= 0
        if self.training:
            known = known & (torch.rand(len(pooled), device=pooled.device) >= _FEATURE_DROPOUT)[candidates.positions]
        features = self.features(candidates.labels.clamp(min=0).cpu())
        return candidates.padded(
            self.pointer(pooled, held, features.to(pooled.device) * known[:, None]) + HELD_LOGIT_BIAS
        )

    def features(self, slots: Tensor) -> Tensor:
        (vocabulary,) = self._vocabulary
        shares = [
            counts[slots] * (len(vocabulary) / max(total, 1))
            for counts, total in ((each.exposures, each.total) for each in vocabulary.fields)
        ]
        own = shares[vocabulary.fields.index(vocabulary)]
        return torch.stack([torch.ones_like(own), (own + 0.2).log(), (sum(shares) - own + 0.2).log()], dim=1)


class PointingDecoder(rf.DecoderBase):
    """A decoder of labels, which points if its field names a vocabulary."""

    def __init__(self, schema: rf.Schema, address: rf.Address) -> None:
        super().__init__(schema, address)
        self.d_model = schema.d_model

    def attach(self, embedder: Any) -> None:
        named = self.request.vocabulary_name is not None
        self.pointer = LabelPointer(self.request, self.d_model, embedder.vocabulary) if named else None

    def point(self, pooled: Tensor, held: rf.Held) -> TensorDict:
        assert self.pointer is not None
        pointed: TensorDict = self.pointer(pooled, held)
        return pointed


@dataclass(frozen=True)
class Pointed:
    """For each query, the labels that its record holds. Their logits take the place of the vocabulary's."""

    held: Tensor  # (queries, most) bool
    labels: Tensor
    logits: Tensor  # -inf where nothing is held, and everywhere with `exclude_seen`
    excluded: bool

    @classmethod
    def of(cls, prediction: rf.Prediction, request: Any, offset: float = 0.0) -> Self:
        """For every position of the prediction, flat."""
        payload, count = prediction.payload, prediction.payload["query"].shape[:-1].numel()
        if "held" not in payload:
            none = payload["query"].new_zeros(count, 0, dtype=torch.float32)
            return cls(none.bool(), none.long(), none, excluded=False)
        held, labels, scores = (payload[name].flatten(0, -2) for name in ("held", "held_labels", "held_scores"))
        logits = (scores + offset).masked_fill(~held | request.exclude_seen, -torch.inf)
        return cls(held, labels, logits, request.exclude_seen)

    def __getitem__(self, chosen: Tensor | slice) -> "Pointed":
        return Pointed(self.held[chosen], self.labels[chosen], self.logits[chosen], self.excluded)

    def find(self, queries: Tensor, labels: Tensor) -> Tensor:
        """The column at which each of the `queries` holds its label, or -1."""
        rows, columns = self.held.nonzero(as_tuple=True)
        if not len(rows):
            return torch.full_like(labels, -1)
        keys, wanted = keyed(rows, self.labels[rows, columns]), keyed(queries, labels)
        places = torch.searchsorted(keys, wanted).clamp(max=len(keys) - 1)
        return torch.where(keys[places] == wanted, columns[places], -1)

    def without_held(self, slots: Tensor, logits: Tensor) -> Tensor:
        """The `(queries, slots)` logits of ascending slots, with -inf where the query's record holds the label."""
        if not self.held.numel() or not len(slots):
            return logits
        rows, columns = self.held.nonzero(as_tuple=True)
        labels = self.labels[rows, columns]
        places = torch.searchsorted(slots, labels).clamp(max=len(slots) - 1)
        among = slots[places] == labels
        return logits.index_put((rows[among], places[among]), logits.new_tensor(-torch.inf))
