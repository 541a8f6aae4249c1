import numpy as np
import pyarrow as pa
import pytest
from hypothesis import strategies as st

import relflow as rf
from relflow.testing import Conformance


def test_a_target_names_every_label_even_one_that_training_lacks():
    rows = [{"x": n % 2, "y": "SM"[n % 2]} for n in range(100)]
    model = rf.Model.xs(x=rf.Enum(labels=[0, 1]), y=rf.Enum(labels=["S", "M", "L"], mask=True))
    model.fit(rows, None, max_epochs=20, enable_progress_bar=False)
    small, medium = model.predict(pa.table({"x": pa.array([0, 1], pa.uint8())}))["y"].to_pylist()
    assert (small["value"], medium["value"]) == ("S", "M")
    assert {entry["value"] for entry in small["topk"]} == {"S", "M", "L"}
    assert sum(entry["probability"] for entry in small["topk"]) == pytest.approx(1)
    assert model.evaluate(rows)["/y"]["accuracy"] == 1


@pytest.mark.parametrize(("labels", "value"), [(["a"], "A"), (["1"], 1), ([1], "1"), ([1], 2)])
def test_a_value_outside_the_list_is_refused_with_its_row(labels, value):
    with pytest.raises(rf.DataError, match=f"/x: row 1 has {value!r}, .*not among"):
        rf.Model.xs(x=rf.Enum(labels=labels), embed=True).predict([{"x": None}, {"x": value}])


@pytest.mark.parametrize("labels", [[], ["a", "a"], ["a", 1], "ab", [2**63]])
def test_labels_are_distinct_and_of_one_type(labels):
    with pytest.raises(rf.SchemaError, match="labels"):
        rf.Enum(labels=labels)


def test_labels_may_come_from_numpy_or_a_set():
    assert rf.Enum(labels=np.unique([2, 1])).labels == (1, 2)
    assert rf.Enum(labels=set("dcba")).labels == tuple("abcd")


class TestConformance(Conformance):
    datatype = "enum"
    values = st.sampled_from(["", "small", "größer"])
    options = {"labels": ["", "small", "größer"]}  # noqa: RUF012
