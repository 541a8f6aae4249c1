import numpy as np
import pyarrow as pa
import pytest
from hypothesis import strategies as st

import relflow as rf
from relflow.testing import Conformance


def test_a_target_is_predicted_in_each_elements_own_units():
    x = np.random.default_rng(0).normal(size=(1500, 2))
    y = np.stack([1e6 + 1e3 * x[:, 1], 1e-3 * x[:, 0], x.sum(axis=1)], axis=1)
    table = pa.table({"x": list(x * [1e-4, 1e4]), "y": list(y)})
    model = rf.Model.xs(x=rf.Vector(width=2), y=rf.Vector(width=3, mask=True))
    model.fit(table, max_epochs=8, enable_progress_bar=False)
    errors = np.array(model.predict(table).flatten()["y.value"].to_pylist()) - y
    assert (np.abs(errors).mean(axis=0) < 0.15 * y.std(axis=0)).all()
    assert model.evaluate(table)["/y"]["rmse"] == pytest.approx(np.sqrt(np.square(errors).mean()))


@pytest.mark.parametrize(
    ("value", "cause"),
    [([1.0], "width 2"), ([], "width 2"), ([1.0, None], "finite"), ([1.0, np.inf], "finite"), (1.0, "flat list")],
)
def test_a_wrong_vector_is_refused_with_its_row(value, cause):
    with pytest.raises(rf.DataError, match=f"/x: row 1 has .*{cause}"):
        rf.Model.xs(x=rf.Vector(width=2), embed=True).predict([{"x": None}, {"x": value}])


def test_width_is_required():
    with pytest.raises(rf.SchemaError, match="width= is required"):
        rf.Model.xs(x=rf.Vector)


class TestConformance(Conformance):
    datatype = "vector"
    values = st.lists(st.floats(-1e6, 1e6), min_size=3, max_size=3)
    options = {"width": 3}  # noqa: RUF012
