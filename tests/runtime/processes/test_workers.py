"""Data workers encode ahead of the model, and teach it nothing by doing so."""

import functools
import multiprocessing
import os
import signal
from collections import Counter

import numpy as np
import pyarrow as pa
import pytest
from lightning import Callback
from torch.testing import assert_close

import relflow as rf
from tests.runtime.processes.visits import familiar, learned, small, visits
from tests.runtime.records import fitted, trainer


def children():
    return {child.pid for child in multiprocessing.active_children()}


@pytest.mark.parametrize(("start", "workers"), [("fork", 2), ("spawn", 1), ("forkserver", 1)])
def test_workers_last_for_the_whole_fit_and_give_the_weights_of_no_workers(start, workers):
    before, seen, spy = children(), set(), Callback()
    spy.on_train_batch_end = spy.on_validation_batch_end = lambda *_: seen.update(children() - before)

    def run(**options):
        model = small(page=rf.Category(p_unavailable=0.3), tags=rf.Set(p_unavailable=0.3))
        data = rf.ArrowDataModule(model, visits(24), visits(12), preprocess=familiar, **options)
        # The limit leaves batches in the workers at the end of each validation.
        trainer(max_epochs=3, limit_val_batches=2, callbacks=[spy]).fit(model, data)
        assert children() == before
        return learned(model), model.history

    (state, history), (expected, expected_history) = run(num_workers=workers, multiprocessing_context=start), run()
    assert len(seen) == 2 * workers
    assert history == expected_history
    assert_close(state, expected, rtol=0, atol=0)


def test_two_passes_at_once_each_get_every_batch():
    loader = rf.ArrowDataModule(small(), visits(16), shuffle=False, num_workers=1).train_dataloader()
    pairs = [(first.rows.tolist(), second.rows.tolist()) for first, second in zip(loader, loader, strict=True)]
    assert pairs == [(rows, rows) for rows in np.arange(16).reshape(4, 4).tolist()]


def test_ctrl_c_reaches_the_workers_too_and_the_fit_resumes_exactly(tmp_path, ctrl_c):
    def noisy(table):
        return table.drop_columns("spend").append_column("spend", pa.array(np.random.normal(size=len(table))))

    def press(running, *_):
        # The workers hear it more than once, since a forked one inherits the handler that puts off the first.
        for process in (children() - before) | ({os.getpid()} if running.global_step == 14 else set()):
            if running.global_step:
                os.kill(process, signal.SIGINT)

    before, typist = children(), Callback()
    typist.on_train_batch_start = press
    run = functools.partial(fitted, train=visits(), preprocess=noisy, num_workers=2, max_epochs=3)
    with pytest.raises(KeyboardInterrupt):
        run(small(), checkpoint=tmp_path, callbacks=typist)
    assert children() == before
    assert_close(learned(run(small(), resume=tmp_path)), learned(run(small())), rtol=0, atol=0)


def test_a_context_that_cannot_be_pickled_reaches_forked_workers_in_every_epoch(monkeypatch):
    monkeypatch.setattr(rf.EmbedderBase, "context", property(lambda _: lambda: None))

    def run(**options):
        model = small()
        trainer(max_epochs=2).fit(model, rf.ArrowDataModule(model, visits(8), **options))
        return learned(model)

    assert_close(run(num_workers=1, multiprocessing_context="fork"), run(), rtol=0, atol=0)


def test_prefetching_admits_and_counts_nothing():
    rows, model = visits(), small()
    batches = list(rf.ArrowDataModule(model, rows, num_workers=2).train_dataloader())
    assert len(batches) == 12
    assert_close(learned(model), learned(small()), rtol=0, atol=0)
    fitted(model, rows, num_workers=2, shuffle=False, max_steps=2)
    assert rf.Category.counts(model, "/page") == Counter(row["page"] for row in rows[:8])


def test_bad_data_in_a_worker_is_raised_as_it_is_without_workers():
    rows, messages = visits(), []
    rows[13]["spend"] = float("inf")
    for workers in (0, 2):
        with pytest.raises(rf.DataError, match="row 13") as caught:
            fitted(small(), rows, num_workers=workers)
        messages.append(str(caught.value))
    assert messages[0] == messages[1]


def test_a_batch_that_cannot_leave_its_worker_is_an_error_and_not_a_hang(scalar):
    with pytest.raises(rf.PluginError, match=r"TensorField.*top level"):
        fitted(small(spend=scalar().components["Request"]), visits(), num_workers=1)


def test_a_step_that_only_a_fork_could_hand_over_is_refused_with_the_remedy():
    model = small()
    data = rf.ArrowDataModule(
        model, train=visits(), preprocess=lambda table: table, num_workers=1, multiprocessing_context="forkserver"
    )
    with pytest.raises(rf.SchemaError, match="top level of a module"):
        trainer().fit(model, data)
