"""The built-in datatypes keep the rules that any other does."""

from hypothesis import strategies as st

from relflow.testing import Conformance

LABELS = st.text(max_size=6)


class TestBoolean(Conformance):
    datatype = "boolean"
    values = st.booleans()
    processes = ("fork", "ddp")
    devices = ("cpu", "cuda")


class TestNumber(Conformance):
    datatype = "number"
    values = st.floats(-1e9, 1e9)
    processes = ("fork", "ddp")
    devices = ("cpu", "cuda")


class TestCategory(Conformance):
    datatype = "category"
    values = LABELS
    processes = ("fork", "spawn", "ddp")
    devices = ("cpu", "cuda")


class TestSet(Conformance):
    datatype = "set"
    values = st.lists(LABELS, max_size=4)
    processes = ("fork", "ddp")
    devices = ("cpu", "cuda")

    def prediction_error(self, value, output):
        return len(set(value) ^ {member["value"] for member in output["members"] if member["probability"] > 0.5})


class TestCluster(Conformance):
    datatype = "cluster"
    values = st.integers(-1000, 1000)
    processes = ("fork", "ddp")
    devices = ("cpu", "cuda")
