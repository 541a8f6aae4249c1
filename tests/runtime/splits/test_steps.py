"""Steps before and after the model give what preparing the data by hand gives."""

import pickle
import zipfile

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from lightning import Trainer

import relflow as rf
from tests.core.masking.models import awake, close
from tests.runtime.records import differing, fitted, snapshot

RAW = pa.table({"id": range(40), "Name": ["A", "a", "b", "C"] * 10, "x": np.arange(40.0), "y": [True, False] * 20})
CLEAN = RAW.append_column("name", pc.utf8_lower(RAW["Name"]))


@rf.preprocess(columns=["Name"])
def lower(table):
    return table.append_column("name", pc.utf8_lower(table["Name"]))


def declared():
    return rf.Model.xs(d_model=16, batch_size=16, name=rf.Category, x=rf.Number, y=rf.Boolean(mask=True))


@pytest.fixture(scope="module")
def model():
    return awake(declared(), CLEAN)


@pytest.fixture(scope="module")
def trained():
    return fitted(declared(), RAW, 0.2, preprocess=lower, max_epochs=2)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_step_trains_as_prepared_data_does(workers):
    by_hand = fitted(declared(), CLEAN, 0.2, max_epochs=2)
    stepped = fitted(declared(), RAW, 0.2, preprocess=[lower], max_epochs=2, num_workers=workers)
    assert stepped.history == by_hand.history
    assert stepped.predict(RAW, preprocess=lower).equals(by_hand.predict(CLEAN))
    assert stepped.evaluate(RAW, preprocess=lower) == by_hand.evaluate(CLEAN)
    assert stepped.encode(RAW, preprocess=lower)["/name"].content.equal(by_hand.encode(CLEAN)["/name"].content)


def odd(table):
    return table.filter(pc.equal(pc.bit_wise_and(table["id"], 1), 1))


def rebuilt(table):
    return pa.table({"name": table["name"].to_pylist(), "x": table["x"].to_pylist()})


SHAPES = {
    "filter": (odd, True),
    "filter and select": (lambda table: odd(table).select(["name", "x"]), True),
    "rename by position": (lambda table: odd(table).rename_columns(["a", "b", "x", "c", "name"]), True),
    "sort": (lambda table: table.sort_by([("x", "descending")]), False),
    "sort and rebuild": (lambda table: rebuilt(table.sort_by([("x", "descending")])), False),
    "sort by a tie and rebuild": (lambda table: rebuilt(table.sort_by("name")), False),
    "rebuild": (rebuilt, False),
    "join": (
        lambda table: table.join(pa.table({"id": range(39, 0, -2), "z": range(20)}), "id", join_type="inner"),
        True,
    ),
    "change every integer": (
        lambda table: pa.table(
            {
                n: pc.add(c, 1) if c.type == pa.int64() else c
                for n, c in zip(table.column_names, odd(table).columns, strict=True)
            }
        ),
        True,
    ),
    "polars": (lambda table: pl.from_arrow(table).reverse(), False),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_predictions_stay_on_their_rows_and_dropped_rows_are_null(model, shape):
    step, drops = SHAPES[shape]
    expected = model.predict(CLEAN, retain="id").to_pylist()
    expected = [{**row, "y": None} if drops and row["id"] % 2 == 0 else row for row in expected]
    assert model.predict(CLEAN, retain="id", preprocess=step).to_pylist() == close(expected)


def test_a_step_may_drop_a_whole_batch_and_what_it_derives_can_be_retained(model):
    late = [lambda table: table.filter(pc.field("id") >= 32), lower]
    predicted = model.predict(RAW, retain=["id", "name"], preprocess=late)
    assert predicted["id"].equals(RAW["id"])
    assert predicted["name"].to_pylist() == [None] * 32 + CLEAN["name"][32:].to_pylist()
    assert predicted["y"].null_count == 32


def test_a_step_may_multiply_rows_except_in_predict(model):
    def twice(table):
        return pa.concat_tables([table, table])

    assert model.evaluate(CLEAN, preprocess=twice)["/y"]["count"] == 80
    with pytest.raises(rf.DataError, match="'twice' made several rows of one"):
        model.predict(CLEAN, preprocess=twice)


def test_known_and_unseen_rows_are_told_apart_after_a_filter(model):
    data = CLEAN.set_column(4, "name", pa.array(["a", "new", "b", "c"] * 10))
    assert model.evaluate(data, preprocess=odd)["/y"] == close(model.evaluate(odd(data))["/y"])


def test_a_step_sees_one_batch_its_stage_and_only_the_needed_columns():
    seen = set()

    @rf.preprocess(columns=["Name"])
    def watch(table, strata):
        seen.add((strata, len(table) <= 16, *table.column_names))
        return lower(table)

    records = [{**row, "junk": object()} for row in RAW.to_pylist()]
    model = fitted(declared(), records, 0.2, preprocess=watch, max_epochs=1)
    model.evaluate(records, preprocess=watch)
    model.predict(records, preprocess=watch)
    assert seen == {(strata, True, "Name", "x", "y") for strata in rf.Strata}


def test_steps_see_the_labels_of_the_epochs_start_also_after_a_resume(tmp_path):
    def count_labels(table, encoding_context):
        with pytest.raises(TypeError):
            encoding_context["/name"] = ()
        return table.set_column(2, "x", pc.add(table["x"], len(encoding_context["/name"])))

    options = {"validate": None, "preprocess": [lower, count_labels], "average": None, "max_epochs": 2}
    whole = fitted(declared(), RAW, max_steps=6, **options)
    fitted(declared(), RAW, max_steps=1, checkpoint=tmp_path, **options)
    assert differing(snapshot(fitted(declared(), RAW, max_steps=6, resume=tmp_path, **options)), snapshot(whole)) == []
    assert float(whole.embedder("/x").scale()[0][0]) == pytest.approx(19.5 + 3 / 2)


@pytest.mark.parametrize("verb", ["predict", "predict_batches", "evaluate", "encode"])
def test_a_saved_model_is_refused_without_its_steps(trained, tmp_path, verb):
    trained.save(tmp_path / "m")
    assert b"utf8_lower" not in (tmp_path / "m").read_bytes()
    assert b'"lower"' in zipfile.ZipFile(tmp_path / "m").read("model.json")
    loaded = rf.Model.load(tmp_path / "m")
    for given in (None, odd):
        with pytest.raises(rf.SchemaError, match=r"trained with the preprocess steps \['lower'\]"):
            getattr(loaded, verb)(CLEAN, preprocess=given)
    assert loaded.predict(RAW, preprocess=lower).equals(trained.predict(RAW, preprocess=lower))


def test_a_plain_trainer_runs_and_requires_the_steps():
    model, quiet = declared(), {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    data = rf.ArrowDataModule(model, RAW, predict=RAW, preprocess=[lower, odd])
    Trainer(max_epochs=1, **quiet).fit(model, data)
    assert pa.concat_tables(Trainer(**quiet).predict(model, data)).equals(model.predict(RAW, preprocess=[lower, odd]))
    with pytest.raises(rf.SchemaError, match="preprocess steps"):
        Trainer(**quiet).predict(model, rf.ArrowDataModule(model, predict=CLEAN))


def test_a_fit_with_other_steps_says_so_and_replaces_them(caplog):
    model = fitted(fitted(declared(), RAW, None, preprocess=lower, max_epochs=1), CLEAN, None, max_epochs=1)
    assert "was trained with the preprocess steps ['lower']" in caplog.text
    assert len(model.predict(CLEAN)) == 40


@pytest.mark.parametrize("row", [5, 37])
def test_an_error_after_a_filter_names_the_users_row(row):
    data = CLEAN.set_column(2, "x", pa.array([np.inf if n == row else 1.0 for n in range(40)]))
    with pytest.raises(rf.DataError, match=f"/x: row {row} "):
        fitted(declared(), data, None, preprocess=odd, max_epochs=1)


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda table: None, "returned NoneType"),
        (lambda table: 1 / 0, "raised ZeroDivisionError"),
        (rf.preprocess(columns=["Nam"])(lambda table: table["Nam"]), "declares the column 'Nam'"),
        (rf.preprocess(columns=["id"])(lambda table: table["Name"]), "Name all that it reads in columns="),
        (lambda table: table[:0], "leave none of the"),
        (lambda table, stage: table, "may ask for strata"),
        (rf.postprocess(odd), "Pass it as postprocess="),
        ("odd", "takes a function"),
    ],
)
def test_a_faulty_step_is_refused_with_the_cause(step, message):
    with pytest.raises(rf.RelflowError, match=message):
        fitted(declared(), CLEAN, None, preprocess=step)


def test_a_decorated_step_reaches_a_spawned_process():
    assert pickle.loads(pickle.dumps(lower)) is lower
    assert pickle.loads(pickle.dumps(rf.preprocess(odd, name="n")))(CLEAN).equals(odd(CLEAN))


def test_postprocess_steps_reshape_each_batch_of_output(model):
    @rf.postprocess(columns=["id"])
    def labelled(table, encoding_context):
        return table.flatten().append_column("labels", pa.repeat(len(encoding_context["/name"]), len(table)))

    expected = odd(model.predict(CLEAN, retain="id").flatten().append_column("labels", pa.repeat(3, 40)))
    assert model.predict(CLEAN, postprocess=[labelled, odd]).equals(expected)


def test_retaining_a_column_does_not_show_it_to_a_step(model):
    data, complete = CLEAN.append_column("note", [[None, "n"] * 20]), rf.preprocess(pa.Table.drop_null, columns=[])
    assert model.predict(data, retain="note", preprocess=complete)["y"].null_count == 0


def test_the_input_schema_is_what_the_steps_were_given(trained):
    assert trained.preprocess_names == ("lower",)
    assert trained.input_schema() == RAW.select(["Name", "x"]).schema


def test_the_input_schema_has_only_what_is_read_in_its_trained_types(tmp_path):
    item = {"at": 1, "hide": False, "in": {"v": 1.5, "unread": 1}, "unread": "u"}
    items = rf.Branch(length=2, order_by="at", v=rf.Number(query=("in", "v"), mask=rf.Mask(query="hide")))
    model = rf.Model.xs(items=items, y=rf.Boolean(mask=True))
    fitted(model, [{"items": [item], "y": True}]).save(tmp_path / "m")
    read = pa.list_(pa.struct({"hide": pa.bool_(), "at": pa.int64(), "in": pa.struct({"v": pa.float64()})}))
    assert rf.Model.load(tmp_path / "m").input_schema() == pa.schema({"items": read})
    assert model.input_schema(targets=True) == pa.schema({"y": pa.bool_(), "items": read})
