"""The Ray backends, on a real local cluster whose Python processes cannot reach beyond this machine."""

import ipaddress
import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import ray

import relflow as rf
from relflow_embed import read_snapshot, run_embed_train
from relflow_embed.backends import backend_for
from relflow_embed.backends.ray_cluster import connected
from relflow_embed.backends.ray_parameter_server import Shard
from relflow_embed.manifest.spec import Runtime
from tests.embed.corpus import planted_spec, purity
from tests.embed.manifests import check_an_update_in_place
from tests.embed.synthetic_blocks import Meter, eventually, fresh_table, running, spec_for, topic_purity

pytestmark = pytest.mark.xdist_group("ray")

#: A `sitecustomize`, which every Python process of Ray runs first.
GUARD = """
import json, os, sys

def note(kind, what):
    with open(os.environ["GUARD_LOG"], "a") as log:
        log.write(json.dumps([kind, what, os.getpid()]) + "\\n")

def audit(event, arguments):
    host = None
    if event in ("socket.connect", "socket.sendto", "socket.sendmsg", "socket.bind"):
        host = arguments[1][0] if isinstance(arguments[1], tuple) else None
    elif event in ("socket.getaddrinfo", "socket.gethostbyname", "socket.gethostbyaddr"):
        host = arguments[0]
    elif event == "open" and str(arguments[0]).endswith("ray_bootstrap_config.yaml") and arguments[1] == "r":
        note("bootstrap", os.path.exists(arguments[0]))
    if host in ("127.0.0.1", "::1", "localhost"):
        note("loopback", host)
    elif host and event != "socket.bind":
        note("blocked", str(host))
        raise PermissionError(f"{event} to {host}")

note("home", os.environ.get("USERPROFILE") == os.environ["HOME"])
note("started", os.environ.get("RAY_USAGE_STATS_ENABLED"))
sys.addaudithook(audit)
"""

SCRIPT = """
import json, sys, ray
from relflow_embed.backends import backend_for
from tests.embed.synthetic_blocks import *
from tests.embed.test_ray import listening, noted

meter, seen, before = Meter(), [], dict(os.environ)

def report(tally):
    meter.report(tally)
    seen.extend(listening(pid for _, pid in noted(os.environ["GUARD_LOG"], "started")))

with backend_for(spec_for("ray", 1, ray_address=sys.argv[1] or None)) as backend:
    backend.train_one_group(fresh_table(), meter.blocks(1), report)
restored = all(os.environ.get(name) == before.get(name) for name in ("HOME", "USERPROFILE", "RAY_AUTH_TOKEN"))
print(json.dumps({"pairs": meter.pairs, "connected": ray.is_initialized(), "restored": restored, "listening": seen}))
"""


def guarded(folder):
    """An environment with the guard, an empty home, and none of the settings that would tame Ray."""
    (folder / "home").mkdir()
    (folder / "sitecustomize.py").write_text(GUARD)
    return {name: value for name, value in os.environ.items() if not name.startswith("RAY_")} | {
        "HOME": str(folder / "home"),
        "GUARD_LOG": str(folder / "log"),
        "PYTHONPATH": os.pathsep.join([str(folder), str(Path(__file__).parents[2])]),
    }


def noted(log, kind):
    return [(what, pid) for each, what, pid in map(json.loads, Path(log).read_text().splitlines()) if each == kind]


def listening(pids):
    """The TCP addresses on which these processes and their children listen. Ray's servers in C++ are children."""
    family, sockets = set(pids), set()
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            if {int(stat.parent.name), int(stat.read_text().rpartition(")")[2].split()[1])} & family:
                for descriptor in (stat.parent / "fd").iterdir():
                    with suppress(OSError):
                        sockets.add(str(descriptor.readlink()))
    for table in Path("/proc/net").glob("tcp*"):
        for fields in map(str.split, table.read_text().splitlines()[1:]):
            if fields[3] == "0A" and f"socket:[{fields[9]}]" in sockets:
                words = np.frombuffer(bytes.fromhex(fields[1].partition(":")[0]), ">u4").astype("=u4")
                address = ipaddress.ip_address(words.tobytes())
                yield str(getattr(address, "ipv4_mapped", None) or address)


def run_script(environment, address=""):
    command = [sys.executable, "-c", SCRIPT, address]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120, check=False)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def train(meter, workers, blocks, report=None, **settings):
    with backend_for(spec_for("ray", workers, **settings)) as backend:
        return backend.train_one_group(fresh_table(), blocks, report or meter.report)


def test_a_local_ray_keeps_to_loopback_and_out_of_the_home_folder_and_is_stopped(tmp_path):
    result, log = run_script(guarded(tmp_path)), tmp_path / "log"
    assert (result["pairs"], result["connected"], result["restored"]) == (10_000, False, True)
    assert noted(log, "blocked") == []
    assert noted(log, "loopback"), "the guard sees socket calls"
    assert {found for found, _ in noted(log, "bootstrap")} == {True}, "Ray came to where it would ask the clouds"
    assert len(result["listening"]) >= 4
    assert set(result["listening"]) <= {"127.0.0.1", "::1"}
    assert list((tmp_path / "home").iterdir()) == []
    _, *started = noted(log, "started")
    assert {statistics for statistics, _ in started} == {"0"}
    assert {same for same, _ in noted(log, "home")[1:]} == {True}, "Windows finds the home by USERPROFILE"
    assert eventually(lambda: not any(running(pid) for _, pid in started), seconds=10)


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    """Initialises Ray, as a user may have done, and gives the guard's log."""
    folder = tmp_path_factory.mktemp("ray")
    with pytest.MonkeyPatch.context() as patch:
        for name, value in guarded(folder).items():
            patch.setenv(name, value)
        with connected(None):
            patch.undo()
            yield folder / "log"
    assert noted(folder / "log", "blocked") == []


def shards(log, kind=b"Shard"):
    pids = [pid for _, pid in noted(log, "started") if running(pid)]
    return [pid for pid in pids if Path(f"/proc/{pid}/cmdline").read_bytes().startswith(b"ray::" + kind)]


@pytest.mark.usefixtures("log")
def test_one_actor_gives_the_table_of_inprocess_with_pending_per_worker_in_flight():
    meter = Meter()
    table = train(meter, 1, meter.blocks(8), pending_per_worker=3)
    assert meter.lead == 3 + 1  # the next batch is made while these are in flight
    expected = backend_for(spec_for("inprocess", 1)).train_one_group(fresh_table(), meter.blocks(8), meter.report)
    np.testing.assert_array_equal(table, expected)
    assert ray.is_initialized()


def test_eight_shards_learn_with_ray_max_inflight_in_flight_and_are_stopped(log):
    meter = Meter()
    table = train(meter, 8, meter.blocks(40, size=5_000), ray_max_inflight=5)
    assert topic_purity(table) == 1
    assert (meter.pairs, meter.lead) == (200_000, 5 + 1)
    assert eventually(lambda: not shards(log), seconds=10)


@pytest.mark.usefixtures("log")
def test_a_run_on_two_shards_finds_the_planted_topics(tmp_path):
    spec = replace(planted_spec(tmp_path), runtime=Runtime("run", "ray", workers=2))
    assert run_embed_train(spec)["backend"] == "ray_ps"
    assert purity(spec) > 0.95


@pytest.mark.usefixtures("log")
@pytest.mark.parametrize(("sink", "workers", "label"), [("qdrant", 1, "ray"), ("parquet", 2, "ray_ps")])
def test_an_update_keeps_the_space(tmp_path, sink, workers, label):
    parallelism = {"backend": "ray", "workers": workers}
    assert check_an_update_in_place(tmp_path, sink, parallelism=parallelism)["backend"] == label


def killing(log, kind, after):
    """A progress callback that kills one actor once more than `after` is done, and the fractions that it has heard."""
    heard = []

    def progress(done):
        if max(heard, default=0) <= after < done:
            for pid in shards(log, kind)[-1:]:
                os.kill(pid, signal.SIGKILL)
        heard.append(done)

    return progress, heard


def test_a_killed_actor_costs_only_the_work_since_the_checkpoint(log, tmp_path):
    alone = planted_spec(tmp_path, epochs=2)
    whole = run_embed_train(alone)
    _, expected = read_snapshot(alone.output)
    progress, heard = killing(log, b"TableOwner", after=0.75)
    result = run_embed_train(replace(alone, runtime=Runtime("run", "ray", checkpoint_seconds=1e-9)), progress=progress)
    assert (result["restarts"], result["pairs_trained"]) == (1, whole["pairs_trained"])
    assert heard == [0.5, 1, 1], "only the second epoch is trained again"
    np.testing.assert_array_equal(read_snapshot(alone.output)[1], expected)


def test_without_restarts_a_killed_shard_stops_the_run_which_then_resumes(log, tmp_path):
    runtime = Runtime("run", "ray", workers=2, checkpoint_seconds=1e-9, ray_max_restarts=0)
    spec = replace(planted_spec(tmp_path, epochs=2), runtime=runtime)
    with pytest.raises(rf.TrainingError, match="actor that held the table died"):
        run_embed_train(spec, progress=killing(log, b"Shard", after=0.55)[0])
    result = run_embed_train(spec, resume=True)
    assert (result["resumed_pairs"], result["pairs_trained"]) == (38_000, 76_000)
    assert purity(spec) > 0.95


def test_a_killed_shard_is_an_error_within_seconds(log):
    meter, killed = Meter(), []

    def report(_):
        if not killed:
            os.kill(shards(log)[-1], signal.SIGKILL)
            killed.append(time.monotonic())

    with pytest.raises(rf.TrainingError, match="actor that held the table died"):
        train(meter, 2, meter.blocks(10_000), report)
    assert time.monotonic() - killed[0] < 10
    assert eventually(lambda: not shards(log), seconds=10)


@pytest.mark.usefixtures("log")
def test_a_run_joins_a_cluster_by_address_and_leaves_it_running(tmp_path):
    token = ray.remote(num_cpus=0)(lambda: os.environ["RAY_AUTH_TOKEN"])
    settings = {"RAY_AUTH_TOKEN": ray.get(token.remote()), "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    result = run_script(guarded(tmp_path) | settings, ray.get_runtime_context().gcs_address)
    assert (result["pairs"], result["connected"]) == (10_000, False)
    assert len(noted(tmp_path / "log", "started")) == 1, "it started no Ray of its own"
    assert [node["Alive"] for node in ray.nodes()] == [True]


def test_overlapping_deltas_are_summed_on_rare_rows_and_damped_on_frequent_ones():
    shard, rows = Shard(np.zeros((2, 16), np.float32), 0, 2), np.arange(2)
    _, seen = shard.gather(rows)
    for _ in range(2):
        shard.push(rows, np.ones((2, 16), np.float32), seen, np.float32([0, 1]))
    assert shard.export()[:, 0].tolist() == [2, 1.5]


def test_the_label_tells_one_actor_from_a_parameter_server():
    assert [backend_for(spec_for("ray", workers)).label for workers in (1, 2)] == ["ray", "ray_ps"]
