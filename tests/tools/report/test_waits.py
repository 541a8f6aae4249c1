"""A time to an event, from two columns to a report with rivals."""

import csv
import itertools

import numpy as np
import pyarrow as pa
import pytest

from relflow_tools import evaluate, explain, fit, infer, nest, predict, report
from relflow_tools.evaluate.metric_names import leading
from relflow_tools.report import survival
from relflow_tools.rivals.concordance import Waits
from relflow_tools.rivals.results import Entities, Metric, Scorecard


def concordance(durations, observed, predicted):
    right = [
        (predicted[i] < predicted[j]) + (predicted[i] == predicted[j]) / 2
        for i, j in itertools.permutations(range(len(durations)), 2)
        if observed[i] and (durations[i] < durations[j] or (durations[i] == durations[j] and not observed[j]))
    ]
    return np.mean(right)


def planted(count, seed=0):
    random = np.random.default_rng(seed)
    risk = random.normal(size=count).round(1)
    waits, watched = np.ceil(random.exponential(20 * np.exp(-risk))), random.integers(1, 60, count)
    return risk, np.minimum(waits, watched), waits <= watched


def test_concordance_is_a_loops_in_any_segment_and_its_interval_is_that_of_pairing_anew():
    risk, durations, observed = planted(300)
    other = np.random.default_rng(1).normal(-risk, 1)
    waits, rows = Waits(durations, observed), np.arange(300)
    card = Scorecard("/wait", Metric("concordance", higher_is_better=True), rows, -risk, {"other": other}, waits)
    part = card.contest(rows < 70, Entities(rows), 0)
    assert part.score == pytest.approx(concordance(durations[:70], observed[:70], -risk[:70]))
    assert part.standings[0].score == pytest.approx(concordance(durations[:70], observed[:70], other[:70]))
    assert not card.can_score(~observed)

    draws = np.random.default_rng(2).integers(300, size=(400, 300))
    leads = [(waits[each].scores(-risk[each]) - waits[each].scores(other[each])).mean() for each in draws]
    [standing] = card.contest(rows >= 0, Entities(rows), 0).standings
    assert standing.high - standing.low == pytest.approx(np.ptp(np.quantile(leads, [0.025, 0.975])), rel=0.15)


def test_calibration_allows_for_waits_cut_short_and_says_nothing_of_what_was_not_watched():
    answers = {"predicted": [0.5] * 4, "actual": [1.0, 2, 3, 4], "observed": [True, False, True, False]}
    chances = pa.concat_tables(pa.table(answers | {"horizon": [each] * 4}) for each in (3.0, 5.0))
    watched, unwatched = survival.horizons(chances)
    assert [(each.actual, each.count) for each in watched.calibration] == [(pytest.approx(1 - 3 / 4 * 1 / 2), 3)]
    assert unwatched.calibration == []


def test_two_columns_become_one_target_that_the_tools_take(tmp_path):
    risk, tenure, churned = planted(900)
    # Equal records in different batches may differ in their last bit, which would settle their ties by chance.
    risk += np.linspace(0, 0.05, 900)
    visits = [[{"page": "cancel" if each > 0.5 else "home"}] for each in risk]
    table = pa.table({"id": range(900), "risk": risk, "visits": visits, "tenure": tenure, "churned": churned})
    spec = {
        "tables": {"users": {"key": "id"}},
        "records": {"fields": ["risk", "visits", {"years": "tenure / 12", "mine": "2 * risk"}]},
        "targets": {"churn": {"duration": "tenure", "observed": "churned"}},
        "splits": {"validate": 0.2, "test": 0.3},
    }
    nest(spec, records := tmp_path / "records", tables={"users": table})
    proposal = infer(records)
    assert [leaf.address for leaf in proposal.schema.targets] == ["/churn"]
    assert proposal.left_out["/years"] == "gives /churn away: it repeats its duration"

    model = fit(records, tmp_path / "model", drop=["mine"], max_epochs=2, seed=0)
    metrics = evaluate(model, records)["/churn"]
    assert leading(metrics)[:2] == ["concordance", "calibration_error"]
    predict(model, records, tmp_path / "out.csv")
    with (tmp_path / "out.csv").open() as file:
        assert float(next(csv.DictReader(file))["churn.median"]) > 0
    assert explain(model, records, 0).fields

    result = report(model, records, tmp_path / "page.html", baseline="mine")
    [target] = result.figures.targets
    assert target.contest.score == pytest.approx(metrics["concordance"], abs=1e-4)
    scores = {each.rival: each.score for each in target.contest.standings}
    assert scores["boosted trees"] == pytest.approx(1 - scores["mine"], abs=0.03)  # The planted risk is the best order.
    assert scores["label counts"] > 0.6
    assert any("give its negative" in note for note in result.figures.rival_notes)
    assert target.curves[0].waiting[30] < target.curves[-1].waiting[30] - 0.3
    page = (tmp_path / "page.html").read_text()
    assert "Who is still waiting" in page
    assert "Calibration at each horizon" in page


def test_infer_says_so_when_no_wait_has_ended():
    rows = [{"plan": n % 5, "leaves": {"duration": n, "observed": False}} for n in range(50)]
    assert "none has ended" in infer(pa.Table.from_pylist(rows), "leaves").reasons["/leaves"]
