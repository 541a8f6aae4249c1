"""The curve from a Number's score to its mean, for targets from symmetric to heavily skewed."""

import numpy as np
import pytest
import torch

from relflow_types_builtin.numbers.mean_curve import MeanCurve
from relflow_types_builtin.numbers.scale import Scale, observed

RANDOM = np.random.default_rng(0)
SAMPLES = {
    "symmetric": RANDOM.normal(50, 3, 500),
    "counts": RANDOM.poisson(0.6, 500).astype(float),
    "amounts": RANDOM.lognormal(5, 1.5, 500) * (RANDOM.random(500) < 0.3),
    "constant": np.zeros(500),
}
RAW = torch.linspace(-3, 3, 13, dtype=torch.float64)
every_sample = pytest.mark.parametrize("name", SAMPLES)


def learned(name):
    scale = Scale(1)
    scale.learn(observed(SAMPLES[name][None]))
    return scale, MeanCurve.of(scale)


def test_amounts_multiply_and_a_symmetric_target_has_the_sinh():
    scale, curve = learned("amounts")
    assert scale.restore(curve(RAW)).numpy() == pytest.approx(SAMPLES["amounts"].mean() * np.exp(2 * RAW.numpy()))
    assert learned("symmetric")[1](RAW).numpy() == pytest.approx(2 * np.sinh(RAW.numpy() / 2))
    assert 0 < learned("counts")[1].skew < 1


@every_sample
def test_the_inverse_gives_the_scores_back_and_is_finite_beyond_the_range(name):
    _, curve = learned(name)
    assert curve.inverse(curve(RAW)).numpy() == pytest.approx(RAW.numpy(), abs=1e-9)
    assert curve.inverse(RAW * 1e6).isfinite().all()


@every_sample
def test_the_loss_pulls_every_score_towards_the_mean(name):
    scale, curve = learned(name)
    truths, raw = scale.standardize(torch.from_numpy(SAMPLES[name])), (RAW * 5).requires_grad_()
    losses = curve.deviance(raw[:, None], truths)
    losses.mean(1).sum().backward()
    assert losses.min() > -1e-6
    assert raw.grad.round(decimals=11).sign().tolist() == RAW.sign().tolist()
