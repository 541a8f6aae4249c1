"""With two threads, the members learn in a second process while the network trains."""

import logging
import os
import signal
import subprocess
import sys
import time
import warnings
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from lightning import Callback

import relflow as rf
from relflow_runtime.blend import second_process
from relflow_runtime.blend.learning import Student
from relflow_runtime.blend.second_process import SecondProcess
from tests.runtime.blend.shoppers import TARGETS, TRAIN, VALIDATE, blended, declared, of_three_targets
from tests.runtime.records import differing, snapshot

pytestmark = pytest.mark.skipif(not second_process.AVAILABLE, reason="Only Linux forks the members.")


@pytest.fixture(autouse=True)
def _two_threads(monkeypatch):
    of_three_targets()  # It is shared, and fitted with one.
    fork, children = os.fork, []
    monkeypatch.setattr(os, "fork", lambda: (children.append(fork()), children[-1])[1])
    torch.set_num_threads(2)
    yield
    left = torch.get_num_threads(), list(filter(is_running, children))
    torch.set_num_threads(1)
    assert left == (2, [])


def is_running(pid):
    try:
        return "\nState:\tZ" not in Path(f"/proc/{pid}/status").read_text()
    except (FileNotFoundError, ProcessLookupError):
        return False


def soon(condition):
    return any(condition() or time.sleep(0.01) for _ in range(6_000))


def result_of(work, meanwhile=lambda: None):
    second = SecondProcess()
    try:
        second.start(work)
        meanwhile()
        return second.result()
    finally:
        second.end()


class AtStart(Callback):
    def __init__(self, action):
        self.action = action

    def on_train_start(self, trainer, pl_module):
        self.action()


def test_members_are_refitted_before_the_network_ends_and_are_those_of_one_thread(monkeypatch, tmp_path):
    relearned, refitted, seen = Student.relearned, tmp_path / "refitted", []
    monkeypatch.setattr(Student, "relearned", lambda *given: (relearned(*given), refitted.touch())[0])
    waiting = AtStart(lambda: seen.extend([soon(refitted.exists), torch.get_num_threads()]))
    model = blended(declared(**TARGETS), callbacks=[waiting])
    assert seen == [True, 1]
    assert differing(snapshot(model), snapshot(of_three_targets())) == []
    assert model.training_summary == of_three_targets().training_summary


def test_trees_in_several_threads_survive_the_fork_of_a_process_that_has_used_its_own():
    torch.set_num_threads(4)
    torch.ones(2**20).sum()
    assert blended().members
    torch.set_num_threads(2)


def test_steps_run_only_in_the_callers_process(tmp_path):
    @rf.preprocess
    def noted(table):
        (tmp_path / str(os.getpid())).touch()
        return table

    assert blended(preprocess=noted).members
    assert [each.name for each in tmp_path.iterdir()] == [str(os.getpid())]


def test_streamed_rows_get_members_too(tmp_path):
    pq.write_table(pa.Table.from_pylist(TRAIN), tmp_path / "train.parquet", row_group_size=32)
    assert blended(train=tmp_path / "train.parquet", buffer_mb=0.005).members


def test_what_the_second_process_says_is_logged_once(caplog):
    with caplog.at_level(logging.INFO, "relflow"):
        assert not blended(
            train=[row | {"churns": row["churns"] if at < 50 else None} for at, row in enumerate(TRAIN)]
        ).members
    assert sum("predicts /churns alone" in each for each in caplog.messages) == 1


def test_a_bad_value_is_refused_as_without_a_second_process():
    with pytest.raises(rf.DataError, match="/age: row 79 has inf"):
        blended(validate=[*VALIDATE[:-1], VALIDATE[-1] | {"age": float("inf")}])


@pytest.mark.parametrize("options", [{"devices": 2}, {"num_workers": 1}, {"minutes": 5}], ids=str)
def test_members_wait_for_a_network_that_forks_or_has_a_time_limit(options, monkeypatch):
    learn, model, epochs = Student.learn, declared(), []
    monkeypatch.setattr(Student, "learn", lambda *given: (epochs.append(len(model.history)), learn(*given))[1])
    assert blended(model, **options).members
    assert set(epochs) == {len(model.history)} != {0}


@pytest.mark.parametrize("error", [KeyboardInterrupt, ZeroDivisionError])
def test_what_stops_the_network_ends_the_second_process(error, monkeypatch, tmp_path):
    begun = tmp_path / "begun"

    def fail():
        assert soon(begun.exists)
        raise error

    monkeypatch.setattr(Student, "learn", lambda *_: (begun.touch(), time.sleep(600)))
    with pytest.raises(error):
        blended(callbacks=[AtStart(fail)])


@pytest.mark.parametrize("trouble", ["killed", "stuck", "no memory"])
def test_without_the_second_process_the_first_fits_the_same_members(trouble, monkeypatch):
    learn, first = Student.learn, os.getpid()

    def troubled(*given):
        if os.getpid() == first:
            return learn(*given)
        return time.sleep(600) if trouble == "stuck" else os.kill(os.getpid(), signal.SIGKILL)

    def refused():
        raise OSError(12, "Cannot allocate memory")

    monkeypatch.setattr(second_process, "_PATIENCE_SECONDS", 0.2)
    monkeypatch.setattr(*((os, "fork", refused) if trouble == "no memory" else (Student, "learn", troubled)))
    assert differing(snapshot(blended(declared(**TARGETS))), snapshot(of_three_targets())) == []


def test_a_members_error_leaves_a_trained_network_which_resumes_to_the_unbroken_model(monkeypatch, tmp_path):
    model, options = declared(**TARGETS), {"checkpoint": tmp_path, "resume": True}
    with monkeypatch.context() as patch:
        patch.setattr(Student, "learn", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            blended(model, **options)
    assert (len(model.history), model.members) == (len(of_three_targets().history), {})
    assert differing(snapshot(blended(declared(**TARGETS), **options)), snapshot(of_three_targets())) == []


@pytest.mark.usefixtures("ctrl_c")
def test_ctrl_c_is_left_to_the_first_process():
    assert result_of(lambda _: (os.kill(os.getpid(), signal.SIGINT), time.sleep(0.1), "done")[-1]) == "done"


def test_sigterm_ends_the_second_process():
    assert result_of(lambda _: (os.kill(os.getpid(), signal.SIGTERM), time.sleep(1), "done")[-1]) is None


def test_its_warnings_reach_the_caller():
    with pytest.warns(rf.RelflowWarning, match="odd values"):
        result_of(lambda _: warnings.warn("odd values", rf.RelflowWarning, stacklevel=1))


def test_a_pipe_that_the_caller_closes_is_closed():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as reader:
        assert result_of(lambda _: soon(lambda: not is_running(reader.pid)), meanwhile=reader.stdin.close)


def test_the_second_process_stops_when_the_first_is_killed():
    program = (
        "import os, time\n"
        "from relflow_runtime.blend.second_process import SecondProcess\n"
        "(second := SecondProcess()).start(lambda stop: any(stop() or time.sleep(0.01) for _ in range(30_000)))\n"
        "print(second._pid, flush=True)\n"
        "os.kill(os.getpid(), 9)"
    )
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE) as first:
        pid = int(first.stdout.readline())
    assert soon(lambda: not is_running(pid))
