"""The base of the metrics that need all of a stage's answers at once."""

import copy
from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor

import relflow as rf


class KeptAnswers(rf.Metric):
    def __init__(self) -> None:
        self._batches: list[Tensor] = []

    def keep(self, answers: Tensor) -> None:
        """Add a row for each answer."""
        self._batches.append(answers.detach())

    def answers(self) -> Tensor:
        """All the rows, on the CPU."""
        return torch.cat([batch.cpu() for batch in self._batches])

    def reset(self) -> None:
        self._batches = []

    def merged(self, others: Sequence[Self]) -> Self:
        whole = copy.copy(self)
        whole._batches = [batch for each in (self, *others) for batch in each._batches]
        return whole
