"""A fit that is stopped and resumed ends as one that never stopped."""

import datetime
import functools
import signal
import subprocess
import sys
from decimal import Decimal
from pathlib import Path

import pytest
import torch
from lightning import Callback
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.optim import lr_scheduler

import relflow as rf
from tests.runtime.records import differing, fitted, snapshot

STEPS = 5  # in each epoch
ROWS = [
    {
        "day": datetime.date(2020, 1, 1) + datetime.timedelta(n % 37),
        "fees": [{"fee": Decimal(n * k % 23) / 4} for k in range(n % 3 + 1)],
        "next": f"n{n * 7 % 19}",
    }
    for n in range(48)
]
TRAIN, VALIDATE = ROWS[:40], ROWS[36:]


def declared(**options):
    fields = {
        "day": rf.Category(p_unavailable=0.2),
        "fees": rf.Branch(length=3, fee=rf.Category(mask=rf.Mask(rate=0.4, reconstruct=True))),
        "next": rf.Category(mask=True, sample_above=4, negatives=4),
    }
    return rf.Model.xs(**{"d_model": 16, "batch_size": 8, **fields, **options})


def scheduled(scheduler, **settings):
    def factory(parameters):
        optimizer = torch.optim.AdamW(parameters, lr=0.02)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler(optimizer), **settings}}

    return factory


DECAYING = functools.partial(lr_scheduler.ExponentialLR, gamma=0.7)
PLATEAU = functools.partial(lr_scheduler.ReduceLROnPlateau, mode="max", patience=0, threshold=0.9)
WORSENING = functools.partial(torch.optim.SGD, lr=0.05, maximize=True)
PLANS = {
    "default": {},
    "unvalidated": {"validate": None},
    "accumulating": {"accumulate_grad_batches": 2, "restore_best": False},
    "each step": {"optimizer": scheduled(DECAYING, interval="step"), "restore_best": False},
    "each epoch": {"optimizer": scheduled(DECAYING, interval="epoch"), "restore_best": False},
    "plateau": {"optimizer": scheduled(PLATEAU, monitor="val_loss"), "restore_best": False, "max_epochs": 3},
    "impatient": {"optimizer": WORSENING, "patience": 2, "max_epochs": 9},
    "often validated": {"val_check_interval": 2},
    "limited": {"limit_train_batches": 3},
}


def run(plan="default", **options):
    return fitted(declared(), **{"train": TRAIN, "validate": VALIDATE, "max_epochs": 2, **PLANS[plan], **options})


@functools.cache
def unstopped(plan):
    return run(plan)


def assert_unstopped(model, plan="default"):
    assert model.history == unstopped(plan).history
    assert differing(snapshot(model), snapshot(unstopped(plan))) == []
    for address in ("/day", "/fees/fee", "/next"):
        assert [*rf.Category.counts(model, address).items()] == [*rf.Category.counts(unstopped(plan), address).items()]


class PowerCutError(Exception):
    pass


def cut():
    raise PowerCutError


def at(hook, call, action=cut):
    """A callback that acts when `hook` is called for the `call`th time."""
    calls = iter(range(1, 1000))
    callback = Callback()
    setattr(callback, hook, lambda *_: next(calls) == call and action())
    return callback


@pytest.mark.parametrize(
    ("plan", "hook", "call"),
    [
        ("default", "on_before_optimizer_step", 2),
        ("default", "on_validation_batch_end", 2),
        ("default", "on_train_end", 1),
        ("unvalidated", "on_train_batch_end", 8),
        ("accumulating", "on_after_backward", 4),
        ("each step", "on_train_batch_start", 8),
        ("each epoch", "on_train_batch_start", 6),
        ("plateau", "on_train_batch_start", 11),
        ("plateau", "on_train_batch_start", 10),
        ("impatient", "on_train_batch_start", 13),
        ("impatient", "on_train_end", 1),
        ("often validated", "on_train_batch_start", 8),
        ("often validated", "on_train_batch_start", 9),
        ("limited", "on_train_batch_start", 6),
    ],
)
def test_a_fit_that_an_exception_ends_resumes_exactly(plan, hook, call, tmp_path):
    with pytest.raises(PowerCutError):
        run(plan, callbacks=at(hook, call), checkpoint=tmp_path, checkpoint_steps=1)
    assert_unstopped(run(plan, resume=tmp_path), plan)


def press():
    signal.raise_signal(signal.SIGINT)


@pytest.mark.parametrize(
    ("plan", "hook", "call", "saved"),
    [
        ("default", "on_train_batch_start", 2, 2),
        ("default", "on_train_batch_start", STEPS, STEPS),
        ("default", "on_validation_batch_start", 1, STEPS),
        ("default", "on_train_end", 1, 2 * STEPS),
        ("accumulating", "on_train_batch_start", 1, 1),
        ("accumulating", "on_train_batch_start", STEPS, 3),
        ("plateau", "on_train_batch_start", 2 * STEPS, 2 * STEPS),
        ("often validated", "on_validation_batch_start", 1, 3),
    ],
)
def test_ctrl_c_lets_the_step_end_and_saves_it(plan, hook, call, saved, tmp_path, ctrl_c):
    with pytest.raises(KeyboardInterrupt):
        run(plan, callbacks=at(hook, call, press), checkpoint=tmp_path)
    assert torch.load(tmp_path / "last.ckpt")["global_step"] == saved
    assert_unstopped(run(plan, resume=tmp_path), plan)


def test_a_second_ctrl_c_stops_at_once_with_the_last_checkpoint(tmp_path, ctrl_c):
    with pytest.raises(KeyboardInterrupt):
        run(callbacks=[at("on_train_batch_start", 8, press), at("on_after_backward", 8, press)], checkpoint=tmp_path)
    assert [torch.load(path)["global_step"] for path in tmp_path.iterdir()] == [STEPS]


@pytest.mark.parametrize("saving", [False, True])
def test_ctrl_c_still_works_after_it_has_stopped_a_fit(saving, tmp_path, ctrl_c):
    with pytest.raises(KeyboardInterrupt):
        run(callbacks=at("on_train_batch_start", 1, press), checkpoint=tmp_path if saving else None)
    with pytest.raises(KeyboardInterrupt):
        press()


def test_a_programs_own_handler_keeps_ctrl_c(tmp_path, ctrl_c):
    heard = []
    signal.signal(signal.SIGINT, lambda number, _: heard.append(number))
    assert_unstopped(run(callbacks=at("on_train_batch_start", 1, press), checkpoint=tmp_path))
    assert heard == [signal.SIGINT]


def test_the_plans_grow_tables_and_stop_early():
    assert unstopped("default").embedder("/day").vocabulary.capacity > 32
    assert len(unstopped("impatient").history) == 3


def test_a_resumed_fit_repeats_only_the_steps_after_the_last_checkpoint(tmp_path):
    with pytest.raises(PowerCutError):
        run(checkpoint=tmp_path, checkpoint_steps=2, callbacks=at("on_train_batch_start", 9))
    steps, spy = [], Callback()
    spy.on_train_batch_start = lambda trainer, *_: steps.append(trainer.global_step)
    assert_unstopped(run(resume=tmp_path, callbacks=spy))
    assert steps == list(range(STEPS + 2, 2 * STEPS))


@pytest.mark.parametrize(
    ("plan", "limits"),
    [
        ("default", [{"max_steps": 3}, {"max_steps": STEPS}, {"max_steps": 7}]),
        ("accumulating", [{"max_steps": 4}]),
        ("each epoch", [{"max_epochs": 1}, {"max_steps": 8}]),
    ],
)
def test_a_fit_that_a_limit_ends_resumes_exactly(plan, limits, tmp_path):
    for limit in limits:
        run(plan, checkpoint=tmp_path, resume=True, **limit)
    assert_unstopped(run(plan, resume=tmp_path / "last.ckpt"), plan)


def test_a_killed_process_resumes_exactly(tmp_path):
    script = (
        "import signal, sys, torch; from tests.runtime.training.test_resume import at, run; torch.set_num_threads(1); "
        "kill = at('on_after_backward', 8, lambda: signal.raise_signal(signal.SIGKILL)); "
        "run(checkpoint=sys.argv[1], checkpoint_steps=1, callbacks=kill)"
    )
    child = subprocess.run([sys.executable, "-c", script, tmp_path], cwd=Path(__file__).parents[3], check=False)
    assert child.returncode == -signal.SIGKILL
    assert_unstopped(run(resume=tmp_path))


@pytest.mark.parametrize(
    ("plan", "when", "name"),
    [
        ("default", {"every_n_train_steps": 1}, "epoch=1-step=7"),
        ("default", {"every_n_train_steps": 1}, "epoch=0-step=5"),
        ("default", {}, "epoch=0-step=5"),
        ("unvalidated", {"every_n_train_steps": 1}, "epoch=0-step=5"),
        ("plateau", {"save_on_train_epoch_end": False}, "epoch=1-step=10"),
    ],
)
def test_a_users_own_checkpoint_resumes_exactly(plan, when, name, tmp_path):
    run(plan, callbacks=ModelCheckpoint(tmp_path, save_top_k=-1, **when))
    assert_unstopped(run(plan, resume=tmp_path / f"{name}.ckpt"), plan)


@pytest.fixture(scope="module")
def halfway(tmp_path_factory):
    folder = tmp_path_factory.mktemp("halfway")
    run(checkpoint=folder, max_steps=2)
    return folder / "last.ckpt"


def test_a_checkpoint_holds_the_labels_of_the_consumed_batches_in_their_own_types(tmp_path):
    run(checkpoint=tmp_path, max_steps=2, shuffle=False)
    model = rf.Model.load_from_checkpoint(tmp_path / "last.ckpt")
    assert rf.Category.vocabulary(model, "/day") == tuple(row["day"] for row in TRAIN[:16])
    fees = dict.fromkeys(item["fee"] for row in TRAIN[:16] for item in row["fees"])
    assert rf.Category.vocabulary(model, "/fees/fee") == tuple(fees)


def test_a_checkpoint_holds_early_stopping_under_the_key_of_earlier_releases(halfway):
    assert list(torch.load(halfway)["callbacks"]) == ["Keeper"]


def test_another_schema_is_refused_with_the_field_that_differs(halfway):
    with pytest.raises(rf.ModelFileError, match=r"another schema .*/day"):
        fitted(declared(day=rf.Category), TRAIN, VALIDATE, resume=halfway)


@pytest.mark.parametrize("change", [{"train": TRAIN[:30]}, {"seed": 5}, {"shuffle": False}, {"train": TRAIN[::-1]}])
def test_other_data_or_another_order_is_refused_inside_an_epoch(halfway, change):
    with pytest.raises(rf.TrainingError, match="same data and settings"):
        run(resume=halfway, **change)


def test_after_a_whole_epoch_a_fit_goes_on_with_other_data(tmp_path):
    run(checkpoint=tmp_path, max_epochs=1)
    model = run(resume=tmp_path, train=TRAIN[:9], max_epochs=2)
    assert [epoch["train"]["/next"]["count"] for epoch in model.history] == [40, 9]


def test_another_optimizer_is_refused(halfway):
    with pytest.raises(rf.ModelFileError, match="same optimizer"):
        run("impatient", resume=halfway)


@pytest.mark.parametrize("damage", ["empty", "cut", "zeroed", "one weight", "saved model", "other file", "code"])
def test_what_is_no_whole_checkpoint_is_refused(halfway, damage, tmp_path):
    path, whole = tmp_path / "last.ckpt", halfway.read_bytes()
    row = torch.load(halfway)["state_dict"]["network./day.embedder.table.weight"][0].numpy().tobytes()
    {
        "empty": lambda: path.write_bytes(b""),
        "cut": lambda: path.write_bytes(whole[: len(whole) // 2]),
        "zeroed": lambda: path.write_bytes(bytes(len(whole))),
        "one weight": lambda: path.write_bytes(whole.replace(row, bytes(len(row)))),
        "saved model": lambda: declared().save(path),
        "other file": lambda: torch.save([1, 2], path),
        "code": lambda: torch.save({"relflow": PowerCutError()}, path),
    }[damage]()
    with pytest.raises(rf.ModelFileError, match="checkpoint"):
        run(resume=path)


def test_resume_says_what_it_lacks(tmp_path):
    with pytest.raises(rf.SchemaError, match="needs checkpoint="):
        run(resume=True)
    with pytest.raises(rf.ModelFileError, match="does not exist"):
        run(resume=tmp_path)


def test_a_fit_warns_before_it_replaces_a_checkpoint(halfway, tmp_path, caplog):
    (tmp_path / "last.ckpt").write_bytes(halfway.read_bytes())
    run(checkpoint=tmp_path, max_steps=1)
    assert "pass resume=True" in caplog.text
