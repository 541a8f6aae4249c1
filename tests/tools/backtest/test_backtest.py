"""A backtest learns only from what was known at each cutoff."""

import json
from datetime import datetime, timedelta
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pytest
import typer
import yaml
from typer.testing import CliRunner

import relflow as rf
from relflow_tools import backtest
from relflow_tools.backtest import run as running
from relflow_tools.cli import relflow_commands

START = datetime(2024, 1, 1)
SPEC = {
    "tables": {"sales": {"time": "time"}},
    "cutoffs": {"from": "2024-02-01", "to": "2024-09-01", "every": "1 month"},
    "records": {"group": "customer", "lists": {"sales": {"fields": ["days_ago", "amount", "shop"]}}},
    "targets": {"spend": {"window": "45 days", "value": "sum(amount)", "default": 0}},
}
LATER = {"window": "75 days", "value": "max(amount)"}


def sales(time=lambda day: START + timedelta(day)):
    random = np.random.default_rng(0)
    return [
        {"customer": int(random.integers(40)), "time": time(day), "amount": float(random.integers(1, 50)), "shop": "a"}
        for day in np.sort(random.uniform(0, 250, 400)).round(3).tolist()
    ]


@pytest.fixture
def inputs(monkeypatch):
    """Runs a backtest, and gives for each cutoff the records that the model learns from and those it is scored on."""

    def run(spec, rows, **options):
        seen = []

        def compete(fitted_on, data, *, train, seed):
            assert train is fitted_on
            seen.append((train.to_pylist(), data.to_pylist()))
            return SimpleNamespace(contests=[], skipped={}, notes=())

        monkeypatch.setattr(running, "fit", lambda data, out, **options: data)
        monkeypatch.setattr(running, "compete", compete)
        folds = backtest(spec, tables={"sales": pa.Table.from_pylist(rows)}, target="spend", **options).folds
        return dict(zip((fold.cutoff for fold in folds), seen, strict=True))

    return run


def questions(records):
    return [{name: value for name, value in record.items() if name != "spend"} for record in records]


@pytest.mark.parametrize(
    "spec",
    [
        SPEC | {"splits": {"validate": "2024-04-01", "test": "2024-06-01"}},
        SPEC | {"targets": SPEC["targets"] | {"most": LATER}},
        SPEC | {"targets": SPEC["targets"] | {"most": LATER}, "unknown_targets": "drop"},
    ],
    ids=["splits", "another target", "dropped for another target"],
)
def test_planted_future_value_changes_no_input(inputs, spec):
    before = inputs(spec, sales(), folds=2)
    assert len(before) == 2
    for cutoff, (known, scored) in before.items():
        planted = [{"customer": each, "time": cutoff, "amount": 1e9, "shop": "planted"} for each in range(45)]
        after = inputs(spec, sales() + planted, folds=2)[cutoff]
        assert after[0] == known
        assert all(record in questions(after[1]) for record in questions(scored))
        assert min(record["spend"] for record in after[1]) >= 1e9


def test_training_has_every_record_whose_window_has_ended_and_no_other(inputs):
    found = inputs(SPEC, sales(), folds=9)
    # The window from 1 August runs past the data, and by 1 March none has ended.
    assert list(found) == [datetime(2024, month, 1) for month in (4, 5, 6, 7)]
    for cutoff, (known, scored) in found.items():
        assert {record["cutoff"].month for record in known} == set(range(2, cutoff.month - 1))
        assert {record["cutoff"] for record in scored} == {cutoff}


@pytest.mark.parametrize(("lead", "latest"), [({}, 190), ({"lead": 1}, 180)])
def test_window_that_ends_at_the_cutoff_is_known_unless_there_is_a_lead(inputs, lead, latest):
    spec = SPEC | {
        "cutoffs": {"from": 100, "to": 210, "every": 10, **lead},
        "records": {"group": "customer", "lists": {"sales": {"fields": ["amount"]}}},
        "targets": {"spend": {"window": 20, "value": "count(*)"}},
    }
    known, _ = inputs(spec, sales(float), folds=1)[210]
    assert max(record["cutoff"] for record in known) == latest


def test_events_are_scored_once_each_by_a_model_of_earlier_ones(inputs):
    spec = SPEC | {"cutoffs": {"each": "event"}, "records": {"fields": ["customer"]}, "targets": {"spend": "amount"}}
    times, found = [row["time"] for row in sales()], inputs(spec, sales(), folds=2)
    assert list(found) == [times[200], times[300]]
    for start, (known, scored) in zip((200, 300), found.values(), strict=True):
        assert [record["cutoff"] for record in known] == times[:start]
        assert [record["cutoff"] for record in scored] == times[start : start + 100]


@pytest.mark.parametrize(
    ("change", "given", "message"),
    [
        ({"cutoffs": None}, {}, "needs cutoffs"),
        ({"targets": {"spend": "max(amount)"}}, {}, "has no window"),
        ({"targets": {"spend": LATER, "most": LATER}}, {}, "2 targets"),
        ({}, {"target": "spent"}, "Did you mean spend"),
        ({}, {"folds": 0}, "from 1 up"),
        ({}, {"validate": "later.parquet"}, "the future"),
        ({"targets": {"spend": {"window": "200 days", "value": "count(*)"}}}, {}, "No answer was known"),
        ({"targets": {"spend": {"window": "900 days", "value": "count(*)"}}}, {}, "No record has an answer"),
    ],
)
def test_spec_that_cannot_be_backtested_is_refused(change, given, message):
    with pytest.raises(rf.RelflowError, match=message):
        backtest(SPEC | change, tables={"sales": pa.Table.from_pylist(sales())}, **given)


def test_command_writes_a_page_and_json_and_spares_its_inputs(tmp_path):
    app, spec, table = typer.Typer(), tmp_path / "<b>.yaml", tmp_path / "sales.csv"
    relflow_commands(app)
    spec.write_text(yaml.safe_dump(SPEC))
    pyarrow.csv.write_csv(pa.Table.from_pylist(sales()), table)
    line = ["backtest", str(spec), "--table", f"sales={table}", "--folds", "1", "--epochs", "1", "--out"]
    assert "would overwrite" in CliRunner().invoke(app, [*line, str(table)]).stderr
    result = CliRunner().invoke(app, [*line, str(tmp_path / "page.html"), "--json"])
    assert result.exit_code == 0, result.output
    (fold,) = json.loads(result.stdout)["folds"]
    (contest,) = fold["contests"]
    assert (fold["cutoff"], contest["address"], contest["answers"]) == ("2024-07-01T00:00:00", "/spend", fold["scored"])
    page = (tmp_path / "page.html").read_text()
    assert page.count("data:image/svg+xml") == 2
    assert contest["standings"][0]["rival"] in page
    assert "&lt;b&gt;.yaml" in page


def deliveries():
    """Each takes from 1 to 12 days, but for a few that take 40."""
    random = np.random.default_rng(0)
    return [
        row | {"promised": row["time"] + timedelta(8), "delivered": row["time"] + timedelta(took)}
        for number, row in enumerate(sales())
        for took in [40 if number % 199 == 170 else random.uniform(1, 12)]
    ]


@pytest.mark.parametrize("unknown", ["keep", "drop"])
def test_delivery_that_is_on_its_way_is_not_trained_on(inputs, unknown):
    spec = {
        "tables": {"sales": {"time": "time", "planned": ["promised"]}},
        "cutoffs": {"each": "event"},
        "records": {"fields": ["amount"]},
        "targets": {"spend": "delivered > promised"},
        "unknown_targets": unknown,
    }
    found = inputs(spec, deliveries(), folds=2)
    assert len(found) == 2
    for cutoff, (known, _) in found.items():
        trained = {record["cutoff"] for record in known}
        arrived = {row["time"] for row in deliveries() if row["delivered"] < cutoff}
        assert {time for time in arrived if time < cutoff - timedelta(40)} <= trained <= arrived
        # Of the latest orders only the quick ones have arrived, and they would make late ones look rare.
        assert max(trained) < cutoff - timedelta(10)


def test_duration_is_censored_at_the_cutoff_if_the_spec_says_when_it_ended(inputs):
    target = {"duration": "amount", "observed": "true", "known": "time + amount * INTERVAL 1 DAY"}
    spec = SPEC | {"cutoffs": {"each": "event"}, "records": {"fields": ["amount"]}, "targets": {"spend": target}}
    ((cutoff, (known, _)),) = inputs(spec, sales(), folds=1).items()
    assert len(known) == 200
    for record in known:
        watched = (cutoff - record["cutoff"]) / timedelta(1)
        assert record["spend"]["duration"] == pytest.approx(min(record["amount"], watched))
        assert record["spend"]["observed"] == (record["amount"] < watched)
