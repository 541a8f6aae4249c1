"""One progress bar for a whole fit."""

import time
from typing import Any

from lightning import Trainer
from lightning.pytorch.callbacks import ProgressBar
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

_SECONDS_BETWEEN_LINES = 5


class FitProgress(ProgressBar):
    """Redraws itself on a terminal or in a notebook. In a log it writes a line now and then."""

    def __init__(self) -> None:
        super().__init__()
        self._enabled = True
        self._bar: Progress | None = None
        self._printed = 0.0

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
        self._bar.update(self._task, description=f"epoch {trainer.current_epoch + 1}", completed=batch_idx + 1)
        # Completing an epoch would stop the clock.
        self._bar.tasks[0].finished_time = None
        console = self._bar.console
        if (
            not (console.is_terminal or console.is_jupyter)
            and time.monotonic() > self._printed + _SECONDS_BETWEEN_LINES
        ):
            self._printed = time.monotonic()
            console.print(self._bar.get_renderable())

    def on_train_epoch_start(self, trainer: Trainer, pl_module: Any) -> None:
        if self._bar is not None and trainer.current_epoch and pl_module.history:
            losses = {stage: pl_module.history[-1].get(f"{stage}_loss") for stage in ("train", "validate")}
            self._bar.update(self._task, losses="  ".join(f"{k} {v:.4f}" for k, v in losses.items() if v is not None))

    def on_train_end(self, trainer: Trainer, pl_module: Any) -> None:
        if self._bar is not None:
            self.on_train_epoch_start(trainer, pl_module)
            self._bar.stop()
            self._bar = None

    def on_exception(self, trainer: Trainer, pl_module: Any, exception: BaseException) -> None:
        self.on_train_end(trainer, pl_module)
