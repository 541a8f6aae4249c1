from datetime import UTC, date, datetime, timedelta
from zoneinfo import ZoneInfo

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import relflow as rf
from relflow.testing import Conformance

QUIET = {"enable_progress_bar": False}
PARTS = ("month", "day_of_year", "day", "weekday", "hour", "minute", "second")
NOON = datetime(2024, 7, 1, 12)


def places(values, **options):
    return rf.Model.xs(at=rf.DateParts(parts=PARTS, **options)).encode(pa.table({"at": values}))["/at"].content.tolist()


def calendar(at):
    return [at.month - 1, at.timetuple().tm_yday - 1, at.day - 1, at.weekday(), at.hour, at.minute, at.second]


def trained_on(value, **options):
    model = rf.Model.xs(at=rf.DateParts(**options), embed=True)
    model.encode([{"at": value}], "train")
    return model


@given(st.lists(st.datetimes(), min_size=1))
def test_parts_of_timestamps_and_of_their_text_match_pythons_calendar(times):
    assert places(times) == places([at.isoformat() for at in times]) == [calendar(at) for at in times]


@pytest.mark.parametrize("datatype", [pa.date32(), pa.date64(), pa.timestamp("s"), pa.timestamp("ns"), pa.string()])
def test_a_date_is_its_midnight_in_any_type_and_zone(datatype):
    days = pa.array([date(1969, 12, 31)]).cast(datatype)
    assert places(days) == places(days, timezone="Asia/Tokyo") == [calendar(datetime(1969, 12, 31))]


@pytest.mark.parametrize("timezone", [None, "America/New_York", "Asia/Kolkata"])
@pytest.mark.parametrize("arriving", ["UTC", "America/New_York"])
def test_instants_are_read_on_the_fields_clock_whatever_zone_they_arrive_in(timezone, arriving):
    times = [datetime(2024, 3, 10, tzinfo=UTC) + timedelta(hours=hours) for hours in (0, 6, 7, 5717, 5718, 200_000)]
    expected = [calendar(at.astimezone(ZoneInfo(timezone or "UTC"))) for at in times]
    assert places(pa.array(times, pa.timestamp("ms", arriving)), timezone=timezone) == expected
    assert places([at.astimezone(ZoneInfo(arriving)).isoformat() for at in times], timezone=timezone) == expected


@pytest.mark.parametrize(
    "text", ["2024-07-01 12:00", "2024-07-01T12:00:00.123456789Z", "2024-07-01T14:00+02", "2024-07-01T07:00:00-0500"]
)
def test_the_usual_forms_of_iso_8601_are_read(text):
    assert places([text]) == [calendar(NOON)]


@pytest.mark.parametrize(
    "bad", ["03/04/2024", "20240304", "", "2023-02-29", "2024-03-04T25:00Z", "2024-03-04 9:00 EST"]
)
def test_other_text_is_refused_with_its_row(bad):
    with pytest.raises(rf.DataError, match=f"/at: row 2 has '{bad}'"):
        places(["2024-03-04", None, bad])


def test_milliseconds_taken_for_seconds_are_refused():
    with pytest.raises(rf.DataError, match=r"/at: row 0 has 1700000000000, .* Check its unit"):
        places(pa.array([1_700_000_000_000], pa.timestamp("s")))


@pytest.mark.parametrize("spell", [lambda at: at, datetime.isoformat], ids=["timestamp", "text"])
@pytest.mark.parametrize(("learned", "met"), [(None, UTC), (UTC, None)])
def test_a_saved_field_refuses_a_change_between_naive_and_zoned(spell, learned, met, tmp_path):
    trained_on(spell(NOON.replace(tzinfo=learned))).save(tmp_path / "model")
    with pytest.raises(rf.DataError, match=r"/at: row 1 has 2024-07-01.* timezone="):
        rf.Model.load(tmp_path / "model").predict([{"at": None}, {"at": spell(NOON.replace(tzinfo=met))}])


def test_training_refuses_a_mixture_of_naive_and_zoned_text():
    with pytest.raises(rf.DataError, match=r"/at: row 1 has .* with a time zone"):
        rf.Model.xs(at=rf.DateParts).encode([{"at": "2024-07-01T12:00"}, {"at": "2024-07-01T12:00Z"}], "train")


def test_a_named_zone_makes_naive_and_zoned_times_comparable():
    model = trained_on(NOON, timezone="America/New_York")
    naive, same, other = (model.predict([{"at": at}]) for at in (NOON, "2024-07-01T16:00Z", "2024-07-01T12:00Z"))
    assert naive == same != other


@pytest.mark.parametrize(
    "options", [{"timezone": "Mars/Olympus"}, {"timezone": ""}, {"parts": ()}, {"parts": ("hour",) * 2}]
)
def test_a_bad_option_is_refused_by_name(options):
    with pytest.raises(rf.SchemaError, match=next(iter(options))):
        rf.DateParts(**options)


def test_weekends_are_learned_for_dates_never_seen():
    days = [date(2020, 1, 1) + timedelta(n) for n in range(1500)]
    rows = [{"at": day, "y": day.weekday() > 4} for day in days]
    model = rf.Model.xs(at=rf.DateParts, y=rf.Boolean(mask=True)).fit(rows[:1200], None, max_epochs=4, **QUIET)
    assert model.evaluate(rows[1200:])["/y"]["auc"] > 0.99


def test_a_target_gives_calendar_values_and_honest_probabilities():
    rows = [{"x": True, "at": datetime(2024, 12, 1, 9 if n % 4 else 21)} for n in range(1280)]
    model = rf.Model.xs(x=rf.Boolean, at=rf.DateParts(parts=("month", "hour"), mask=True))
    predicted = model.fit(rows, None, max_epochs=15, average=None, **QUIET).predict([{"x": True}])["at"][0].as_py()
    assert (predicted["month"]["value"], predicted["hour"]["value"]) == (12, 9)
    assert predicted["hour"]["probability"] == pytest.approx(0.75, abs=0.05)
    scores = model.evaluate(rows)["/at"]
    assert scores["hour_accuracy"] == 0.75
    assert scores["hour_log_loss"] == pytest.approx(-0.75 * np.log(0.75) - 0.25 * np.log(0.25), abs=0.05)


class TestConformance(Conformance):
    datatype = "date_parts"
    values = st.datetimes()

    def prediction_error(self, value, output):
        parts = {"month": value.month, "day": value.day, "weekday": value.weekday(), "hour": value.hour}
        return any(output[part]["value"] != truth for part, truth in parts.items())
