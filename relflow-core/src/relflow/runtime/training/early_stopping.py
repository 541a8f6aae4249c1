"""Decides when a fit stops, and which weights it ends with."""

import math
from typing import Any

from lightning import Callback, Trainer
from torch import Tensor

from relflow.runtime.training.averaging import Average

_PATIENT_STEPS = 500
_WORTHWHILE = 1e-4


class EarlyStopping(Callback):
    """Validates the averaged weights, keeps the best of them with their vocabularies, and stops early."""

    def __init__(self, patience: int | None, restore_best: bool, decay: float) -> None:
        self.patience = patience
        self.restore_best = restore_best
        self.average = Average(decay) if decay else None
        self.best_loss = math.inf
        self.best_state: dict[str, Tensor] | None = None
        self.mark = math.inf  # the loss at the last improvement that was worth waiting for
        self.waited = 0

    @property
    def state_key(self) -> str:
        """Where checkpoints hold this callback's state. It is part of their format."""
        return "Keeper"

    def _patience(self, trainer: Trainer) -> int:
        if self.patience is not None:
            return self.patience
        # A small data set has few steps between validations, and a plateau can last hundreds.
        between = max(1, (trainer.val_check_batch or 1) / trainer.accumulate_grad_batches)
        return min(max(3, math.ceil(_PATIENT_STEPS / between)), 100)

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        if self.average:
            self.average.follow(pl_module)
        trainer.should_stop |= self.waited >= max(1, self._patience(trainer))

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: Any, optimizer: Any) -> None:
        if self.average:
            self.average.before_step()

    def on_validation_start(self, trainer: Trainer, pl_module: Any) -> None:
        if self.average and not trainer.sanity_checking:
            self.average.swap()

    def on_validation_end(self, trainer: Trainer, pl_module: Any) -> None:
        if trainer.sanity_checking:
            return
        loss = pl_module._epoch["validate_loss"]
        # Before one full pass, a model has not met every label.
        if loss is not None and (trainer.current_epoch or trainer.is_last_batch):
            self._judge(loss, pl_module)
            trainer.should_stop |= self.waited >= max(1, self._patience(trainer))
        if self.average:
            self.average.swap()

    def _judge(self, loss: float, model: Any) -> None:
        if loss < self.best_loss:
            self.best_loss = loss
            if self.restore_best:
                self.best_state = {name: value.to("cpu", copy=True) for name, value in model.state_dict().items()}
        if loss + _WORTHWHILE * max(1.0, abs(loss)) < self.mark:
            self.mark, self.waited = loss, 0
        else:
            self.waited += 1

    def on_fit_end(self, trainer: Trainer, pl_module: Any) -> None:
        if self.best_state is not None:
            pl_module.load_state_dict(self.best_state)
        elif self.average:
            self.average.follow(pl_module)
            self.average.swap()
        self.best_state = self.average = None

    def on_exception(self, trainer: Trainer, pl_module: Any, exception: BaseException) -> None:
        if isinstance(exception, KeyboardInterrupt) and self.best_state is not None:
            pl_module.load_state_dict(self.best_state)

    def state_dict(self) -> dict[str, Any]:
        state = {name: getattr(self, name) for name in ("best_loss", "best_state", "mark", "waited")}
        return {**state, "average": self.average and self.average.state_dict()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        vars(self).update({name: value for name, value in state_dict.items() if name != "average"})
        if self.average and state_dict["average"]:
            self.average.load_state_dict(state_dict["average"])
