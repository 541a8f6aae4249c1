"""Label counts and measurements reach a target's score directly, however the model is run or stored."""

import math
from collections import Counter

import pyarrow as pa
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.testing import assert_close

import relflow as rf
from relflow_runtime.network import label_layers
from tests.core.masking.models import close
from tests.runtime.processes.conftest import deadline  # noqa: F401
from tests.runtime.processes.visits import Witness, learned
from tests.runtime.records import differing, fitted, snapshot, trainer
from tests.runtime.stays import knowing, stays, ward

ROWS = stays()


def test_counts_add_what_a_centred_linear_model_gives():
    model = knowing()
    weight = model.network.leaves["/readings/drug"].counts["/dies"].weight.data
    weights = dict(zip(rf.Category.vocabulary(model, "/readings/drug"), weight.tolist(), strict=False))

    def linear(row):
        counts = Counter(each["drug"] for each in row["readings"] if each["drug"] in weights)
        values = {label: 1 + math.log(count) for label, count in counts.items()}
        return sum(weights[label] * value / math.hypot(*values.values()) for label, value in values.items())

    first, second = list(weights)[:2]
    rows = [*ROWS, {**ROWS[0], "readings": [{"drug": each} for each in (first, "unknown", first, second)]}]
    with_path = model(model.encode(rows))["/dies"].payload["shift"]
    weight.zero_()
    added = with_path - model(model.encode(rows))["/dies"].payload["shift"]
    mean = sum(map(linear, ROWS)) / len(ROWS)
    assert added.tolist() == close([label_layers.COUNT_GAIN * (linear(row) - mean) for row in rows])


def test_the_first_edition_has_none_of_the_later_parts():
    later = (".counts./", ".kinds.", ".recent.", ".decay")
    first, second = (" ".join(ward(edition=edition).state_dict()) for edition in (1, 2))
    assert [(name in first, name in second) for name in later] == [(False, True)] * 4
    assert len(fitted(ward(edition=1), ROWS).predict(ROWS)) == len(ROWS)


@pytest.mark.parametrize(("edition", "to_a_number"), [(3, {"kind", "value", "drug", "notes"}), (4, {"value"})])
def test_from_the_fourth_edition_only_measurements_have_a_path_to_a_number(edition, to_a_number):
    state = ward(edition=edition, days=rf.Number(mask=True)).state_dict()
    names = {"kind", "value", "drug", "notes"}
    for target, expected in (("dies", names), ("days", to_a_number)):
        assert {name for name in names if f"network./readings/{name}.counts./{target}.weight" in state} == expected


def test_a_row_alone_equals_the_row_in_a_batch():
    model = knowing()
    assert [model.predict([row]).to_pylist()[0] for row in ROWS[:6]] == close(model.predict(ROWS).to_pylist()[:6])


def test_empty_lists_and_empty_batches_pass():
    empty = pa.Table.from_pylist(ROWS).take([0, 5, 10, 15])
    model = fitted(ward(), empty)
    assert all(math.isfinite(row["dies"]["probability"]) for row in model.predict(ROWS).to_pylist())
    assert len(model.predict(empty.slice(0, 0))) == 0


def test_microbatches_learn_what_the_whole_batch_does():
    """A label's scale is taken from each microbatch in turn, so it is left out here."""
    whole, parts = (fitted(ward(rf.Number(), batch_items=items), ROWS, shuffle=False) for items in (1000, 5))
    assert parts.predict(ROWS).flatten()["dies.probability"].to_pylist() == pytest.approx(
        whole.predict(ROWS).flatten()["dies.probability"].to_pylist(), abs=1e-3
    )
    model = fitted(ward(batch_items=5), ROWS)
    assert model.predict(ROWS).to_pylist() == close(model.update("/", batch_items=1000).predict(ROWS).to_pylist())


def test_workers_change_nothing():
    def run(**options):
        model = ward(dropout=0.2)
        trainer().fit(model, rf.ArrowDataModule(model, ROWS, ROWS[:4], **options))
        return learned(model)

    assert_close(run(num_workers=1, multiprocessing_context="fork"), run(), rtol=0, atol=0)


def test_two_ranks_stay_identical_and_centre_on_the_rows_of_both(tmp_path):
    witness = Witness(tmp_path)
    fitted(ward(batch_size=4, batch_items=6), stays(25), ROWS[:3], devices=2, callbacks=[witness])
    assert witness.agreed()["state"]["network./readings/value.counts./dies.records"] == 25


def test_a_resumed_fit_ends_as_one_that_never_stopped(tmp_path):
    options = {"max_epochs": 2, "shuffle": False}
    every = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=1, save_top_k=-1)
    whole = fitted(ward(dropout=0.2), ROWS, ROWS[:4], callbacks=[every], enable_checkpointing=True, **options)
    resumed = fitted(ward(dropout=0.2), ROWS, ROWS[:4], resume=tmp_path / "step=1.ckpt", **options)
    assert differing(snapshot(resumed), snapshot(whole)) == []


def test_a_saved_model_predicts_and_trains_alike(tmp_path):
    model = knowing()
    model.save(tmp_path / "model.relflow")
    loaded = rf.Model.load(tmp_path / "model.relflow")
    assert loaded.predict(ROWS) == model.predict(ROWS)
    assert differing(*(snapshot(fitted(each, stays(40))) for each in (loaded, model))) == []


def test_dropout_acts_in_training_only():
    plain, dropping = knowing(), knowing(dropout=0.5)
    assert dropping.predict(ROWS) == plain.predict(ROWS)
    losses = [each.train().training_step(each.encode(ROWS, "train")) for each in (plain, dropping)]
    assert not torch.isclose(*losses)


def test_the_forward_pass_reads_no_value():
    model = knowing().delete("/readings/notes")  # A Set reads the sizes of its sets.
    batch = model.encode(ROWS, "train")
    assert model.to("meta")(batch.to(torch.device("meta")))["/dies"].payload["shift"].shape == (len(ROWS),)


def test_training_in_bfloat16_stays_finite():
    assert all(each.isfinite().all() for each in fitted(ward(), ROWS, precision="bf16-mixed").parameters())
