"""Ranks, forked by `fit(devices=2)`."""

import logging
import os
import signal
from collections import Counter

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from lightning import Callback
from torch.testing import assert_close

import relflow as rf
from relflow_data import open_table
from tests.runtime.processes.visits import Witness, learned, momentum, small, visits
from tests.runtime.records import fitted

OPTIMIZERS = {"lazy": None, "dense": lambda parameters: torch.optim.AdamW(parameters, lr=0.002)}


def on_two(model, train, validate=None, **options):
    return fitted(model, train, validate, **{"devices": 2, "shuffle": False, **options})


def test_ranks_admit_in_rank_order_and_count_every_row_once(tmp_path):
    rows, witness = visits(), Witness(tmp_path)
    model = on_two(small(), rows, max_epochs=2, callbacks=[witness])
    assert witness.agreed()["steps"] == 12
    for name, datatype in {"page": rf.Category, "shop": rf.Cluster, "next": rf.Category}.items():
        counts = Counter(row[name] for row in rows * 2)
        assert list(datatype.counts(model, f"/{name}").items()) == list(counts.items())
    assert rf.Set.counts(model, "/tags") == Counter(tag for row in rows * 2 for tag in set(row["tags"]))
    assert [(entry["epoch"], entry["train"]["/next"]["count"]) for entry in model.history] == [(0, 48), (1, 48)]
    assert model.idle


@pytest.mark.parametrize("optimizer", OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_growth_between_microbatches_equals_storage_reserved_beforehand(tmp_path, optimizer):
    witness = Witness(tmp_path)
    options = {"accumulate_grad_batches": 3, "optimizer": optimizer, "max_epochs": 2, "gradient_clip_val": 1.0}
    grown = on_two(small(), visits(), callbacks=[witness], **options)
    # The third microbatch of the first step, and the second of the next, which has optimizer history.
    assert witness.agreed()["capacities"][:6] == [16, 16, 32, 32, 64, 64]
    reserved = small()
    for address in ("/page", "/tags", "/shop", "/next"):
        reserved.embedder(address).vocabulary.reserve(256)
    assert_close(learned(grown), learned(on_two(reserved, visits(), **options)), rtol=0, atol=1e-6)


@pytest.mark.parametrize("optimizer", [None, momentum], ids=["lazy", "dense"])
def test_two_ranks_equal_one_device_with_twice_the_batch(optimizer):
    options = {"optimizer": optimizer, "accumulate_grad_batches": 2, "shuffle": True}
    two = on_two(small(), visits(), visits(11), **options)
    one = fitted(small(batch_size=8), visits(), visits(11), **options)
    assert_close(learned(two), learned(one), rtol=1e-5, atol=1e-5)
    assert two.history[0]["train_loss"] == pytest.approx(one.history[0]["train_loss"], rel=1e-4)
    assert two.history[0]["validate"]["/next"] == pytest.approx(one.history[0]["validate"]["/next"], rel=1e-4)


@pytest.mark.parametrize(("devices", "width"), [(3, 16), (4, 16), (2, 256)], ids=["three", "four", "wide"])
def test_more_ranks_and_gradients_too_large_for_pipes_equal_one_device_too(devices, width):
    many = on_two(small(d_model=width), visits(), devices=devices, optimizer=momentum)
    one = fitted(small(d_model=width, batch_size=4 * devices), visits(), None, optimizer=momentum, shuffle=False)
    assert_close(learned(many), learned(one), rtol=1e-4, atol=1e-4)


def test_a_rank_without_rows_neither_hangs_nor_counts_a_row_twice(tmp_path):
    rows, witness = visits(129), Witness(tmp_path)
    model = on_two(small(batch_size=64), rows, rows[:1], callbacks=[witness])
    (entry,) = model.history
    assert witness.agreed()["steps"] == 2
    assert (entry["train"]["/next"]["count"], entry["validate"]["/next"]["count"]) == (129, 1)
    assert sum(rf.Category.counts(model, "/page").values()) == 129
    assert entry["validate"]["/next"]["loss"] == pytest.approx(model.evaluate(rows[:1])["/next"]["loss"], rel=1e-5)


@pytest.mark.parametrize("optimizer", OPTIMIZERS.values(), ids=OPTIMIZERS)
@pytest.mark.parametrize("poor", [0, 1])
def test_a_rank_with_no_new_label_and_no_target_stays_identical(tmp_path, optimizer, poor):
    rows, witness = visits(), Witness(tmp_path)
    for number, row in enumerate(rows):
        row["asked"] = number // 4 % 2 != poor
        if not row["asked"]:
            row.update(page="home", tags=[], shop=None, next=None)
    model = small(next=rf.Category(mask=rf.Mask(query="asked", reconstruct=True)))
    on_two(model, rows, rows, optimizer=optimizer, accumulate_grad_batches=2, callbacks=[witness])
    assert witness.agreed()["capacities"] == [16, 16, 16, 32, 32, 32]
    assert rf.Category.counts(model, "/page") == Counter(row["page"] for row in rows)
    assert model.history[0]["train"]["/next"]["count"] == model.history[0]["validate"]["/next"]["count"] == 24


def test_sampled_targets_of_every_datatype_leave_ranks_identical(tmp_path):
    witness, sampled = Witness(tmp_path), {"mask": True, "sample_above": 8, "negatives": 4}
    model = small(tags=rf.Set(**sampled), shop=rf.Cluster(**sampled), next=rf.Category(**sampled))
    on_two(model, visits(41), visits(3), callbacks=[witness])
    assert witness.agreed()["steps"] == 6
    for address, scores in model.evaluate(visits(3)).items():
        assert model.history[0]["validate"][address] == pytest.approx(scores, rel=1e-4)


def test_bad_data_on_one_rank_reaches_the_caller_as_its_own_error():
    rows, model = visits(), small()
    rows[13]["spend"] = float("inf")
    with pytest.raises(rf.DataError, match=r"/spend.*row 13"):
        on_two(model, rows)
    assert model.idle
    assert rf.Category.vocabulary(model, "/page") == ()


def test_any_other_error_on_one_rank_is_reported_and_not_the_loss_of_that_rank():
    class Faulty(Callback):
        def on_train_batch_start(self, trainer, *_):
            if trainer.global_rank:
                raise KeyError("a fault in a callback")

    with pytest.raises(torch.multiprocessing.ProcessRaisedException, match="KeyError: 'a fault in a callback'"):
        on_two(small(), visits(), callbacks=[Faulty()])


@pytest.mark.parametrize(("rank", "sent"), [(1, signal.SIGKILL), (0, signal.SIGTERM), (1, signal.SIGTERM)])
def test_a_killed_rank_ends_the_fit_with_an_error(rank, sent):
    class Killer(Callback):
        def on_train_batch_start(self, trainer, *_):
            if trainer.global_rank == rank and trainer.global_step == 1:
                os.kill(os.getpid(), sent)

    with pytest.raises(rf.TrainingError, match="rank has stopped"):
        on_two(small(), visits(), callbacks=[Killer()])


def test_a_wholly_frozen_model_is_refused_several_devices():
    with pytest.raises(rf.TrainingError, match=r"frozen.*devices=1"):
        on_two(small().freeze("/"), visits())


class PowerCut(Callback):
    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == 2:
            raise rf.TrainingError("The power went.")


@pytest.mark.parametrize(
    ("optimizer", "buffer_mb"), list(zip(OPTIMIZERS.values(), (1, 1e-4), strict=True)), ids=OPTIMIZERS
)
def test_a_fit_resumed_inside_an_epoch_equals_one_that_never_stopped(tmp_path, optimizer, buffer_mb):
    """With the small buffer, each rank streams its own share of the file."""
    pq.write_table(open_table(visits()).read(), file := tmp_path / "visits.parquet", row_group_size=3)

    def run(**options):
        model, options = small(page=rf.Category(p_unavailable=0.3)), {"buffer_mb": buffer_mb, **options}
        return on_two(model, file, visits(5), max_epochs=2, shuffle=True, optimizer=optimizer, **options)

    with pytest.raises(rf.TrainingError, match="power"):
        run(checkpoint=tmp_path, checkpoint_steps=2, callbacks=[PowerCut()])
    assert len(rf.Category.vocabulary(rf.Model.load_from_checkpoint(tmp_path / "last.ckpt"), "/page")) == 16
    resumed, whole = run(resume=tmp_path), run()
    assert_close(learned(resumed), learned(whole), rtol=0, atol=0)
    for key in ("train_loss", "validate_loss"):
        assert [entry[key] for entry in resumed.history] == pytest.approx([entry[key] for entry in whole.history])


def test_a_plugin_learns_and_is_scored_over_all_ranks_and_workers(tmp_path, scalar, monkeypatch):
    extension = scalar()
    # As if the datatype were written at the top level of its module.
    field = extension.components["TensorField"]
    field.__qualname__ = "TensorField"
    monkeypatch.setattr(f"{field.__module__}.TensorField", field, raising=False)

    def learn(module, observation, *, address, strata):
        module.embedder(address).total += sum(rf.gather(float(observation["total"])))

    extension.components["learn"] = learn
    rows, witness = visits(25), Witness(tmp_path)
    model = small(spend=extension.components["Request"](mask=True))
    on_two(model, rows, rows[:9], num_workers=2, callbacks=[witness])
    spent = np.array([row["spend"] for row in rows])
    guesses = model.predict(rows[:9]).flatten()["spend.guess"].to_numpy()
    assert witness.agreed()["steps"] == 4
    assert float(model.embedder("/spend").total) == pytest.approx(spent.sum())
    assert model.history[0]["train"]["/spend"]["truth"] == pytest.approx(spent.mean())
    assert model.history[0]["validate"]["/spend"]["mae"] == pytest.approx(np.abs(guesses - spent[:9]).mean())


def test_what_all_ranks_notice_is_logged_once(tmp_path):
    rows = [{"user": number, "buys": number % 2 == 0} for number in range(10_240)]
    model = rf.Model.xs(d_model=16, batch_size=2560, user=rf.Category, buys=rf.Boolean(mask=True))
    handler, logger = logging.FileHandler(tmp_path / "log"), logging.getLogger("relflow")
    logger.addHandler(handler)
    try:
        on_two(model, rows, rows[:4])
    finally:
        logger.removeHandler(handler)
        handler.close()
    log = (tmp_path / "log").read_text()
    assert (log.count("labels are new"), log.count("fewer than 10")) == (1, 1)


def test_two_ranks_keep_the_best_state_of_a_large_table_as_one_device_does(monkeypatch):
    for module in "relflow.growth.table", "relflow_runtime.training.weight_average":
        monkeypatch.setattr(f"{module}.MAX_WHOLE_VALUES", 2**13)
    close = rf.Model._close  # The best validation is the one halfway.
    monkeypatch.setattr(rf.Model, "_close", lambda model, strata: (abs(model.global_step - 6), close(model, strata)[1]))

    def ended(devices):
        model = small(batch_size=8 // devices)
        model.embedder("/page").vocabulary.reserve(1024)
        options = {"max_epochs": 1, "min_epochs": 1, "val_check_interval": 2, "shuffle": False}
        return model.fit(visits(96), visits(11), devices=devices, enable_progress_bar=False, **options)

    two = ended(2)
    monkeypatch.setattr(rf.Table, "is_large_and_lazy", False)
    assert len(two.embedder("/page").vocabulary) == 48
    assert_close(learned(two), learned(ended(1)), rtol=1e-4, atol=1e-4)
