"""What relflow assumes of Lightning's private names. The tests of resuming and of ranks show the rest."""

import inspect

import pytest
import torch
from lightning import Callback
from lightning.pytorch.strategies import DDPStrategy
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

import relflow as rf
from relflow_runtime.training import lightning_internals as internals
from tests.runtime.records import customers, tiny, trainer


def train(model, *callbacks, **options):
    trainer(callbacks=list(callbacks), **options).fit(model, rf.ArrowDataModule(model, customers(48), customers(8)))


def test_a_model_is_running_only_while_a_trainer_runs_it():
    model, seen, spy = tiny(), [], Callback()
    spy.on_train_start = lambda _, module: seen.append(internals.is_running(module))
    seen.append(internals.is_running(model))
    train(model, spy)
    assert [*seen, internals.is_running(model)] == [False, True, False]


def test_both_ways_to_compile_are_noticed():
    plain, in_place, wrapped = tiny(), tiny(), tiny()
    in_place.compile(backend="eager")
    # A Trainer unwraps a compiled module before anything else, and so before it finds that there is no data.
    with pytest.raises(Exception, match="train_dataloader"):
        trainer().fit(torch.compile(wrapped, backend="eager"))
    assert [internals.is_compiled(each) for each in (plain, in_place, wrapped)] == [False, True, True]


def test_a_strategys_hook_and_options_can_be_read():
    given = DDPStrategy(ddp_comm_hook=fp16_compress_hook, static_graph=True)
    assert (internals.has_comm_hook(given), internals.ddp_options(given)) == (True, {"static_graph": True})
    assert (internals.has_comm_hook(DDPStrategy()), internals.ddp_options(DDPStrategy())) == (False, {})


def test_a_trainer_launches_child_processes_through_the_strategys_own_launcher():
    launcher = trainer(devices=2, strategy=internals.ChildProcessDDP("spawn")).strategy.launcher
    assert type(launcher).__module__ == internals.__name__


def test_lightning_still_calls_the_private_methods_that_are_replaced():
    assert "self._register_ddp_hooks()" in inspect.getsource(DDPStrategy.configure_ddp)
    patched = trainer()
    loop = patched.fit_loop.epoch_loop
    before = set(vars(loop))
    internals.stop_broadcasting_sigterm(patched)
    (replaced,) = set(vars(loop)) - before
    assert f"self.{replaced}()" in inspect.getsource(type(loop).advance)


@pytest.mark.parametrize("validated", [False, True])
def test_a_checkpoint_after_an_epochs_last_step_counts_it_and_keeps_the_validation_that_is_due(validated, tmp_path):
    saver = Callback()
    saver.on_train_batch_end = lambda running, *_: running.is_last_batch and running.save_checkpoint(tmp_path / "file")
    saver.on_save_checkpoint = lambda running, _, state: internals.settle_loops(running, state)
    train(tiny(), saver, limit_val_batches=int(validated))
    loops = torch.load(tmp_path / "file")["loops"]["fit_loop"]
    assert loops["epoch_loop.batch_progress"]["total"]["completed"] == 3
    assert loops["epoch_loop.val_loop.batch_progress"]["total"]["started"] == validated
