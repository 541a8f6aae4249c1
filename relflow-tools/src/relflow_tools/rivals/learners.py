"""Boosted trees and a linear model, each fitted on training rows and stopped or tuned on validation rows."""

import warnings
from dataclasses import dataclass
from typing import Any

import lightgbm
import numpy as np
import pyarrow.compute as pc
from scipy import sparse
from sklearn.exceptions import ConvergenceWarning
from sklearn.feature_extraction.text import TfidfTransformer
from sklearn.linear_model import LogisticRegression, PoissonRegressor, Ridge

from relflow_tools.explaining.paths import Indices, owners, unnest
from relflow_tools.rivals.aggregates import Features
from relflow_tools.rivals.levels import Labels, Level, Numbers

#: No chance counts as less, so that one confident mistake does not make a log loss infinite.
LEAST_CHANCE = 1e-6

_TREES = {"num_leaves": 15, "feature_fraction": 0.5, "bagging_fraction": 0.8, "bagging_freq": 1}
_RATE, _ROUNDS, _PATIENCE = 0.03, 2_000, 50
#: From this many rows times classes, a faster rate takes a fraction of the time for nearly the same loss.
_LARGE, _LARGE_RATE, _LARGE_PATIENCE = 150_000, 0.08, 20
#: The inverse strengths of the linear model's penalty, strongest first.
_LOOSENESS = (0.1, 0.3, 1, 3, 10, 30, 100)
_WORDS_OF_PROSE = 4


@dataclass(frozen=True)
class Lesson:
    """What to learn: a number for each row, or one of `classes` codes, and which rows serve for what.

    With `exposures`, the numbers are rates: a count of events, divided by the row's exposure to them.
    """

    answers: np.ndarray
    classes: int | None
    train: Indices
    validate: Indices
    judged: Indices
    exposures: Numbers | None = None

    def weights(self, rows: Indices) -> Numbers | None:
        return None if self.exposures is None else self.exposures[rows]

    def loss(self, predicted: Numbers) -> float:
        answers = self.answers[self.validate]
        if self.exposures is not None:
            return float(np.average(predicted - answers * np.log(predicted), weights=self.weights(self.validate)))
        if self.classes is None:
            return float(np.square(predicted - answers).mean())
        return float(-np.log(predicted[np.arange(len(answers)), answers].clip(LEAST_CHANCE)).mean())


def trees(features: Features, lesson: Lesson, seed: int) -> Numbers:
    """For each judged row, a number or the chance of each class."""
    classes, rates = lesson.classes or 0, lesson.exposures is not None
    large = len(lesson.train) * (classes if classes > 2 else 1) >= _LARGE
    options: dict[str, Any] = _TREES | {
        "objective": "multiclass" if classes > 2 else "binary" if classes else "poisson" if rates else "regression",
        "num_class": classes if classes > 2 else 1,
        "learning_rate": _LARGE_RATE if large else _RATE,
        # Without a penalty, a rare class's leaves overshoot.
        "lambda_l2": 1.0,
        "seed": seed % 2**31,
        "deterministic": True,
        "force_col_wise": True,
        "verbosity": -1,
    }
    # LightGBM holds answers in single precision, which would round away small differences of large numbers.
    centre = 0 if classes or rates else lesson.answers[lesson.train].mean()
    train, validate = (
        lightgbm.Dataset(
            features.matrix[rows],
            lesson.answers[rows] - centre,
            weight=lesson.weights(rows),
            categorical_feature=features.labelled,
        )
        for rows in (lesson.train, lesson.validate)
    )
    stop = lightgbm.early_stopping(_LARGE_PATIENCE if large else _PATIENCE, verbose=False)
    booster = lightgbm.train(options, train, _ROUNDS, [validate], callbacks=[stop])
    predicted = np.asarray(booster.predict(features.matrix[lesson.judged]), np.float64) + centre
    return np.stack([1 - predicted, predicted], 1) if classes == 2 else predicted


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
    return TfidfTransformer(sublinear_tf=True).fit(counts[records.trained]).transform(counts)


def _counted(rows: Indices, codes: Indices, height: int, width: int) -> Any:
    kept = (codes >= 0) & (codes < width)
    cells = rows[kept].astype(np.int32), codes[kept].astype(np.int32)
    return sparse.csr_array((np.ones(kept.sum()), cells), shape=(height, width))


def _words(labels: Labels) -> Any:
    """(values, training's words), or None if the values are too short to be prose."""
    if pc.count_substring(labels.values[: labels.known], " ").to_numpy().mean() + 1 < _WORDS_OF_PROSE:
        return None
    texts, sizes = unnest(pc.split_pattern_regex(pc.utf8_lower(labels.values), r"[^\pL\pN]+"))
    words = Labels.of(texts, owners(sizes) < labels.known)
    return _counted(owners(sizes), words.codes, len(sizes), words.known)


def linear(counts: Any, lesson: Lesson) -> Numbers:
    """As `trees`. The penalty is loosened for as long as that helps on the validation rows."""
    model = LogisticRegression(max_iter=300, warm_start=True) if lesson.classes else Ridge()
    weights, rows_in_loss = lesson.weights(lesson.train), 1.0
    if weights is not None:
        # Its penalty is set against the mean of the losses, and the others' against their sum.
        model, rows_in_loss = PoissonRegressor(max_iter=300, warm_start=True), weights.sum()

    def predicted(rows: Indices) -> Numbers:
        if lesson.classes is None:
            return np.asarray(model.predict(counts[rows]), np.float64)
        return np.asarray(model.predict_proba(counts[rows]), np.float64)

    least, best = np.inf, np.zeros(0)
    for looseness in _LOOSENESS:
        model.set_params(**{"C": looseness} if lesson.classes else {"alpha": 1 / looseness / rows_in_loss})
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            model.fit(counts[lesson.train], lesson.answers[lesson.train], sample_weight=weights)
        if (loss := lesson.loss(predicted(lesson.validate))) >= least:
            break
        least, best = loss, predicted(lesson.judged)
    return best
