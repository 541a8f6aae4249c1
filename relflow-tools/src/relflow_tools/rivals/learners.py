"""Boosted trees and a linear model. Each is tuned on the validation rows, and then fitted again with them."""

import warnings
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow.compute as pc
from scipy import sparse
from sklearn.exceptions import ConvergenceWarning
from sklearn.feature_extraction.text import TfidfTransformer
from sklearn.linear_model import LogisticRegression, PoissonRegressor, Ridge

from relflow_data.nested_paths import Indices, owners, unnest
from relflow_tools.rivals.aggregates import Features
from relflow_tools.rivals.boosting import Examples, Settings, boost
from relflow_tools.rivals.levels import Labels, Level, Numbers

#: No chance counts as less, so that one confident mistake does not make a log loss infinite.
LEAST_CHANCE = 1e-6

_RATE, _ROUNDS, _PATIENCE = 0.03, 2_000, 50
#: From this many rows times classes, a faster rate takes a fraction of the time for nearly the same loss.
_LARGE_ROWS, _LARGE_RATE, _LARGE_PATIENCE = 150_000, 0.08, 20
#: The inverse strengths of the linear model's penalty, strongest first.
_INVERSE_PENALTIES = (0.1, 0.3, 1, 3, 10, 30, 100)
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

    def loss(self, predicted: Numbers) -> float:
        answers = self.answers[self.validate]
        if self.rates:
            losses = predicted - answers * np.log(predicted)
        elif self.classes is None:
            losses = np.square(predicted - answers)
        else:
            losses = -np.log(predicted[np.arange(len(answers)), answers].clip(LEAST_CHANCE))
        return float(np.average(losses, weights=self.weights_of(self.validate)))


def trees(features: Features, lesson: Lesson, seed: int) -> Numbers:
    """For each judged row, a number or the chance of each class."""
    classes = lesson.classes or 0
    large = len(lesson.train) * (classes if classes > 2 else 1) >= _LARGE_ROWS
    settings = Settings(
        "multiclass" if classes > 2 else "binary" if classes else "poisson" if lesson.rates else "regression",
        classes,
        features.labelled,
        rate=_LARGE_RATE if large else _RATE,
        rounds=_ROUNDS,
        patience=_LARGE_PATIENCE if large else _PATIENCE,
        seed=seed % 2**31,
    )
    # LightGBM holds answers in single precision, which would round away small differences of large numbers.
    centre = 0 if classes or lesson.rates else lesson.answers[lesson.train].mean()

    def examples(rows: Indices) -> Examples:
        return Examples(features.matrix[rows], lesson.answers[rows] - centre, lesson.weights_of(rows))

    best, _ = boost(settings, examples(lesson.train), examples(lesson.validate))
    # More rows bear more rounds.
    rounds = max(1, round(best * len(lesson.taught) / len(lesson.train)))
    _, predict = boost(replace(settings, rounds=rounds), examples(lesson.taught))
    return predict(features.matrix[lesson.judged]) + centre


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
    if lesson.rates:
        model = PoissonRegressor(max_iter=300, warm_start=True)

    def fit(rows: Indices, looseness: float) -> None:
        weights = lesson.weights_of(rows)
        # The Poisson regression's penalty is set against the mean of the losses, and the others' against their sum.
        rows_in_loss = weights.sum() if lesson.rates and weights is not None else 1.0
        model.set_params(**{"C": looseness} if lesson.classes else {"alpha": 1 / looseness / rows_in_loss})
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            model.fit(counts[rows], lesson.answers[rows], sample_weight=weights)

    def predicted(rows: Indices) -> Numbers:
        if lesson.classes is None:
            return np.asarray(model.predict(counts[rows]), np.float64)
        return np.asarray(model.predict_proba(counts[rows]), np.float64)

    least, best = np.inf, _INVERSE_PENALTIES[0]
    for looseness in _INVERSE_PENALTIES:
        fit(lesson.train, looseness)
        if (loss := lesson.loss(predicted(lesson.validate))) >= least:
            break
        least, best = loss, looseness
    fit(lesson.taught, best)
    return predicted(lesson.judged)
