"""The demo's records hold only what was known in time, and its commands run."""

import datetime
import subprocess
from zoneinfo import ZoneInfo

import pandas as pd
import pyarrow.parquet as pq
import pytest

from examples import flights as demo
from relflow_tools import nest
from tests.tools.cli.test_commands import run

MINUTE = datetime.timedelta(minutes=1)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A part of one day in each split. The first has long delays past midnight, and cancellations."""
    folder = tmp_path_factory.mktemp("flights")
    demo.unpack(folder)
    flights = pd.read_csv(folder / "flights.csv", dtype=str, keep_default_na=False)
    chosen = flights.month.isin(["3", "10", "12"]) & (flights.day == "8") & (flights.origin == "JFK")
    flights[chosen].to_csv(folder / "flights.csv", index=False)
    return folder


def test_an_airports_history_is_what_had_left_an_hour_before(folder):
    nest(folder / "flights.yaml", folder / "checked")
    flights = pd.read_csv(folder / "flights.csv").query("month == 3")
    clock = pd.to_datetime(flights[["year", "month", "day", "hour", "minute"]])
    flights["scheduled"] = clock.dt.tz_localize(ZoneInfo("America/New_York"))
    flights["left"] = flights.scheduled + flights.dep_delay * MINUTE
    flown = flights.dropna(subset="arr_delay").sort_values("scheduled", kind="stable")
    left = flights.dropna(subset="left").sort_values("left", kind="stable")
    expected = [
        (flight.dest, flight.arr_delay >= 15, list(left[left.left < flight.scheduled - 60 * MINUTE].dep_delay[-16:]))
        for flight in flown.itertuples()
    ]
    records = pq.read_table(folder / "checked" / "train.parquet").to_pylist()
    found = [(row["dest"], row["late"], [item["dep_delay"] for item in row["departures"]]) for row in records]
    assert sorted(found) == sorted(expected)


def test_the_demos_commands_end_in_a_report(folder, monkeypatch):
    monkeypatch.chdir(folder)
    monkeypatch.setattr(demo, "unpack", lambda folder: None)
    monkeypatch.setattr(subprocess, "call", lambda command, cwd: run(*command[1:]).exit_code)
    demo.main(folder)
    page = (folder / "report.html").read_text(encoding="utf-8")
    assert all(words in page for words in ("departures", "Beside its rivals", "By origin"))
