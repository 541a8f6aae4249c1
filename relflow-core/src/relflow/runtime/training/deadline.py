"""Ends a fit by a given time."""

import time
from typing import Any

from lightning import Callback, Trainer

from relflow.errors import logger
from relflow.growth import ranks

#: The share of the time that is left for what follows the last validation: calibrating, and saving.
_RESERVE = 0.08
#: A batch is evaluated in about this share of a step's time, or less.
_EVALUATED = 0.6


class Deadline(Callback):
    """Stops training early enough for one more validation. It lets at least one step be taken."""

    def __init__(self, began: float, minutes: float, validation_batches: int) -> None:
        self.seconds, self.validation_batches = 60 * minutes, validation_batches
        self.end = began + self.seconds  # Not monotonic, whose zero differs between processes.
        self._began = self._spent = 0.0
        self._steps = 0

    def affordable(self) -> int | None:
        """How many batches can be evaluated in half of the reserve, if this process has timed a step."""
        return max(1, int(self.seconds * _RESERVE / 2 / self._batch_seconds())) if self._steps else None

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        self._began = time.time()

    def on_validation_end(self, trainer: Trainer, pl_module: Any) -> None:
        self._began = time.time()

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        now = time.time()
        self._spent, self._steps, self._began = self._spent + now - self._began, self._steps + 1, now
        needed = (self.validation_batches + 2) * self._batch_seconds() + self.seconds * _RESERVE
        # The first steps are slow, and say little of the rest.
        late = now + (needed if self._steps > 10 else 0) >= self.end
        if any(ranks.gather(late)) and not trainer.should_stop:
            logger.info(f"Time is up after {trainer.global_step:,} steps.")
            trainer.should_stop = True

    def _batch_seconds(self) -> float:
        return _EVALUATED * self._spent / self._steps
