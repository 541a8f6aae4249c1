"""Tracks a torchmetrics Metric as an `rf.Metric`. This is all that relflow uses of torchmetrics' private names.

The range of torchmetrics' versions in pyproject.toml ends where the tests of this module have run.
"""

import copy
from collections.abc import Sequence
from typing import Any, Self

import torch

from relflow.datatype.metric import Metric


class TorchMetric(Metric):
    def __init__(self, wrapped: Any) -> None:
        self.wrapped = wrapped
        # A list state keeps what it is given, and with it every step's graph. Only its new end needs a look.
        for state in wrapped.metric_state.values():
            if isinstance(state, list):
                for place in reversed(range(len(state))):
                    if not state[place].requires_grad:
                        break
                    state[place] = state[place].detach()

    def compute(self) -> Any:
        return self.wrapped.compute()

    def reset(self) -> None:
        self.wrapped.reset()

    def merged(self, others: Sequence[Self]) -> Self:
        return type(self)(merged([each.wrapped for each in (self, *others)]))


def merged(metrics: list[Any]) -> Any:
    """A new metric with the state of all. Their own sync would hang when a rank has met no target."""
    whole = copy.deepcopy(metrics[0])
    whole.distributed_available_fn = _alone
    whole._computed = None
    for name, reduce in whole._reductions.items():
        parts = [getattr(metric, name) for metric in metrics]
        if isinstance(parts[0], list):
            setattr(whole, name, [piece.to(whole.device) for part in parts for piece in part])
        elif len(parts) > 1:
            stacked = torch.stack([part.to(whole.device) for part in parts])
            setattr(whole, name, reduce(stacked) if callable(reduce) else stacked)
    return whole


def _alone() -> bool:
    return False
