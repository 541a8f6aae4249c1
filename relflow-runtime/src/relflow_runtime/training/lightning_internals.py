"""All that relflow uses of Lightning beyond its public API: private names, loops, and the loops' saved state.

The range of Lightning's versions in pyproject.toml ends where the tests of this module have run.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal

from lightning import LightningModule, Trainer
from lightning.fabric.plugins.environments.lightning import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.strategies.launchers import _MultiProcessingLauncher

StartMethod = Literal["fork", "spawn"]


def is_running(module: LightningModule) -> bool:
    """Whether a Trainer is running the module. Its `trainer` raises if it has none."""
    return module._trainer is not None and module._trainer.state.status == "running"


def is_compiled(module: LightningModule) -> bool:
    """Whether it went through `torch.compile(module)` or `module.compile()`."""
    return bool(module._compiler_ctx or module._compiled_call_impl)


def has_comm_hook(strategy: DDPStrategy) -> bool:
    return strategy._ddp_comm_hook is not None


def ddp_options(strategy: DDPStrategy) -> dict[str, Any]:
    """What the strategy will pass on to DistributedDataParallel."""
    return strategy._ddp_kwargs


def stop_broadcasting_sigterm(trainer: Trainer) -> None:
    """Leave out the broadcast by which ranks ask each other, in every step, whether one was told to end."""
    trainer.fit_loop.epoch_loop._broadcast_sigterm_tensor = lambda: None  # type: ignore[method-assign]


def forget_sigterm(trainer: Trainer) -> None:
    """Keep Lightning from leaving in the middle of a validation because its own handler has heard SIGTERM."""
    trainer._signal_connector.received_sigterm = False


class ChildProcessDDP(DDPStrategy):
    """DDP in child processes, with two public hooks where Lightning has only private ones."""

    def __init__(self, start_method: StartMethod) -> None:
        super().__init__(start_method=start_method, cluster_environment=LightningEnvironment())
        self.start_method = start_method

    def run_rank(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Do all of a child's work."""
        return function(*args, **kwargs)

    def register_comm_hook(self) -> None:
        """Called once `self.model` is wrapped."""

    def _configure_launcher(self) -> None:
        self._launcher = _Launcher(self, self.start_method)

    def _register_ddp_hooks(self) -> None:
        self.register_comm_hook()


class _Launcher(_MultiProcessingLauncher):
    _strategy: ChildProcessDDP

    def launch(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return super().launch(partial(self._strategy.run_rank, function), *args, **kwargs)


def settle_loops(trainer: Trainer, checkpoint: dict[str, Any]) -> bool:
    """Rewrite a checkpoint's counters, so that a resumed fit neither skips nor repeats anything.

    Returns whether it was written as an epoch closed, which is before plateau schedulers are updated.
    """
    loops = checkpoint["loops"]["fit_loop"]
    epochs, batches = loops["epoch_progress"], loops["epoch_loop.batch_progress"]
    closing = False
    if batches["total"]["completed"] < batches["total"]["processed"]:
        if trainer.fit_loop.epoch_loop._should_check_val_fx(trainer.fit_loop._data_fetcher):  # type: ignore[arg-type]
            _complete(batches)
            # As if inside the first batch of validation, which Lightning then runs from its start.
            validated = loops["epoch_loop.val_loop.batch_progress"]
            validated["current"] = dict.fromkeys(validated["current"], 0)
            validated["total"] = {"ready": 1, "started": 1, "processed": 0, "completed": 0}
        elif batches["is_last_batch"]:
            _complete(batches)
    elif batches["is_last_batch"] and epochs["total"]["processed"] == epochs["total"]["ready"]:
        closing = epochs["total"]["completed"] < epochs["total"]["processed"]
        _complete(epochs)
        batches.update(current=dict.fromkeys(batches["current"], 0), is_last_batch=False)
    return closing


def _complete(progress: dict[str, Any]) -> None:
    for counters in (progress["total"], progress["current"]):
        counters["completed"] = counters["processed"]


def end_restart(trainer: Trainer) -> None:
    """Make the running epoch no longer a restarted one, so that its end updates the schedulers."""
    trainer.fit_loop.on_iteration_done()
