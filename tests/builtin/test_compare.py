"""Predictions beside the truth, worked out by hand."""

import datetime

import pyarrow as pa
import pytest

import relflow as rf

MINUTE = datetime.timedelta(minutes=1)
LEVELS = [{"quantile": 0.1, "value": 1.0}, {"quantile": 0.6, "value": 2.0}]


@pytest.mark.parametrize(
    ("datatype", "truth", "output", "key", "predicted", "actual"),
    [
        ("boolean", 1, {"probability": 0.25}, "calibration", 0.25, True),
        ("boolean", 0, {"probability": 0.25}, "ranking", 0.25, False),
        ("boolean", 1.0, {"probability": 0.25}, "confusion", "false", "true"),
        ("category", 3.0, {"value": 3, "probability": 0.5}, "calibration", 0.5, True),
        ("category", "a", {"value": "b", "probability": 0.5}, "confusion", "b", "a"),
        ("number", MINUTE, {"value": 2 * MINUTE}, "residuals", 120.0, 60.0),
        ("quantile", 3, {"quantiles": LEVELS}, "residuals", 2.0, 3.0),
    ],
)
def test_compare_pairs_a_prediction_with_its_truth(datatype, truth, output, key, predicted, actual):
    tables = rf.datatype(datatype).extension.components["compare"](pa.array([truth]), pa.array([output]))
    assert tables[key].to_pylist() == [{"predicted": predicted, "actual": actual}]
