"""Decides when a fit stops and which weights it ends with, by the one number that compares its validations."""

import math
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial
from typing import Any, Self, cast

from lightning import Callback, Trainer

from relflow.errors import ModelFileError, SchemaError, closest
from relflow.schema.tree import Schema
from relflow_runtime.metrics.collector import Scores
from relflow_runtime.training.best_state import BestState
from relflow_runtime.training.slow_start import has_learned
from relflow_runtime.training.weight_average import Average


@dataclass(frozen=True)
class Monitor:
    """One metric of one target."""

    address: str
    metric: str
    sign: int  # -1 if more is better

    @classmethod
    def of(cls, schema: Schema, monitor: str) -> Self:
        """From a metric's name, which follows its target's address if there are several: "auc" or "/churns/auc"."""
        address, _, metric = monitor.rpartition("/") if isinstance(monitor, str) else ("", "", "")
        targets = {str(leaf.address): leaf for leaf in schema.targets}
        refusal = partial(SchemaError.of_option, "monitor", value=monitor)
        if not metric:
            raise refusal("names no metric. Give one that evaluate reports, such as 'loss'.")
        if not address and len(targets) > 1:
            raise refusal(f"could mean any target. Name one: '{next(iter(targets))}/{metric}'.")
        address = "/" + address.removeprefix("/") if address else next(iter(targets))
        if address not in targets:
            raise refusal(f"cannot be used: {address} is not a target.{closest(address, targets)}")
        rises = any(fnmatchcase(metric, pattern) for pattern in targets[address].extension.maximized)
        return cls(address, metric, -1 if rises else 1)

    def __str__(self) -> str:
        return f"{self.address}/{self.metric}"

    def __call__(self, scores: Scores) -> float:
        """Lower is better."""
        named = scores.get(self.address, {})
        if self.metric not in named:
            raise SchemaError.of_option(
                "monitor",
                f"is no metric that validation gave {self.address}. Choose one of: "
                f"{', '.join(sorted(named.keys() - {'count'}))}; or validate on rows with every kind of answer.",
                self.metric,
            )
        return self.sign * named[self.metric]


#: A fit waits this many steps for an improvement, or this share of all its steps so far if that is more.
_PATIENCE_STEPS, _PATIENCE_SHARE = 50, 0.2
#: It lasts at least so many such waits. On three benchmark tasks, the second validation was worse than the first by
#: chance, and stopping there cost 1 to 3% on validation.
_FEWEST_WAITS = 3
#: A model that has not begun to learn gets this many steps instead, or this many validations if those come first.
_SLOW_START_STEPS, _SLOW_START_VALIDATIONS = 500, 100
#: An improvement is a fall by both this share and this amount.
_MIN_RELATIVE_GAIN, _MIN_ABSOLUTE_GAIN = 2e-3, 1e-4


class EarlyStopping(Callback):
    """Validates the averaged weights, keeps the best of them with their vocabularies, and stops early."""

    def __init__(self, patience: int | None, restore_best: bool, decay: float, monitor: str | None = None) -> None:
        self.patience = patience
        self.monitor = monitor
        self.restore_best = restore_best
        self.average = Average(decay) if decay else None
        self.best_loss = math.inf
        self.best_state = BestState()
        self.loss_at_last_gain = math.inf
        self.waited = 0  # validations since then
        self.learned = False  # whether the model is known to be past its start
        self.coverage = 0.0  # the share of answers that the model has labels for, summed over the targets

    @property
    def state_key(self) -> str:
        """Where checkpoints hold this callback's state. It is part of their format."""
        return "Keeper"

    def _should_stop(self, trainer: Trainer, validated: Any = None) -> bool:
        """`validated` is the model, just after a validation."""
        if self.patience is not None:
            return self.waited >= max(1, self.patience)
        between = max(1, (trainer.val_check_batch or 1) / trainer.accumulate_grad_batches)
        if trainer.global_step < _FEWEST_WAITS * max(between, _PATIENCE_STEPS):
            return False
        steps = self.waited * between
        if steps < max(_PATIENCE_STEPS, _PATIENCE_SHARE * trainer.global_step):
            return False
        if steps >= _SLOW_START_STEPS or self.waited >= _SLOW_START_VALIDATIONS:
            return True
        if validated is not None and not self.learned:
            self.learned = has_learned(validated, cast(Any, trainer.val_dataloaders))
        return self.learned

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        if self.average:
            self.average.follow(pl_module)
        trainer.should_stop |= self._should_stop(trainer)

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: Any, optimizer: Any) -> None:
        if self.average:
            self.average.before_step()

    def on_validation_start(self, trainer: Trainer, pl_module: Any) -> None:
        if self.average and not trainer.sanity_checking:
            self.average.swap()

    def on_validation_end(self, trainer: Trainer, pl_module: Any) -> None:
        if trainer.sanity_checking:
            return
        # A patience in validations could run out before the model has met every label, so it starts after one pass.
        counts = self.patience is None or trainer.current_epoch or trainer.is_last_batch
        if counts and (loss := pl_module._monitored_value) is not None:
            coverage = sum(named.get("coverage", 0.0) for named in pl_module._last_validation["validate"].values())
            if not trainer.current_epoch and coverage > self.coverage + _MIN_RELATIVE_GAIN:
                # A loss leaves out the answers that the model cannot name yet, so the earlier losses were too low.
                self.best_loss = self.loss_at_last_gain = math.inf
                self.coverage = coverage
                pl_module._epoch = pl_module._last_validation
            self._record_validation(loss, pl_module)
            trainer.should_stop |= self._should_stop(trainer, pl_module)
        if self.average:
            self.average.swap()

    def _record_validation(self, loss: float, model: Any) -> None:
        if loss < self.best_loss:
            self.best_loss = loss
            if self.restore_best:
                self.best_state.keep(model)
        if loss + max(_MIN_RELATIVE_GAIN * abs(loss), _MIN_ABSOLUTE_GAIN) < self.loss_at_last_gain:
            self.loss_at_last_gain, self.waited = loss, 0
        else:
            self.waited += 1

    def on_fit_end(self, trainer: Trainer, pl_module: Any) -> None:
        if self.best_state:
            self.best_state.restore(pl_module)
        elif self.average:
            self.average.follow(pl_module)
            self.average.swap()
            self.average.settle()
        self.best_state, self.average = BestState(), None

    def on_exception(self, trainer: Trainer, pl_module: Any, exception: BaseException) -> None:
        if isinstance(exception, KeyboardInterrupt):
            self.best_state.restore(pl_module)
        self.best_state.forget()
        if self.average:
            self.average.settle()

    def state_dict(self) -> dict[str, Any]:
        names = "best_loss", "waited", "learned", "coverage", "monitor"
        state = {name: getattr(self, name) for name in names} | {"best_state": self.best_state.state_dict()}
        # These keys are part of the checkpoint's format.
        return {**state, "mark": self.loss_at_last_gain, "average": self.average and self.average.state_dict()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if (earlier := state_dict.get("monitor")) != self.monitor:
            raise ModelFileError(
                f"The checkpoint chose its best state by {earlier or 'the loss'}, and this fit by "
                f"{self.monitor or 'the loss'}. Resume with the same monitor, or start anew."
            )
        vars(self).update({name: value for name, value in state_dict.items() if name not in ("mark", "average")})
        self.loss_at_last_gain, self.best_state = state_dict["mark"], BestState(state_dict["best_state"])
        if self.average and state_dict["average"]:
            self.average.load_state_dict(state_dict["average"])
