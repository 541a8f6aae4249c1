"""A fit's validation losses stay in one unit, although the scales that datatypes learn keep moving."""

import datetime

import numpy as np
import pytest
import torch
from lightning import Callback

import relflow as rf
from tests.runtime.training.test_resume import PowerCutError, at

NOW = datetime.datetime(2024, 1, 1)
#: Each batch of four is spread more widely than the last, so every scale moves at every step.
SIZES = [1.1**step if n % 2 else 1.1**-step for step in range(1, 17, 5) for n in range(4)]
OPTIONS = {"shuffle": False, "max_epochs": 1, "val_check_interval": 1, "enable_progress_bar": False}


def validations(target, answer, **options):
    """The target's scores at each validation, with the model's predictions for the same rows."""
    rows, seen = [{"x": 1.0, "now": NOW, "y": answer(size)} for size in SIZES], []

    class Recorder(Callback):
        def on_validation_end(self, trainer, pl_module):
            scores = pl_module._last_validation["validate"]["/y"]
            seen.append(scores | {"scale": pl_module.embedder("/y").scale.standard.clone()})

    model = rf.Model.xs(d_model=8, batch_size=4, x=rf.Number, now=rf.DateParts, y=target)
    model.fit(rows, rows[1:2], callbacks=[Recorder(), *options.pop("callbacks", [])], **OPTIONS, **options)
    return seen


@pytest.mark.parametrize(
    ("target", "answer", "error"),
    [
        (rf.Number(mask=True), float, "rmse"),
        (rf.Vector(width=1, mask=True), lambda size: [size], "rmse"),
        (rf.Elapsed(since="/now", mask=True), lambda size: NOW - datetime.timedelta(days=size), "mae"),
    ],
    ids=["number", "vector", "elapsed"],
)
def test_the_loss_keeps_its_ratio_to_the_squared_error(target, answer, error):
    ratios = [each["loss"] / each[error] ** 2 for each in validations(target, answer)]
    assert ratios == pytest.approx([ratios[0]] * 4, rel=1e-6, abs=0)


def test_a_quantiles_loss_keeps_the_first_deviation():
    seen = validations(rf.Quantile(quantiles=(0.5,), mask=True), float)
    # The median is predicted above or below the one answer, by twice the pinball loss.
    medians = np.array([SIZES[1] + 2 * each["pinball"] * (2 * each["below_0.5"] - 1) for each in seen])
    pinball = np.abs(np.arcsinh(medians) - np.arcsinh(SIZES[1])) / 2
    assert [each["loss"] for each in seen] == pytest.approx(pinball / np.arcsinh(SIZES[:4]).std())


def test_a_wait_that_is_predicted_less_sharply_has_a_higher_loss():
    def frozen(parameters):
        return torch.optim.SGD(parameters, lr=0)

    seen = validations(rf.TimeToEvent(mask=True), lambda size: {"duration": size, "observed": True}, optimizer=frozen)
    losses, spreads = np.array([(each["loss"], float(each["scale"][1, 0])) for each in seen]).T
    # The same curve is stretched over a longer time, so its density near the middle falls by as much.
    assert losses[-1] - losses[-2] == pytest.approx(np.log(spreads[-1] / spreads[-2]), abs=0.05)


def test_a_resumed_fit_keeps_the_unit(tmp_path):
    stopping = {"checkpoint": tmp_path, "checkpoint_steps": 1, "callbacks": [at("on_train_batch_start", 3)]}
    with pytest.raises(PowerCutError):
        validations(rf.Number(mask=True), float, **stopping)
    last = validations(rf.Number(mask=True), float, resume=tmp_path)[-1]
    assert last["loss"] == pytest.approx(last["rmse"] ** 2 / np.var(SIZES[:4]))
