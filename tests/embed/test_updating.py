"""An update goes on in the space of the snapshot that it starts from."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import relflow as rf
from relflow_embed import compile_manifest, read_snapshot, run_embed_train
from tests.embed.corpus import TOKENS, pair_table, planted
from tests.embed.manifests import by_id, check_an_update_in_place, later, manifest_for, train


def snapshot(path, ids, vectors):
    pq.write_table(pa.table({"token_id": ids, "vector": np.float32(vectors).tolist()}), path)
    return path


@pytest.mark.parametrize(
    ("sink", "backend", "workers"),
    [("parquet", "inprocess", 1), ("qdrant", "inprocess", 1), ("qdrant", "processes", 2)],
)
def test_old_tokens_stay_and_new_ones_join_them(tmp_path, sink, backend, workers):
    result = check_an_update_in_place(tmp_path, sink, parallelism={"backend": backend, "workers": workers})
    assert result["backend"] == backend


def test_the_key_follows_the_manifest_and_the_flag_the_working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    manifest, name = manifest_for(tmp_path / "new", *later()), 'old: "é" #1.parquet'
    snapshot(tmp_path / name, [3, 30], np.eye(2, 16))
    assert train(manifest, "--start-from", name)["new_tokens"] == TOKENS - 1
    flagged = by_id(manifest)
    train(manifest, "--set", f"embed_train.start_from='../{name}'")
    np.testing.assert_array_equal(by_id(manifest), flagged)


@pytest.mark.parametrize("power", [0.75, 0, -0.5])
def test_an_old_token_trains_below_the_minimum_count_and_an_absent_one_never(tmp_path, power):
    pairs = pair_table(["common", "common", "é", "rare"], ["é", "rare", "common", "common"], [50] * 4)
    counts = pa.table({"token_id": ["common", "é", "rare", "zero"], "count": [90, 1, 1, 0]})
    old = snapshot(tmp_path / "old.parquet", ["absent", "zero", "é"], np.eye(3, 16) * 3)
    manifest = manifest_for(tmp_path, pairs, counts)
    train(manifest, "--start-from", old, "--set", f"compute.embed_negative_power={power}")
    ids, vectors = read_snapshot(manifest)
    assert ids.to_pylist() == ["common", "é", "absent", "zero"]
    np.testing.assert_array_equal(vectors[2:], np.eye(2, 16) * 3)
    assert vectors[0] @ vectors[1] > 3.5, "they began at 3"


@pytest.mark.parametrize("common", [90, 2])
def test_an_old_token_too_rare_for_the_new_pairs_is_not_pushed_away_by_commoner_ones(tmp_path, common):
    pairs = pair_table(["a", "b"], ["b", "a"], [500] * 2)
    counts = pa.table({"token_id": ["a", "b", "rare"], "count": [common, common, 2]})
    old = snapshot(tmp_path / "old.parquet", ["a", "b", "rare"], np.ones((3, 16)) / 2)
    train(manifest := manifest_for(tmp_path, pairs, counts), "--start-from", old)
    # With no token at the minimum, the rare ones are all the negatives there are.
    assert (read_snapshot(manifest)[1][2] == 0.5).all() == (common == 90)


def test_an_update_that_diverges_names_its_own_rate(tmp_path):
    old = snapshot(tmp_path / "old.parquet", np.arange(TOKENS), np.full((TOKENS, 16), 1e30))
    with pytest.raises(rf.TrainingError, match=r"diverged.*embed_update_learning_rate"):
        train(manifest_for(tmp_path, *planted()), "--start-from", old)


@pytest.mark.parametrize(
    ("ids", "vectors", "message"),
    [
        ([1, 2], np.eye(2, 8), "have 8 dimensions.*embed_dim to 8"),
        (["1", "2"], np.eye(2, 16), "are string, and this run's are int64"),
        (pa.array([1, 2**63], pa.uint64()), np.eye(2, 16), "cannot hold them all"),
        ([1.5, 2.5], np.eye(2, 16), "are double"),
        ([1, 1], np.eye(2, 16), "a token twice"),
        ([1, None], np.eye(2, 16), "a vector without one"),
        ([1, 2], np.full((2, 16), np.nan), "not finite"),
    ],
)
def test_a_snapshot_that_does_not_fit_is_refused(tmp_path, ids, vectors, message):
    old = snapshot(tmp_path / "old.parquet", ids, vectors)
    with pytest.raises(rf.DataError, match=message):
        train(manifest_for(tmp_path, *planted()), "--start-from", old)
    assert not (tmp_path / "vectors.parquet").exists()


def test_a_missing_snapshot_is_refused(tmp_path):
    with pytest.raises(rf.RelflowError, match=r"Cannot read the snapshot .*old\.parquet"):
        run_embed_train(compile_manifest(manifest_for(tmp_path, *planted()), ["embed_train.start_from=old.parquet"]))


@pytest.mark.parametrize(
    ("first", "message"), [(1000, "nothing ties the new vectors"), (0, "moved the old tokens far")]
)
def test_an_update_that_does_not_keep_the_space_says_so(tmp_path, caplog, first, message):
    noise = np.random.default_rng(0).normal(scale=0.01, size=(TOKENS, 16))
    old = snapshot(tmp_path / "old.parquet", np.arange(TOKENS) + first, noise)
    train(manifest_for(tmp_path, *planted()), "--start-from", old)
    assert message in caplog.text
