"""The `processes` backend, with real workers."""

import os
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import relflow as rf
from relflow_embed import run_embed_train
from relflow_embed.backends import backend_for
from relflow_embed.manifest.spec import Runtime
from tests.embed.corpus import planted_spec, purity
from tests.embed.synthetic_blocks import Meter, TopicBlock, eventually, fresh_table, running, spec_for, topic_purity


def train(blocks, report, workers=2, **runtime):
    with backend_for(spec_for("processes", workers, **runtime)) as backend:
        return backend.train_one_group(fresh_table(), blocks, report)


@pytest.fixture(scope="module")
def one_worker():
    """A worker takes a second to start, so the tests that leave it whole share it."""
    with backend_for(spec_for("processes", 1)) as backend:
        yield backend


@pytest.fixture(scope="module")
def two_workers():
    with backend_for(spec_for("processes", 2)) as backend:
        yield backend


def signed_in(folder):
    return [int(path.name) for path in folder.iterdir()]


def shared_blocks(pid="self"):
    return [path for path in Path(f"/proc/{pid}/fd").iterdir() if os.path.realpath(path).startswith("/dev/shm/")]


def test_two_workers_learn_one_table_and_leave_nothing(tmp_path):
    meter, before = Meter(), shared_blocks()
    table = train(meter.blocks(20, sign_in=tmp_path), meter.report)
    assert topic_purity(table) == 1
    assert meter.pairs == 200_000
    assert [running(pid) for pid in signed_in(tmp_path)] == [False, False]
    assert len(shared_blocks()) == len(before)


def test_one_worker_gives_the_table_of_inprocess(one_worker):
    meter = Meter()
    expected = backend_for(spec_for("inprocess", 1)).train_one_group(fresh_table(), meter.blocks(3), meter.report)
    np.testing.assert_array_equal(one_worker.train_one_group(fresh_table(), meter.blocks(3), meter.report), expected)


def test_the_same_worker_goes_on_from_the_table_of_each_stretch(tmp_path, one_worker):
    meter, tables = Meter(), []
    for backend in (backend_for(spec_for("inprocess", 1)), one_worker):
        (folder := tmp_path / backend.label).mkdir()
        first = backend.train_one_group(fresh_table(), meter.blocks(2, sign_in=folder), meter.report)
        first *= 0.5
        tables.append(backend.train_one_group(first, meter.blocks(2, sign_in=folder), meter.report))
    np.testing.assert_array_equal(*tables)
    assert len(signed_in(folder)) == 1


@pytest.mark.parametrize(("pending", "capacity"), [(1, 1), (3, 1), (1, 5)])
def test_a_stalled_report_holds_workers_at_their_capacities_and_loses_no_tally(two_workers, pending, capacity):
    meter = Meter()
    bound = 1 + capacity + 2 * pending  # being reported, queued, and with the workers

    def report(tally):
        if not meter.tallies:
            eventually(lambda: meter.drawn >= bound)
            time.sleep(0.3)
            assert meter.drawn == bound
        meter.report(tally)

    two_workers.spec = spec_for("processes", 2, pending_per_worker=pending, worker_metrics_q_max=capacity)
    two_workers.train_one_group(fresh_table(), meter.blocks(30, size=64), report)
    assert meter.pairs == 30 * 64


def test_too_little_shared_memory_is_refused_before_training(monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=fresh_table().nbytes - 1))
    meter = Meter()
    with pytest.raises(rf.TrainingError, match=r"shared memory.*--shm-size"):
        train(meter.blocks(2), meter.report)
    assert meter.drawn == 0


def test_a_killed_worker_is_an_error_within_seconds_and_the_other_is_stopped(tmp_path):
    meter, killed = Meter(), []

    def report(_):
        if not killed:
            assert eventually(lambda: len(signed_in(tmp_path)) == 2)
            os.kill(signed_in(tmp_path)[0], signal.SIGKILL)
            killed.append(time.monotonic())

    with pytest.raises(rf.TrainingError, match=r"worker \d .* killed by signal 9"):
        train(meter.blocks(1000, size=64, seconds=0.05, sign_in=tmp_path), report)
    assert time.monotonic() - killed[0] < 5
    assert not any(map(running, signed_in(tmp_path)))


def test_a_block_that_fails_in_a_worker_gives_its_reason():
    with pytest.raises(rf.TrainingError, match="negative dimensions"):
        train([TopicBlock(0, size=-1)], Meter().report, workers=1)


def test_a_script_needs_no_main_guard_and_its_death_ends_busy_workers(tmp_path):
    folder = tmp_path / "workers"
    folder.mkdir()
    script = tmp_path / "script.py"
    script.write_text(
        "from relflow_embed.backends import backend_for\n"
        "from tests.embed.synthetic_blocks import *\n"
        f"blocks = Meter().blocks(8, seconds=60, sign_in=Path({str(folder)!r}))\n"
        "with backend_for(spec_for('processes', 2)) as backend:\n"
        "    backend.train_one_group(fresh_table(), blocks, print)\n"
    )
    parent = subprocess.Popen([sys.executable, script], env=os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])})
    try:
        assert eventually(lambda: len(signed_in(folder)) == 2, seconds=40)
        # A block without a name cannot outlive the processes that hold it.
        assert {path.stat().st_nlink for path in shared_blocks(parent.pid)} == {0}
    finally:
        parent.kill()
        parent.wait()
    assert eventually(lambda: not any(map(running, signed_in(folder))), seconds=5)


def test_a_run_on_processes_finds_the_planted_topics(tmp_path):
    spec = replace(planted_spec(tmp_path), runtime=Runtime("run", "processes", workers=2))
    assert run_embed_train(spec)["backend"] == "processes"
    assert purity(spec) > 0.95
