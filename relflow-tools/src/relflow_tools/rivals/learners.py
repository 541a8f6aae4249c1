"""Boosted trees and a linear model. Each is tuned on the validation rows, and then fitted again with them."""

from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import pyarrow.compute as pc
from scipy import sparse, special

from relflow_data.nested_paths import Indices, owners, unnest
from relflow_data.tabular.boosting import Examples, Settings, boost
from relflow_data.tabular.regression import Learner, sparse_counts, tf_idf
from relflow_tools.rivals.features import Features
from relflow_tools.rivals.levels import Labels, Level, Numbers

#: No chance counts as less, so that one confident mistake does not make a log loss infinite.
LEAST_CHANCE = 1e-6

_RATE, _ROUNDS, _PATIENCE, _LEAVES, _FEATURE_SHARE = 0.03, 2_000, 50, 15, 0.5
#: From this many rows times classes, a faster rate takes a fraction of the time for nearly the same loss.
_LARGE_ROWS, _LARGE_RATE, _LARGE_PATIENCE = 150_000, 0.08, 20
_WORDS_OF_PROSE = 4


@dataclass(frozen=True)
class Lesson:
    """What to learn: a number for each row, or one of `classes` codes, and which rows serve for what.

    With `rates`, the numbers are counts of events, each divided by an exposure that is part of its row's weight.
    """

    answers: np.ndarray
    classes: int | None
    train: Indices
    validate: Indices
    judged: Indices
    weights: Numbers | None = None
    rates: bool = False

    @property
    def taught(self) -> Indices:
        return np.concatenate([self.train, self.validate])

    def weights_of(self, rows: Indices) -> Numbers | None:
        return None if self.weights is None else self.weights[rows]

    @property
    def objective(self) -> Literal["binary", "multiclass", "poisson", "regression"]:
        if self.classes:
            return "multiclass" if self.classes > 2 else "binary"
        return "poisson" if self.rates else "regression"

    @property
    def _centre(self) -> float:
        """Learners work in single precision, which would round away small differences of large numbers."""
        return float(self.answers[self.train].mean()) if self.objective == "regression" else 0

    def examples(self, matrix: Any, rows: Indices) -> Examples:
        return Examples(matrix, self.answers[rows] - self._centre, self.weights_of(rows))

    def predicted(self, scores: np.ndarray) -> Numbers:
        """From a learner's `(outputs, rows)` scores, each row's number or its chance of each class."""
        scores = scores.astype(np.float64)
        if self.classes:
            logits = scores if self.classes > 2 else np.concatenate([np.zeros_like(scores), scores])
            return np.asarray(special.softmax(logits.T, axis=1))
        return np.asarray(np.exp(scores[0]) if self.rates else scores[0] + self._centre)


def trees(features: Features, lesson: Lesson, seed: int) -> Numbers:
    """For each judged row, a number or the chance of each class."""
    classes = lesson.classes or 0
    if classes and len(only := np.unique(lesson.answers[lesson.train])) == 1:
        return np.asarray(np.eye(classes)[only.repeat(len(lesson.judged))])
    large = len(lesson.train) * (classes if classes > 2 else 1) >= _LARGE_ROWS
    settings = Settings(
        lesson.objective,
        classes,
        features.labelled,
        rate=_LARGE_RATE if large else _RATE,
        rounds=_ROUNDS,
        patience=_LARGE_PATIENCE if large else _PATIENCE,
        leaves=_LEAVES,
        feature_share=_FEATURE_SHARE,
        seed=seed,
    )

    def examples(rows: Indices) -> Examples:
        return lesson.examples(features.matrix[:, rows], rows)

    best = boost(settings, examples(lesson.train), examples(lesson.validate)).rounds
    # More rows bear more rounds.
    rounds = round(best * len(lesson.taught) / len(lesson.train))
    forest = boost(replace(settings, rounds=rounds), examples(lesson.taught))
    return lesson.predicted(forest.scores(features.matrix.take(lesson.judged, axis=1)))


def label_counts(records: Level) -> Any:
    """A sparse matrix of how often each record holds each label in its lists, and each word in its texts, as TF-IDF.

    It is None if the records have neither.
    """
    blocks = []
    for items in (records, *(chain[-1] for chain in records.chains())):
        for labels in (each for each in items.labels.values() if each.known):
            counts = _counted(items.record, labels.codes, len(records), len(labels.values))
            if items is not records:
                blocks.append(counts[:, : labels.known])
            if (words := _words(labels)) is not None:
                blocks.append(counts @ words)
    if not blocks:
        return None
    counts = sparse.hstack(blocks, format="csr")
    return tf_idf(counts[records.trained]).transform(counts)


def _counted(rows: Indices, codes: Indices, height: int, width: int) -> Any:
    return sparse_counts([(rows, codes, np.ones(len(codes)))], [width], height)


def _words(labels: Labels) -> Any:
    """(values, training's words), or None if the values are too short to be prose."""
    if pc.count_substring(labels.values[: labels.known], " ").to_numpy().mean() + 1 < _WORDS_OF_PROSE:
        return None
    texts, sizes = unnest(pc.split_pattern_regex(pc.utf8_lower(labels.values), r"[^\pL\pN]+"))
    words = Labels.of(texts, owners(sizes) < labels.known)
    return _counted(owners(sizes), words.codes, len(sizes), words.known)


def linear(counts: Any, lesson: Lesson) -> Numbers:
    """As `trees`."""
    learner = Learner(lesson.objective)
    train, validate = (lesson.examples(counts[rows], rows) for rows in (lesson.train, lesson.validate))
    learner.tune(train, validate)
    weights, intercepts = learner.fit(lesson.examples(counts[lesson.taught], lesson.taught))
    return lesson.predicted((counts[lesson.judged] @ weights.T + intercepts).T)
