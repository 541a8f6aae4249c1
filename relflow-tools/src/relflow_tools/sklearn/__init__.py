"""A classifier and a regressor for scikit-learn."""

from relflow_tools.sklearn.estimators import RelflowClassifier, RelflowRegressor

__all__ = ["RelflowClassifier", "RelflowRegressor"]
