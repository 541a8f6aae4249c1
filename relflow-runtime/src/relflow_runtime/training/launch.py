"""Makes `fit(devices=2)` work as written: starts ranks on this machine, and brings their outcome back."""

import os
import pickle
import signal
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from lightning import Callback, Trainer
from torch.multiprocessing.spawn import ProcessExitedException, ProcessRaisedException
from torch.nn.parallel import DistributedDataParallel

from relflow import signals
from relflow.errors import RelflowError, TrainingError
from relflow.growth import ranks
from relflow.growth.pipes import Pipes
from relflow_runtime.training.accelerators import disown_unusable_gpu
from relflow_runtime.training.distributed import mean_through_pipes, refuse_sharding
from relflow_runtime.training.lightning_internals import ChildProcessDDP, stop_broadcasting_sigterm


class _RankResults(Callback):
    """Lightning brings back a child process's state_dict. This brings back its history, or its error."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.parent = os.getpid()

    def _send(self, name: str, value: object) -> None:
        if os.getpid() != self.parent:
            unfinished = self.folder / f"partial-{os.getpid()}"
            unfinished.write_bytes(pickle.dumps(value))
            unfinished.replace(self.folder / name)

    def receive(self, name: str) -> Any:
        path = self.folder / name
        return pickle.loads(path.read_bytes()) if path.exists() else None

    def on_fit_end(self, trainer: Trainer, pl_module: Any) -> None:
        self._send("history", pl_module.history)

    def run(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Run a child's work. Lightning calls `on_exception` only in the parent, which has just the traceback."""
        try:
            return function(*args, **kwargs)
        except Exception as error:
            # The first error is the cause. The other ranks fail only because this one has gone.
            if not (self.folder / "error").exists():
                report = ProcessRaisedException(traceback.format_exc(), int(os.environ["LOCAL_RANK"]), os.getpid())
                self._send("error", error if isinstance(error, RelflowError) else report)
            raise


class _LocalDDP(ChildProcessDDP):
    """Ranks that meet through a file, since torch's usual store listens on every interface, and talk over pipes."""

    def __init__(self, results: _RankResults) -> None:
        super().__init__("fork" if sys.platform == "linux" else "spawn")
        self.results = results
        if self.start_method == "spawn":
            disown_unusable_gpu()  # Lightning reads the GPU's random state before it spawns.

    def run_rank(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return self.results.run(function, *args, **kwargs)

    def setup_distributed(self) -> None:
        if self.start_method == "fork":
            # OpenMP's threads do not survive a fork, and a child that waits for them hangs.
            torch.set_num_threads(1)
        self.set_world_ranks()
        if sys.platform != "win32":
            os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
        # Not a file:// address, whose escapes torch does not decode.
        store = dist.FileStore(str(self.results.folder / "store"), self.world_size)  # type: ignore[attr-defined]
        dist.init_process_group("gloo", store=store, world_size=self.world_size, rank=self.global_rank)
        super().setup_distributed()
        if sys.platform != "win32":
            ranks.connect(Pipes(self.results.folder, self.global_rank, self.world_size, dist.barrier))

    def register_comm_hook(self) -> None:
        assert isinstance(self.model, DistributedDataParallel)
        if sys.platform != "win32":
            self.model.register_comm_hook(dist.group.WORLD, mean_through_pipes)

    def on_train_start(self) -> None:
        # Lightning's way with SIGTERM costs a broadcast in every step, and can hang a rank. The parent sees one end.
        signals.handle(signal.SIGTERM, signal.SIG_DFL)
        assert self.lightning_module is not None
        stop_broadcasting_sigterm(self.lightning_module.trainer)


@contextmanager
def launching(model: Any, options: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """The Trainer's options, completed for ranks in child processes if they ask for any."""
    if options["devices"] == 1 and "strategy" not in options:
        yield options
        return
    refuse_sharding(options.get("strategy"), model)
    if options["devices"] != 1 and not any(parameter.requires_grad for parameter in model.parameters()):
        raise TrainingError("Every weight is frozen, so several devices have nothing to share. Pass devices=1.")
    with tempfile.TemporaryDirectory() as folder:
        results = _RankResults(Path(folder))
        options = {**options, "callbacks": [*options["callbacks"], results]}
        alone = "LOCAL_RANK" not in os.environ and "SLURM_NTASKS" not in os.environ and options.get("num_nodes", 1) == 1
        if alone and options["accelerator"] == "cpu" and "strategy" not in options:
            options["strategy"] = _LocalDDP(results)
        try:
            yield options
        except ProcessRaisedException as failure:
            raise results.receive("error") or failure from None
        except ProcessExitedException as failure:
            raise results.receive("error") or TrainingError(
                f"A rank has stopped: {failure}. If nobody stopped it, lower batch_size or devices to save memory."
            ) from None
        model.history = results.receive("history") or model.history
