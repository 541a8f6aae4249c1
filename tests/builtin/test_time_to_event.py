from datetime import timedelta

import numpy as np
import pyarrow as pa
import pytest
import torch
from hypothesis import strategies as st
from lifelines import KaplanMeierFitter, WeibullAFTFitter
from lifelines.utils import concordance_index

import relflow as rf
from relflow.testing import Conformance
from relflow_types_builtin.numbers.scale import Scale, observed
from relflow_types_builtin.survival import metrics
from relflow_types_builtin.survival.curve import PIECES, SUMMARIES, Curve, summarized


def planted(rows, seed, never=0.0):
    """Weibull waits that grow with x. Over a third are cut short, and a share `never` has no event at all."""
    random = np.random.default_rng(seed)
    x, watched = random.uniform(size=rows), random.uniform(0, 120, rows)
    waits = np.where(random.random(rows) < never, np.inf, 15 * np.exp(2 * x) * random.weibull(1.5, rows))
    wait = pa.StructArray.from_arrays([np.minimum(waits, watched), waits <= watched], ["duration", "observed"])
    return pa.table({"x": x, "wait": wait})


def fitted(table):
    model = rf.Model.xs(x=rf.Number, wait=rf.TimeToEvent(mask=True, horizons=(10, 30, 90)))
    return model.fit(table, max_epochs=6, enable_progress_bar=False)


def predicted(model, table):
    written = model.predict(table)["wait"].to_pylist()
    chances = [[entry["probability"] for entry in row["horizons"]] for row in written]
    return np.array([row["median"] for row in written]), np.array(chances)


@pytest.fixture(scope="module")
def model():
    return fitted(planted(6000, 0))


def test_predictions_agree_with_the_true_model_as_lifelines_fits_it(model):
    train, test = (planted(rows, seed).flatten().to_pandas() for rows, seed in [(6000, 0), (500, 1)])
    true = WeibullAFTFitter().fit(train, "wait.duration", "wait.observed")
    medians, chances = predicted(model, planted(500, 1))
    assert np.abs(np.log(medians / true.predict_median(test))).mean() < 0.1
    assert np.abs(chances - (1 - true.predict_survival_function(test, times=[10, 30, 90]).T)).mean().max() < 0.04


def test_the_chance_levels_off_where_half_never_have_the_event():
    table = planted(6000, 0, never=0.5)
    curve = KaplanMeierFitter().fit(*(table.flatten()[f"wait.{name}"].to_numpy() for name in ("duration", "observed")))
    assert predicted(fitted(table), table)[1].mean(0) == pytest.approx(1 - curve.predict([10, 30, 90]), abs=0.03)


@pytest.mark.parametrize(("rounded", "unit"), [(np.ceil, 1), (np.floor, timedelta(1))])
def test_whole_numbers_with_many_ties_give_kaplan_meiers_chances(rounded, unit):
    random = np.random.default_rng(0)
    waits, watched = rounded(random.exponential(3, 3000)), random.integers(1, 13, 3000)
    durations, events = np.minimum(waits, watched), waits <= watched
    wait = pa.StructArray.from_arrays([[each * unit for each in durations], events], ["duration", "observed"])
    table = pa.table({"x": random.uniform(size=3000), "wait": wait})
    model = rf.Model.xs(x=rf.Number, wait=rf.TimeToEvent(mask=True, horizons=[each * unit for each in (1, 2, 6)]))
    model.fit(table, max_epochs=6, enable_progress_bar=False)
    expected = 1 - KaplanMeierFitter().fit(durations, events).predict([1, 2, 6])
    assert predicted(model, table)[1].mean(0) == pytest.approx(expected, abs=0.04)
    assert model.evaluate(table)["/wait"]["calibration_error"] < 0.03


def test_the_chance_does_not_leap_after_the_day_when_nearly_every_watch_ends():
    random = np.random.default_rng(0)
    waits = random.exponential(1000, 3000)
    wait = pa.StructArray.from_arrays([np.minimum(waits, 30), waits <= 30], ["duration", "observed"])
    table = pa.table({"x": random.uniform(size=3000), "wait": wait})
    by_10, by_30, by_90 = predicted(fitted(table), table)[1].mean(0)
    assert [by_10, by_30] == pytest.approx([(waits <= 10).mean(), (waits <= 30).mean()], abs=0.008)
    assert by_90 < 0.25  # It is 0.09, which nothing in the data shows.


def test_metrics_tell_a_calibrated_model_from_one_that_is_not(model):
    table = planted(3000, 1)
    durations, events = (table.flatten()[f"wait.{name}"].to_numpy() for name in ("duration", "observed"))
    slower = table.set_column(1, "wait", pa.StructArray.from_arrays([2 * durations, events], ["duration", "observed"]))
    scores, off = (model.evaluate(each)["/wait"] for each in (table, slower))
    times = np.unique(durations[events & (durations > 0)])
    with model.override("/wait", horizons=tuple(np.unique(times[np.arange(1, 10) * len(times) // 10]).tolist())):
        risks = predicted(model, table)[1].mean(1)
    assert scores["concordance"] == pytest.approx(concordance_index(durations, -risks, events), 1e-4)
    for name in ("calibration_error", "calibration_error_at_30"):
        assert scores[name] < 0.04 < 0.1 < off[name]


@pytest.mark.parametrize("seed", range(3))
def test_concordance_and_kaplan_meier_equal_lifelines_with_ties_and_weights(seed):
    durations, events, weights, guesses = np.random.default_rng(seed).integers([0, 0, 1, 0], [9, 2, 4, 5], (80, 4)).T
    repeated = [np.repeat(each, weights) for each in (durations, guesses, events)]
    assert metrics.concordance(durations, events, weights, guesses) == pytest.approx(concordance_index(*repeated))
    assert metrics.kaplan_meier(durations, events, weights, 5) == pytest.approx(
        1 - KaplanMeierFitter().fit(repeated[0], repeated[2]).predict(5)
    )


def test_metrics_that_the_answers_cannot_tell_are_absent(model):
    scores = model.evaluate([{"x": n / 9, "wait": {"duration": 20, "observed": False}} for n in range(9)])["/wait"]
    assert {name for name in scores if name.startswith(("conc", "cal"))} == {
        "calibration_error",
        "calibration_error_at_10",
    }


def test_the_likelihood_is_the_slope_of_the_curve_and_the_median_its_middle():
    scale, random = Scale(SUMMARIES), torch.Generator().manual_seed(0)
    scale.learn(observed(summarized(np.exp([0, 2]), np.array([1.0, 0.0]), 1)))  # a mean and a deviation of 1
    curve = Curve.of(scale, torch.randn(50, generator=random), torch.randn(50, PIECES, generator=random) / 2, 1e100)
    durations, yes = torch.linspace(-3.01, 4, 50, dtype=torch.float64).exp(), torch.ones(50, dtype=torch.bool)
    slopes = (curve.at(durations * np.exp(1e-6)) - curve.at(durations)) / 1e-6
    torch.testing.assert_close(curve.log_likelihood(durations, yes).exp(), slopes, rtol=1e-4, atol=1e-8)
    torch.testing.assert_close(curve.log_likelihood(durations, ~yes).exp(), 1 - curve.at(durations))
    assert curve.at(curve.median()).tolist() == pytest.approx([0.5] * 50)


def test_horizons_change_without_training_again(model, tmp_path):
    model.save(tmp_path / "model.relflow")
    other, table = rf.Model.load(tmp_path / "model.relflow"), planted(500, 1)
    other.update("/wait", horizons=(30,))
    assert predicted(other, table)[1][:, 0] == pytest.approx(predicted(model, table)[1][:, 1])
    assert [name for name in other.evaluate(table)["/wait"] if "_at_" in name] == ["calibration_error_at_30"]


@pytest.mark.parametrize(
    ("value", "horizons", "problem"),
    [
        ({"duration": -1, "observed": True}, (), "a duration is from 0"),
        ({"duration": None, "observed": True}, (), "make the whole value null"),
        ({"duration": 1, "observed": 2}, (), "observed is true, false, 1 or 0"),
        ({"duration": 1, "observed": "no"}, (), "Make it a Boolean"),
        ({"duration": 1, "censored": True}, (), "members duration and observed"),
        ({"duration": timedelta(3), "observed": True}, (30,), "horizons as timedeltas"),
        ({"duration": 3, "observed": True}, (timedelta(30),), "horizons as numbers"),
    ],
)
def test_a_wait_that_could_be_misread_is_refused(value, horizons, problem):
    model = rf.Model.xs(x=rf.Number, wait=rf.TimeToEvent(mask=True, horizons=horizons))
    with pytest.raises(rf.DataError, match=f"/wait.*{problem}"):
        model.encode([{"x": 1, "wait": value}], "train")


@pytest.mark.parametrize("horizons", [(0,), (30, 10), (10, 10), (1, timedelta(2)), (float("inf"),), (-1,)])
def test_horizons_ascend_above_zero(horizons):
    with pytest.raises(rf.SchemaError, match="horizons"):
        rf.TimeToEvent(horizons=horizons)


class TestConformance(Conformance):
    datatype = "time_to_event"
    values = st.fixed_dictionaries({"duration": st.floats(0, 1e4), "observed": st.booleans()})
    options = {"horizons": (1, 30)}  # noqa: RUF012


@pytest.mark.parametrize("horizons", [(), (timedelta(hours=12), timedelta(3))])
def test_lengths_of_time_are_saved_suggested_and_exported(horizons):
    values = st.fixed_dictionaries(
        {"duration": st.timedeltas(timedelta(0), timedelta(9)), "observed": st.integers(0, 1)}
    )
    declared = {"datatype": "time_to_event", "values": values, "options": {"horizons": horizons}}
    suite = type("TestVariant", (Conformance,), declared)()
    suite.test_schema_survives_a_round_trip()
    suite.test_suggestion_builds_a_field_for_its_column()
    suite.test_exported_equals_eager()


@pytest.mark.parametrize("ended", [0, 1])
def test_a_fit_says_if_no_wait_ended(caplog, ended):
    rows = [{"x": n, "wait": {"duration": 1.0 + n, "observed": n < ended}} for n in range(8)]
    model = rf.Model.xs(d_model=8, x=rf.Number, wait=rf.TimeToEvent(mask=True))
    model.fit(rows, None, max_epochs=1, enable_progress_bar=False)
    assert ("/wait: no wait in training ended" in caplog.text) == (not ended)
