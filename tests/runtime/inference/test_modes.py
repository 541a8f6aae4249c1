"""Prediction leaves training mode, whatever modules a datatype has and whoever else is predicting."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import relflow as rf
from tests.runtime.records import fitted

ROWS = [{"x": number % 10, "y": number % 10} for number in range(40)]


class OwnSwitch(nn.Module):
    rate = 0.5

    def train(self, mode=True):
        self.rate = 0.5 * mode
        return super().train(mode)

    def forward(self, vectors):
        return nn.functional.dropout(vectors, self.rate)


@pytest.fixture
def model():
    return fitted(rf.Model.xs(d_model=16, x=rf.Number, y=rf.Number(mask=True), embed=True), ROWS, None).train()


def test_threads_that_share_a_model_get_the_answer_of_one_thread(model):
    outside = [{"x": -50}]  # Training would not bring it into range.
    expected = model.predict(outside)
    with ThreadPoolExecutor(4) as pool:
        assert all(each.equals(expected) for each in pool.map(model.predict, [outside] * 200))
    assert all(module.training for module in model.modules())


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_model_with_a_traced_module_predicts(model):
    expected = model.predict(ROWS)
    model.embedder("/x").spare = torch.jit.trace(nn.Tanh(), torch.zeros(2))
    assert model.predict(ROWS).equals(expected)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("noise", [OwnSwitch, lambda: torch.jit.script(nn.Dropout())], ids=["own", "scripted"])
def test_a_module_that_keeps_its_mode_elsewhere_is_switched_off_and_on(model, noise):
    expected, embedder = model.predict(ROWS), model.embedder("/x")
    embedder.noise = noise()
    embedder.project.register_forward_hook(lambda module, given, vectors: embedder.noise(vectors))
    assert model.predict(ROWS).equals(expected)
    assert (embedder.noise(torch.ones(64)) == 0).any()
