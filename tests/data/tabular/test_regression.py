"""The regression on counts of labels, against scikit-learn's."""

import numpy as np
import pytest
from sklearn.feature_extraction.text import TfidfTransformer
from sklearn.linear_model import LogisticRegression, PoissonRegressor, Ridge
from sklearn.metrics import log_loss, mean_squared_error

from relflow_data.tabular.boosting import Examples
from relflow_data.tabular.levels import Level
from relflow_data.tabular.regression import Learner, Regression, losses, sparse_counts, tallies_of, tf_idf

KNOWN, COUNT = (3, 8), 200
RANDOM = np.random.default_rng(0)
#: Each record's orders, as a kind and some products. -1 is a null, and the highest codes do not count.
ORDERS = [
    [(RANDOM.integers(-1, 4), RANDOM.integers(-1, 10, RANDOM.integers(5)).tolist()) for _ in range(RANDOM.integers(4))]
    for _ in range(COUNT)
]
COUNTS = np.array(
    [
        [sum(kind == code for kind, _ in orders) for code in range(KNOWN[0])]
        + [sum(products.count(code) for _, products in orders) for code in range(KNOWN[1])]
        for orders in ORDERS
    ]
)
TF_IDF = TfidfTransformer(sublinear_tf=True).fit_transform(COUNTS)
SIGNAL = TF_IDF @ RANDOM.normal(size=sum(KNOWN)) + RANDOM.normal(0, 0.5, COUNT)
WEIGHTS = RANDOM.uniform(0.5, 2, COUNT)


def records():
    def listed(lists, codes, inner=()):
        owner = np.repeat(np.arange(len(lists)), list(map(len, lists)))
        return Level(len(owner), labels=(np.array(codes),), lists=inner, owner=owner)

    kinds, products = zip(*(order for orders in ORDERS for order in orders), strict=True)
    lines = listed(products, [code for each in products for code in each])
    return Level(COUNT, lists=(listed(ORDERS, kinds, (lines,)),))


def test_counts_are_those_of_a_loop():
    np.testing.assert_array_equal(sparse_counts(tallies_of(records()), KNOWN, COUNT).toarray(), COUNTS)


@pytest.mark.parametrize(
    ("objective", "answers", "theirs"),
    [
        ("binary", SIGNAL > 0, LogisticRegression(C=3)),
        ("multiclass", np.digitize(SIGNAL, [-0.5, 0.5]), LogisticRegression(C=3)),
        ("regression", SIGNAL, Ridge(1 / 3)),
        ("poisson", np.exp(SIGNAL) // 1, PoissonRegressor(alpha=1 / 3 / WEIGHTS.sum())),
    ],
)
def test_scores_are_scikit_learns(objective, answers, theirs):
    counts, learner = sparse_counts(tallies_of(records()), KNOWN, COUNT), Learner(objective)
    scaler, learner.looseness = tf_idf(counts), 3
    fitted = learner.fit(Examples(scaler.transform(counts), answers * 1.0, WEIGHTS))
    scores = Regression(KNOWN, scaler.idf_.astype(np.float32), *fitted).scores(records())
    theirs.fit(TF_IDF, answers, sample_weight=WEIGHTS)
    np.testing.assert_allclose(scores.T, TF_IDF @ np.atleast_2d(theirs.coef_).T + theirs.intercept_, atol=5e-3)
    if objective != "poisson":
        loss = (
            mean_squared_error(answers, theirs.predict(TF_IDF))
            if objective == "regression"
            else log_loss(answers, theirs.predict_proba(TF_IDF))
        )
        assert losses(objective, scores, answers * 1.0).mean() == pytest.approx(loss, abs=1e-3)


def test_penalty_stays_strong_where_there_is_only_noise():
    def tuned(answers):
        learner = Learner("regression")
        learner.tune(Examples(TF_IDF[:100], answers[:100]), Examples(TF_IDF[100:], answers[100:]))
        return learner.looseness

    assert tuned(np.random.default_rng(1).normal(size=COUNT)) < 1 <= tuned(SIGNAL)
