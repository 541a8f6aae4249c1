"""Category.initialize: labels and rows from vectors that were trained elsewhere."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from lightning import Callback
from sklearn.decomposition import PCA
from sklearn.metrics import pairwise_distances

import relflow as rf
from relflow_embed import compile_manifest, make_pairs, run_embed_train
from relflow_embed.sinks import read_snapshot

QUIET = {"enable_progress_bar": False}
LABELS = [f"label {n}" for n in range(40)]


def cloud(width):
    return np.random.default_rng(1).normal(3, np.linspace(0.1, 2, width), size=(len(LABELS), width))


def declare(*known):
    model = rf.Model.xs(d_model=16, x=rf.Category, y=rf.Boolean(mask=True))
    if known:
        model.encode([{"x": label, "y": True} for label in known], strata="train")
    return model


def rows(model):
    return model.embedder("/x").table.rows().detach().numpy().copy()


def seeded(snapshot):
    model = declare()
    rf.Category.initialize(model, "/x", snapshot)
    return model


@pytest.mark.parametrize("width", [1, 5, 16, 24, 100])
def test_distances_are_those_of_the_leading_principal_components(width):
    expected = pairwise_distances(PCA(min(width, 16), svd_solver="full").fit_transform(cloud(width)))
    found = pairwise_distances(rows(seeded((LABELS, cloud(width)))))
    assert found / found.mean() == pytest.approx(expected / expected.mean(), abs=1e-4)


@pytest.mark.parametrize("factor", [1e-300, 1.0, 1e300])
def test_rows_are_as_large_as_those_of_the_first_labels(factor):
    assert rows(seeded((LABELS, factor * cloud(8)))).std() == pytest.approx(rows(declare(*LABELS))[:4].std(), rel=0.1)


def test_every_form_gives_the_same_rows_without_the_global_generators(tmp_path):
    table = pa.table({"vector": cloud(24).tolist(), "token": pa.array(LABELS).dictionary_encode()})
    pq.write_table(table, tmp_path / "vectors.parquet")
    expected = rows(seeded((LABELS, cloud(24))))
    before = torch.get_rng_state(), np.random.get_state()[1:3]
    forms = table, table.to_batches()[0], pa.concat_tables([table[:7], table[7:]]), tmp_path / "vectors.parquet"
    for form in forms:
        assert np.array_equal(rows(seeded(form)), expected)
    assert torch.equal(torch.get_rng_state(), before[0])
    np.testing.assert_equal(np.random.get_state()[1:3], before[1])


def test_known_labels_keep_their_slots_and_counts_and_others_their_rows():
    model = declare("other", "label 3", "label 3")
    before = rows(model)
    rf.Category.initialize(model, "/x", (LABELS, cloud(8)))
    assert rf.Category.vocabulary(model, "/x") == ("other", "label 3", *LABELS[:3], *LABELS[4:])
    assert rf.Category.counts(model, "/x") == dict.fromkeys(LABELS, 0) | {"other": 1, "label 3": 2}
    assert np.array_equal(rows(model)[0], before[0])
    assert np.array_equal(rows(model)[1], rows(seeded((LABELS, cloud(8))))[3])


def test_seeded_ids_survive_saving_in_their_own_type(tmp_path):
    model = seeded((pa.array(range(40), pa.int32()), cloud(8)))
    model.save(tmp_path / "model.relflow")
    loaded = rf.Model.load(tmp_path / "model.relflow")
    assert rf.Category.vocabulary(loaded, "/x") == tuple(range(40))
    assert loaded.embedder("/x").vocabulary.label_type == pa.int32()
    assert loaded.predict([{"x": 7}]).equals(model.predict([{"x": 7}]))


def table_of(labels, vectors):
    return pa.table({"label": labels, "vector": vectors})


@pytest.mark.parametrize(
    ("snapshot", "message"),
    [
        ((["a", "b"], [[1.0], [np.nan]]), "row 1.*'b'.*NaN"),
        ((["a", "b"], [[np.inf], [1.0]]), "row 0.*'a'.*infinity"),
        (table_of(["a", "b"], [[1.0], [None]]), "row 1.*null"),
        (table_of(["a", "b"], [[1.0], None]), "row 1 has 0 numbers"),
        (table_of(["a", "b"], [[1.0], [1.0, 2.0]]), "row 1 has 2 numbers"),
        (table_of(["a", "b"], [["1"], ["2"]]), "floats"),
        (table_of(["a", "b"], [[], []]), "shape"),
        (table_of(["a", "b"], [[1.0], [2.0]])[:0], "empty"),
        ((["a", "b"], [[1.0], [1.0, 2.0]]), "not a matrix"),
        ((["a", "b"], [1.0, 2.0]), "shape"),
        ((["a", "b"], np.eye(3)), "2 labels have 3 vectors"),
        ((["a", "b"], np.ones((2, 3))), "no two vectors differ"),
        ((["a", "b", "a"], np.eye(3)), "row 2.*'a'.*once"),
        ((["a", None], np.eye(2)), "row 1.*no label"),
        ((["a", 1], np.eye(2)), "one type"),
        (([1, 2], np.eye(2)), "learned string labels"),
        (([1.5, 2.0], np.eye(2)), "exact integer"),
        (([], np.eye(0)), "empty"),
        (pa.table({"label": ["a"], "name": ["b"], "vector": [[1.0]]}), "Select one column"),
        (np.eye(2), "not a snapshot"),
        ("absent.parquet", "cannot read absent.parquet"),
    ],
)
def test_bad_snapshot_is_named_and_changes_nothing(snapshot, message):
    model = declare("a", "z")
    before = {key: value.clone() for key, value in model.state_dict().items()}
    with pytest.raises(rf.DataError, match=f"^/x: .*{message}"):
        rf.Category.initialize(model, "/x", snapshot)
    torch.testing.assert_close(dict(model.state_dict()), before, rtol=0, atol=0)


def test_another_datatype_is_refused():
    with pytest.raises(rf.SchemaError, match="/y is a boolean field"):
        rf.Category.initialize(declare(), "/y", (LABELS, cloud(8)))


def test_seeding_during_a_fit_is_refused():
    class Meddler(Callback):
        def on_train_batch_end(self, trainer, model, *_):
            rf.Category.initialize(model, "/x", (LABELS, cloud(8)))

    with pytest.raises(rf.TrainingError, match="while a Trainer runs"):
        declare().fit([{"x": "a", "y": True}], None, max_epochs=1, callbacks=[Meddler()], **QUIET)


@pytest.fixture(scope="module")
def snapshot(tmp_path_factory):
    """embed_train's vectors for products 0 to 39, where the even ones share baskets, and so do the odd ones."""
    folder, random = tmp_path_factory.mktemp("shop"), np.random.default_rng(0)
    baskets = pa.table({"skus": [(2 * random.choice(20, 5, replace=False) + n % 2).tolist() for n in range(600)]})
    made = make_pairs(baskets, folder, column="skus")
    run_embed_train(compile_manifest(made["manifest"], ["compute.embed_dim=32"]))
    return folder / "vectors.parquet"


def records(products):
    return [{"x": n, "y": n % 2 == 0} for n in products]


def test_real_snapshot_carries_an_answer_to_labels_that_training_never_met(snapshot):
    model = seeded(snapshot)
    assert np.array_equal(rows(model), rows(seeded(read_snapshot(snapshot))))
    model.fit(records(range(20)), None, max_epochs=20, **QUIET)
    assert model.evaluate(records(range(20, 40)))["/y"]["auc"] > 0.95


def test_seeded_target_ranks_unmet_labels_by_their_neighbours(snapshot):
    model = rf.Model.xs(d_model=16, y=rf.Boolean, x=rf.Category(mask=True, topk=40))
    rf.Category.initialize(model, "/x", snapshot)
    model.fit(records(range(20)), None, max_epochs=20, **QUIET)
    ranked = [entry["value"] for entry in model.predict([{"y": True}])["x"][0].as_py()["topk"]]
    assert set([n for n in ranked if n >= 20][:10]) == set(range(20, 40, 2))
