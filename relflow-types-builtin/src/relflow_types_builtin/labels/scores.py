"""Scores queries against a vocabulary's labels, a bounded block at a time."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import pyarrow as pa
import torch
from torch import Tensor

import relflow as rf
from relflow_types_builtin.labels.held_labels import Pointed
from relflow_types_builtin.labels.options import LabelRequest

_SCORES_AT_ONCE = 2**22
#: Queries that share their candidates. All their answers are among those, so the cost of a group is quadratic.
GROUP = 256


@dataclass(frozen=True)
class Scorer:
    """A label's logit is its key times the query, on top of a prior that comes from its exposures."""

    vocabulary: rf.Vocabulary
    keys: Callable[[Tensor], Tensor]  # from (labels,) slots to (labels, width)
    prior: Callable[[Tensor], Tensor]  # from (labels,) exposures to (labels,) logits

    def logits(self, queries: Tensor, slots: Tensor) -> Tensor:
        """`(queries, slots)`."""
        return (queries @ self.keys(slots).T).float() + self.priors(slots)

    def paired(self, queries: Tensor, slots: Tensor) -> Tensor:
        """The logit of each query for its own slot."""
        return (queries * self.keys(slots)).sum(1).float() + self.priors(slots)

    def priors(self, slots: Tensor) -> Tensor:
        return self.prior(self.vocabulary.exposures[slots.cpu()]).to(slots.device, torch.float32)

    def candidates(self, truths: Tensor, request: LabelRequest) -> tuple[Tensor, Tensor]:
        """The slots that a training step scores, ascending, and how many labels each stands for.

        A drawn label is weighted by the inverse of its chance to be drawn, so a weighted sum over the
        candidates is an unbiased estimate of the sum over the vocabulary.
        """
        size, device = len(self.vocabulary), truths.device
        if request.sample_above is None or size <= request.sample_above:
            return torch.arange(size, device=device), torch.ones(size, device=device)
        # The uniform draws bound the weight of a rare label. Labels that other fields admitted may be all there are.
        total = self.vocabulary.total
        uniform = (request.negatives + 3) // 4 if total else request.negatives
        frequent = request.negatives - uniform
        slots = torch.cat([truths.cpu(), self.vocabulary.sample(frequent), torch.randint(size, (uniform,))]).unique()
        shares = self.vocabulary.exposures[slots].double() / max(total, 1)
        chance = 1 - (1 - shares) ** frequent * (1 - 1 / size) ** uniform
        weights = torch.where(torch.isin(slots, truths.cpu()), 1.0, 1 / chance)
        return slots.to(device), weights.to(device, torch.float32)

    def blocks(self, queries: Tensor, pointed: Pointed) -> Iterator[tuple[Tensor, Tensor]]:
        """The logit of every label, known or held, once: pairs of labels and `(queries, labels)` logits."""
        size = max(1, _SCORES_AT_ONCE // max(len(queries), queries.shape[1]))
        for start in range(0, len(self.vocabulary), size):
            slots = torch.arange(start, min(start + size, len(self.vocabulary)), device=queries.device)
            yield slots, pointed.without_held(slots, self.logits(queries, slots))
        if pointed.held.shape[1]:
            yield pointed.labels, pointed.logits

    def answers(self, queries: Tensor, pointed: Pointed, owners: Tensor, truths: Tensor) -> Tensor:
        """The logit of each truth for the query that owns it. Each is known, or held by that query's record."""
        columns = pointed.find(owners, truths)
        held = columns >= 0
        logits = pointed.logits.new_empty(len(truths))
        logits[held] = pointed.logits[owners[held], columns[held]]
        logits[~held] = self.paired(queries[owners[~held]], truths[~held])
        return logits


class Best:
    """The `k` highest logits of each query among the blocks so far, and their slots."""

    def __init__(self, queries: Tensor, k: int) -> None:
        self.k = k
        self.logits = queries.new_zeros(len(queries), 0, dtype=torch.float32)
        self.slots = queries.new_zeros(len(queries), 0, dtype=torch.int64)

    def update(self, slots: Tensor, logits: Tensor) -> None:
        """`slots` are those of a block: `(labels,)`, or `(queries, labels)` held ones."""
        top, places = self._highest(logits, stable=slots.ndim == 2)
        merged, candidates = (
            torch.cat([self.logits, top], dim=1),
            torch.cat([self.slots, slots.expand_as(logits).gather(1, places)], dim=1),
        )
        self.logits, order = self._highest(merged, stable=slots.ndim == 2)
        self.slots = candidates.gather(1, order)

    def _highest(self, logits: Tensor, stable: bool) -> tuple[Tensor, Tensor]:
        if not stable:
            return logits.topk(min(self.k, logits.shape[1]), dim=1)
        # Labels that one item holds can tie, and `topk` orders ties by the padding, which other rows decide.
        values, places = logits.sort(dim=1, descending=True, stable=True)
        return values[:, : self.k], places[:, : self.k]

    @property
    def named(self) -> Tensor:
        """Where there is a label. With `exclude_seen` there may be fewer than `k`."""
        return self.logits > -torch.inf


def ranking_metrics(hits: Tensor, relevant: Tensor, k: int) -> dict[str, Tensor]:
    """Recall and NDCG for each query, from `(queries, <= k)` hits in rank order and how many answers it has."""
    gains = 1 / torch.arange(2, k + 2, device=hits.device).log2()
    ideal = gains.cumsum(0)[relevant.clamp(max=k) - 1]
    return {f"recall_at_{k}": hits.sum(1) / relevant, f"ndcg_at_{k}": (hits * gains[: hits.shape[1]]).sum(1) / ideal}


def entry_type(vocabulary: rf.Vocabulary) -> pa.StructType:
    return pa.struct({"value": vocabulary.label_type, "probability": pa.float32()})


def entries(
    vocabulary: rf.Vocabulary, prediction: rf.Prediction, slots: Tensor, probabilities: Tensor, kept: Tensor
) -> pa.Array:
    """For each query, a list of `{value, probability}` with the labels that are `kept`."""
    sizes = kept.sum(1)
    members = [vocabulary.take(slots[kept], prediction.new_labels), probabilities[kept].cpu().numpy()]
    offsets = torch.cat([sizes.new_zeros(1), sizes.cumsum(0)]).int().cpu().numpy()
    return pa.ListArray.from_arrays(offsets, pa.StructArray.from_arrays(members, fields=list(entry_type(vocabulary))))
