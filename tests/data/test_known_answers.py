"""A holdout by time trains only on the answers that were known before it begins."""

import pickle
from datetime import datetime, timedelta

import numpy as np
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest

import relflow as rf
import relflow_tools as tools
from relflow_data import open_table
from relflow_data.known_answers import known_answers
from relflow_data.roles import Delay, Roles
from relflow_runtime.splits.by_roles import holdout_for, purged
from relflow_tools.rivals.training_rows import training_rows
from relflow_tools.sklearn import RelflowRegressor

START, DAY = datetime(2024, 1, 1), 86_400
QUICK = {"max_epochs": 1, "enable_progress_bar": False}
SOON, WAIT, FLAT = {"value": "x", "window": "10 days"}, {"wait": "days"}, {"duration": "x", "observed": "true"}


def roles(targets, delays=(), **spec):
    spec = {"targets": targets, **spec}
    return Roles(targets=tuple(targets), keys=("who",), cutoff="cutoff", spec=spec, delays=dict(delays))


def records(given):
    """Two for each of 100 days, in no order. The latest tenth begins on day 90."""
    days = np.random.default_rng(0).permutation(200) // 2
    columns = {"who": np.arange(200) % 20, "cutoff": [START + timedelta(int(day)) for day in days], "day": days + 0.5}
    for name, target in given.spec["targets"].items():
        columns[name] = np.sin(days) if "value" in target else [{"duration": 30.0, "observed": True}] * 200
    table = pa.table(columns)
    return table.replace_schema_metadata(given.attached(table.schema).metadata)


def days(table, answered=None):
    return sorted({int(row["day"]) for row in table.to_pylist() if not answered or row[answered] is not None})


@pytest.mark.parametrize("plain", [False, True])
@pytest.mark.parametrize("seed", range(8))
def test_answer_is_known_once_its_window_and_its_delay_are_over(seed, plain):
    random = np.random.default_rng(seed)
    window, usual, lead = seed % 2 * 7, seed // 2 % 2 * 4, seed // 4 * 3
    slow = {int(at): int(at + window + usual + random.integers(1, 30)) for at in random.choice(60, 15)}
    # Tenths of a second are not exact as floats.
    first = 1_700_000_000.1
    span = (lambda count: count * DAY) if plain else (lambda count: f"{count} days")
    given = roles(
        {"y": {"value": "x", "window": span(window) if window else None}},
        {"y": Delay(usual=usual * DAY, slow=[(first + at * DAY, first + known * DAY) for at, known in slow.items()])},
        cutoffs={"lead": span(lead) if lead else None},
    )
    seconds = first + np.arange(60) * DAY
    cutoffs = pa.array(seconds) if plain else pa.array(np.rint(seconds * 1e6).astype(np.int64), pa.timestamp("us"))
    now = 50 - lead
    expected = [at + max(window, 1) + usual <= now and slow.get(at, -1) < now for at in range(60)]
    assert known_answers(cutoffs, cutoffs[50], given, ["y"]).rows.tolist() == expected


def test_month_is_as_long_as_the_calendar_says():
    cutoffs = pa.array([datetime(2023, 1, 31), datetime(2023, 2, 1), datetime(2023, 2, 2)])
    given = roles({"y": {"value": "x", "window": "1 month"}})
    assert known_answers(cutoffs, datetime(2023, 3, 1), given, ["y"]).rows.tolist() == [True, True, False]


@pytest.mark.parametrize(("unknown", "last"), [("keep", 80), ("drop", 70)])
def test_each_answer_is_null_until_known_unless_that_could_have_dropped_the_record(unknown, last):
    given = roles({"y": SOON, "z": SOON | {"window": "20 days"}}, unknown_targets=unknown)
    train = purged(open_table(records(given)), rf.Holdout(time="cutoff"), given, ["y", "z"])[0].read()
    assert days(train) == days(train, "y") == [*range(last + 1), *range(90, 100)]
    assert days(train, "z") == [*range(71), *range(90, 100)]


@pytest.mark.parametrize(("target", "delays"), [(WAIT, {}), (FLAT, {"y": Delay(unit=DAY)})])
def test_wait_is_censored_where_validation_begins(target, delays):
    given = roles({"y": target}, delays)
    train = purged(open_table(records(given)), rf.Holdout(time="cutoff"), given, ["y"])[0].read()
    assert len(train) == 200
    for row in train.to_pylist():
        watched = 90 - int(row["day"]) if row["day"] < 90 else np.inf
        assert row["y"] == {"duration": min(30, watched), "observed": watched > 30}


@pytest.mark.parametrize(
    ("target", "message"), [(FLAT, "as in known:"), (SOON | {"window": "95 days"}, "No answer of y was known")]
)
def test_holdout_goes_by_entity_if_it_cannot_go_by_time(target, message):
    given = roles({"y": target})
    assert holdout_for(open_table(records(given)), given, ["y"], 0.1).by == "who"
    with pytest.raises(rf.RelflowError, match=message):
        purged(open_table(records(given)), rf.Holdout(time="cutoff"), given, ["y"])


@pytest.mark.parametrize(("window", "by"), [("40 days", None), ("42 days", "who")])
def test_holdout_by_time_leaves_half_of_the_answers_to_train_on(window, by):
    given = roles({"y": SOON | {"window": window}})
    assert holdout_for(open_table(records(given)), given, ["y"], 0.1).by == by


def test_last_records_without_answers_do_not_count_as_held_out():
    given = roles({"y": SOON})
    table = records(given)
    table = table.set_column(3, "y", pa.array(table["y"].to_numpy(), mask=table["day"].to_numpy() > 80))
    train, holdout = purged(open_table(table), holdout_for(open_table(table), given, ["y"], 0.1), given, ["y"])
    assert days(train.read()) == [*range(63), *range(72, 100)]
    assert holdout == rf.Holdout(time="cutoff", fraction=28 / 91)


@pytest.mark.parametrize("form", [lambda path: path, lambda path: ds.dataset(path).filter(ds.field("who") >= 0)])
def test_files_are_read_as_a_table_would_be_in_any_process(tmp_path, form):
    given = roles({"y": SOON, "z": WAIT}, unknown_targets="drop")
    table, holdout = records(given), rf.Holdout(time="cutoff")
    for name, part in {"a": table[:120], "b": table[120:]}.items():
        pq.write_table(part, tmp_path / f"{name}.parquet", row_group_size=32)
    lazy = purged(open_table(form(tmp_path)), holdout, given, ["y", "z"])[0]
    expected = purged(open_table(table), holdout, given, ["y", "z"])[0].read()
    assert lazy.read().equals(expected)
    if form(tmp_path) == tmp_path:
        scan = pickle.loads(pickle.dumps(lazy.scan))
        assert len(scan.pieces) == 7
        assert pa.concat_tables(scan).equals(expected)


@pytest.mark.parametrize("options", [{}, {"validate": rf.Holdout(time="cutoff"), "buffer_mb": 0.001}])
def test_fit_and_its_rivals_train_on_known_answers(tmp_path, options):
    given, path = roles({"y": SOON}, {"y": Delay(usual=5 * DAY)}), tmp_path / "records.parquet"
    pq.write_table(records(given), path, row_group_size=32)
    model = tools.fit(path, tmp_path / "m.relflow", keep=["day"], **QUICK, **options)
    assert [model.history[0][split]["/y"]["count"] for split in ("train", "validate")] == [2 * 76, 20]
    judged = pa.table({"who": [0], "cutoff": [START + timedelta(200)]})
    rows = training_rows(model, path, judged, roles({"y": SOON}), None)
    assert (days(rows.train), days(rows.validate)) == (list(range(76)), list(range(90, 100)))


@pytest.mark.filterwarnings("ignore::relflow.RelflowWarning")
@pytest.mark.parametrize(("name", "last"), [("y", 80), (None, 70)])
def test_estimator_waits_for_every_answer_that_y_may_come_from(name, last):
    table = records(roles({"y": SOON, "z": SOON | {"window": "20 days"}}))
    answers = table["y"].to_pandas().rename(name)
    fitted = RelflowRegressor(max_epochs=1, keep=["day"]).fit(table.drop_columns(["y", "z"]), answers)
    history = fitted.model_.history[0]
    assert [history[split][f"/{name or 'target'}"]["count"] for split in ("train", "validate")] == [2 * last + 2, 20]
