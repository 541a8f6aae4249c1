"""Trees as plain arrays score as the library that grew them does."""

import sys
from dataclasses import replace

import lightgbm
import numpy as np
import pytest
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor

from relflow_data.tabular.boosting import Binned, Examples, Settings, boost

OBJECTIVES = ["binary", "multiclass", "poisson", "regression"]


def examples(objective, count=600, seed=0):
    """The features are a number with gaps, one with none, codes with gaps, and one that is always missing."""
    random = np.random.default_rng(seed)
    gappy, whole, codes = *random.normal(size=(2, count)).round(1), random.integers(40, size=count) * 1.0
    gappy[random.random(count) < 0.2], codes[random.random(count) < 0.1] = np.nan, np.nan
    signal = np.nan_to_num(gappy, nan=2) + np.sin(3 * whole) + 2 * (codes % 3 == 0) + random.normal(0, 0.3, count)
    answers = {"binary": signal > 1, "multiclass": signal.clip(-2, 4.5) // 1 + 2, "poisson": np.exp(signal / 2) // 1}
    matrix = np.float32([gappy, whole, codes, np.full(count, np.nan)])
    return Examples(matrix, answers.get(objective, signal) * 1.0, random.uniform(0.5, 2, count))


def settings(objective, **changes):
    return replace(Settings(objective, 7, [2], rate=0.3, rounds=8, feature_share=1.0, threads=1), **changes)


def strange():
    """Rows with codes that training never met, gaps where it had none, and the largest numbers."""
    matrix = examples("regression", 300, seed=1).matrix
    matrix[1, :40], matrix[2, 30:60], matrix[2, 60:70], matrix[3, ::2] = np.nan, np.arange(40, 70), 999, 1
    matrix[:2, 70:74] = [1e19, -1e19, 0, -0.0]
    return matrix


@pytest.fixture
def boosters(monkeypatch):
    if sys.platform == "darwin":
        pytest.skip("LightGBM is not used on macOS.")
    made, real = [], lightgbm.Booster
    monkeypatch.setattr(lightgbm, "Booster", lambda *given: made.append(real(*given)) or made[-1])
    return made


@pytest.mark.parametrize("random_thresholds", [False, True])
@pytest.mark.parametrize("objective", OBJECTIVES)
def test_scores_are_lightgbms_raw_predictions(objective, random_thresholds, boosters):
    train = examples(objective)
    forest = boost(settings(objective, random_thresholds=random_thresholds), train)
    if not random_thresholds:
        assert forest.used().tolist() == [0, 1, 2]
        assert (forest.subsets >= 0).any()
    for matrix in train.matrix, strange():
        expected = boosters[0].predict(matrix.T, raw_score=True).reshape(matrix.shape[1], -1).T
        np.testing.assert_allclose(forest.scores(matrix), expected, atol=1e-5)


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_trees_of_a_single_leaf_score_as_lightgbms_do(objective, boosters):
    train = examples(objective)
    forest = boost(settings(objective), replace(train, matrix=np.zeros_like(train.matrix)))
    assert not len(forest.used())
    expected = boosters[0].predict(strange().T, raw_score=True).reshape(300, -1).T
    np.testing.assert_allclose(forest.scores(strange()), expected, atol=1e-5)


@pytest.mark.parametrize("library", ["LightGBM", "scikit-learn"])
@pytest.mark.parametrize("objective", ["multiclass", "regression"])
def test_trees_on_shared_bins_are_those_of_their_own_rows(objective, library, monkeypatch):
    """Both halves have the same few values, and so the bins of the whole. The first half's answers must not count."""
    if library == "scikit-learn":
        monkeypatch.setitem(sys.modules, "lightgbm", None)
    own, chosen = examples(objective), settings(objective, labelled=[])
    own = replace(own, matrix=np.tile(own.matrix[:, :100].round(), 6))
    binned, rows = Binned(np.tile(own.matrix, 2), chosen), np.arange(600, 1200)
    answers, weights = (np.concatenate([each[::-1], each]) for each in (own.answers, own.weights))
    forest = binned.boost(chosen, answers, weights, rows, None, lambda: False)
    np.testing.assert_allclose(forest.scores(own.matrix), boost(chosen, own).scores(own.matrix), atol=1e-5)


def test_trees_end_at_the_round_that_validates_best(boosters):
    validate = examples("regression", 100, seed=2)
    forest = boost(settings("regression", rounds=200, patience=5, rate=0.8), examples("regression"), validate)
    rounds = range(1, boosters[0].current_iteration() + 1)
    scores = np.array([boosters[0].predict(validate.matrix.T, num_iteration=each) for each in rounds])
    assert forest.rounds == len(scores) - 5 == 1 + (np.square(scores - validate.answers) @ validate.weights).argmin()
    np.testing.assert_allclose(forest.scores(validate.matrix)[0], scores[-6], atol=1e-5)


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_without_lightgbm_scores_are_scikit_learns(objective, monkeypatch):
    """No feature has more values than bins, so scikit-learn grows the same trees from the features themselves."""
    monkeypatch.setitem(sys.modules, "lightgbm", None)
    train = replace(examples(objective), weights=None)
    forest = boost(settings(objective), train)
    options = {"learning_rate": 0.3, "max_iter": 8, "max_leaf_nodes": 15, "l2_regularization": 1.0}
    if objective in ("binary", "multiclass"):
        score = HistGradientBoostingClassifier(**options).fit(train.matrix[:3].T, train.answers).decision_function
    else:
        loss = "poisson" if objective == "poisson" else "squared_error"
        score = HistGradientBoostingRegressor(loss, **options).fit(train.matrix[:3].T, train.answers).predict
    matrix = train.matrix.copy()
    matrix[1, :40], matrix[2, 30:60], matrix[:2, 70:72] = np.nan, 999, [1e19, -1e19]
    scores = forest.scores(matrix)
    expected = score(matrix[:3].T).reshape(600, -1).T
    np.testing.assert_allclose(np.exp(scores) if objective == "poisson" else scores, expected, rtol=1e-4, atol=1e-5)


def test_renumbered_trees_read_their_features_from_other_rows():
    forest, matrix = boost(settings("multiclass"), examples("multiclass")), strange()
    np.testing.assert_array_equal(forest.renumbered(np.arange(4)[::-1]).scores(matrix[::-1]), forest.scores(matrix))
    assert forest.scores(matrix[:, :0]).shape == (7, 0)
