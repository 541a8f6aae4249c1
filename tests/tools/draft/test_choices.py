"""What `draft` puts into the records for a table of questions, and what it leaves out."""

import numpy as np
import pandas as pd
import pytest
import yaml

from relflow_tools.draft import draft, trial
from relflow_tools.draft.choice import choose
from relflow_tools.draft.lists import Listing
from relflow_tools.draft.question import Question
from relflow_tools.draft.spec_file import Plan
from relflow_tools.nest import nest

START, DAY = pd.Timestamp("2024-01-01"), pd.Timedelta(days=1)


def drafted(folder, tables, **asked):
    """The draft, and its training records."""
    for name, table in tables.items():
        table.to_parquet(folder / f"{name}.parquet")
    found = draft(folder, folder / "spec.yaml", questions="questions", time="asked", **asked)
    assert yaml.safe_load(found.text) == found.spec
    nest(folder / "spec.yaml", folder / "records")
    return found, pd.read_parquet(folder / "records" / "train.parquet")


@pytest.fixture
def clinic():
    """A patient's answer follows a level that their tests show. Their calls say nothing."""
    draw, names = np.random.default_rng(0), np.array([f"p{each:03}" for each in range(300)])
    level = draw.normal(size=len(names))

    def rows(each, time):
        who = np.repeat(np.arange(len(names)), each)
        days = np.concatenate([draw.choice(300, each, replace=False) for _ in names])
        return pd.DataFrame({"patient_id": names[who], time: START + days * DAY}), level[who]

    (tests, shown), (calls, _), (questions, true) = rows(12, "taken"), rows(3, "made"), rows(8, "asked")
    ward = draw.integers(0, 5, len(names))
    return {
        "patients": pd.DataFrame(
            {"patient_id": names, "ward": np.array([*"ABCDE"])[ward], "ward_name": np.array([*"vwxyz"])[ward]}
        ),
        "tests": tests.assign(reading=shown + draw.normal(0, 0.5, len(tests)), month=tests.taken.dt.month),
        "calls": calls.assign(line=draw.choice(["a", "b"], len(calls))),
        "questions": questions.assign(y=true + draw.normal(0, 0.7, len(true))),
    }


def test_the_list_that_tells_is_kept_and_nothing_is_said_twice(tmp_path, clinic):
    found, records = drafted(tmp_path, clinic)
    assert found.spec["records"]["lists"]["tests"]["fields"] == ["days_ago", "reading"]
    assert "ward" in records
    assert "ward_name" not in records
    assert "earlier_answers" not in records


def test_an_earlier_answer_shows_only_once_it_is_known(tmp_path, clinic):
    questions = clinic["questions"]
    questions["reported"] = questions.asked + np.random.default_rng(1).integers(0, 20, len(questions)) * DAY
    _, records = drafted(tmp_path, {name: clinic[name] for name in ("patients", "questions")}, known="reported")
    assert not [name for name in records if "reported" in name]
    waiting = 0
    for record in records.iloc[::7].itertuples():
        own = questions[questions.patient_id == record.patient_id]
        known = own[own.reported < record.cutoff]
        assert sorted(each["answer"] for each in record.earlier_answers) == sorted(known.y)
        waiting += sum(own.asked < record.cutoff) - len(known)
    assert waiting > 10


def test_a_column_that_gives_the_answer_away_is_a_comment_that_one_edit_brings_back(tmp_path, clinic):
    clinic["questions"]["bill"] = 100 * clinic["questions"].y + 7
    found, records = drafted(tmp_path, clinic)
    assert "bill" not in records
    assert "gives the answer away" in found.left_out["questions.bill"]
    assert "bill" in yaml.safe_load(found.text.replace("# bill,", "bill,"))["records"]["fields"]


def test_a_trial_on_some_entities_has_their_whole_histories(tmp_path, clinic, monkeypatch):
    seen, sample = [], trial._sample
    monkeypatch.setattr(trial, "_sample", lambda *given: seen.append(sample(*given)) or seen[0])
    monkeypatch.setattr(trial, "_FEWEST_ENTITIES", 50)
    monkeypatch.setattr(trial, "_MOST_RECORDS", 500)
    drafted(tmp_path, clinic)
    records, tests = seen[0].to_pandas(), clinic["tests"]
    assert 30 < records.patient_id.nunique() < 150
    for record in records.iloc[::5].itertuples():
        assert len(record.tests) == sum((tests.patient_id == record.patient_id) & (tests.taken < record.cutoff))


def test_a_delay_does_not_show_while_its_trip_may_be_under_way(tmp_path):
    draw = np.random.default_rng(0)
    bus = draw.integers(0, 20, 3_000)
    left = START + pd.to_timedelta(draw.choice(60 * 86_400, len(bus), replace=False), "s")
    trips = pd.DataFrame({"bus_id": [f"b{each}" for each in bus], "left": left, "delay": draw.normal(bus, 9)})
    questions = pd.DataFrame({"bus_id": trips.bus_id, "asked": left - DAY / 24, "y": trips.delay > 10})
    _, records = drafted(tmp_path, {"trips": trips, "questions": questions})
    began = trips.set_index("delay").left
    ages = [record.cutoff - began[each["delay"]] for record in records.iloc[::40].itertuples() for each in record.trips]
    assert DAY <= min(ages) < 1.1 * DAY


def test_each_of_two_teams_has_its_matches_at_home_and_away(tmp_path):
    draw, teams = np.random.default_rng(0), np.array([f"team {each}" for each in range(40)])
    home, away = np.concatenate([draw.permutation(40).reshape(-1, 2) for _ in range(100)]).T
    played = START + np.arange(100).repeat(20) * 7 * DAY
    # A team's form drifts, so its name alone says little.
    form = np.sin(np.arange(100)[:, None] / 8 + draw.uniform(0, 7, 40)).repeat(20, axis=0)
    edge = form[np.arange(len(home)), home] - form[np.arange(len(home)), away]
    goals = {"home_goals": draw.poisson(2 * np.exp(edge / 2)), "away_goals": draw.poisson(2 * np.exp(-edge / 2))}
    sides = {"home_team": teams[home], "away_team": teams[away]}
    matches = pd.DataFrame(sides | {"played": played} | goals)
    questions = pd.DataFrame(sides | {"asked": played, "y": matches.home_goals - matches.away_goals})
    tables = {"teams": pd.DataFrame({"team": teams}), "matches": matches, "questions": questions}
    found, records = drafted(tmp_path, tables)
    # The teams are in the key, which is no input, and beside it once more.
    assert {"home_team", "home_team_label"} <= set(records)
    lists = found.spec["records"]["lists"]
    joins = {name: each["by"] for name, each in lists.items()}
    for by in ("home_team", "away_team", {"home_team": "away_team"}, {"away_team": "home_team"}):
        assert by in joins.values()
    name, record = next(name for name, by in joins.items() if by == {"away_team": "home_team"}), records.iloc[-1]
    earlier = matches[(matches.away_team == record.home_team) & (matches.played < record.cutoff)]
    assert [each["away_goals"] for each in record[name]] == list(earlier.away_goals)[-lists[name]["last"] :]


def test_a_record_of_long_invoices_keeps_to_its_budget_and_still_has_a_history():
    lines = Listing("lines", None, [], [], last=32, effect=1, items=64 * 20)
    invoices = Listing("invoices", None, [], [], lists=[lines], effect=1, items=64)
    choose(Plan(Question(None, None, "y", {}), [], [invoices]), measured=True)
    assert (invoices.last, lines.last) == (16, 8)


def test_the_last_answers_are_kept_although_they_were_known_after_the_last_question(tmp_path, clinic):
    drafted(tmp_path, clinic, known="asked + INTERVAL 90 DAY")
    assert pd.read_parquet(tmp_path / "records" / "test.parquet").y.notna().all()


@pytest.mark.parametrize("spelling", ["offsets", "some dates"])
def test_times_written_as_text_are_not_seen_before_they_come(tmp_path, clinic, spelling):
    questions = clinic["questions"].assign(asked=clinic["questions"].asked + DAY / 3)
    later = questions.asked + DAY / 12
    written = (later - DAY / 4).dt.strftime("%Y-%m-%dT%H:%M:%S-06:00")
    if spelling == "some dates":
        written = later.dt.strftime("%Y-%m-%d %H:%M").where(questions.index % 2 == 0, later.dt.strftime("%Y-%m-%d"))
    tests = pd.DataFrame({"patient_id": questions.patient_id, "taken": written, "reading": questions.y})
    _, records = drafted(tmp_path, {"patients": clinic["patients"], "tests": tests, "questions": questions})
    assert min(item["days_ago"] for items in records.tests for item in items) > 0.3


def test_values_that_give_the_answer_away_only_together_are_left_out(tmp_path):
    draw, count = np.random.default_rng(0), 800
    matches = pd.DataFrame({"match_id": np.arange(count), "kickoff": START + DAY / 2 + np.arange(count) * DAY})
    for side in ("home", "away"):
        matches[f"{side}_team_id"], matches[f"{side}_goals"] = draw.integers(20, size=count), draw.poisson(1.5, count)
    won = matches.home_goals > matches.away_goals
    questions = pd.DataFrame({"match_id": matches.match_id, "asked": matches.kickoff, "y": won})
    questions["status"] = np.where(draw.random(count) < 0.4, "open", np.where(won, "won", "lost"))
    teams = pd.DataFrame({"team_id": np.arange(20), "town": [*"abcd"] * 5})
    found, records = drafted(tmp_path, {"teams": teams, "matches": matches, "questions": questions})
    assert {"matches.home_goals", "matches.away_goals", "questions.status"} <= found.left_out.keys()
    assert not {"home_goals", "away_goals", "status"} & set(records)
