"""A metric that is not a mean over batches, such as an AUC."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Self

from torch import Tensor


class Metric(ABC):
    """Keep one on the decoder, update it in `loss` by a method of your own, and pass it to `module.track`.

    It is no part of the saved model. It must pickle, and hold only detached tensors.
    """

    @abstractmethod
    def compute(self) -> Tensor | float | Mapping[str, Tensor | float]:
        """A scalar, or several by name."""

    @abstractmethod
    def reset(self) -> None:
        """Forget every update."""

    @abstractmethod
    def merged(self, others: Sequence[Self]) -> Self:
        """A new metric with the updates of this one and of `others`, which may come from other ranks and devices."""
