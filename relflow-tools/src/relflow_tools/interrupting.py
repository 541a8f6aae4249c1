"""Turns Ctrl-C during a fit into a checkpoint."""

import contextlib
import logging
import signal
import threading
from pathlib import Path
from typing import Any, Self

from lightning import Callback, Trainer

CHECKPOINT = "last.ckpt"


class SaveOnInterrupt(Callback):
    """The first Ctrl-C lets the step end and saves it. A second one stops at once, with the last checkpoint."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.asked = False

    def __enter__(self) -> Self:
        self._handler = signal.getsignal(signal.SIGINT)
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self._listen(self._handler)
        if isinstance(error, KeyboardInterrupt) and (self.folder / CHECKPOINT).exists():
            logging.getLogger("relflow").warning(
                f"Stopped, with a checkpoint in {self.folder}. To go on, run the same command with --resume."
            )
        if error is not None:
            with contextlib.suppress(OSError):  # Only an empty folder goes.
                self.folder.rmdir()

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        if trainer.world_size == 1:  # Ranks would have to agree on the step.
            self._listen(self._ask)

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        if self.asked and (batch_idx + 1) % trainer.accumulate_grad_batches == 0:
            partial = self.folder / "interrupted.partial"
            trainer.save_checkpoint(partial, weights_only=False)
            partial.replace(self.folder / CHECKPOINT)
            raise KeyboardInterrupt

    def _ask(self, *_: object) -> None:
        if self.asked:
            raise KeyboardInterrupt
        self.asked = True

    @staticmethod
    def _listen(handler: Any) -> None:
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGINT, handler)
