"""What a fit shows of its progress: one bar for the network, and a spinner for the trees."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from lightning import Trainer
from lightning.pytorch.callbacks import ProgressBar
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

_SECONDS_BETWEEN_LINES, _SECONDS_BETWEEN_UPDATES = 5, 0.2
#: The training loss that is shown is a mean over about fifty steps.
_LOSS_SMOOTHING = 0.98


@contextmanager
def activity(enabled: bool) -> Iterator[Callable[[str], None]]:
    """Gives what shows the step at hand, for work of unknown length: beside a running clock, or in a log as a line."""
    console = Console(stderr=True, quiet=not enabled)
    if not enabled or not (console.is_terminal or console.is_jupyter):
        yield lambda step: console.out(f"{step}.", highlight=False)
        return
    columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn()
    with Progress(*columns, console=console, transient=True, refresh_per_second=4) as spinner:
        task = spinner.add_task("", total=None, visible=False)
        yield lambda step: spinner.update(task, description=step, visible=True)


class FitProgress(ProgressBar):
    """Redraws itself on a terminal or in a notebook. In a log it writes a line now and then."""

    def __init__(self) -> None:
        super().__init__()
        self._enabled = True
        self._bar: Progress | None = None
        self._printed = self._drawn = 0.0
        self._position: dict[str, Any] = {}
        self._sum: Any = 0.0
        self._weight = 0.0
        self._last_validation: float | None = None

    def disable(self) -> None:
        self._enabled = False

    def enable(self) -> None:
        self._enabled = True

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        if self._enabled:
            columns = (TextColumn("{task.description}"), BarColumn(20), MofNCompleteColumn(), TimeElapsedColumn())
            self._bar = Progress(
                *columns, TextColumn("{task.fields[losses]}"), console=Console(stderr=True), refresh_per_second=4
            )
            self._task = self._bar.add_task("epoch 1", total=trainer.num_training_batches, losses="")
            self._printed = time.monotonic()
            self._bar.start()

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        if self._bar is None:
            return
        self._sum = _LOSS_SMOOTHING * self._sum + outputs["loss"].detach() * trainer.accumulate_grad_batches
        self._weight = _LOSS_SMOOTHING * self._weight + 1
        self._position = {"description": f"epoch {trainer.current_epoch + 1}", "completed": batch_idx + 1}
        # Drawing costs a small step's fiftieth, and reading the loss waits for a GPU.
        if time.monotonic() < self._drawn + _SECONDS_BETWEEN_UPDATES:
            return
        self._drawn = time.monotonic()
        self._bar.update(self._task, losses=self._losses(), **self._position)
        # Completing an epoch would stop the clock.
        self._bar.tasks[0].finished_time = None
        console = self._bar.console
        if (
            not (console.is_terminal or console.is_jupyter)
            and time.monotonic() > self._printed + _SECONDS_BETWEEN_LINES
        ):
            self._printed = time.monotonic()
            console.print(self._bar.get_renderable())

    def on_validation_end(self, trainer: Trainer, pl_module: Any) -> None:
        if not trainer.sanity_checking:
            self._last_validation = pl_module._last_validation.get("validate_loss")

    def _losses(self) -> str:
        losses = {"train": float(self._sum / self._weight) if self._weight else None, "validate": self._last_validation}
        return "  ".join(f"{stage} {loss:.4f}" for stage, loss in losses.items() if loss is not None)

    def on_train_end(self, trainer: Trainer, pl_module: Any) -> None:
        if self._bar is not None:
            self._bar.update(self._task, losses=self._losses(), **self._position)
            self._bar.stop()
            self._bar = None

    def on_exception(self, trainer: Trainer, pl_module: Any, exception: BaseException) -> None:
        self.on_train_end(trainer, pl_module)
