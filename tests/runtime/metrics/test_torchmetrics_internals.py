"""What relflow assumes of torchmetrics' private names."""

import pytest
import torch
from torchmetrics import CatMetric, MaxMetric, MeanSquaredError, PearsonCorrCoef
from torchmetrics.classification import BinaryAUROC

from relflow_runtime.metrics.torchmetrics_internals import merged

GUESSES = torch.rand(12, generator=torch.Generator().manual_seed(0))
ANSWERS = torch.arange(12) % 2


def updated(kind, part):
    metric = kind()
    answers = ANSWERS[part] if kind is BinaryAUROC else ANSWERS[part].float()
    metric.update(*([GUESSES[part]] if kind in (CatMetric, MaxMetric) else [GUESSES[part], answers]))
    return metric


@pytest.mark.parametrize("kind", [BinaryAUROC, CatMetric, MaxMetric, MeanSquaredError, PearsonCorrCoef])
def test_merged_parts_compute_what_one_metric_of_all_the_values_does(kind):
    parts = [updated(kind, slice(5)), updated(kind, slice(5, None))]
    first = parts[0].compute().clone()  # which it then remembers
    torch.testing.assert_close(merged(parts).compute(), updated(kind, slice(None)).compute())
    torch.testing.assert_close(parts[0].compute(), first)


def test_a_merged_metric_does_not_sync():
    metric = MaxMetric(distributed_available_fn=lambda: True, dist_sync_fn=lambda *_, **__: pytest.fail("It synced."))
    metric.update(GUESSES)
    assert merged([metric]).compute() == GUESSES.max()
