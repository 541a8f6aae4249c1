"""Makes `fit(devices=2)` work as written: starts ranks on this machine, and brings their outcome back."""

import os
import pickle
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from lightning import Callback, Trainer
from lightning.fabric.plugins.environments.lightning import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy
from torch.multiprocessing.spawn import ProcessExitedException, ProcessRaisedException

from relflow.errors import RelflowError


class _LocalDDP(DDPStrategy):
    """Ranks that meet through a file and talk over loopback. torch's usual store listens on every interface."""

    def __init__(self, folder: Path) -> None:
        start = "fork" if sys.platform == "linux" else "spawn"
        super().__init__(start_method=start, cluster_environment=LightningEnvironment())  # type: ignore[arg-type]
        self.folder = folder

    def setup_distributed(self) -> None:
        if self._start_method == "fork":
            # OpenMP's threads do not survive a fork, and a child that waits for them hangs.
            torch.set_num_threads(1)
        self.set_world_ranks()
        if sys.platform != "win32":
            os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
        meeting = (self.folder / "store").as_uri()
        dist.init_process_group("gloo", meeting, world_size=self.world_size, rank=self.global_rank)
        super().setup_distributed()


class _Courier(Callback):
    """Lightning brings back a child process's state_dict. This brings back its history, or its error."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.parent = os.getpid()

    def _send(self, name: str, trainer: Trainer, value: object) -> None:
        if os.getpid() != self.parent:
            partial = self.folder / f"partial-{trainer.global_rank}"
            partial.write_bytes(pickle.dumps(value))
            partial.replace(self.folder / name)

    def receive(self, name: str) -> Any:
        path = self.folder / name
        return pickle.loads(path.read_bytes()) if path.exists() else None

    def on_fit_end(self, trainer: Trainer, pl_module: Any) -> None:
        self._send("history", trainer, pl_module.history)

    def on_exception(self, trainer: Trainer, pl_module: Any, exception: BaseException) -> None:
        if isinstance(exception, RelflowError):
            self._send("error", trainer, exception)


@contextmanager
def launching(model: Any, options: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """The Trainer's options, completed for ranks in child processes if they ask for any."""
    if options["devices"] == 1 and "strategy" not in options:
        yield options
        return
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        courier = _Courier(folder)
        options = {**options, "callbacks": [*options["callbacks"], courier]}
        alone = "LOCAL_RANK" not in os.environ and "SLURM_NTASKS" not in os.environ and options.get("num_nodes", 1) == 1
        if alone and options["accelerator"] == "cpu" and "strategy" not in options:
            options["strategy"] = _LocalDDP(folder)
        try:
            yield options
        except (ProcessRaisedException, ProcessExitedException) as failure:
            raise courier.receive("error") or failure from None
        model.history = courier.receive("history") or model.history
