"""The options and the edges that the conformance suite's own values leave out of an export."""

from datetime import UTC, datetime, timedelta

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import strategies as st

import relflow as rf
import relflow_scoring
from relflow.testing import Conformance

PARTS = ("month", "day_of_year", "day", "weekday", "hour", "minute", "second")
#: Around the hour that New York repeats, and the one that it skips.
CHANGES = st.builds(
    lambda start, minutes: start + timedelta(minutes=minutes),
    st.sampled_from([datetime(2024, 11, 3), datetime(2024, 3, 10)]),
    st.integers(0, 480),
)
ZONED = CHANGES.map(lambda time: time.replace(tzinfo=UTC))
MIXED = st.one_of(CHANGES, ZONED).map(datetime.isoformat)
NOON = datetime(2024, 7, 1, 12)

VARIANTS = {
    "a named clock": ("date_parts", MIXED, {"parts": PARTS, "timezone": "America/New_York"}, {}),
    "zoned times": ("date_parts", ZONED, {}, {}),
    "ages in a zone": ("elapsed", MIXED, {"since": "/now", "timezone": "America/New_York"}, {}),
    "ages in two zones": ("elapsed", MIXED, {"since": "/now", "timezone": "UTC"}, {"timezone": "America/New_York"}),
    "integer choices": ("enum", st.integers(-3, 3), {"labels": range(-3, 4), "topk": 2}, {}),
    "integer ids": ("hash", st.integers(-(2**63), 2**63 - 1), {}, {}),
    "long binary ids": ("hash", st.binary(max_size=300), {}, {}),
    "one quantile of durations": ("quantile", st.timedeltas(timedelta(0), timedelta(9)), {"quantiles": (0.9,)}, {}),
    "vectors of one integer": ("vector", st.lists(st.integers(0, 9), min_size=1, max_size=1), {"width": 1}, {}),
}


@pytest.mark.parametrize(("datatype", "values", "options", "reference"), VARIANTS.values(), ids=VARIANTS)
def test_an_option_is_exported(datatype, values, options, reference):
    companions = {"now": ("date_parts", {"timezone": "UTC"} | reference, MIXED)} if "since" in options else {}
    declared = {"datatype": datatype, "values": values, "options": options, "companions": companions}
    type("TestVariant", (Conformance,), declared)().test_exported_equals_eager()


def exported(rows, **fields):
    model = rf.Model.xs(d_model=16, embed=True, batch_size=4096, **fields)
    model.encode(rows, "train")
    return model, relflow_scoring.Scorer.load(model.to_onnx())


def test_the_exported_calendar_knows_every_kind_of_year():
    years = (1, 4, 100, 400, 1900, 1969, 1970, 2000, 2023, 2024, 2100, 9999)
    days = np.concatenate([np.arange(f"{year:04}-01", f"{year + 1:04}-01", dtype="datetime64[D]") for year in years])
    within = np.random.default_rng(0).integers(86_400 * 10**6, size=len(days))
    table = pa.table({"at": days.astype("datetime64[us]") + within})
    model, scorer = exported(table, at=rf.DateParts(parts=PARTS))
    found, expected = (np.array(each.predict(table)["embedding"].to_pylist()) for each in (scorer, model))
    np.testing.assert_allclose(found, expected, atol=1e-4)


@pytest.mark.parametrize(
    ("fields", "good", "bad"),
    [
        ({"x": rf.DateParts}, NOON, NOON.replace(tzinfo=UTC)),
        ({"x": rf.Elapsed(since="/now"), "now": rf.DateParts}, NOON, NOON.replace(tzinfo=UTC)),
        ({"x": rf.Enum(labels=["a"])}, "a", "b"),
        ({"x": rf.Hash}, 1.0, 1.5),
        ({"x": rf.Quantile}, 1.0, 1e200),
        ({"x": rf.Vector(width=2)}, [1.0, 2.0], [1.0, 1e200]),
    ],
    ids=["date_parts", "elapsed", "enum", "hash", "quantile", "vector"],
)
def test_an_exported_model_refuses_what_the_model_does(fields, good, bad):
    model, scorer = exported([{"x": good, "now": NOON}], **fields)
    for predictor, error in ((model, rf.DataError), (scorer, relflow_scoring.DataError)):
        with pytest.raises(error, match="/x: row 1 has"):
            predictor.predict([{"x": None, "now": NOON}, {"x": bad, "now": NOON}])


def test_an_age_is_measured_from_a_time_in_its_own_list_or_in_one_around_it():
    random = np.random.default_rng(0)

    def time():
        return None if random.random() < 0.2 else NOON + timedelta(hours=random.normal(scale=500))

    def order():
        return {"at": time(), "paid": time(), "lines": [{"sent": time()} for _ in range(random.integers(3))]}

    rows = [{"now": time(), "orders": [order() for _ in range(random.integers(4))]} for _ in range(20)]
    lines = rf.Branch(length=2, sent=rf.Elapsed(since="/orders/paid"))
    orders = rf.Branch(length=2, paid=rf.Elapsed(since="/orders/at"), at=rf.Elapsed(since="/now"), lines=lines)
    model, scorer = exported(rows, orders=orders, now=rf.DateParts)
    found, expected = scorer.predict(rows), model.predict(rows).to_pylist()
    np.testing.assert_allclose(*([row["embedding"] for row in each] for each in (found, expected)), atol=1e-4)
