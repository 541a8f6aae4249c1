"""Grouped fields, and rows that are encoded once, change the speed, and nothing else."""

import numpy as np
import pyarrow as pa
import pytest
import torch
from torch.testing import assert_close

import relflow as rf
from relflow_runtime.batching import grouped_fields
from tests.runtime.processes.visits import learned
from tests.runtime.records import fitted

NEVER = rf.Mask(rate=0.0)


def baskets(count=48, lines=30, skus=40):
    random = np.random.default_rng(0)

    def maybe(value):
        return None if random.random() < 0.1 else value

    def line():
        return {
            "sku": maybe(f"s{random.integers(skus)}"),
            "aisle": maybe(int(random.integers(5))),
            "price": maybe(float(random.integers(9))),
            "gift": maybe(bool(random.integers(2))),
            "weight": float(random.integers(4)),
        }

    rows = [
        {"age": maybe(random.normal()), "lines": [line() for _ in range(random.integers(lines))]} for _ in range(count)
    ]
    return pa.Table.from_pylist([{**row, "y": len(row["lines"]) > lines / 2} for row in rows])


def shop(mask=(), **options):
    label, number = rf.Category(mask=mask, p_unavailable=0), rf.Number(mask=mask)
    lines = rf.Branch(length=100, sku=label, aisle=label, price=number, weight=number, gift=rf.Boolean(mask=mask))
    return rf.Model.xs(**{"d_model": 16, "batch_size": 16, **options}, age=number, lines=lines, y=rf.Boolean(mask=True))


def descend(parameters):
    return torch.optim.SGD(parameters, lr=0.05)


@pytest.mark.parametrize(("lines", "skus"), [(8, 40), (120, 40), (120, 900)], ids=["few", "shared", "sparse"])
@pytest.mark.parametrize("optimizer", [None, descend], ids=["lazy", "plain"])
def test_fields_in_groups_learn_what_they_learn_alone(lines, skus, optimizer):
    rows = baskets(lines=lines, skus=skus)
    together, alone = (fitted(shop(mask), rows, optimizer=optimizer) for mask in ((), NEVER))
    assert (len(together.network.groups), len(alone.network.groups)) == (4, 0)
    assert_close(learned(together), learned(alone), rtol=1e-3, atol=2e-4)
    other = baskets(lines=lines, skus=2 * skus)
    assert together.evaluate(other)["/y"] == pytest.approx(alone.evaluate(other)["/y"], abs=1e-3)


def test_a_grouped_field_is_in_the_batch_as_it_is_alone():
    together, alone = (shop(mask).encode(baskets(), "train") for mask in ((), NEVER))
    assert sorted(together) == sorted(alone)
    for address in together:
        for name in ("state", "content", "present", "trainable", "inferred", "unseen"):
            assert_close(getattr(together[address], name), getattr(alone[address], name))


def test_rows_are_encoded_once_for_all_epochs_and_teach_the_same(monkeypatch):
    calls, encode = [], grouped_fields.encode_group
    monkeypatch.setattr(grouped_fields, "encode_group", lambda *given: calls.append(1) or encode(*given))
    kept = fitted(shop(), baskets(), max_epochs=3)
    assert len(calls) == len(kept.network.groups)
    monkeypatch.setattr(grouped_fields, "MAX_CACHED_BYTES", 0)
    assert_close(learned(kept), learned(fitted(shop(), baskets(), max_epochs=3)), rtol=0, atol=0)
    assert len(calls) == len(kept.network.groups)


def test_a_bad_value_that_overflow_drops_is_not_refused():
    rows = [{"xs": [{"x": float("inf")}, {"x": float(n)}], "y": n > 4} for n in range(9)]
    model = rf.Model.xs(batch_size=2, xs=rf.Branch(length=1, x=rf.Number), y=rf.Boolean(mask=True))
    assert len(fitted(model, rows).predict(rows)) == 9


@pytest.mark.parametrize("layers", [0, 1])
def test_the_forward_pass_reads_no_value(layers):
    """A tensor on the meta device has a shape and no values, so NumPy or a branch on one would fail."""
    model = shop(n_layers=layers)
    batch = model.encode(baskets(lines=120), "train")
    assert model.to("meta")(batch.to(torch.device("meta")))["/y"].payload["shift"].shape == (48,)


def test_binding_leaves_an_encoded_batch_as_it_was():
    model = shop(NEVER)
    batch = next(iter(rf.ArrowDataModule(model, baskets()).train_dataloader()))
    model.encode(baskets()[::-1], "train")
    before = batch["/lines/sku"].content.clone()
    model(batch)
    assert_close(batch["/lines/sku"].content, before)
