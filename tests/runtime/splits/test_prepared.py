"""Running the steps apart from the model, and steps that declare that they keep their rows."""

import pickle

import pyarrow as pa
import pyarrow.compute as pc
import pytest

import relflow as rf
from tests.runtime.records import fitted

RAW = pa.table({"id": range(40), "Name": ["A", "a", "b", "C"] * 10, "y": [True, False] * 20})
CLEAN = pa.table({"y": RAW["y"], "name": pc.utf8_lower(RAW["Name"])})


@rf.preprocess(columns=["Name"])
def lower(table):
    return table.append_column("name", pc.utf8_lower(table["Name"]))


def nothing(table):
    return table.slice(0, 0)


@pytest.fixture(scope="module")
def model():
    return fitted(
        rf.Model.xs(d_model=8, batch_size=16, name=rf.Category, y=rf.Boolean(mask=True)), RAW, preprocess=lower
    )


def test_prepared_rows_give_what_the_steps_give(model):
    rows = model.prepare(RAW, preprocess=lower)
    assert rows.to_pydict() == CLEAN.to_pydict()
    assert model.predict(rows, preprocess=False) == model.predict(RAW, preprocess=lower)
    assert model.evaluate(rows, preprocess=False) == model.evaluate(RAW, preprocess=lower)
    assert model.baseline(rows, preprocess=False) == model.baseline(RAW, preprocess=lower)


def test_prepare_asks_for_the_models_steps_and_offers_them_its_labels(model):
    def first_label(table, strata, encoding_context):
        assert strata == rf.Strata.test
        return table.filter(pc.field("name") == encoding_context["/name"][0])

    with pytest.raises(rf.SchemaError, match="trained with the preprocess steps"):
        model.prepare(RAW)
    rows = model.prepare(RAW, "test", preprocess=[lower, first_label])
    assert set(rows["name"].to_pylist()) == {rf.Category.vocabulary(model, "/name")[0]}
    assert len(model.prepare(RAW, preprocess=[lower, nothing])) == 0


def test_fit_does_not_take_prepared_rows_for_its_steps():
    with pytest.raises(rf.SchemaError, match="takes a function"):
        fitted(rf.Model.xs(name=rf.Category, y=rf.Boolean(mask=True)), CLEAN, preprocess=False)


def test_steps_run_before_there_is_a_model():
    def unknown(table, strata, encoding_context):
        assert (strata, encoding_context["/name"]) == (rf.Strata.train, ())
        return table

    assert rf.run_steps(RAW, [lower, unknown]) == lower(RAW)
    with pytest.raises(rf.SchemaError, match="not a stage"):
        rf.run_steps(RAW, lower, "fit")


def test_a_step_that_keeps_its_rows_runs_once_a_batch(model):
    sizes = []

    @rf.preprocess(name="lower", keeps_rows=True)
    def rebuilt(table):
        sizes.append(len(table))
        return pa.table({"name": pc.utf8_lower(table["Name"])})

    assert model.predict(RAW, retain="id", preprocess=rebuilt) == model.predict(RAW, retain="id", preprocess=lower)
    assert sizes == [16, 16, 8]


def test_a_step_that_does_not_keep_its_rows_as_it_declares_is_refused(model):
    step = pickle.loads(pickle.dumps(rf.preprocess(nothing, keeps_rows=True)))
    with pytest.raises(rf.DataError, match="'nothing' has keeps_rows=True, but it made 0 rows of 16"):
        model.predict(RAW, preprocess=[lower, step])
