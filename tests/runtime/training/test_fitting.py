import logging
import math
import random
import warnings

import numpy as np
import pytest
import torch
from lightning import Callback

import relflow as rf
from tests.runtime.records import customers, differing, fitted, no_rows, snapshot, tiny


class Spy(Callback):
    """Records the rows of every training batch, and the state that each validation saw."""

    def __init__(self):
        self.trained, self.validated, self.states = [], [], []

    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        self.trained.extend(batch.rows.tolist())

    def on_validation_batch_start(self, trainer, pl_module, batch, batch_idx, dataloader_idx=0):
        self.validated.extend(batch.rows.tolist())
        if not batch_idx:
            self.states.append(snapshot(pl_module))


def test_twenty_rows_fit_with_the_defaults_without_a_warning_or_a_file(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    model = rf.Model.xs(d_model=16, age=rf.Number, churns=rf.Boolean(mask=True))
    # Noise, which validation cannot go on improving on.
    rows = [{**row, "churns": row["id"] % 2 == 0} for row in customers(20)]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert model.fit(rows) is model
    assert [str(each.message) for each in caught] == []
    assert [record.message for record in caplog.records if record.levelno >= logging.WARNING] == []
    assert "Holding out 2 of 20 rows" in caplog.text
    assert list(tmp_path.iterdir()) == []
    assert len(model.history) < 300
    assert model.history[-1]["train_loss"] < model.history[0]["train_loss"]


def test_without_validation_every_row_trains_once_an_epoch_in_a_new_order():
    spy = Spy()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        model = fitted(tiny(), customers(40), max_epochs=2, callbacks=spy)
    first, second = spy.trained[:40], spy.trained[40:]
    assert sorted(first) == sorted(second) == list(range(40))
    assert first != second
    assert [(each["epoch"], each["train"]["/churns"]["count"]) for each in model.history] == [(0, 40), (1, 40)]


def test_held_out_rows_never_train_and_teach_no_labels():
    spy, rows = Spy(), [{**row, "name": f"n{row['id']}"} for row in customers(40)]
    model = fitted(tiny(name=rf.Category), rows, 0.25, callbacks=spy)
    assert len(spy.validated) == 10
    assert sorted(spy.trained + spy.validated) == list(range(40))
    assert rf.Category.vocabulary(model, "/name") == tuple(f"n{row}" for row in spy.trained)


def test_the_best_state_comes_back_with_its_counts_and_patience_ends_the_fit():
    spy, rows = Spy(), customers(32)
    contrary = [{**row, "churns": not row["churns"]} for row in rows]
    model = fitted(tiny(), rows, contrary, max_epochs=50, patience=2, callbacks=spy)
    losses = [each["validate_loss"] for each in model.history]
    best = int(np.argmin(losses))
    assert len(losses) == best + 3
    assert differing(snapshot(model), spy.states[best]) == []
    assert sum(rf.Category.counts(model, "/orders/sku").values()) == (best + 1) * sum(len(r["orders"]) for r in rows)
    assert model.evaluate(contrary)["/churns"] == pytest.approx(model.history[best]["validate"]["/churns"])


def test_without_restore_best_the_last_validated_state_is_kept():
    spy, rows = Spy(), customers(32)
    contrary = [{**row, "churns": not row["churns"]} for row in rows]
    model = fitted(tiny(), rows, contrary, max_epochs=3, restore_best=False, callbacks=spy)
    assert differing(snapshot(model), spy.states[2]) == []


def test_no_state_is_best_before_one_full_pass():
    rows = [{**row, "name": f"n{row['id']}"} for row in customers(64)]
    contrary = [{**row, "churns": not row["churns"]} for row in rows[:16]]
    model = fitted(tiny(name=rf.Category), rows, contrary, val_check_interval=1, patience=1)
    assert len(rf.Category.vocabulary(model, "/name")) == 64


def test_validating_does_not_change_what_training_learns():
    alone = fitted(tiny(), customers(), max_epochs=2)
    watched = fitted(tiny(), customers(), customers(8, 1, "new"), max_epochs=2, restore_best=False)
    torch.testing.assert_close(snapshot(watched), snapshot(alone))


def test_a_second_fit_goes_on_from_the_weights_and_labels_of_the_first():
    model = fitted(tiny(), customers())
    labels, weights = rf.Category.vocabulary(model, "/orders/sku"), dict(snapshot(model.embedder("/age")))
    fitted(model, customers(prefix="new"), optimizer=lambda parameters: torch.optim.SGD(parameters, lr=0.0))
    assert rf.Category.vocabulary(model, "/orders/sku")[:6] == labels
    assert len(rf.Category.vocabulary(model, "/orders/sku")) == 12
    assert [each["epoch"] for each in model.history] == [0, 1]
    for name, parameter in model.embedder("/age").named_parameters():
        torch.testing.assert_close(parameter, weights[name])


def generators():
    return (
        torch.get_rng_state().tolist(),
        np.random.get_state()[1].tolist(),
        np.random.get_state()[2],
        random.getstate(),
    )


def test_global_generators_are_neither_read_nor_advanced(tmp_path):
    results = []
    for seed in (1, 2):
        torch.manual_seed(seed), np.random.seed(seed), random.seed(seed)
        before = generators()
        branch = rf.Branch(
            length=8, sku=rf.Category(mask=rf.Mask(rate=0.5, reconstruct=True)), price=rf.Number(mask=0.2)
        )
        model = fitted(tiny(orders=branch, n_layers=1), customers(), 0.2)
        model.save(tmp_path / "model")
        model = rf.Model.load(tmp_path / "model")
        model.encode(customers(4, prefix="new"), "train")
        results.append((model.evaluate(customers(8)), model.predict(customers(8))))
        assert generators() == before
    assert results[0] == results[1]


def test_the_seed_of_fit_sets_the_split_and_the_seed_of_the_model_its_weights():
    spies = [Spy(), Spy(), Spy()]
    for spy, model_seed, seed in zip(spies, (0, 5, 0), (1, 1, 2), strict=True):
        fitted(tiny(seed=model_seed), customers(32), 0.25, seed=seed, callbacks=spy)
    assert (spies[0].trained, spies[0].validated) == (spies[1].trained, spies[1].validated)
    assert spies[0].validated != spies[2].validated
    assert differing(snapshot(tiny()), snapshot(tiny())) == []
    assert differing(snapshot(tiny()), snapshot(tiny(seed=1))) != []


@pytest.mark.parametrize("missing", [None, math.nan])
def test_a_target_that_is_null_in_every_training_row_is_refused_before_the_first_step(missing):
    model = tiny(spend=rf.Number(mask=True))
    before = snapshot(model)
    with pytest.raises(rf.DataError, match=r"/spend: the target is null in all 48 training rows"):
        fitted(model, [{**row, "spend": missing} for row in customers()])
    assert differing(snapshot(model), before) == []


def test_dropped_items_are_reported_once_with_their_share(caplog):
    rows = customers()
    fitted(tiny(length=2), rows, max_epochs=2)
    sizes = [len(row["orders"]) for row in rows]
    share = sum(max(size - 2, 0) for size in sizes) / sum(sizes)
    assert caplog.text.count(f"/orders: {share:.1%} of the items") == 1


class Spoiler(Callback):
    def __init__(self, step):
        self.step = step

    def on_train_batch_end(self, trainer, pl_module, *_):
        if trainer.global_step == self.step:
            next(pl_module.embedder("/orders/price").parameters()).data.fill_(math.nan)


@pytest.mark.parametrize("validate", [None, customers(8)], ids=["alone", "validated"])
@pytest.mark.parametrize("step", [1, 3], ids=["first_step", "last_step"])
def test_a_weight_that_is_not_finite_stops_the_fit_and_is_never_saved(step, validate, tmp_path):
    model = tiny()
    with pytest.raises(rf.TrainingError, match="/orders/price: the weights are no longer finite"):
        fitted(model, customers(), validate, callbacks=Spoiler(step))
    with pytest.raises(rf.ModelFileError, match="/orders/price"):
        model.save(tmp_path / "model")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"validate": 1.5}, "not a fraction"),
        ({"validate": no_rows()}, "validate has no rows"),
        ({"train": no_rows()}, "has no rows"),
        ({"train": customers(1), "validate": 0.1}, "validate=None"),
        ({"average": 1.0}, "not a decay"),
        ({"patience": -1}, "negative"),
        ({"max_epoch": 1}, "'max_epochs'"),
        ({"optimizer": "adam"}, "takes a factory"),
    ],
)
def test_a_fit_that_cannot_work_says_why(options, message):
    with pytest.raises(rf.RelflowError, match=message):
        fitted(tiny(), **{"train": customers(), **options})


def test_a_fit_whose_validation_is_switched_off_ends_as_one_without_any():
    options = {"accelerator": "cpu", "enable_progress_bar": False, "limit_val_batches": 0}
    model = rf.Model.xs(d_model=8, batch_size=1, age=rf.Number, churns=rf.Boolean(mask=True))
    model.fit(customers(40), customers(4), limit_train_batches=1, **options)
    assert len(model.history) == 10


def test_a_model_without_a_target_cannot_be_fitted():
    with pytest.raises(rf.SchemaError, match="mask=True"):
        fitted(tiny(churns=rf.Boolean), customers())
