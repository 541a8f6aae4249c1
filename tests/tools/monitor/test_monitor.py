"""`monitor` flags what has moved, and little else."""

import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from scipy.stats import ks_2samp
from typer.testing import CliRunner

import relflow as rf
from relflow.cli.main import build
from relflow_tools import monitor

PLANS = ["basic", "plus", "<script>"]


def customers(seed, count=300, unit=1.0, length=6, plans=PLANS):
    """One customer's prices are much alike, and a few customers have most of the orders."""
    random = np.random.default_rng(seed)
    sizes = random.geometric(1 / (length + 1), count) - 1
    prices = np.exp(random.normal(size=count).repeat(sizes) + 0.2 * random.normal(size=sizes.sum()))
    fees = random.lognormal(size=count)
    orders = pa.ListArray.from_arrays(np.r_[0, sizes.cumsum()], pa.StructArray.from_arrays([prices], ["price"]))
    columns = {"fee": unit * fees, "plan": random.choice(plans, count, p=[0.6, 0.3, 0.1]), "orders": orders}
    return pa.table({**columns, "stays": np.log(fees) + random.normal(size=count) > 0})


@pytest.fixture(scope="module")
def model():
    orders = rf.Branch(length=32, price=rf.Number)
    declared = rf.Model.xs(fee=rf.Number, plan=rf.Category, orders=orders, stays=rf.Boolean(mask=True))
    return declared.fit(customers(0, 2000), 0.25, max_epochs=2, enable_progress_bar=False)


def moved(found):
    return [shift.address for shift in found.shifts if shift.moved]


@pytest.mark.parametrize("unit", [100, 2.2, 0.01])
def test_a_changed_unit_is_flagged_with_the_predictions_that_it_moves(model, unit):
    assert set(moved(monitor(model, customers(1, unit=unit).drop_columns("stays")))) == {"/fee", "/stays/probability"}


def test_an_emptied_column_is_flagged(model):
    found = monitor(model, customers(1).drop_columns("plan").append_column("plan", pa.nulls(300, pa.string())))
    assert (found.shifts[0].address, found.shifts[0].distance, "missing" in found.shifts[0].change) == (
        "/plan",
        1,
        True,
    )


def test_lists_of_half_the_length_are_flagged(model):
    assert moved(monitor(model, customers(1, length=3))) == ["/orders"]


@pytest.mark.parametrize("plans", [["BASIC", "PLUS", "MAX"], ["plus", "basic", "<script>"]])
def test_renamed_or_reshuffled_labels_are_flagged(model, plans):
    assert "/plan" in moved(monitor(model, customers(1, plans=plans)))


def test_a_label_too_scarce_to_list_is_not_called_rare(model):
    def with_plans(plans):
        return customers(1, len(plans)).drop_columns("plan").append_column("plan", [plans])

    found = monitor(model, with_plans(["plus"] * 100), train=with_plans(["basic"] * 32 + ["plus"] * 8))
    assert found.shifts[0].change == "labels such as 'plus' make up 100% now, against at most 20%"


@pytest.mark.parametrize("count", [30, 200, 1000])
def test_at_most_one_in_twenty_fresh_samples_is_flagged(model, count):
    assert sum(monitor(model, customers(seed, count)).moved for seed in range(100, 140)) <= 2


def test_the_distance_of_numbers_is_kolmogorov_and_smirnovs(model):
    before, now = customers(1, 1000), customers(2, 1000, unit=1.5)
    [shift] = [each for each in monitor(model, now, train=before).shifts if each.address == "/fee"]
    assert shift.distance == pytest.approx(ks_2samp(before["fee"], now["fee"]).statistic, abs=0.015)


def test_the_command_has_an_exit_code_and_writes_a_page_or_json(model, tmp_path):
    def run(table, *more):
        pq.write_table(table, tmp_path / "new.parquet")
        return CliRunner().invoke(build(), list(map(str, ["monitor", tmp_path / "m", tmp_path / "new.parquet", *more])))

    model.save(tmp_path / "m")
    assert run(customers(1), "--out", tmp_path / "drift.json").exit_code == 0
    assert json.loads((tmp_path / "drift.json").read_text())["moved"] is False
    result = run(customers(1, unit=100, plans=PLANS[::-1]), "--out", tmp_path / "drift.html")
    assert (result.exit_code, "/fee: its typical size" in result.stdout) == (7, True)
    page = (tmp_path / "drift.html").read_text()
    assert "&lt;script&gt;" in page
    assert "<script>" not in page
    assert run(customers(1, 5)).exit_code == 3


def test_a_model_without_a_summary_is_compared_with_a_file():
    folder = Path(__file__).parents[2] / "stored" / "format-2"
    rows = json.loads((folder / "rows.json").read_text()) * 4
    with pytest.raises(rf.SchemaError, match="--train"):
        monitor(folder / "model.relflow", rows)
    assert not monitor(folder / "model.relflow", rows, train=rows).moved
