"""With two threads, the members learn while the network trains."""

import threading

import pytest
import torch
from lightning import Callback

import relflow as rf
from relflow_runtime.blend.learning import Student
from tests.runtime.blend.shoppers import TARGETS, blended, declared, of_three_targets
from tests.runtime.records import differing, snapshot


@pytest.fixture(autouse=True)
def _two_threads():
    of_three_targets()  # It is shared, and fitted with one.
    torch.set_num_threads(2)
    yield
    left = torch.get_num_threads(), helpers()
    torch.set_num_threads(1)
    assert left == (2, [])


def helpers():
    return [each for each in threading.enumerate() if each.name.startswith("relflow-members")]


class AtStart(Callback):
    def __init__(self, action):
        self.action = action

    def on_train_start(self, trainer, pl_module):
        self.action()


def test_members_are_refitted_before_the_network_ends_and_are_those_of_one_thread(monkeypatch):
    relearned, refitted, seen = Student.relearned, threading.Event(), []
    monkeypatch.setattr(Student, "relearned", lambda *given: (relearned(*given), refitted.set())[0])
    waiting = AtStart(lambda: seen.extend([refitted.wait(60), torch.get_num_threads()]))
    model = blended(declared(**TARGETS), callbacks=[waiting])
    assert seen == [True, 1]
    assert differing(snapshot(model), snapshot(of_three_targets())) == []
    assert model.training_summary == of_three_targets().training_summary


def test_steps_run_in_the_callers_thread():
    threads = set()

    @rf.preprocess
    def noted(table):
        threads.add(threading.current_thread())
        return table

    assert blended(preprocess=noted).members
    assert threads == {threading.current_thread()}


@pytest.mark.parametrize("options", [{"devices": 2}, {"num_workers": 1}, {"minutes": 5}], ids=str)
def test_members_wait_for_a_network_that_forks_or_has_a_time_limit(options, monkeypatch):
    learn, model, epochs = Student.learn, declared(), []
    monkeypatch.setattr(Student, "learn", lambda *given: (epochs.append(len(model.history)), learn(*given))[1])
    assert blended(model, **options).members
    assert set(epochs) == {len(model.history)} != {0}


@pytest.mark.parametrize("error", [KeyboardInterrupt, ZeroDivisionError])
def test_what_stops_the_network_stops_the_members(error, monkeypatch):
    begun, stopped = threading.Event(), []

    def endless(self, name, stop):
        begun.set()
        stopped.append(any(stop() or threading.Event().wait(0.01) for _ in range(6_000)))

    def fail():
        begun.wait(60)
        raise error

    monkeypatch.setattr(Student, "learn", endless)
    with pytest.raises(error):
        blended(callbacks=[AtStart(fail)])
    assert stopped == [True]


def test_a_members_error_leaves_a_trained_network_which_resumes_to_the_unbroken_model(monkeypatch, tmp_path):
    model, options = declared(**TARGETS), {"checkpoint": tmp_path, "resume": True}
    with monkeypatch.context() as patch:
        patch.setattr(Student, "learn", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            blended(model, **options)
    assert (len(model.history), model.members) == (len(of_three_targets().history), {})
    assert differing(snapshot(blended(declared(**TARGETS), **options)), snapshot(of_three_targets())) == []
