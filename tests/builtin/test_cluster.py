import numpy as np
import pyarrow as pa
import pytest
import torch
from lightning import Callback

import relflow as rf

QUIET = {"enable_progress_bar": False}


def embeddings(model, labels):
    return np.array(model.predict(pa.table({"x": labels}))["embedding"].to_pylist())


def test_assign_adds_labels_that_then_share_their_clusters_representation(tmp_path):
    model = rf.Model.xs(x=rf.Cluster(bounds=(1, 3)), embed=True)
    assignments = {f"shop {number}": number % 3 for number in range(40)}
    rf.Cluster.assign(model, "/x", assignments)
    model.save(tmp_path / "model")
    model = rf.Model.load(tmp_path / "model")
    assert rf.Cluster.assignments(model, "/x") == assignments
    assert set(rf.Cluster.counts(model, "/x").values()) == {0}
    first, same, other = embeddings(model, ["shop 0", "shop 3", "shop 1"])
    assert first == pytest.approx(same, abs=1e-5)
    assert first != pytest.approx(other, abs=1e-2)


@pytest.mark.parametrize(
    "wrong", [{"b": 3}, {"b": -1}, {"b": 0.5}, {None: 0}, {float("nan"): 0}, {2**70: 0}, {7: 0}, {"b": 0, 7: 0}]
)
def test_a_refused_assignment_changes_nothing(wrong):
    model = rf.Model.xs(x=rf.Cluster(bounds=(1, 3)), embed=True)
    rf.Cluster.assign(model, "/x", {"a": 2})
    with pytest.raises(rf.DataError, match="/x: "):
        rf.Cluster.assign(model, "/x", wrong)
    assert rf.Cluster.assignments(model, "/x") == {"a": 2}


def test_assign_is_refused_during_a_fit_and_allowed_after_it():
    class Meddler(Callback):
        def on_train_start(self, trainer, module):
            rf.Cluster.assign(module, "/x", {"z": 0})

    model = rf.Model.xs(x=rf.Cluster, y=rf.Boolean(mask=True))
    with pytest.raises(rf.TrainingError, match="while a Trainer runs"):
        model.fit([{"x": "a", "y": True}], None, callbacks=[Meddler()], **QUIET)
    rf.Cluster.assign(model, "/x", {"z": 0})
    assert rf.Cluster.assignments(model, "/x") == {"z": 0}


def test_the_unavailable_assignment_is_learned_shared_and_survives_growth():
    model = rf.Model.xs(x=rf.Cluster(p_unavailable=0.5), y=rf.Boolean(mask=True), embed=True)
    model.fit([{"x": n % 4, "y": n % 2} for n in range(64)], None, max_steps=5, **QUIET)
    before = embeddings(model, [-1, -2])
    rf.Cluster.assign(model, "/x", dict.fromkeys(range(100, 400), 1))
    assert model.embedder("/x").unavailable.abs().sum() > 0
    assert np.allclose(embeddings(model, [-2, -3]), before[0], atol=1e-6)


@pytest.mark.parametrize(("fewest", "spread"), [(4, True), (1, False)])
def test_balancing_lifts_a_collapsed_field_to_its_lower_bound(fewest, spread):
    model = rf.Model.xs(x=rf.Cluster(bounds=(fewest, 6)), embed=True)
    table = pa.table({"x": np.arange(200)})
    model.encode(table, strata="train")
    weight = model.embedder("/x").table.weight.data
    weight.copy_(0.02 * torch.rand(weight.shape, generator=torch.Generator().manual_seed(0)))
    weight[:, 0] += 0.05
    for _ in range(60):
        model(model.encode(table, strata="train"))
    used = len(set(rf.Cluster.assignments(model, "/x").values()))
    assert 4 <= used <= 6 if spread else used == 1


def test_a_fit_ends_within_the_bounds():
    model = rf.Model.xs(x=rf.Cluster(bounds=(16, 16)), y=rf.Boolean(mask=True))
    model.fit([{"x": n % 20, "y": n % 2} for n in range(600)], max_epochs=2, **QUIET)
    assert len(set(rf.Cluster.assignments(model, "/x").values())) == 16


def test_encoding_alone_moves_no_label():
    model = rf.Model.xs(x=rf.Cluster(bounds=(2, 2)), embed=True)
    rf.Cluster.assign(model, "/x", {"a": 0, "b": 0})
    before = embeddings(model, ["a", "b"])
    for _ in range(20):
        model.encode([{"x": "a"}, {"x": "b"}], strata="train")
    assert (embeddings(model, ["a", "b"]) == before).all()


def test_unknown_targets_only_lower_coverage():
    model = rf.Model.xs(x=rf.Number, y=rf.Cluster(mask=True))
    known = [{"x": n, "y": n % 3} for n in range(6)]
    model.encode(known, strata="train")
    scores = model.evaluate([*known, {"x": 0, "y": 9}, {"x": 1, "y": 8}])["/y"]
    assert scores["coverage"] == 0.75
    assert scores["log_loss"] == pytest.approx(model.evaluate(known)["/y"]["log_loss"])


@pytest.mark.parametrize("bounds", [(0, 4), (5, 4), 4])
def test_impossible_bounds_are_refused(bounds):
    with pytest.raises(rf.SchemaError, match="bounds"):
        rf.Cluster(bounds=bounds)
