"""Every device that is present trains in both precisions, and predicts what the CPU does."""

import numpy as np
import pytest

import relflow as rf
from tests.runtime.records import DEVICES, customers, fitted, predicted, tiny

pytestmark = [
    pytest.mark.parametrize("device", DEVICES),
    pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"]),
]


def test_every_device_and_precision_learns_a_plain_rule(device, precision):
    branch = rf.Branch(length=8, sku=rf.Category(mask=rf.Mask(rate=0.3, reconstruct=True)), price=rf.Number(mask=True))
    model = tiny(orders=branch, n_layers=1)
    options = {"accelerator": device, "precision": precision, "gradient_clip_val": 1.0, "average": 0.5}
    fitted(model, customers(256), customers(16, 2), max_epochs=2, restore_best=False, **options)
    rows = customers(64, 1)
    assert np.corrcoef(predicted(model.to(device), rows), [row["churns"] for row in rows])[0, 1] > 0.5


def test_a_batch_in_parts_learns_what_a_whole_one_does(device, precision):
    rows, options = customers(64), {"accelerator": device, "precision": precision}
    whole, parts = (fitted(tiny(batch_items=items), rows, **options).history[0] for items in (1_000, 12))
    assert parts["train_loss"] == pytest.approx(whole["train_loss"], rel=0.02)


def test_a_model_that_grew_on_a_device_predicts_there_as_its_file_does_on_the_cpu(device, precision, tmp_path):
    # Every batch brings new labels, so the table doubles several times.
    rows = [row for batch in range(16) for row in customers(16, batch, prefix=f"{batch}-")]
    skus = [order["sku"] for row in rows for order in row["orders"]]
    model = fitted(tiny(), rows, accelerator=device, precision=precision, shuffle=False)
    assert rf.Category.vocabulary(model, "/orders/sku") == tuple(dict.fromkeys(skus))

    untrained = tiny()
    untrained.encode(rows, "train")
    first, last = (each.embedder("/orders/sku").table.rows().cpu() for each in (untrained, model))
    assert (last != first).any(dim=1).all()

    model.save(tmp_path / "model")
    loaded, rows = rf.Model.load(tmp_path / "model"), rows + customers(16, prefix="unseen")
    assert predicted(model.to(device), rows) == pytest.approx(predicted(loaded, rows), abs=1e-4)
