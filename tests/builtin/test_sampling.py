"""Training on drawn labels estimates the exact loss, and nothing else draws."""

import numpy as np
import pyarrow as pa
import pytest
import torch

import relflow as rf
from relflow_types_builtin.labels import many_labels_target, one_label_target
from relflow_types_builtin.labels import scores as scoring

LABELS = 600


def prepared(datatype, **options):
    draws = np.concatenate([np.arange(LABELS), np.random.default_rng(0).zipf(1.3, 3000) % LABELS])
    table = pa.table({"x": draws % 7, "y": [[y, (y + 1) % LABELS] for y in draws] if datatype is rf.Set else draws})
    model = rf.Model.xs(d_model=16, x=rf.Number, y=datatype(mask=True, **options))
    model.encode(table, strata="train")
    for module in model.modules():
        if isinstance(module, rf.Table):
            module.weight.data *= 5
    return model, table[-16:]


@pytest.mark.parametrize("datatype", [rf.Category, rf.Cluster, rf.Set])
def test_sampled_loss_averages_to_the_exact_loss_and_touches_few_rows(datatype):
    (exact, rows), (sampled, _) = (
        prepared(datatype, sample_above=None),
        prepared(datatype, sample_above=99, negatives=64),
    )
    batch, losses = sampled.encode(rows, strata="train"), []
    for seed in range(100):
        losses.append(sampled.training_step(batch.changed(seed=seed)))
    expected = exact.training_step(exact.encode(rows, strata="train")).item()
    assert torch.stack(losses).mean().item() == pytest.approx(expected, rel=0.01)
    assert torch.stack(losses).std() > 0
    losses[0].backward()
    tables = [m for m in sampled.modules() if isinstance(m, rf.Table) and m.weight.grad is not None]
    assert 0 < max(table.weight.grad.any(dim=1).sum() for table in tables) <= 64 + 32


@pytest.mark.parametrize(
    ("datatype", "options"), [(rf.Category, {}), (rf.Cluster, {}), (rf.Set, {}), (rf.Set, {"threshold": 0.01})]
)
def test_evaluation_and_output_are_exact_in_blocks_of_any_size(datatype, options, monkeypatch):
    exact, rows = prepared(datatype, sample_above=None, **options)
    scores, output = exact.evaluate(rows)["/y"], exact.predict(rows)["y"].chunk(0)
    monkeypatch.setattr(scoring, "_SCORES_AT_ONCE", 16 * 37)
    sampled, _ = prepared(datatype, sample_above=99, negatives=8, **options)
    assert sampled.evaluate(rows)["/y"] == pytest.approx(scores, rel=1e-5)
    member = "members" if datatype is rf.Set else "topk"
    blocked, whole = (each.field(member).flatten() for each in (sampled.predict(rows)["y"].chunk(0), output))
    assert blocked.field("value") == whole.field("value")
    assert blocked.field("probability").to_numpy() == pytest.approx(whole.field("probability").to_numpy(), abs=1e-6)


@pytest.mark.parametrize("datatype", [rf.Category, rf.Set])
def test_groups_of_queries_add_up_to_the_whole_loss(datatype, monkeypatch):
    model, rows = prepared(datatype, sample_above=None)
    batch = model.encode(rows, strata="train")
    whole = model.training_step(batch).item()
    for module in (one_label_target, many_labels_target):
        monkeypatch.setattr(module, "GROUP", 5)
    assert model.training_step(batch).item() == pytest.approx(whole, rel=1e-5)
