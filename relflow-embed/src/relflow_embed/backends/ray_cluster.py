"""Reaching Ray: the cluster that the user has, or a local one that keeps to this machine."""

import logging
import os
import secrets
import site
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import relflow as rf
from relflow_embed.backends import ray_internals
from relflow_embed.engine.backend import TableLostError
from relflow_embed.engine.sgns import PairBatch, Tally
from relflow_embed.errors import optional
from relflow_embed.manifest.spec import EmbedTrainModeSpec

ray = optional("ray", "ray")


@contextmanager
def connected(address: str | None) -> Iterator[None]:
    """Use the Ray that is initialised, or else join `address`, or else start one. Undo only what this did."""
    if ray.is_initialized():
        yield
    elif address is None:
        with _local():
            yield
    else:
        try:
            ray.init(address=address, logging_level=logging.ERROR, log_to_driver=False)
        except (ConnectionError, ValueError, ray.exceptions.RayError) as error:
            ray.shutdown()
            raise rf.TrainingError(
                f"Cannot join Ray at {address!r}: {error} "
                "Correct params.runtime.ray.address, or leave it out to start Ray here."
            ) from error
        try:
            yield
        finally:
            ray.shutdown()


@contextmanager
def _local() -> Iterator[None]:
    with ExitStack() as stack:
        # Ray's dashboard process starts even when the dashboard and usage statistics are off. It asks the clouds'
        # metadata addresses where it runs unless its home holds this file, so the home outlives the cluster.
        home = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="relflow-ray-")))
        (home / "ray_bootstrap_config.yaml").write_text("{}\n")
        settings = {
            "HOME": str(home),
            "USERPROFILE": str(home),  # the home on Windows
            "PYTHONUSERBASE": site.getuserbase(),  # which would otherwise move with the home
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_worker_niceness": "0",  # at the default of 15, any other busy program starves the actors
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too, this binds every server to loopback
        }
        stack.enter_context(ray_internals.on_loopback())
        stack.enter_context(ray_internals.own_token())
        stack.callback(ray.shutdown, wait_for_processes=True)
        with _environment(settings):
            ray.init(
                address="local",
                include_dashboard=False,
                resources={"TPU": 0},  # Ray asks Google's metadata server about any TPU that it finds
                logging_level=logging.ERROR,
                log_to_driver=False,
            )
        yield


@contextmanager
def _environment(settings: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in settings if name in os.environ}
    os.environ.update(settings)
    try:
        yield
    finally:
        for name in settings:
            os.environ.pop(name, None)
        os.environ.update(before)


@contextmanager
def actors(kind: type, arguments: Iterable[tuple[Any, ...]], threads: int = 1) -> Iterator[list[Any]]:
    """One actor for each tuple of arguments. Ray retries nothing, since a step that ran twice would count twice."""
    # They reserve no CPUs, so that a cluster with fewer cores than actors still runs them all.
    remote = ray.remote(
        num_cpus=0, max_restarts=0, max_task_retries=0, max_concurrency=threads, scheduling_strategy="SPREAD"
    )(kind)
    started: list[Any] = []
    try:
        started.extend(remote.remote(*each) for each in arguments)
        yield started
    except ray.exceptions.RayError as error:
        raise TableLostError(
            "A Ray actor that held the table died or failed. Check that every node has relflow-embed and enough "
            f"memory, and run again. Ray says: {error}"
        ) from error
    finally:
        for actor in started:
            ray.kill(actor)


def train_on(
    trainers: Sequence[Any], batches: Iterable[PairBatch], spec: EmbedTrainModeSpec, report: Callable[[Tally], None]
) -> None:
    """Call `train` on the least busy actor for each batch, with a bounded number in flight."""
    limit = min(spec.compute.ray_max_inflight, spec.runtime.pending_per_worker * len(trainers))
    flying: dict[Any, int] = {}

    def land() -> None:
        (done,), _ = ray.wait(list(flying))
        del flying[done]
        report(ray.get(done))

    for turn, batch in enumerate(batches):
        if len(flying) == limit:
            land()
        busy = list(flying.values())
        chosen = min(((turn + offset) % len(trainers) for offset in range(len(trainers))), key=busy.count)
        flying[trainers[chosen].train.remote(batch)] = chosen
    while flying:
        land()
