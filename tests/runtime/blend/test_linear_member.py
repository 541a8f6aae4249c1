"""The linear model on the features, against scikit-learn's."""

import numpy as np
import pytest
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler

from relflow_data.tabular.boosting import Binned, Settings
from relflow_data.tabular.linear import Linear
from relflow_runtime.blend.examples import Table
from relflow_runtime.blend.learners import Lesson, LinearModel, learners_for
from relflow_runtime.blend.members import LINEAR

RANDOM, COUNT, TRAINED = np.random.default_rng(0), 300, 200
CAUSES = RANDOM.normal(size=(3, COUNT))
CAUSES[:, TRAINED:] = CAUSES[:, TRAINED:].clip(-1.5, 1.5)  # Within training's range.
SIGNAL = np.array([1, -1, 0.5]) @ CAUSES + RANDOM.normal(0, 0.5, COUNT)
NUMBERS = np.where(RANDOM.random(CAUSES.shape) < 0.1, np.nan, CAUSES * [[1], [1e4], [1e-3]] + [[5], [0], [0]])
#: After the numbers come three features that it must leave out: codes of labels, a constant, and one without values.
MATRIX = np.vstack([NUMBERS, SIGNAL > 0, np.ones(COUNT), np.full(COUNT, np.nan)]).astype(np.float32)
WEIGHTS = RANDOM.uniform(0.5, 1.5, COUNT)


def lesson(objective, answers, matrix=MATRIX, labelled=(3,)):
    rows, settings = np.arange(COUNT), Settings(objective, classes=3, labelled=labelled)
    table, binned = Table(matrix, [], {}, WEIGHTS), Binned(matrix, settings)
    return Lesson(table, binned, answers * 1.0, rows[:TRAINED], rows[TRAINED:], settings)


@pytest.mark.parametrize(
    ("objective", "answers"),
    [("regression", SIGNAL), ("binary", SIGNAL > 0), ("multiclass", np.digitize(SIGNAL, [-0.5, 0.5]))],
)
def test_scores_are_scikit_learns_on_trainings_rows_and_then_on_all(objective, answers):
    ours = LinearModel(lesson(objective, answers))
    first, second = ours.learn(lambda: False), ours.relearn(lambda: False)
    assert first.used().tolist() == [0, 1, 2]
    bent = FunctionTransformer(None if objective == "regression" else lambda x: x / (1 + first.bend * np.abs(x)))
    inputs = make_pipeline(SimpleImputer(), StandardScaler(), bent).fit(NUMBERS.T[:TRAINED]).transform(NUMBERS.T)
    looseness = ours.learner.looseness
    for member, rows in ((first, slice(TRAINED)), (second, slice(None))):
        theirs = Ridge(1 / looseness) if objective == "regression" else LogisticRegression(C=looseness, tol=1e-8)
        theirs.fit(inputs[rows], answers[rows], sample_weight=WEIGHTS[rows])
        expected = inputs @ np.atleast_2d(theirs.coef_).T + theirs.intercept_
        np.testing.assert_allclose(member.scores(MATRIX).T, expected, atol=0.02)


def test_a_missing_value_is_the_mean_and_none_leaves_trainings_range():
    linear = Linear.unfitted(np.array([[1, 3]], np.float32), np.arange(1), bend=0)
    values = np.array([[np.nan, 2.5, -50, 3e38, np.inf, -np.inf]], np.float32)
    assert linear.inputs(values).tolist() == [[0, 0.5, -1, 1, 1, -1]]


def test_there_is_no_linear_member_without_a_number_that_varies():
    assert LINEAR in learners_for(lesson("regression", SIGNAL))
    assert LINEAR not in learners_for(lesson("regression", SIGNAL, MATRIX[3:], labelled=(0,)))
