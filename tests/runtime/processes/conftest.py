import multiprocessing
import signal

import pytest

from tests.core.datatype.conftest import scalar  # noqa: F401

SECONDS = 180


@pytest.fixture(autouse=True)
def deadline():
    """Turns a hang into a failure, and ends the processes that the test left."""

    def expire(*_):
        pytest.fail(f"The processes did not finish in {SECONDS} seconds.")

    before, handler = set(multiprocessing.active_children()), signal.signal(signal.SIGALRM, expire)
    signal.alarm(SECONDS)
    yield
    signal.alarm(0)
    signal.signal(signal.SIGALRM, handler)
    for child in set(multiprocessing.active_children()) - before:
        child.kill()
