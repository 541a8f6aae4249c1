"""GeoPoint keeps the rules of every datatype, and those of a sphere."""

import math

import pyarrow as pa
import pytest
from hypothesis import strategies as st

import relflow as rf
from relflow.testing import Conformance
from relflow_scoring import DataError, Scorer


class TestGeoPoint(Conformance):
    datatype = "geo_point"
    values = st.fixed_dictionaries({"latitude": st.floats(-90, 90), "longitude": st.floats(-180, 180)})


def point(latitude, longitude):
    return {"latitude": latitude, "longitude": longitude}


def journeys():
    return rf.Model.xs(start=rf.GeoPoint, end=rf.GeoPoint(mask=True), batch_size=16)


def haversine_km(one, other):
    north, east, other_north, other_east = (math.radians(p[key]) for p in (one, other) for key in point(0, 0))
    across = math.cos(north) * math.cos(other_north) * math.sin((east - other_east) / 2) ** 2
    return 2 * 6371 * math.asin(math.sqrt(math.sin((north - other_north) / 2) ** 2 + across))


def test_points_on_both_sides_of_the_date_line_average_to_the_line():
    rows = [{"start": point(0, 0), "end": point(10, 179 * (-1) ** n)} for n in range(160)]
    (end,) = journeys().fit(rows, max_epochs=8).predict(rows[:1])["end"].to_pylist()
    assert haversine_km(end, point(10, 180)) < 300


def test_distance_is_the_mean_great_circle_distance():
    rows = [{"start": point(n, -n), "end": point(-n, 4 * n)} for n in range(40)]
    model = journeys().fit(rows, max_epochs=1)
    ends = model.predict(rows)["end"].to_pylist()
    distances = [haversine_km(end, row["end"]) for end, row in zip(ends, rows, strict=True)]
    assert model.evaluate(rows)["/end"]["distance_km"] == pytest.approx(sum(distances) / len(rows), rel=1e-4)


@pytest.mark.parametrize(
    ("bad", "fix"),
    [
        (point(151.2, -33.9), "not swapped"),
        (point(None, 2.4), "latitude is from"),
        (point(0.0, 1e4), "in degrees"),
        (point("48N", 2.4), "Cast it to a float"),
        ({"lat": 48.9, "lon": 2.4}, "rename the member"),
    ],
)
def test_what_is_no_point_is_refused_with_its_row_and_the_fix(bad, fix):
    with pytest.raises(rf.DataError, match=f"/start: row 1 has .*{fix}"):
        journeys().predict([{"start": None}, {"start": bad}])


@pytest.mark.parametrize("bad", [point(151.2, -33.9), point(None, 2.4), point(0.0, 1e4), point("48N", 2.4), {"x": 1}])
def test_an_exported_model_refuses_what_is_no_point(bad):
    model = journeys().fit([{"start": point(0.0, 0.0), "end": point(0.0, 0.0)}], None, max_epochs=1)
    with pytest.raises(DataError, match="/start"):
        Scorer.load(model.to_onnx()).predict([{"start": None}, {"start": bad}])


def test_only_degrees_are_suggested():
    suggest = rf.GeoPoint.extension.components["suggest"]
    assert suggest(pa.array([point(48.9, 2.4)]), name="start", target=False).score == 0.9
    for other in (point(151.2, -33.9), point("48N", 2.4), {"x": 1, "y": 2}):
        assert suggest(pa.array([other]), name="start", target=False) is None


def test_a_residual_crosses_the_date_line():
    tables = rf.GeoPoint.extension.components["compare"](pa.array([point(10, 179)]), pa.array([point(11.0, -179.0)]))
    assert tables["residuals"].to_pydict() == {"predicted": [11, 181], "actual": [10, 179]}
