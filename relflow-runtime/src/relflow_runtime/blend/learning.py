"""Fits one target's members: first on training's rows, tuned on validation's, and then again on both."""

import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from relflow_data.tabular.boosting import Examples, Settings, boost
from relflow_data.tabular.forest import Forest
from relflow_data.tabular.regression import Learner, Regression, sparse_counts, tf_idf
from relflow_runtime.blend.examples import Table
from relflow_runtime.blend.members import LABEL_COUNTS, RANDOM_TREES, TREES, Target

#: Each class costs a tree a round, so a target with more keeps the network alone.
MAX_CLASSES = 50
#: With fewer answers to learn from or to validate on, the weights of a blend would be noise.
MIN_TRAINING_ANSWERS, MIN_VALIDATION_ANSWERS = 100, 20
#: The regression's weights, which bounds how many of the commonest labels count.
_MAX_WEIGHTS = 2_000_000
_KINDS: dict[str, dict[str, Any]] = {
    TREES: {"feature_share": 0.3},
    RANDOM_TREES: {"feature_share": 0.3, "bins": 63, "l2": 10.0, "random_thresholds": True},
}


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
    """One target's members as they learn. `answers` are standardised numbers, or places among the `classes`."""

    table: Table
    answers: np.ndarray
    train: np.ndarray
    validate: np.ndarray
    settings: Settings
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
        return cls(table, answers, train, validate, settings, target, classes)

    def learn(self, clock: Clock, share: float) -> None:
        """Fit every member on training's rows, in this share of the time that is left."""
        names = [*_KINDS, *([LABEL_COUNTS] if self._known() else [])]
        for done, name in enumerate(names):
            began, stop = time.time(), clock.share(share / (len(names) - done * share))
            if name == LABEL_COUNTS:
                self._learner = Learner(self.settings.objective)
                counts, rarity = self._tf_idf()
                train, validate = (self._examples(counts[rows], rows) for rows in self._splits)
                fitted = self._learner.tune(train, validate, stop)
                self.target.members[name] = Regression(self._known(), rarity, *fitted)
            else:
                train, validate = (self._examples(self.table.matrix[:, rows], rows) for rows in self._splits)
                self.target.members[name] = boost(replace(self.settings, **_KINDS[name]), train, validate, stop)
            self.seconds[name] = time.time() - began

    def relearned(self, names: Collection[str]) -> dict[str, Forest | Regression]:
        """These members, fitted on training's and validation's rows together."""
        rows, found = np.concatenate(self._splits), dict[str, Forest | Regression]()
        for name in names:
            member = self.target.members[name]
            if isinstance(member, Regression):
                weights, intercepts = self._learner.fit(self._examples(self._tf_idf()[0][rows], rows))
                found[name] = replace(member, weights=weights, intercepts=intercepts)
            elif len(used := member.used()):
                # More rows bear more rounds. The features that no tree chose the first time are left out.
                settings = replace(
                    self.settings,
                    **_KINDS[name],
                    rounds=round(member.rounds * len(rows) / len(self.train)),
                    labelled=np.flatnonzero(np.isin(used, self.settings.labelled)).tolist(),
                )
                found[name] = boost(settings, self._examples(self.table.matrix[np.ix_(used, rows)], rows)).renumbered(
                    used
                )
            else:
                found[name] = member
        return found

    @property
    def _splits(self) -> tuple[np.ndarray, np.ndarray]:
        return self.train, self.validate

    def _examples(self, matrix: Any, rows: np.ndarray) -> Examples:
        return Examples(matrix, self.answers[rows], None if self.table.weights is None else self.table.weights[rows])

    def _known(self) -> tuple[int, ...]:
        """How many labels of each column count. It is empty if none do."""
        most = _MAX_WEIGHTS // (self.settings.outputs * max(len(self.table.tallies), 1))
        known = tuple(min(int(codes.max(initial=-1)) + 1, most) for _, codes, _ in self.table.tallies)
        return known if any(known) else ()

    def _tf_idf(self) -> tuple[Any, np.ndarray]:
        counts = sparse_counts(self.table.tallies, self._known(), len(self.table))
        scaler = tf_idf(counts[self.train])
        return scaler.transform(counts), scaler.idf_.astype(np.float32)
