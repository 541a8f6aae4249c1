from datetime import UTC, date, datetime, timedelta
from typing import ClassVar
from zoneinfo import ZoneInfo

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import relflow as rf
from relflow.testing import Conformance

QUIET = {"enable_progress_bar": False}
NOON, DAY = datetime(2024, 7, 1, 12), timedelta(days=1)


def history(now=rf.DateParts, mask=(), timezone=None, **fields):
    at = rf.Elapsed(since="/now", timezone=timezone, mask=mask)
    return rf.Model.xs(events=rf.Branch(length=8, at=at), now=now, **fields)


def record(now, *times, **more):
    return {"now": now, "events": [{"at": at} for at in times], **more}


def ages(rows, **options):
    return history(**options).encode(rows)["/events/at"].content.tolist()


@given(st.lists(st.lists(st.datetimes(), min_size=2, max_size=4), min_size=1))
def test_an_age_is_the_reference_less_the_value_in_seconds(lists):
    expected = [(now - at).total_seconds() for now, *times in lists for at in times]
    assert ages([record(*times) for times in lists]) == pytest.approx(expected)


def test_dates_text_and_zones_are_compared_as_instants():
    assert ages([record(date(2024, 7, 2), "2024-07-01T12:00")]) == [12 * 3600]
    assert ages([record(NOON.replace(tzinfo=ZoneInfo("America/New_York")), "2024-07-01T12:00Z")]) == [4 * 3600]


def test_a_naive_time_against_a_zoned_one_needs_a_named_zone():
    rows = [record(None, NOON), record(NOON.replace(tzinfo=UTC), NOON)]
    with pytest.raises(rf.DataError, match=r"/events/at: row 1 has .* /now .* timezone="):
        ages(rows)
    assert ages(rows[1:], timezone="Europe/Berlin") == [2 * 3600]


def test_a_named_zone_counts_the_hour_that_summer_time_skips():
    assert ages([record(date(2024, 3, 11), date(2024, 3, 10))], timezone="America/New_York") == [23 * 3600]


def test_a_null_reference_gives_no_age_which_is_neither_null_nor_zero():
    field = history().encode([record(None, NOON, None), record(NOON, NOON)])["/events/at"]
    assert field.state.tolist() == [rf.Tokens.other, rf.Tokens.null, rf.Tokens.valued]


@pytest.mark.parametrize("mask", [{}, {"skip": True}, {"reconstruct": True}])
def test_changing_a_hidden_reference_changes_no_output(mask):
    # A year later the month is the same, so only the age can tell the two apart.
    model = history(now=rf.DateParts(parts=("month",), mask=rf.Mask(query="hide", **mask)), embed=True)
    before, after = (
        model.predict([record(now, NOON, hide=hide) for hide in (True, False)]).to_pylist()
        for now in (NOON, NOON + 365 * DAY)
    )
    assert before[0] == after[0]
    assert before[1] != after[1]


@pytest.mark.parametrize("mask", [(), True])
def test_the_scale_follows_the_ages_that_training_met(mask):
    model = history(mask=mask)
    model.encode([record(NOON, NOON - DAY, NOON - 2 * DAY), record(None, NOON)], "train")
    model.encode([record(NOON, NOON - 6 * DAY)], "train")
    model.encode([record(NOON, NOON - 900 * DAY)], "validate")
    mean, deviation = model.embedder("/events/at").scale()
    assert [mean[0] / 86400, deviation[0] / 86400] == pytest.approx([3, np.std([1, 2, 6])])


def test_the_reference_must_be_a_time():
    with pytest.raises(rf.SchemaError, match=r"/events/at: since='/now' is a number field"):
        history(now=rf.Number)


def test_recency_is_learned_for_later_years():
    random = np.random.default_rng(0)
    rows = []
    for n in range(2500):
        now, days = NOON + n * DAY, random.uniform(0, 120, 3)
        rows.append(record(now, *(now - age * DAY for age in days), y=bool(days.min() < 30)))
    model = history(y=rf.Boolean(mask=True)).fit(rows[:2000], None, max_epochs=5, **QUIET)
    assert model.evaluate(rows[2000:])["/y"]["auc"] > 0.95


def test_a_target_is_the_mean_age_of_the_values_that_have_one():
    rows = [record(NOON, NOON - DAY, NOON - 9 * DAY), record(None, NOON)] * 320
    model = history(mask=True).fit(rows, None, max_epochs=10, **QUIET)
    events = model.predict([record(NOON, None, None)])["events"][0].as_py()
    assert [event["at"]["value"] / DAY for event in events] == pytest.approx([1, 9], abs=1)
    assert model.evaluate([record(None, NOON)])["/events/at"]["loss"] == 0


def test_the_reference_is_read_in_the_zone_that_it_declares():
    at = rf.Elapsed(since="/now", timezone="America/New_York")
    model = rf.Model.xs(now=rf.DateParts(timezone="Asia/Tokyo"), at=at)
    assert model.encode([{"now": "2024-01-02T12:00", "at": "2024-01-02T02:00Z"}])["/at"].content.tolist() == [3600]


class TestConformance(Conformance):
    datatype = "elapsed"
    values = st.datetimes(datetime(2020, 1, 1), datetime(2025, 1, 1))
    options: ClassVar = {"since": "/now"}
    companions: ClassVar = {"now": ("date_parts", {}, values)}

    def prediction_error(self, value, output, now):
        return abs(now - value - output["value"]).total_seconds()
