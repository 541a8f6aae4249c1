"""All that relflow uses of torchmetrics' private names.

The range of torchmetrics' versions in pyproject.toml ends where the tests of this module have run.
"""

import copy

import torch
from torchmetrics import Metric


def merged(metrics: list[Metric]) -> Metric:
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
