"""Layers that use a field's labels in other ways than its embedding does: by count, by kind, and by match."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from relflow_runtime.network.layout import CountInput, KindInput, MatchInput

#: Slots beyond this many share weights with earlier ones, so that a step's cost ignores the vocabulary's size.
COUNT_BUCKETS = 4096
#: Scores are centred on the mean of the first so many records. It then stays fixed, so the weights keep their meaning.
CENTRING_RECORDS = 2048
#: The factor on the weights, and so on how fast they learn. At 10 they memorised retail's customers.
COUNT_GAIN = 3.0
#: Divides the sum over kinds. The norm of a sum of 36 unrelated unit vectors is about 6.
KIND_SUM_NORM = 6
_COUNT_FEATURES = 3


class LabelCounts(nn.Module):
    """A direct path to a target's score, as in a linear model: from the counts of labels, or from measurements by kind.

    With few records and many labels, the layers between an item and the target have too much to learn first.
    These are one field's weights for one target. They start at zero, and so change no prediction until they train.
    """

    sums: Tensor
    records: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(COUNT_BUCKETS))
        self.register_buffer("sums", torch.zeros(COUNT_BUCKETS))
        self.register_buffer("records", torch.zeros((), dtype=torch.int64))

    def forward(self, given: CountInput) -> Tensor:
        """`(records,)` scores. They are centred, or all common labels together would act as one erratic intercept."""
        terms = self.weight.index_select(0, given.places) * given.values
        return COUNT_GAIN * (terms.new_zeros(given.records).index_add(0, given.owners, terms) - self.mean())

    def mean(self) -> Tensor:
        return self.weight.dot(self.sums) / self.records.clamp(min=1)


class KindPool(nn.Module):
    """Pools a list whose items are of many kinds, such as measurements, so that each kind counts alike.

    It sums each kind's mean token, and each kind's last. In a plain mean, what is measured often drowns the rest.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.out = nn.Linear(2 * width, width, bias=False)

    def forward(self, tokens: Tensor, given: KindInput) -> Tensor:
        means = given.by_parent.sum(tokens, given.weights)
        latest = given.last_by_parent.sum(tokens.index_select(0, given.last))
        pooled: Tensor = self.out(torch.cat([means, latest], dim=1) / KIND_SUM_NORM)
        return pooled


class Match(nn.Module):
    """What an item learns from having the label of an ancestor, and what that ancestor learns from such items.

    There is one for each field and each above it that shares its vocabulary. It has a pool if a list is between them.
    """

    def __init__(self, width: int, pooled: bool) -> None:
        super().__init__()
        self.mark = nn.Parameter(0.5 * torch.randn(width))
        self.pool = nn.Linear(3 * width + _COUNT_FEATURES, width, bias=False) if pooled else None
        if self.pool is not None:
            nn.init.normal_(self.pool.weight[:, -_COUNT_FEATURES:], std=0.5)

    def rows(self, gate: Tensor) -> Tensor:
        """What is added to an item that matches, and to one that does not."""
        return functional.pad((self.mark * gate)[None], (0, 0, 0, 1))

    def summarize(self, tokens: Tensor, given: MatchInput, gate: Tensor) -> Tensor:
        """For each ancestor: the mean, the sum, the last and the count of its matching items."""
        assert self.pool is not None
        matching = tokens.index_select(0, given.items)
        total, counts = given.by_ancestor.sum(matching), given.counts[:, None].to(tokens.dtype)
        last = functional.pad(matching, (0, 0, 0, 1)).index_select(0, given.last)
        counted = [counts.clamp(max=1), counts.log1p(), counts.clamp(max=8) / 4]
        summary: Tensor = self.pool(
            torch.cat([total / counts.clamp(min=1), (total / 4).asinh(), last, *counted], dim=1)
        )
        return summary * gate
