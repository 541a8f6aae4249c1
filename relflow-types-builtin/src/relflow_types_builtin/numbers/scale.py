"""The running mean, spread and range of a field's values."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from tensordict import TensorDict
from torch import Tensor, nn

import relflow as rf

#: Squares of larger values, summed over any data set, would leave the range of a double.
LARGEST = 1e100


def moments(columns: NDArray[np.float64], valued: NDArray[np.bool_] | bool = True) -> NDArray[np.float64]:
    """`(5, ...)`: the count, mean, sum of squared deviations, least and greatest along the last axis."""
    count = columns.shape[-1] if isinstance(valued, bool) else valued.sum(axis=-1)
    mean = columns.sum(axis=-1, where=valued) / np.maximum(count, 1)
    squares = np.square(columns - mean[..., None]).sum(axis=-1, where=valued)
    ends = columns.min(axis=-1, initial=LARGEST, where=valued), columns.max(axis=-1, initial=-LARGEST, where=valued)
    return np.array([count + np.zeros_like(mean), mean, squares, *ends])


def observed(columns: NDArray[np.float64]) -> TensorDict:
    """What a Scale learns from `(width, values)` columns."""
    return TensorDict({"moments": torch.from_numpy(moments(columns))})


class Scale(nn.Module):
    """The statistics of some columns: by default, of a field's values and of their asinh."""

    moments: Tensor
    standard: Tensor  # (4, width) the mean, the deviation and the range that training has met, from the moments

    def __init__(self, width: int = 2) -> None:
        super().__init__()
        self.register_buffer("moments", torch.from_numpy(moments(np.zeros((width, 0)))))
        self.register_buffer("standard", torch.from_numpy(_standard(self.moments.numpy())), persistent=False)

    def learn(self, observation: TensorDict) -> None:
        learn_scales([self], observation["moments"].cpu().numpy()[:, None])

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        self.standard.copy_(torch.from_numpy(_standard(self.moments.double().cpu().numpy())))

    def forward(self) -> tuple[Tensor, Tensor]:
        """Each `(width,)`: the mean and the standard deviation. A constant field takes its size, or one, as that."""
        return self.standard[0], self.standard[1]

    def standardize(self, numbers: Tensor) -> Tensor:
        mean, deviation = self()
        standard: Tensor = (numbers - mean[0]) / deviation[0]
        return standard

    def restore(self, standard: Tensor) -> Tensor:
        mean, deviation = self()
        numbers: Tensor = standard.double() * deviation[0] + mean[0]
        return numbers


def _standard(held: NDArray[np.float64]) -> NDArray[np.float64]:
    count, mean, squares, least, greatest = held
    deviation = np.sqrt(squares / np.maximum(count, 1))
    deviation = np.where(deviation > 1e-14 * np.abs(mean), deviation, np.abs(mean) + (mean == 0))
    return np.array([mean, deviation, np.where(count, least, -np.inf), np.where(count, greatest, np.inf)])


def learn_scales(scales: Sequence[Scale], batch: NDArray[np.float64]) -> None:
    """Add the `(5, scales, width)` moments of a batch, from every rank."""
    held = [scale.moments for scale in scales]
    count, mean, squares, least, greatest = torch.stack(held, dim=1).cpu().numpy()
    for more, other_mean, other_squares, low, high in rf.gather(batch):
        share = more / np.maximum(count + more, 1)
        squares = squares + other_squares + np.square(other_mean - mean) * count * share
        count, mean = count + more, mean + (other_mean - mean) * share
        least, greatest = np.minimum(least, low), np.maximum(greatest, high)
    merged = np.array([count, mean, squares, least, greatest])
    for buffers, values in ((held, merged), ([scale.standard for scale in scales], _standard(merged))):
        torch.unbind_copy(torch.from_numpy(values).to(held[0]), 1, out=buffers)
