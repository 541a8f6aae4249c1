import pyarrow as pa
import pytest
import torch

import relflow as rf
from tests.runtime.records import (
    DEVICES,
    customers,
    differing,
    fitted,
    no_rows,
    predicted,
    probabilities,
    snapshot,
    tiny,
    trainer,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*(LeafSpec|GPU available but not used|Total length of `list`)")


@pytest.mark.parametrize("validate", [None, customers(8, 1, "new")], ids=["alone", "validated"])
def test_a_plain_trainer_learns_what_fit_learns_without_averaging(validate):
    model = tiny()
    trainer(max_epochs=2).fit(model, rf.ArrowDataModule(model, train=customers(), validate=validate))
    assert sorted(rf.Category.vocabulary(model, "/orders/sku")) == [f"s{number}" for number in range(6)]
    assert differing(snapshot(model), snapshot(fitted(tiny(), customers(), max_epochs=2, average=None))) == []
    assert len(model.history) == 2


@pytest.mark.parametrize("device", DEVICES)
def test_a_plain_trainer_validates_tests_and_predicts_as_the_model_does(device):
    model, rows = fitted(tiny(age=rf.Number(mask=True)), customers()), customers(40, 1)
    before = snapshot(model)
    data = rf.ArrowDataModule(model, validate=rows, test=rows, predict=rows)
    run = trainer(accelerator=device)
    logged = run.validate(model, data, verbose=False)[0] | run.test(model, data, verbose=False)[0]
    table = pa.concat_tables(run.predict(model, data))
    for address, scores in model.evaluate(rows).items():
        for name, value in scores.items():
            assert logged[f"val{address}/{name}"] == logged[f"test{address}/{name}"] == pytest.approx(value, abs=1e-4)
    assert probabilities(table) == pytest.approx(predicted(model, rows), abs=1e-5)
    assert differing(snapshot(model), before) == []


def test_a_model_can_be_fitted_after_a_trainer_has_tested_it():
    model, twin = tiny(age=rf.Number(mask=True)), tiny(age=rf.Number(mask=True))
    trainer().test(model, rf.ArrowDataModule(model, test=customers(8)), verbose=False)
    fitted(model, customers(), 0.2), fitted(twin, customers(), 0.2)
    assert model.history == twin.history


def test_mixed_precision_predicts_nearly_what_full_precision_does():
    branch = rf.Branch(length=8, embed=True, sku=rf.Category(mask=True, embed=True), price=rf.Number(mask=True))
    model, rows = fitted(tiny(orders=branch, embed=True, n_layers=1), customers()), customers(8, 1)
    table = pa.concat_tables(trainer(precision="bf16-mixed").predict(model, rf.ArrowDataModule(model, predict=rows)))
    assert table.schema == model.predict(rows).schema
    assert probabilities(table) == pytest.approx(predicted(model, rows), abs=0.02)


def test_a_missing_split_is_named():
    model = tiny()
    with pytest.raises(rf.DataError, match="Pass test="):
        trainer().test(model, rf.ArrowDataModule(model, predict=customers(4)))


@pytest.mark.parametrize("split", ["validate", "test"])
def test_a_split_without_rows_is_refused(split):
    with pytest.raises(rf.DataError, match="no rows"):
        rf.ArrowDataModule(tiny(), **{split: no_rows()})


def test_a_trainer_predicts_no_rows_as_an_empty_table():
    model = tiny()
    tables = trainer().predict(model, rf.ArrowDataModule(model, predict=no_rows()))
    assert pa.concat_tables(tables) == model.predict(no_rows())


def test_a_batch_with_nothing_selected_is_a_step_without_a_gradient():
    rows = [{**row, "asked": row["id"] >= 16} for row in customers(32)]
    model = tiny(churns=rf.Boolean(mask=rf.Mask(query="asked", reconstruct=True)))
    fitted(model, rows, shuffle=False, gradient_clip_val=1.0)
    assert model.history[0]["train"]["/churns"]["count"] == 16
    assert all(torch.isfinite(parameter).all() for parameter in model.parameters())
