"""Boosted trees: LightGBM's, or scikit-learn's where LightGBM cannot be used."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from relflow_tools.rivals.levels import Numbers

_LEAVES, _FEATURE_SHARE, _ROW_SHARE = 15, 0.5, 0.8
#: Without a penalty, a rare class's leaves overshoot.
_L2 = 1.0
#: scikit-learn's trees tell so many values of a column apart.
_BINS = 255


@dataclass(frozen=True)
class Examples:
    matrix: np.ndarray
    answers: np.ndarray
    weights: Numbers | None


@dataclass(frozen=True)
class Settings:
    """`classes` is 0 for a number, and `labelled` are the columns that hold codes of labels, the commonest first."""

    objective: Literal["binary", "multiclass", "poisson", "regression"]
    classes: int
    labelled: list[int]
    rate: float
    rounds: int
    patience: int
    seed: int


#: The best number of rounds, and what gives each row's number or its chance of each class.
Fitted = tuple[int, Callable[[np.ndarray], Numbers]]


def boost(settings: Settings, train: Examples, validate: Examples | None = None) -> Fitted:
    """With `validate`, it stops early."""
    # On macOS LightGBM needs Homebrew's libomp, which can crash beside the copy that torch brings.
    if sys.platform == "darwin":
        return _with_scikit_learn(settings, train, validate)
    try:
        import lightgbm
    except (ImportError, OSError):
        return _with_scikit_learn(settings, train, validate)
    return _with_lightgbm(lightgbm, settings, train, validate)


def _with_lightgbm(lightgbm: Any, settings: Settings, train: Examples, validate: Examples | None) -> Fitted:
    options = {
        "objective": settings.objective,
        "num_class": settings.classes if settings.classes > 2 else 1,
        "learning_rate": settings.rate,
        "num_leaves": _LEAVES,
        "feature_fraction": _FEATURE_SHARE,
        "bagging_fraction": _ROW_SHARE,
        "bagging_freq": 1,
        "lambda_l2": _L2,
        "seed": settings.seed,
        "deterministic": True,
        "force_col_wise": True,
        "verbosity": -1,
    }
    taught, *held = (
        lightgbm.Dataset(each.matrix, each.answers, weight=each.weights, categorical_feature=settings.labelled)
        for each in (train, validate)
        if each is not None
    )
    stop = [lightgbm.early_stopping(settings.patience, verbose=False)] if held else []
    booster = lightgbm.train(options, taught, settings.rounds, held, callbacks=stop)

    def predict(matrix: np.ndarray) -> Numbers:
        predicted = np.asarray(booster.predict(matrix), np.float64)
        return np.stack([1 - predicted, predicted], 1) if settings.classes == 2 else predicted

    return booster.best_iteration, predict


def _with_scikit_learn(settings: Settings, train: Examples, validate: Examples | None) -> Fitted:
    from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor

    classes = np.unique(train.answers) if settings.classes else None
    if classes is not None and len(classes) == 1:
        return 1, lambda matrix: np.eye(settings.classes)[np.full(len(matrix), classes[0])]
    options: dict[str, Any] = {
        "learning_rate": settings.rate,
        "max_iter": settings.rounds,
        "max_leaf_nodes": _LEAVES,
        "max_features": _FEATURE_SHARE,
        "l2_regularization": _L2,
        "categorical_features": settings.labelled or None,
        "early_stopping": validate is not None,
        "n_iter_no_change": settings.patience,
        "random_state": settings.seed,
    }
    loss = "poisson" if settings.objective == "poisson" else "squared_error"
    model = (
        HistGradientBoostingClassifier(**options)
        if settings.classes
        else HistGradientBoostingRegressor(loss, **options)
    )
    binned, held = _binner(train.matrix, settings.labelled), {}
    if validate is not None:
        held = {"X_val": binned(validate.matrix), "y_val": validate.answers, "sample_weight_val": validate.weights}
    model.fit(binned(train.matrix), train.answers, sample_weight=train.weights, **held)

    def predict(matrix: np.ndarray) -> Numbers:
        return np.asarray((model.predict_proba if settings.classes else model.predict)(binned(matrix)), np.float64)

    return int(np.argmax(model.validation_score_)) if held else settings.rounds, predict


def _binner(train: np.ndarray, labelled: list[int]) -> Callable[[np.ndarray], Numbers]:
    """Its own binning fails on a column of NaN, refuses more labels than bins, and is very slow with weights."""
    edges: list[np.ndarray | None] = []
    for place, column in enumerate(train.T):
        present = np.sort(column[~np.isnan(column)])
        if not len(present):
            edges.append(None)
        elif place in labelled:
            edges.append(np.arange(1, _BINS, dtype=train.dtype))
        else:
            distinct = np.unique(present)
            edges.append(
                distinct[1:] if len(distinct) <= _BINS else present[np.arange(1, _BINS) * len(present) // _BINS]
            )

    def binned(matrix: np.ndarray) -> Numbers:
        bins = np.zeros(matrix.shape, order="F")
        for place, (column, each) in enumerate(zip(matrix.T, edges, strict=True)):
            if each is not None:
                bins[:, place] = np.where(np.isnan(column), np.nan, np.searchsorted(each, column, "right"))
        return bins

    return binned
