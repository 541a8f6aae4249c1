"""Sets one target's answers as a lesson for the members, and shares the time among them."""

import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from relflow_data.tabular.boosting import Settings
from relflow_runtime.blend.examples import Table
from relflow_runtime.blend.learners import Lesson, learners_for
from relflow_runtime.blend.members import Member, Target

#: Each class costs a tree a round, so a target with more keeps the network alone.
MAX_CLASSES = 50
#: With fewer answers to learn from or to validate on, the weights of a blend would be noise.
MIN_TRAINING_ANSWERS, MIN_VALIDATION_ANSWERS = 100, 20


@dataclass
class Clock:
    """When the work must end, by `time.time`. Setting `end` to 0 stops it from another thread."""

    end: float = np.inf

    def share(self, share: float) -> Callable[[], bool]:
        """What says that this share of the remaining time has passed."""
        now = time.time()
        return lambda: time.time() >= now + share * (self.end - now)


@dataclass
class Student:
    """One target's members as they learn. `classes` are the answers that training has, ascending."""

    lesson: Lesson
    target: Target
    classes: np.ndarray
    seconds: dict[str, float] = field(default_factory=dict)

    @classmethod
    def of(cls, table: Table, trained: int, address: str, task: Any, base: Settings) -> "Student | None":
        """The first `trained` rows are training's. None if members cannot learn this target from these rows."""
        answers, in_training = table.answers[address], np.arange(len(table)) < trained
        seen = answers[in_training & ~np.isnan(answers)]
        classes, target = np.unique(seen), Target(task, {}, {})
        if len(seen) < MIN_TRAINING_ANSWERS or len(classes) < 2 or (task != "number" and len(classes) > MAX_CLASSES):
            return None
        if task == "number":
            # LightGBM holds answers in single precision, which would round away small differences of large numbers.
            target = replace(target, centre=float(seen.mean()), spread=float(seen.std()) or 1.0)
            answers, settings = (answers - target.centre) / target.spread, replace(base, objective="regression")
        else:
            answers = np.where(np.isin(answers, classes), classes.searchsorted(answers), np.nan)
            settings = replace(base, objective="binary" if len(classes) == 2 else "multiclass", classes=len(classes))
        train, validate = (np.flatnonzero(rows & ~np.isnan(answers)) for rows in (in_training, ~in_training))
        if len(validate) < MIN_VALIDATION_ANSWERS:
            return None
        return cls(Lesson(table, answers, train, validate, settings), target, classes)

    def learn(self, clock: Clock, share: float) -> None:
        """Fit every member on training's rows, in this share of the time that is left."""
        self.learners = learners_for(self.lesson)
        for done, (name, learner) in enumerate(self.learners.items()):
            began, stop = time.time(), clock.share(share / (len(self.learners) - done * share))
            self.target.members[name] = learner.learn(stop)
            self.seconds[name] = time.time() - began

    def relearned(self, names: Collection[str]) -> dict[str, Member]:
        """These members, fitted on training's and validation's rows together."""
        return {name: self.learners[name].relearn() for name in names}
