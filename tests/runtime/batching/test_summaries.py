"""A model knows what its training data looked like, and says when later data does not."""

import warnings

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import relflow as rf

QUICK = {"max_epochs": 1, "enable_progress_bar": False}


def customers(seed, count=300, unit=1.0, priced=True):
    random = np.random.default_rng(seed)
    return [
        {
            "fee": float(random.lognormal() * (random.random() < 0.4)),
            "plan": ["basic", "plus"][int(random.random() < 0.3)],
            "orders": [{"price": unit * random.lognormal(3) if priced else None} for _ in range(random.poisson(3))],
            "stays": bool(random.random() < 0.5),
        }
        for _ in range(count)
    ]


def declared():
    orders = rf.Branch(length=4, price=rf.Number)
    return rf.Model.xs(fee=rf.Number, plan=rf.Category, orders=orders, stays=rf.Boolean(mask=True), batch_size=16)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = tmp_path_factory.mktemp("summaries") / "model.relflow"
    fitted = declared().fit(customers(0), None, **QUICK)
    fitted.provenance["source"] = {"table": "customers"}
    fitted.save(path)
    assert rf.read_header(path).provenance == {"source": {"table": "customers"}}
    return rf.Model.load(path)


def test_a_saved_model_keeps_its_summary_and_provenance(model):
    rows, summary = customers(0), model.training_summary
    assert set(summary) == {"/fee", "/plan", "/orders", "/orders/price"}
    assert summary["/plan"].labels["plus"] == pytest.approx(np.mean([row["plan"] == "plus" for row in rows]))
    assert summary["/orders"].percentiles[-1] == max(len(row["orders"]) for row in rows)
    assert summary["/fee"].percentiles[-1] == max(row["fee"] for row in rows)
    assert model.summarize(rows) == summary
    assert model.provenance == {"source": {"table": "customers"}}


@pytest.mark.parametrize(
    ("change", "said"), [({"unit": 100}, "typical size"), ({"unit": 0.01}, "typical size"), ({"priced": False}, "100%")]
)
@pytest.mark.parametrize("verb", ["predict", "evaluate"])
def test_another_unit_or_an_emptied_field_is_named(model, change, said, verb):
    with pytest.warns(rf.RelflowWarning, match=f"^/orders/price: .*{said}") as caught:
        getattr(model, verb)(customers(1, 60, **change))
    assert len(caught) == 1


def test_a_unit_is_noticed_among_mostly_zeros(model):
    with pytest.warns(rf.RelflowWarning, match="^/fee: "):
        model.predict([row | {"fee": row["fee"] / 100} for row in customers(1, 100)])


def test_a_file_is_judged_by_all_its_parts_and_not_by_its_beginning(model, tmp_path):
    pq.write_table(pa.Table.from_pylist(customers(1, 100) + customers(2, 500, unit=100)), tmp_path / "late.parquet")
    with pytest.warns(rf.RelflowWarning, match="^/orders/price: "):
        list(model.predict_batches(tmp_path / "late.parquet"))


def test_fresh_samples_raise_no_warning(model):
    with warnings.catch_warnings(action="error", category=rf.RelflowWarning):
        assert all(len(model.predict(customers(seed, 25))) == 25 for seed in range(1, 40))
        assert len(model.predict(customers(1, unit=100), warn=False)) == 300


def test_a_summary_names_no_rare_label():
    summary = rf.Summary.of(pa.array(["common"] * 50 + [f"person{n}@example.com" for n in range(50)] + [None] * 100))
    assert (summary.labels, summary.missing) == ({"common": 0.5}, 0.5)


def test_a_model_that_was_never_fitted_says_so(tmp_path):
    with pytest.warns(rf.RelflowWarning, match="never fitted"):
        declared().predict(customers(0, 2))
    with pytest.warns(rf.RelflowWarning, match="never fitted"):
        declared().save(tmp_path / "empty.relflow")


def test_a_field_that_is_hidden_in_every_record_needs_no_column():
    asked = rf.Number(mask=rf.Mask(query="ask", reconstruct=True))
    model = rf.Model.xs(x=rf.Number, y=asked).fit(
        [{"x": n, "y": n, "ask": n % 2 == 0} for n in range(40)], None, **QUICK
    )
    assert len(model.predict([{"x": n, "ask": True} for n in range(40)])) == 40
