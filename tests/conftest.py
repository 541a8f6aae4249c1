"""Settings that make every test quick and repeatable."""

import gc
import os
import shutil
import signal
import tempfile
from pathlib import Path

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

#: The folders whose files each take a few seconds. They run last, so that the workers end together.
QUICK = ("tests/core/", "tests/data/", "tests/stored/")


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.nodeid.startswith(QUICK))
    # What has been imported stays, so the garbage collector need not look through it again.
    gc.freeze()


@pytest.fixture
def ctrl_c():
    """Ctrl-C as a terminal's programs have it. A job in the background starts with it ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.fixture(scope="module")
def server():
    """A PostgreSQL that the module has to itself."""
    from tests.postgresql import Server

    initdb = max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=shutil.which("initdb"))
    if initdb is None:
        (pytest.fail if "CI" in os.environ else pytest.skip)("Install PostgreSQL to run this test.")
    # pytest's own folders are closed to other users, and too deep for a socket's path.
    with tempfile.TemporaryDirectory() as folder:
        server = Server(Path(initdb).resolve().parent, Path(folder))
        yield server
        server.stop()


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    """An S3 server that the module has to itself, and the only one that a client can find."""
    from tests.s3 import Store

    store = Store(tmp_path_factory.mktemp("s3"))
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        for name, value in store.environment.items():
            patch.setenv(name, value)
        yield store
    store.stop()
