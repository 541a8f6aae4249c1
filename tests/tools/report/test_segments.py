"""`--by`, and the order in which metrics are shown."""

import datetime
import json

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq
import pytest

import relflow as rf
from relflow_tools import evaluate
from relflow_tools.evaluate.metric_names import leading, ordered
from relflow_tools.evaluate.segments import MOST_SEGMENTS, Segments
from tests.tools.cli.test_commands import run

X = np.random.default_rng(0).normal(size=120)
ROWS = pa.table({"x": X, "y": 3 * X, "shop": ["b", "a", None] * 40, "age": np.arange(120), "w": 1.0 + (X > 0)})


@pytest.fixture(scope="module")
def model():
    model = rf.Model.xs(d_model=8, x=rf.Number, y=rf.Number(mask=True))
    return model.fit(ROWS, max_epochs=1, enable_progress_bar=False)


def parts(values, **options):
    return {name: int(rows.sum()) for name, rows in Segments.of(pa.chunked_array([values]), "c", **options)}


def test_each_segment_is_scored_on_its_own_rows_and_weights(model):
    found = evaluate(model, ROWS, by="shop", sample_weight="w")
    errors = abs(model.predict(ROWS).flatten()["y.value"].to_numpy() - 3 * X)
    chosen = {"(all)": slice(None), "a": slice(1, None, 3), "b": slice(0, None, 3), "(null)": slice(2, None, 3)}
    assert list(found) == list(chosen)
    for name, rows in chosen.items():
        expected = np.average(errors[rows], weights=ROWS["w"].to_numpy()[rows])
        assert found[name]["/y"]["mae"] == pytest.approx(expected, rel=1e-4)


def test_csv_has_the_ranges_that_parquet_has(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model.save("m")
    pq.write_table(ROWS, "d.parquet")
    pyarrow.csv.write_csv(ROWS, "d.csv")
    for by, names in ("age", [f"{n} to {n + 11}" for n in range(0, 120, 12)]), ("shop", ["a", "b", "(null)"]):
        text, typed = (json.loads(run("evaluate", "m", f, "--by", by, "--json").stdout) for f in ("d.csv", "d.parquet"))
        assert text == typed
        assert list(text) == ["(all)", *names]
    lines = run("evaluate", "m", "d.csv", "--by", "shop").stdout.splitlines()
    assert lines[1].split() == ["shop", "rmse", "mae", "bias", "count"]
    assert lines[3].split()[::4] == ["a", "40"]
    assert "Did you mean shop" in run("evaluate", "m", "d.csv", "--by", "Shop", code=3).stderr
    assert run("evaluate", "m", "d.csv").stdout.splitlines()[1].split()[0] == "rmse"


def test_segment_that_steps_empty_has_no_answers(model):
    found = evaluate(model, ROWS, by="shop", preprocess=[lambda rows: rows.filter(pc.is_valid(rows["shop"]))])
    assert [scores["/y"]["count"] for scores in found.values()] == [80, 40, 40, 0]


def test_values_are_in_their_natural_order_and_never_share_a_name():
    assert list(parts(["10", "9", "09"])) == ["9", "09", "10"]
    assert list(parts(["1.200", "999,5"], decimal=",")) == ["999,5", "1.200"]
    assert parts([1.0000001, 1.0000002, np.nan, None]) == {"1.0000001": 1, "1.0000002": 1, "(null)": 2}
    assert parts(["(null)", None, "", "a\x1b"]) == {"''": 1, "'(null)'": 1, "'a\\x1b'": 1, "(null)": 1}
    assert parts(pa.array(["b", "a", "b"]).dictionary_encode()) == {"a": 1, "b": 2}
    assert parts([True, False, True]) == {"False": 1, "True": 2}
    assert parts(pa.nulls(2)) == {"(null)": 2}


def test_too_many_values_become_ranges_or_are_pooled_or_refused():
    days = [datetime.datetime(2024, 1, 1) + datetime.timedelta(days=n) for n in range(30)]
    assert next(iter(parts(days).items())) == ("2024-01-01 to 2024-01-03", 3)
    assert len(parts(days[:MOST_SEGMENTS])) == MOST_SEGMENTS
    assert parts([0] * 160 + list(range(1, 41))) == {"0": 160, "1 to 20": 20, "21 to 40": 20}
    names = [f"n{n}" for n in range(100)]
    pooled = parts(["n7"] * 200 + names)
    assert (len(pooled), pooled["n7"], pooled["(others)"]) == (MOST_SEGMENTS, 201, 101 - MOST_SEGMENTS)
    with pytest.raises(rf.SchemaError, match="100 different labels"):
        parts(names)
    with pytest.raises(rf.SchemaError, match="holds lists"):
        parts([[1], [2]])


def test_telling_metrics_lead_and_none_is_lost():
    ranked = ["state_loss", "loss", "log_loss", "coverage", "recall_at_5", "ndcg_at_5", "count"]
    ranked += ["all_recall_at_5", "all_ndcg_at_5"]
    assert leading([*ranked, "known_ndcg_at_5"]) == ["all_ndcg_at_5", "all_recall_at_5", "log_loss"]
    assert (sorted(ordered(ranked)), ordered(ranked)[-1]) == (sorted(ranked), "state_loss")
    assert leading([*ranked, "accuracy"]) == ["accuracy", "log_loss", "all_recall_at_5"]
    assert leading(["state_loss", "loss", "count", "km"]) == ["km"]
    assert leading(["state_loss", "loss", "count"]) == ["loss"]
