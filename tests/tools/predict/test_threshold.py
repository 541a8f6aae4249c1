"""`predict --threshold`, and `explain`, on targets of yes or no."""

import csv

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import typer
from typer.testing import CliRunner

import relflow as rf
import relflow_tools as tools
from relflow_tools.cli import relflow_commands

ROWS = pa.Table.from_pylist(
    [
        {
            "x": x,
            "paid": x > 0,
            "left": "Yes" if x > 1 else "No",
            "size": 2 * x,
            "items": [{"price": x + place, "back": x + place > 0} for place in range(number % 4)],
        }
        for number, x in enumerate(np.random.default_rng(0).normal(size=60).tolist())
    ]
)


@pytest.fixture(scope="module")
def model():
    return rf.Model.xs(
        x=rf.Number,
        paid=rf.Boolean(mask=True),
        left=rf.Category(mask=True, positive="Yes"),
        size=rf.Number(mask=True),
        items=rf.Branch(length=2, price=rf.Number, back=rf.Boolean(mask=True)),
    ).fit(ROWS, max_epochs=2)


def test_every_yes_or_no_target_is_decided_from_its_chance(model, tmp_path):
    expected = model.predict(ROWS).to_pylist()
    threshold = sorted(row["left"]["positive_probability"] for row in expected)[30]
    for row in expected:
        row["left"]["decision"] = row["left"]["positive_probability"] >= threshold
        for output in (row["paid"], *(item["back"] for item in row["items"] if item)):
            output["decision"] = output["probability"] >= threshold
    tools.predict(model, ROWS, tmp_path / "out.parquet", threshold=threshold)
    assert pq.read_table(tmp_path / "out.parquet").to_pylist() == expected
    assert sum(row["left"]["decision"] for row in expected) == 30


def test_command_writes_the_decision_beside_the_chance(model, tmp_path):
    app = typer.Typer()
    relflow_commands(app)
    model.save(tmp_path / "model")
    pq.write_table(ROWS, tmp_path / "rows.parquet")
    files = [str(tmp_path / "model"), str(tmp_path / "rows.parquet"), "--out", str(tmp_path / "out.csv")]
    assert CliRunner().invoke(app, ["predict", *files, "--threshold", "0"]).exit_code == 0
    names, first, *_ = csv.reader((tmp_path / "out.csv").read_text().splitlines())
    place = names.index("left.positive_probability") + 1
    assert (names[place], first[place]) == ("left.decision", "true")


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"threshold": 30}, "from 0 to 1"),
        ({"threshold": float("nan")}, "from 0 to 1"),
        ({"threshold": 0.5, "ranked": "left"}, "only one"),
        ({"threshold": 0.5, "postprocess": [lambda table: table.select(["size"])]}, "needs a chance of yes"),
    ],
)
def test_threshold_that_decides_nothing_is_refused(model, tmp_path, given, message):
    with pytest.raises(rf.SchemaError, match=message):
        tools.predict(model, ROWS, tmp_path / "out.csv", **given)
    assert not list(tmp_path.iterdir())


def test_probability_of_the_winning_label_is_no_chance_of_yes(model, tmp_path):
    with model.override("/left", positive=None):
        tools.predict(model, ROWS, tmp_path / "out.parquet", threshold=0.5)
    assert "decision" not in pq.read_table(tmp_path / "out.parquet")["left"].type.names
    with model.override("/left", positive="Maybe"), pytest.raises(rf.SchemaError, match="positive label"):
        tools.predict(model, ROWS, tmp_path / "out.parquet", threshold=0.5)


def test_explain_follows_the_chance_of_yes_where_no_wins(model):
    output = model.predict(ROWS[:1])["left"][0].as_py()
    explanation = tools.explain(model, ROWS, row=0, target="left")
    assert output["value"] == "No"
    assert explanation.measure == "probability of Yes"
    assert explanation.prediction == pytest.approx(output["positive_probability"], abs=1e-5)
