"""A datatype that knows nothing of sample weights is weighted all the same."""

import numpy as np
import pytest
import torch
from torchmetrics import MeanMetric

import relflow as rf
from relflow_runtime.metrics.loss import decoded_part
from tests.conformance.specimen import defined, squared_error

ADDRESS = "/items/y"
ROWS = [{"items": [{"x": n + k, "y": None if k == 1 else n * k} for k in range(n % 4 + 1)]} for n in range(6)]
WEIGHTS = np.array([2.0, 0.0, 1.0, 2.0, 5.0, 1.0])


@pytest.fixture(params=[False, True], ids=["padded", "packed"])
def model(request):
    with defined(packed=request.param) as extension:

        @extension.register
        def loss(module: rf.Model, prediction: rf.Prediction, batch: rf.TensorFieldBase, strata: rf.Strata):
            assert batch.sample_weight is None
            truths, metric = batch.targets["content"][batch.answered], MeanMetric()
            metric.update(truths)
            module.track((ADDRESS, strata, "pooled", "content"), value=metric)
            module.track((ADDRESS, strata, "mean", "content"), value=truths.mean(), count=len(truths))
            module.track((ADDRESS, strata, "uncounted", "content"), value=truths.mean(), count=None)
            return squared_error(prediction, batch)

        specimen = rf.datatype("specimen")
        yield rf.Model(d_model=8, n_heads=2, items=rf.Branch(length=4, x=specimen, y=specimen(mask=True))).eval()


def step(model, rows, weights=None):
    batch = model.encode(rows, "test").changed(weights=weights)
    return model.test_step(batch), model.tracker.close(rf.Strata.test)[ADDRESS]


def test_tracked_means_are_weighted_and_a_metric_says_that_it_is_not(model):
    _, found = step(model, ROWS, WEIGHTS)
    _, repeated = step(model, [row for row, weight in zip(ROWS, WEIGHTS, strict=True) for _ in range(int(weight))])
    _, dropped = step(model, ROWS[:1] + ROWS[2:])
    del repeated["pooled"]
    assert found == pytest.approx(repeated | {"count": dropped["count"], "unweighted_pooled": dropped["pooled"]})


def test_the_gradient_is_the_weighted_sum_over_the_count(model):
    rows, head = [{"items": [{"x": n, "y": n * n}]} for n in range(6)], model.decoder(ADDRESS).head.weight
    expected = sum(weight * step(model, [row])[0] for row, weight in zip(rows, WEIGHTS.tolist(), strict=True)) / 6
    found, _ = step(model, rows, WEIGHTS)
    assert found.item() == pytest.approx(expected.item(), rel=1e-5)
    torch.testing.assert_close(torch.autograd.grad(found, head), torch.autograd.grad(expected, head))


def test_calibrating_without_the_weights_is_not_silent(caplog):
    with defined():
        model = rf.Model(d_model=8, n_heads=2, unaware=rf.datatype("specimen")(mask=True))
        batch = model.encode([{"unaware": 1}], "validate").changed(weights=np.ones(1))
        decoded_part(model.schema.leaf("/unaware"), *batch.parts)
    assert "/unaware: the datatype 'specimen' calibrates without the sample weights" in caplog.text
