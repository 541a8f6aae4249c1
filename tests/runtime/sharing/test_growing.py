"""Fields that name one vocabulary keep one, however the model is trained, copied or stored."""

import copy
from collections import Counter

import pyarrow as pa
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.testing import assert_close

import relflow as rf
from tests.runtime.processes.conftest import deadline  # noqa: F401
from tests.runtime.processes.visits import Witness, learned
from tests.runtime.records import DEVICES, differing, fitted, snapshot, trainer
from tests.runtime.sharing.baskets import SKU, assert_shared, baskets, declared, knowing, labels_of, met, rows_of

ROWS, NEW = baskets(), baskets(prefix="t")


@pytest.mark.parametrize("device", DEVICES)
def test_labels_and_rows_are_shared_and_each_field_keeps_its_own_counts(device):
    model = fitted(declared(), ROWS, max_epochs=2, accelerator=device)
    assert_shared(model, met(ROWS))
    assert +Counter(rf.Category.counts(model, "/ask")) == Counter(row["ask"] for row in ROWS * 2)
    assert +Counter(rf.Set.counts(model, "/basket")) == Counter(label for row in ROWS * 2 for label in row["basket"])


def test_a_field_gives_the_name_and_its_datatype_the_labels():
    model = knowing(other=rf.Category(query="ask"))
    names = {address: model.schema.requests[address].vocabulary for address in ("/ask", "/owned", "/orders/kind")}
    assert set(names.values()) == {"sku"}
    assert model.schema.requests["/other"].vocabulary is None
    assert set(rf.Cluster.vocabulary(model, address="/orders/kind")) == met(ROWS)
    assert set(rf.Category.vocabulary(model, "/other")) == {row["ask"] for row in ROWS}


def test_growth_equals_storage_reserved_beforehand():
    reserved = declared()
    reserved.embedder("/ask").vocabulary.reserve(128)
    grown, reserved = (fitted(each, ROWS, shuffle=False, accumulate_grad_batches=2) for each in (declared(), reserved))
    assert_close(learned(grown), learned(reserved), rtol=0, atol=1e-6)


def test_workers_change_nothing():
    def run(**options):
        model = declared()
        trainer().fit(model, rf.ArrowDataModule(model, ROWS, NEW, **options))
        return learned(model), model.history

    (state, history), (expected, expected_history) = run(num_workers=1, multiprocessing_context="fork"), run()
    assert history == expected_history
    assert_close(state, expected, rtol=0, atol=0)


@pytest.mark.parametrize("width", [16, 256], ids=["dense gradients", "sparse gradients"])
def test_two_ranks_stay_identical_and_count_every_row_once(tmp_path, width):
    rows, witness = [{**row, "page": "home"} for row in baskets(25)], Witness(tmp_path)
    model = fitted(
        declared(page=rf.Category, batch_size=4, d_model=width), rows, rows[:3], devices=2, callbacks=[witness]
    )
    assert witness.agreed()["steps"] == 4
    assert_shared(model, met(rows))
    assert +Counter(rf.Category.counts(model, "/next")) == Counter(row["next"] for row in rows)


def test_a_resumed_fit_ends_as_one_that_never_stopped(tmp_path):
    options = {"max_epochs": 2, "shuffle": False}
    every = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=1, save_top_k=-1)
    whole = fitted(declared(), ROWS, NEW, callbacks=[every], enable_checkpointing=True, **options)
    resumed = fitted(declared(), ROWS, NEW, resume=tmp_path / "step=1.ckpt", **options)
    assert differing(snapshot(resumed), snapshot(whole)) == []
    assert_shared(resumed, met(ROWS))


@pytest.mark.parametrize("way", ["file", "deepcopy"])
def test_a_copy_predicts_alike_and_then_grows_alone(tmp_path, way):
    model = knowing()
    model.save(tmp_path / "model.relflow")
    twin, before = rf.Model.load(tmp_path / "model.relflow") if way == "file" else copy.deepcopy(model), snapshot(model)
    assert twin.predict(ROWS + NEW) == model.predict(ROWS + NEW)
    assert_shared(fitted(twin, NEW), met(ROWS + NEW))
    assert differing(snapshot(model), before) == []


def test_initializing_one_field_seeds_them_all():
    model = knowing()
    rf.Category.initialize(model, "/ask", (["s0", "x", "y"], [[1.0, 0.0], [0.0, 1.0], [0.0, 1.0]]))
    assert_shared(model, met(ROWS) | {"x", "y"})
    assert_close(*rows_of(model, "/owned")[-2:])
    assert_shared(fitted(model, NEW), met(ROWS + NEW) | {"x", "y"})


def test_a_label_that_is_assigned_to_a_cluster_joins_every_field():
    model = knowing()
    rf.Cluster.assign(model, "/orders/kind", {"x": 3})
    assert_shared(model, met(ROWS) | {"x"})
    assert rf.Cluster.assignments(model, "/orders/kind")["x"] == 3


@pytest.mark.parametrize(
    ("first", "second"), [(["x"], [3]), (pa.array([2**63], pa.uint64()), [-1])], ids=["kinds", "ranges"]
)
def test_labels_of_different_types_are_an_error_that_names_both_fields(first, second):
    model = rf.Model.xs(a=rf.Category(**SKU), b=rf.Category(mask=True, **SKU))
    with pytest.raises(rf.DataError, match=r"/b: .*'sku' with /a.*Cast the columns to one type"):
        model.encode(pa.table({"a": first, "b": second}), "train")


def test_different_names_share_nothing():
    model = knowing(ask=rf.Category(vocabulary="other"))
    assert set(labels_of(model, "/ask")) == {row["ask"] for row in ROWS}


def test_a_datatype_without_labels_has_none_to_share():
    with pytest.raises(rf.SchemaError, match="/x: a Number learns no labels to share"):
        rf.Model.xs(x=rf.Number(**SKU))


@pytest.mark.parametrize("name", ["", 3, True])
def test_a_vocabulary_is_named_by_a_string(name):
    with pytest.raises(rf.SchemaError, match=r"vocabulary=.* is not valid"):
        rf.Category(vocabulary=name)


def test_a_step_touches_only_the_rows_of_its_batch_and_its_draws():
    sampled = {"mask": True, "sample_above": 100, "negatives": 16, **SKU}
    model = declared(next=rf.Category(**sampled), basket=rf.Set(**sampled))
    model.encode([{**ROWS[1], "owned": [f"many {number}" for number in range(20_000)]}], "train")
    model.configure_optimizers()
    model.training_step(model.encode(ROWS[:8], "train")).backward()
    gradients = [each.weight.grad for each in model.modules() if isinstance(each, rf.Table)]
    assert all(each.is_sparse and 0 < len(each.coalesce().values()) <= len(met(ROWS[:8])) + 16 for each in gradients)


def test_training_in_bfloat16_stays_finite():
    model = fitted(declared(), ROWS, NEW, precision="bf16-mixed")
    assert all(torch.isfinite(parameter).all() for parameter in model.parameters())
    assert model.history[0]["validate"]["/next"]["log_loss"] < 10
