"""How each kind of member is fitted: on training's rows, tuned on validation's, and then again on both."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from relflow_data.tabular.boosting import Binned, Examples, Settings
from relflow_data.tabular.forest import Forest
from relflow_data.tabular.linear import Linear
from relflow_data.tabular.regression import Learner, Regression, sparse_counts, tf_idf
from relflow_runtime.blend.examples import Table
from relflow_runtime.blend.members import LABEL_COUNTS, LINEAR, RANDOM_TREES, TREES
from relflow_runtime.blend.second_process import Stop

#: The rates for little work. Each tree reads this many times the root of the number of features. With the bins and the
#: rows below, seven benchmark tasks validate as well as with rates of 0.04 and 0.05, 4 roots, 63 bins and 80% of the
#: rows, in 40% of the time.
_RATE, _RANDOM_RATE, _FEATURES_PER_ROOT = 0.04, 0.06, 2.5
#: A tree for one of several classes reads more, since fewer of the features bear on its class.
_CLASS_FEATURES_PER_ROOT = 4
#: Of at most so many features, each tree reads all.
_ALL_FEATURES = 4
#: Past so many values that one round reads, the rate rises with their fourth root, up to this factor. A row's gradient
#: and its way down the tree cost as much as so many of its values.
_CHEAP_ROUND, _MAX_RATE_FACTOR, _VALUES_PER_ROW = 1.5e5, 3.3, 20
#: The rounds to wait for an improvement are this, divided by the rate.
_PATIENCE = 1.5
#: Finding the best of many thresholds takes most of the time if there are many features, and then gains nothing.
_FEW_FEATURES, _COARSE_BINS = 50, 31
#: With many features and at least so many rows, a boosted tree reads this share of the rows. At half or less, LightGBM
#: may copy them in each round.
_MANY_ROWS, _ROW_SHARE = 5_000, 0.55
#: The regression's weights, which bounds how many of the commonest labels count.
_MAX_WEIGHTS = 2_000_000
#: The linear model's penalties for each row, strongest first; and how far it draws outliers in, for classes.
_PENALTIES, _BEND, _ITERATIONS = (1, 0.1, 0.01, 0.001), 0.5, 60


@dataclass(frozen=True)
class Lesson:
    """One target. `answers` are standardised numbers or the numbers of classes, and the rest are rows of the table."""

    table: Table
    binned: Binned
    answers: np.ndarray
    train: np.ndarray
    validate: np.ndarray
    settings: Settings

    @property
    def both(self) -> np.ndarray:
        return np.concatenate([self.train, self.validate])

    def examples(self, matrix: Any, rows: np.ndarray) -> Examples:
        return Examples(matrix, self.answers[rows], None if self.table.weights is None else self.table.weights[rows])


def binned_for(table: Table, base: Settings) -> Binned:
    """What all trees on this table share, whatever their target."""
    return Binned(table.matrix, base if len(table.matrix) <= _FEW_FEATURES else replace(base, bins=_COARSE_BINS))


class Trees:
    def __init__(self, lesson: Lesson, random: bool) -> None:
        features, rows, base = len(lesson.table.matrix), len(lesson.train), lesson.settings
        roots = _FEATURES_PER_ROOT if base.outputs == 1 else _CLASS_FEATURES_PER_ROOT
        share = 1.0 if features <= _ALL_FEATURES else min(0.5, roots / features**0.5)
        read = rows * base.outputs * (features * share + _VALUES_PER_ROW)
        rate = (_RANDOM_RATE if random else _RATE) * float(np.clip((read / _CHEAP_ROUND) ** 0.25, 1, _MAX_RATE_FACTOR))
        settings = replace(base, rate=rate, patience=round(_PATIENCE / rate), feature_share=share)
        if random:
            settings = replace(settings, random_thresholds=True, l2=10.0, row_share=1.0)
        elif features > _FEW_FEATURES and rows >= _MANY_ROWS:
            settings = replace(settings, row_share=_ROW_SHARE)
        self.lesson, self.settings = lesson, settings

    def learn(self, stop: Stop) -> Forest:
        self.first = self._boost(self.settings, self.lesson.train, self.lesson.validate, stop)
        return self.first

    def relearn(self, stop: Stop) -> Forest:
        """More rows bear more rounds."""
        rows = self.lesson.both
        rounds = round(self.first.rounds * len(rows) / len(self.lesson.train))
        return self._boost(replace(self.settings, rounds=rounds), rows, None, stop)

    def _boost(self, settings: Settings, train: np.ndarray, validate: np.ndarray | None, stop: Stop) -> Forest:
        lesson = self.lesson
        return lesson.binned.boost(settings, lesson.answers, lesson.table.weights, train, validate, stop)


class LabelCounts:
    def __init__(self, lesson: Lesson) -> None:
        tallies = lesson.table.tallies
        most = _MAX_WEIGHTS // (lesson.settings.outputs * max(len(tallies), 1))
        self.lesson, self.known = lesson, tuple(min(int(codes.max(initial=-1)) + 1, most) for _, codes, _ in tallies)

    def learn(self, stop: Stop) -> Regression:
        lesson, self.learner = self.lesson, Learner(self.lesson.settings.objective)
        counts = sparse_counts(lesson.table.tallies, self.known, len(lesson.table))
        scaler = tf_idf(counts[lesson.train])
        self.counts, self.rarity = scaler.transform(counts), scaler.idf_.astype(np.float32)
        train, validate = (lesson.examples(self.counts[rows], rows) for rows in (lesson.train, lesson.validate))
        return Regression(self.known, self.rarity, *self.learner.tune(train, validate, stop))

    def relearn(self, stop: Stop) -> Regression:
        rows = self.lesson.both
        return Regression(self.known, self.rarity, *self.learner.fit(self.lesson.examples(self.counts[rows], rows)))


class LinearModel:
    def __init__(self, lesson: Lesson) -> None:
        matrix, settings = lesson.table.matrix, lesson.settings
        numbers = np.setdiff1d(np.arange(len(matrix)), settings.labelled).astype(np.int64)
        bend = 0.0 if settings.objective == "regression" else _BEND
        self.lesson, self.unfitted = lesson, Linear.unfitted(matrix[:, lesson.train], numbers, bend)

    def learn(self, stop: Stop) -> Linear:
        looseness = [1 / (penalty * len(self.lesson.train)) for penalty in _PENALTIES]
        self.learner = Learner(self.lesson.settings.objective, looseness, _ITERATIONS)
        return self._with(
            self.learner.tune(self._examples(self.lesson.train), self._examples(self.lesson.validate), stop)
        )

    def relearn(self, stop: Stop) -> Linear:
        return self._with(self.learner.fit(self._examples(self.lesson.both)))

    def _examples(self, rows: np.ndarray) -> Examples:
        inputs = np.empty((len(rows), len(self.unfitted.features)), np.float32)
        for start in range(0, len(rows), step := 512):  # In parts, since each step on the way is a copy.
            inputs[start : start + step] = self.unfitted.inputs(
                self.lesson.table.matrix[:, rows[start : start + step]]
            ).T
        return self.lesson.examples(inputs, rows)

    def _with(self, fitted: tuple[np.ndarray, np.ndarray]) -> Linear:
        return replace(self.unfitted, weights=fitted[0], intercepts=fitted[1])


def learners_for(lesson: Lesson) -> dict[str, Trees | LabelCounts | LinearModel]:
    """By the member's name, those that have something to learn from."""
    found: dict[str, Any] = {TREES: Trees(lesson, random=False), RANDOM_TREES: Trees(lesson, random=True)}
    if len((linear := LinearModel(lesson)).unfitted.features):
        found[LINEAR] = linear
    if any((counts := LabelCounts(lesson)).known):
        found[LABEL_COUNTS] = counts
    return found
