"""scikit-learn's own checks of an estimator."""

import re
from pathlib import Path

import numpy as np
import pytest
from sklearn.utils.estimator_checks import parametrize_with_checks

from relflow_tools import RelflowClassifier, RelflowRegressor
from tests.runtime.blend.shoppers import few_rounds

#: A narrow network and large steps, which still reach the scores that the checks ask for.
SMALL = {"d_model": 8, "max_epochs": 2, "learning_rate": 0.03, "batch_size": 16}
INAPPLICABLE = {
    "check_sample_weight_equivalence_on_dense_data": "Repeated rows change the holdout, the batches and the scales.",
    # These pass or fail by the last bit. The test below holds their rule at the network's precision.
    "check_methods_sample_order_invariance": "Single precision rounds by a row's place in its batch.",
    "check_methods_subset_invariance": "Single precision rounds by the size of a batch.",
}


@pytest.mark.filterwarnings("ignore::relflow.RelflowWarning")
@parametrize_with_checks(
    [RelflowClassifier(**SMALL), RelflowRegressor(**SMALL)], expected_failed_checks=lambda _: INAPPLICABLE
)
def test_the_estimators_pass(estimator, check, monkeypatch):
    monkeypatch.setenv("SCIPY_ARRAY_API", "1")  # Or one check skips itself.
    with few_rounds():
        check(estimator)


@pytest.mark.parametrize(("kind", "method"), [(RelflowClassifier, "predict_proba"), (RelflowRegressor, "predict")])
def test_other_rows_and_their_order_change_a_prediction_only_by_rounding(kind, method):
    rows = 3 * np.random.default_rng(0).random((20, 3))
    predict = getattr(kind(**SMALL, random_state=0).fit(rows, rows[:, 0].astype(int)), method)
    np.testing.assert_allclose(predict(rows[::-1])[::-1], predict(rows), atol=1e-5)
    np.testing.assert_allclose(np.concatenate([predict(row[None]) for row in rows]), predict(rows), atol=1e-5)


def test_the_manual_lists_the_checks_that_do_not_apply():
    page = (Path(__file__).parents[3] / "docs/sklearn.md").read_text(encoding="utf-8")
    assert set(INAPPLICABLE) <= set(re.findall(r"^\| `(check_\w+)`", page, re.MULTILINE))
