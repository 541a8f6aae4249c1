"""Time-to-event targets against plain loops, and against changes to the future."""

import random
from datetime import date, datetime, timedelta
from types import SimpleNamespace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import relflow as rf
from relflow_tools import backtest, nest
from relflow_tools.backtest import run as running

START, DAY = datetime(2024, 1, 1), timedelta(days=1)
GRID = {"from": 5, "to": 45, "every": 5}


def sales(seed=0, days=(0, 40), count=60):
    draw = random.Random(seed)
    return [{"who": draw.randrange(8), "t": draw.randint(*days), "x": draw.randrange(4)} for _ in range(count)]


def spec(target, cutoffs=GRID, **more):
    records = {"fields": ["who", "x"]} if "each" in cutoffs else {"group": "who", "fields": {"n": "count(*)"}}
    tables = {"sales": {"time": "t"}}
    return {"tables": tables, "cutoffs": cutoffs, "records": records, "targets": {"next": target}, **more}


@pytest.fixture
def run(tmp_path):
    def run(spec, rows, **options):
        out = tmp_path / ("out" if "splits" in spec and not options else "out.parquet")
        summary = nest(spec, out, tables={"sales": pa.Table.from_pylist(rows)}, **options)
        run.notes = {note.kind for note in summary.notes}
        return [pq.read_table(file.path).to_pylist() for file in summary.files]

    return run


def wait(times, cutoff, end, *limits):
    """The table holds a row at its `end`, but a window or a split holds none at its limit."""
    if cutoff >= end:
        return None
    found = [t for t in times if t >= cutoff and all(t < limit for limit in limits)]
    return {"duration": min(found or [end, *limits]) - cutoff, "observed": bool(found)}


@pytest.mark.parametrize("window", [{}, {"window": 7}])
def test_a_wait_is_what_a_loop_gives_and_is_cut_off_at_the_next_split(run, window):
    rows, target = sales(), {"wait": "time", "where": "x > 0", **window}
    splits = run(spec(target, splits={"validate": 18, "test": 30}), rows)
    for records, edge in zip(splits, (18, 30, 999), strict=True):
        for record in records:
            times, at = [r["t"] for r in rows if r["who"] == record["who"] and r["x"]], record["cutoff"]
            assert record["next"] == wait(times, at, max(r["t"] for r in rows), edge, at + window.get("window", 999))
        assert {record["next"]["observed"] for record in records if record["next"]} == {True, False}
    assert splits[2][-1]["next"] is None
    assert "crossing_windows" not in run.notes
    assert list(run(spec(target), rows, at=30)[0][0]) == ["who", "cutoff", "n"]


def test_an_event_is_not_its_own_next_one(run):
    rows = sorted(sales(), key=lambda row: row["t"])
    timed = [row | {"t": START + (row["t"] + 0.5) * DAY} for row in rows]
    [records] = run(spec({"wait": "hours", "by": "who"}, {"each": "event"}), timed)
    for record, event in zip(records, rows, strict=True):
        others = [24 * r["t"] for r in rows if r["who"] == event["who"] and r is not event]
        assert record["next"] == wait(others, 24 * event["t"], 24 * rows[-1]["t"])


@pytest.mark.parametrize(("until", "watched"), [({}, 4), ({"until": "2024-01-20"}, 18)])
def test_dates_count_whole_days_and_the_last_is_watched_to_its_end(run, until, watched):
    rows = [{"who": who, "t": date(2024, 1, day)} for who, day in [(1, 1), (2, 1), (3, 1), (1, 2), (2, 5)]]
    given = spec({"wait": "days"}, {"from": "2024-01-02", "to": "2024-01-02", "every": "1 day"})
    [records] = run(given | {"tables": {"sales": {"time": "t", **until}}}, rows)
    assert [tuple(record["next"].values()) for record in records] == [(0, True), (3, True), (watched, False)]


def test_two_columns_make_a_wait_that_is_null_if_either_is(run):
    rows = [{"x": 1, "t": t, "gone": gone} for t, gone in [(3, 1), (0, 0), (None, 1), (2, None), (float("nan"), 0)]]
    [records] = run({"records": {"fields": ["x"]}, "targets": {"next": {"duration": "t", "observed": "gone"}}}, rows)
    waits = [{"duration": 3, "observed": True}, {"duration": 0, "observed": False}, None, None, None]
    assert ([record["next"] for record in records], run.notes) == (waits, {"null_waits"})


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ({"wait": "days"}, "plain numbers. Write wait: time"),
        ({"wait": "time", "value": "count(*)"}, "either value, or wait"),
        ({"wait": "time", "default": 0}, "needs no default"),
        ({"duration": "t"}, "duration and observed together"),
        ({"duration": "t - 99", "observed": "true"}, "next.duration: a record has -"),
        ({"duration": "t", "observed": "x"}, "next.observed: a record has 2"),
        ({"duration": "t", "observed": "'no'"}, "Write a condition"),
    ],
)
def test_a_mistake_in_a_wait_is_named(run, target, message):
    with pytest.raises(rf.RelflowError, match=message):
        run(spec(target), sales())


@pytest.mark.parametrize("moment", [lambda day: START + day * DAY, lambda day: (START + day * DAY).date()])
def test_a_backtest_trains_on_waits_as_they_stood(monkeypatch, moment):
    monkeypatch.setattr(running, "fit", lambda data, out, **options: data)
    grid = {"from": "2024-01-06", "to": "2024-01-26", "every": "5 days", "lead": "12 hours"}
    given = spec({"wait": "days"}, grid, splits={"validate": "2024-01-08", "test": "2024-01-28"})

    def fold(rows):
        seen = []

        def compete(known, scored, **options):
            seen.extend([known.to_pylist(), scored.to_pylist()])
            return SimpleNamespace(contests=[], skipped={}, notes=())

        monkeypatch.setattr(running, "compete", compete)
        backtest(given, tables={"sales": pa.Table.from_pylist([r | {"t": moment(r["t"])} for r in rows])}, folds=1)
        return seen

    # Training may know all before noon of day 24. Of dates, that is up to day 23.
    now = 24.5 if isinstance(moment(0), datetime) else 24
    past = sales(days=(0, 23), count=25) + [{"who": who, "t": 24, "x": 0} for who in range(8)]
    # A column of nothing but midnights would be one of dates.
    known, scored = fold([*past, *sales(1, (25, 40), 10), {"who": 0, "t": 39.5, "x": 0}])
    assert len(known) > 20
    for record in known:
        times = [r["t"] for r in past if r["who"] == record["who"]]
        assert record["next"] == wait(times, (record["cutoff"] - START).days, 99, now)
    assert max(record["next"]["duration"] for record in scored) > 2  # The spec's splits cut nothing off.
    with pytest.raises(rf.SchemaError, match="has a duration of its own"):
        backtest(spec({"duration": "t", "observed": "true"}), tables={"sales": pa.Table.from_pylist(past)})
