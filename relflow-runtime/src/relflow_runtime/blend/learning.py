"""Sets one target's answers as a lesson for the members, and times them."""

import time
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import numpy as np

from relflow_data.tabular.boosting import Binned
from relflow_data.tabular.regression import load_libraries
from relflow_runtime.blend.examples import Table
from relflow_runtime.blend.learners import Lesson, learners_for
from relflow_runtime.blend.members import Member, Target
from relflow_runtime.blend.second_process import Stop

#: Each class costs a tree a round, so a target with more keeps the network alone.
MAX_CLASSES = 50
#: With fewer answers to learn from or to validate on, the weights of a blend would be noise.
MIN_TRAINING_ANSWERS, MIN_VALIDATION_ANSWERS = 100, 20


@dataclass
class Clock:
    """When the work must end, by `time.time`."""

    end: float = np.inf

    def share(self, share: float, dropped: Stop = lambda: False) -> Stop:
        """What says that this share of the remaining time has passed, or that the work is `dropped`."""
        now = time.time()
        return lambda: time.time() >= now + share * (self.end - now) or dropped()


@dataclass
class Student:
    """One target's members as they learn. `classes` are the answers that training has, ascending."""

    lesson: Lesson
    target: Target
    classes: np.ndarray
    learners: dict[str, Any]
    seconds: dict[str, float] = field(default_factory=dict)

    @classmethod
    def of(cls, table: Table, binned: Binned, trained: int, address: str, task: Any) -> "Student | None":
        """The first `trained` rows are training's. None if members cannot learn this target from these rows."""
        answers, in_training = table.answers[address], np.arange(len(table)) < trained
        seen = answers[in_training & ~np.isnan(answers)]
        classes, target, base = np.unique(seen), Target(task, {}, {}), binned.settings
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
        lesson = Lesson(table, binned, answers, train, validate, settings)
        return cls(lesson, target, classes, learners_for(lesson))

    def learn(self, name: str, stop: Stop) -> Member:
        """This member, fitted on training's rows."""
        began = time.time()
        with _one_thread_for_products():
            member: Member = self.learners[name].learn(stop)
        self.seconds[name] = time.time() - began
        return member

    def relearned(self, name: str, stop: Stop) -> Member:
        """A member that has learned, fitted on training's and validation's rows together."""
        with _one_thread_for_products():
            member: Member = self.learners[name].relearn(stop)
        return member


def _one_thread_for_products() -> AbstractContextManager[Any]:
    """BLAS's sums depend on its number of threads, and the linear members' products are too small to gain from more."""
    return _thread_pools().limit(limits=1, user_api="blas")  # type: ignore[no-any-return]


@cache
def _thread_pools() -> Any:
    from threadpoolctl import ThreadpoolController

    load_libraries()  # Only loaded libraries can be limited.
    return ThreadpoolController()
