"""The demo's history holds only what was known in time."""

import datetime
from zoneinfo import ZoneInfo

import pyarrow.compute as pc
import pytest

from examples import flights as demo


@pytest.fixture(scope="module")
def flights():
    return demo.read_flights()


@pytest.fixture(scope="module")
def stormy_days(flights):
    """Days with long delays past midnight, cancellations, and the change to summer time."""
    return flights.filter((pc.field("month") == 3) & pc.field("day").isin([8, 9, 10]))


def test_history_is_the_latest_of_what_happened_before_the_cutoff(stormy_days):
    events = stormy_days.to_pylist()
    records = demo.nest(stormy_days).to_pylist()[::11]
    branches = [
        ("arrivals", "tailnum", "arrived", ("dest", "arr_delay"), demo.ARRIVALS),
        ("departures", "origin", "departed", ("carrier", "dep_delay"), demo.DEPARTURES),
    ]
    for branch, key, time, columns, length in branches:
        happened = sorted((event for event in events if event[time] is not None), key=lambda event: event[time])
        for record in records:
            expected = [
                {**{name: event[name] for name in columns}, "minutes_ago": record["scheduled"] - event[time]}
                for event in happened
                if event[key] == record[key] and event[time] < record["scheduled"] - demo.LEAD
            ]
            assert record[branch] == expected[-length:]
        assert sum(len(record[branch]) for record in records) > 100


def test_no_flight_leaves_early_enough_to_be_in_its_own_history(flights):
    assert pc.min(flights["dep_delay"]).as_py() > -demo.LEAD


def test_departure_instants_match_the_recorded_clock_past_midnight(stormy_days):
    next_day = 0
    for flight in stormy_days.filter(pc.field("departed").is_valid()).to_pylist():
        clock = datetime.datetime.fromtimestamp(60 * flight["departed"], ZoneInfo("America/New_York"))
        assert 100 * clock.hour + clock.minute == flight["dep_time"] % 2400
        next_day += clock.day > flight["day"]
    assert next_day > 10


def test_no_flight_arrives_sooner_than_its_time_in_the_air_allows(flights):
    on_the_ground = pc.subtract(pc.subtract(flights["arrived"], flights["departed"]), flights["air_time"])
    assert pc.min(on_the_ground).as_py() >= 0
    assert 15 < pc.mean(on_the_ground).as_py() < 35


def test_splits_follow_each_other_in_time(flights):
    train, validate, test = (pc.min_max(part["scheduled"]).as_py() for part in demo.split(flights))
    assert train["max"] < validate["min"] < validate["max"] < test["min"]


def test_demo_shows_metrics_and_predictions(stormy_days, monkeypatch, capsys):
    monkeypatch.setattr(demo, "read_flights", lambda: stormy_days)
    monkeypatch.setattr(demo, "split", lambda records: (records[:500], records[500:600], records[600:700]))
    demo.main()
    shown = capsys.readouterr().out
    assert all(part in shown for part in ("departures", "base rate", "log_loss", "P(late)"))
