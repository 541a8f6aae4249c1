"""Sines and cosines of a quantity's asinh, which let a model learn thresholds and exact values."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

import relflow as rf

#: How many of a field's first values decide its gains.
_SAMPLE_SIZE = 128
_VACANT = 1024.0  # No double has so large an asinh.
_FREQUENCIES = 2.0 ** np.arange(-2, 10)
#: The waves' amplitudes. Adam moves every weight at about one speed, so larger waves are learned sooner. A record's own
#: values often have thresholds worth that detail; over a list's many values, it mostly memorises records.
_RECORD_GAIN, _ITEM_GAIN = 4.0, 0.2


class Waves(nn.Module):
    """Fine waves tell exact values apart. That pays where values repeat, and elsewhere memorises rows."""

    WIDTH = 2 * len(_FREQUENCIES)
    frequencies: Tensor
    gains: Tensor
    sample: Tensor

    def __init__(self, in_list: bool) -> None:
        super().__init__()
        self.gain = _ITEM_GAIN if in_list else _RECORD_GAIN
        self.register_buffer("frequencies", torch.from_numpy(_FREQUENCIES[:, None]).float(), persistent=False)
        self.register_buffer("gains", torch.full((len(_FREQUENCIES),), self.gain))
        self.register_buffer("sample", torch.full((_SAMPLE_SIZE,), _VACANT, dtype=torch.float64))
        self.filling = True

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        self.filling = float(self.sample[-1]) == _VACANT

    def learn(self, firsts: Sequence[NDArray[np.float64]]) -> None:
        """Take in each rank's `first_of` a batch."""
        met = np.concatenate([self.sample.cpu().numpy(), *firsts])
        if len(sample := met[met != _VACANT][:_SAMPLE_SIZE]):
            # A full sample is blanked, so that a saved model does not give training values away.
            self.sample.copy_(first_of(sample if len(sample) < _SAMPLE_SIZE else np.zeros(_SAMPLE_SIZE)))
            self.filling = len(sample) < _SAMPLE_SIZE
            self.gains.copy_(torch.from_numpy(self.gain * np.minimum(_finest(sample) / _FREQUENCIES, 1)))


def waves(fields: Sequence[Waves], asinh: Tensor) -> tuple[Tensor, Tensor]:
    """The sines and the cosines of `(fields, 1, values)`, each `(fields, frequencies, values)`."""
    gains, angles = torch.stack([each.gains for each in fields]).unsqueeze(2), asinh.float() * fields[0].frequencies
    return angles.sin().mul_(gains), angles.cos_().mul_(gains)


def learn_gains(fields: Sequence[Waves], first: Callable[[int], Tensor]) -> None:
    """Give each field the `first` of its values in a batch, until its sample is full. Its gains then stay."""
    filling = [at for at, each in enumerate(fields) if each.filling]
    if filling:
        for at, *firsts in zip(filling, *rf.gather([first(at).cpu().numpy() for at in filling]), strict=True):
            fields[at].learn(firsts)


def first_of(asinh: NDArray[np.float64]) -> Tensor:
    """The first values, with vacant places up to the size of the sample."""
    first = np.full(_SAMPLE_SIZE, _VACANT)
    first[: len(asinh)] = asinh[:_SAMPLE_SIZE]
    return torch.from_numpy(first)


def _finest(sample: NDArray[np.float64]) -> float:
    """The highest frequency at full gain: near one over the spread, and up to nine octaves more as values repeat."""
    repeated = 1 - len(np.unique(sample)) / len(sample)
    return float(max(1.0, 0.7 / max(sample.std(), 1e-9)) * 2 ** (9 * repeated**4))
