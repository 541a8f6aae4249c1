"""The best state and the average put off their work on large tables. The result must be that of doing it at once."""

import copy
import pickle
import signal
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest
import torch
from lightning import Callback
from torch import nn

import relflow as rf
from relflow.growth import table as tables
from relflow_runtime.training import best_state, optimizer, weight_average
from relflow_runtime.training.best_state import BestState

OPTIONS = {"max_epochs": 1, "val_check_interval": 4, "min_epochs": 1, "average": 0.9, "enable_progress_bar": False}


@pytest.fixture(autouse=True)
def large_from_128_labels(monkeypatch):
    for module in tables, weight_average, optimizer:
        monkeypatch.setattr(module, "MAX_WHOLE_VALUES", 2**13)


@pytest.fixture(autouse=True)
def best_halfway(monkeypatch):
    """Each validation is better than the last up to step 12 of 24, and worse after."""
    close = rf.Model._close
    monkeypatch.setattr(
        rf.Model, "_close", lambda model, strata: (abs(model.global_step - 12), close(model, strata)[1])
    )


def rows(count, labels):
    random = np.random.default_rng(count)
    a, b, x = random.integers(labels, size=count), random.integers(labels, size=count), random.normal(size=count)
    return pa.table({"a": a, "b": b, "x": x, "y": x > 0})


def fitted(known=600, met=900, **options):
    shared = rf.Category(vocabulary="label")
    model = rf.Model.xs(a=shared, b=shared, x=rf.Number(by="a"), y=rf.Boolean(mask=True), batch_size=32)
    model.encode(rows(known, known).set_column(0, "a", pa.array(np.arange(known))), strata="train")
    return model.fit(rows(32 * 24, met), rows(64, met), shuffle=False, **OPTIONS | options)


class PlainCopy(BestState):
    def keep(self, model):
        self._tensors = {key: value.clone() for key, value in model.state_dict().items()}


class Meddler(Callback):
    """Uses a table between the steps, as a plugin may."""

    def __init__(self, use):
        self.use = use

    def on_train_batch_end(self, trainer, model, *_):
        if trainer.global_step % 7 == 0:
            with torch.no_grad():
                self.use(model.embedder("/a").table.weight)


CASES = {
    "default": {},
    "growth": {"known": 200, "met": 5000},
    "no average": {"average": None},
    "dense gradients": {"optimizer": lambda parameters: torch.optim.AdamW(parameters, 0.004)},
    "data": {"average": None, "callbacks": Meddler(lambda weight: weight.data[:500].add_(0.01))},
    "in place": {"average": None, "callbacks": Meddler(lambda weight: weight[:500].mul_(0.9))},
    "list": {"average": None, "callbacks": Meddler(lambda weight: torch._foreach_mul_([weight], 0.9))},
    "rows": {
        "average": None,
        "callbacks": Meddler(lambda weight: weight.index_copy_(0, torch.arange(99), torch.zeros(99, 64))),
    },
    "copies": {"callbacks": Meddler(lambda weight: pickle.dumps(copy.deepcopy(weight)))},
}


@pytest.mark.parametrize("case", CASES)
def test_a_fit_ends_as_if_each_best_state_were_copied_whole(case, monkeypatch):
    model = fitted(**CASES[case])
    monkeypatch.setattr("relflow_runtime.training.early_stopping.BestState", PlainCopy)
    monkeypatch.setattr(tables.Table, "is_large_and_lazy", False)
    expected = fitted(**CASES[case])
    assert expected.embedder("/a").vocabulary.total == CASES[case].get("known", 600) + 32 * 12
    # An average that catches up in one go rounds otherwise than one that does so at each validation.
    tolerance = 1e-6 if CASES[case].get("average", True) else 0
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), atol=tolerance, rtol=tolerance)
    losses = [each.history[0]["validate"]["/y"]["loss"] for each in (model, expected)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)
    assert model.embedder("/a").vocabulary.labels == expected.embedder("/a").vocabulary.labels
    assert {type(each) for each in model.parameters()} == {nn.Parameter}


def test_a_large_table_is_neither_copied_nor_averaged_whole(monkeypatch):
    calls, copy_all, swap = [], best_state._KeptRows._copy_all, weight_average.Average._swap_table

    def swap_table(self, name):
        calls.extend(["swap"] * (name.endswith("embedder.table.weight")))
        swap(self, name)

    def copy_or_overwrite(self, in_place=False):
        calls.append("in place" if in_place else "copy")
        copy_all(self, in_place)

    monkeypatch.setattr(best_state._KeptRows, "_copy_all", copy_or_overwrite)
    monkeypatch.setattr(weight_average.Average, "_swap_table", swap_table)
    fitted()
    assert set(calls) == {"in place"}


def test_ctrl_c_while_a_large_table_is_restored_leaves_the_best_state(monkeypatch):
    expected, copy_all = fitted().state_dict(), best_state._KeptRows._copy_all

    class Holder(Callback):
        def on_train_start(self, trainer, model):
            self.model = model

    def interrupted(self, in_place=False):
        reader = self._reader

        def rows(slots):
            if slots[0] > 0:
                signal.raise_signal(signal.SIGINT)
            return reader.rows(slots)

        self._reader = replace(reader, rows=rows)
        copy_all(self, in_place)

    monkeypatch.setattr(best_state, "_ROWS_AT_ONCE", 100)
    monkeypatch.setattr(best_state._KeptRows, "_copy_all", interrupted)
    with pytest.raises(KeyboardInterrupt):
        fitted(callbacks=(holder := Holder()))
    weight = "network./a.embedder.table.weight"
    assert holder.model.state_dict()[weight].equal(expected[weight])


@pytest.mark.parametrize("met", [600, 5000], ids=["known", "growing"])
def test_packed_moments_train_as_those_that_lie_at_their_slots(met, monkeypatch):
    calls, places = [], optimizer.PackedRows.places
    monkeypatch.setattr(optimizer.PackedRows, "places", lambda *given: calls.append(1) or places(*given))
    packed, steps = fitted(met=met).state_dict(), len(calls)
    monkeypatch.setattr(optimizer, "MAX_WHOLE_VALUES", 2**60)
    torch.testing.assert_close(fitted(met=met).state_dict(), packed, atol=0, rtol=0)
    assert len(calls) == steps >= 24


def test_a_resumed_fit_with_a_large_table_ends_as_one_that_never_stopped(tmp_path):
    fitted(checkpoint=tmp_path, max_steps=18)
    torch.testing.assert_close(fitted(resume=tmp_path).state_dict(), fitted().state_dict(), atol=0, rtol=0)


def test_a_failed_fit_leaves_ordinary_weights():
    class Failing(Callback):
        def on_validation_batch_end(self, trainer, model, *_):
            self.model = model
            assert trainer.global_step < 8, "stop"

    with pytest.raises(AssertionError, match="stop"):
        fitted(callbacks=(failing := Failing()))
    assert {type(each) for each in failing.model.parameters()} == {nn.Parameter}
