"""What a decoder is given to score the labels that a record itself holds, and a ready-made way to score them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import cast

import torch
from tensordict import TensorDict
from torch import Tensor, nn
from torch.nn import functional

from relflow.datatype.residual_block import GatedBlock
from relflow.schema.nodes import RequestBase
from relflow.structs.geometry import Movable

#: How a label's items are summarised: their mean, their sum over the root of their count, and the last of them.
SUMMARIES = 3
COUNT_FEATURES = 2


@dataclass(frozen=True, eq=False)
class HeldItems:
    """One field's visible labels, in the order of the data. An item that holds several comes once for each."""

    tokens: Tensor  # (n, d_model) of the items that hold them
    labels: Tensor  # (n,) slots. A label that training never met has a number of its own, from -2 down.
    owners: Tensor  # (n,) the record of each


@dataclass(frozen=True, eq=False)
class Tally(Movable):
    """The held labels beneath one of a target's ancestors, in a bundle for each of its items and each label."""

    members: Tensor | None  # which of all held labels lie beneath it; None stands for all
    bundles: Tensor  # (members,)
    last: Tensor  # (bundles,) the last member of each
    counts: Tensor  # (bundles + 1, COUNT_FEATURES) the log of each count, and one over it; the last bundle is empty
    pairs: Tensor  # (pairs,) the bundle of each


@dataclass(frozen=True, eq=False)
class Candidates(Movable):
    """A pair for each decoded position and each different label that its record holds, by position and then label.

    For a target whose `Role.excludes_held` option is true, the labels of the items that `length` cuts off are
    among them.
    """

    positions: Tensor  # (pairs,)
    labels: Tensor  # (pairs,)
    columns: Tensor  # (pairs,) each pair's place among those of its position
    shape: tuple[int, int]  # the positions, and the most pairs of one
    tallies: tuple[Tally, ...]  # for the root, and for each list around the target

    def padded(self, scores: Tensor) -> TensorDict:
        """`(pairs,)` scores with a row for each position: `held_scores`, `held_labels`, and `held` where they count."""
        named = {
            "held": torch.ones_like(self.labels, dtype=torch.bool),
            "held_labels": self.labels,
            "held_scores": scores,
        }
        places = self.positions, self.columns
        return TensorDict(
            {name: each.new_zeros(self.shape).index_put(places, each) for name, each in named.items()}, self.shape[:1]
        )


@dataclass(frozen=True, eq=False)
class Held:
    """The labels of a target's vocabulary that the model can see in a batch. No hidden or skipped value is here.

    Attributes:
        fields: By the address of each field that shares the vocabulary: its `(n,)` slots as `labels`, the
            `(n, d_model)` `tokens` of the items that hold them, and the record of each as `owners`. It leaves out a
            field that is always hidden or not yet trained, and is empty while the vocabulary is.
        records: `(positions,)`, the record of each decoded position.
        candidates: A pair for each decoded position and each distinct label that its record holds, as `(pairs,)`
            `positions` and `labels`. `candidates.padded(scores)` turns `(pairs,)` scores into a TensorDict with a row
            for each position: `held_scores`, `held_labels`, and `held`, which is false in the padding.
    """

    fields: Mapping[str, HeldItems]
    records: Tensor
    candidates: Candidates


class Pointer(nn.Module):
    """Scores each candidate from the items that hold its label, the position's own vector, and `features` more."""

    def __init__(self, request: RequestBase, d_model: int, features: int = 0) -> None:
        super().__init__()
        width, levels = max(d_model // 2, min(d_model, 32)), range(len(request.enclosing_scopes))
        self.summaries = nn.ModuleList(nn.Linear(d_model, SUMMARIES * width, bias=False) for _ in levels)
        self.counts = nn.ModuleList(nn.Linear(COUNT_FEATURES, width, bias=False) for _ in levels)
        self.query = nn.Linear(d_model, width)
        self.features = nn.Parameter(0.3 * torch.randn(features, width))
        self.block = GatedBlock(width, width)
        self.head = nn.Linear(width, 1)

    def forward(self, pooled: Tensor, held: Held, features: Tensor | None = None) -> Tensor:
        """`(pairs,)` scores, from `(positions, d_model)` vectors and any `(pairs, features)`."""
        candidates, each = held.candidates, [items.tokens for items in held.fields.values()]
        tokens = each[0] if len(each) == 1 else torch.cat([pooled[:0], *each])
        state = self.query(pooled).index_select(0, candidates.positions)  # (pairs, width)
        for tally, summarize, count in zip(candidates.tallies, self.summaries, self.counts, strict=True):
            own = tokens if tally.members is None else tokens.index_select(0, tally.members)
            counts = tally.counts.to(self.features.dtype)
            sums, share = own.new_zeros(len(counts), own.shape[1]).index_add_(0, tally.bundles, own), counts[:, 1:]
            views = sums * share, sums * share.sqrt(), functional.pad(own.index_select(0, tally.last), (0, 0, 0, 1))
            summary = count(counts)
            for view, weight in zip(views, cast(Tensor, summarize.weight).chunk(SUMMARIES), strict=True):
                summary = torch.addmm(summary, view, weight.T)
            state = state + summary.index_select(0, tally.pairs)
        if features is not None:
            state = state + features.to(self.features.dtype) @ self.features
        scores: Tensor = self.head(self.block(state))[:, 0].float()
        return scores
