"""A direct path to a target's score, as in a linear model: from the counts of labels, or from measurements by kind.

With few records and many labels, the layers between an item and the target have too much to learn first.
"""

import torch
from torch import Tensor, nn

from relflow_runtime.network.layout import CountInput

#: Slots beyond this many share weights with earlier ones, so that a step's cost ignores the vocabulary's size.
PLACES = 4096
#: The records that the mean is taken over. After them it stays, so the weights keep their meaning.
RECORDS = 2048
#: The factor on the weights, and so on how fast they learn. At 10 they memorised retail's customers.
GAIN = 3.0


class LabelCounts(nn.Module):
    """One field's weights for one target. They start at zero, and so change no prediction until they are trained."""

    sums: Tensor
    records: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(PLACES))
        self.register_buffer("sums", torch.zeros(PLACES))
        self.register_buffer("records", torch.zeros((), dtype=torch.int64))

    def forward(self, given: CountInput) -> Tensor:
        """`(records,)` scores. They are centred, or all common labels together would act as one erratic intercept."""
        terms = self.weight.index_select(0, given.places) * given.values
        return GAIN * (terms.new_zeros(given.records).index_add(0, given.owners, terms) - self.mean())

    def mean(self) -> Tensor:
        return (self.weight * self.sums).sum() / self.records.clamp(min=1)
