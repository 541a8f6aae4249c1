"""Settings that make every test quick and repeatable."""

import signal

import pytest
import torch
from hypothesis import HealthCheck, settings

# The tests run in several processes, whose thread pools would otherwise compete for the cores.
torch.set_num_threads(1)

settings.register_profile(
    "quick",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=25,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("quick")


@pytest.fixture
def ctrl_c():
    """Ctrl-C as a terminal's programs have it. A job in the background starts with it ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)
