"""Ends a fit by a given time."""

import time
from typing import Any

from lightning import Callback, Trainer

from relflow.errors import logger
from relflow.growth import ranks

#: The share of the time that is left for what follows the last validation: calibrating, and saving.
_RESERVED_SHARE = 0.08
#: A batch is evaluated in about this share of a step's time, or less.
_VALIDATION_BATCH_COST = 0.6
#: The first steps are slow, and say little of the rest.
_WARMUP_STEPS = 10


class Deadline(Callback):
    """Stops training early enough for one more validation. It lets at least one step be taken."""

    def __init__(self, began: float, minutes: float, validation_batches: int) -> None:
        self.seconds, self.validation_batches = 60 * minutes, validation_batches
        self.end = began + self.seconds  # Not monotonic, whose zero differs between processes.
        self._began = self._spent = 0.0
        self._steps = 0

    @property
    def spare_seconds(self) -> float:
        """What calibrating may take."""
        return self.seconds * _RESERVED_SHARE / 2

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        self._began = time.time()

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        now = time.time()
        self._spent, self._steps, self._began = self._spent + now - self._began, self._steps + 1, now
        self._stop_if_late(trainer, now)

    def on_validation_end(self, trainer: Trainer, pl_module: Any) -> None:
        self._began = time.time()
        # A further step would bring a further validation, for which there may be no time.
        if self._steps:
            self._stop_if_late(trainer, self._began)

    def _stop_if_late(self, trainer: Trainer, now: float) -> None:
        validating = (self.validation_batches + 2) * _VALIDATION_BATCH_COST * self._spent / self._steps
        needed = validating + self.seconds * _RESERVED_SHARE if self._steps > _WARMUP_STEPS else 0
        if any(ranks.gather(now + needed >= self.end)) and not trainer.should_stop:
            logger.info(f"Time is up after {trainer.global_step:,} steps.")
            trainer.should_stop = True
