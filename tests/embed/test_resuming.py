"""A run that stops goes on from its checkpoint, and in one process ends as if it never had."""

import signal
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import relflow as rf
from relflow_embed import compile_manifest, read_snapshot, run_embed_train
from relflow_embed.engine.checkpoint import place
from tests.embed.corpus import planted, purity
from tests.embed.manifests import manifest_for, train

#: A checkpoint after every block.
OFTEN = {"seconds": 1e-9}

KILLED = """
import os, signal, sys, tempfile
from relflow_embed import run_embed_train

tempfile.tempdir = sys.argv[2]
run_embed_train(sys.argv[1], progress=lambda done: done > 0.5 and os.kill(os.getpid(), signal.SIGKILL))
"""


@pytest.fixture
def manifest(tmp_path):
    return manifest_for(tmp_path, *planted(), checkpoint=OFTEN)


def stop(manifest, *overrides, at=0.5, resume=False):
    def progress(done):
        if done > at:
            raise KeyboardInterrupt

    spec = compile_manifest(manifest, overrides)
    with pytest.raises(KeyboardInterrupt):
        run_embed_train(spec, progress=progress, resume=resume)
    return place(spec)


def checkpoints(folder):
    return sorted(path.name for path in folder.glob("*.checkpoint*"))


def test_a_killed_run_ends_as_one_that_never_stopped(manifest, tmp_path):
    whole = train(manifest, "--set", "runtime.checkpoint.seconds=0")
    _, expected = read_snapshot(manifest)
    (tmp_path / "vectors.parquet").unlink()
    assert subprocess.run([sys.executable, "-c", KILLED, manifest, tmp_path], check=False).returncode == -signal.SIGKILL
    assert checkpoints(tmp_path) == ["vectors.parquet.checkpoint"]
    resumed = train(manifest, "--resume")
    np.testing.assert_array_equal(read_snapshot(manifest)[1], expected)
    assert {name for name in whole if whole[name] != resumed[name]} == {"run_id", "seconds", "resumed_pairs"}
    assert 0.25 < resumed["resumed_pairs"] / whole["pairs_trained"] <= 0.5
    assert checkpoints(tmp_path) == []


def test_an_update_of_qdrant_in_place_survives_two_stops(tmp_path, caplog):
    manifest, update = manifest_for(tmp_path, *planted(), "qdrant", checkpoint=OFTEN), "embed_train.start_from=%s"
    train(manifest)
    train(other := manifest_for(tmp_path / "other", *planted()), "--start-from", manifest)
    assert stop(manifest, update % manifest.name, at=0.3) == tmp_path / "qdrant.words.checkpoint"
    assert "same settings and --resume" in caplog.text
    stop(manifest, update % manifest.name, at=0.7, resume=True)
    assert train(manifest, "--start-from", manifest, "--resume")["resumed_pairs"] > 0
    np.testing.assert_array_equal(read_snapshot(manifest)[1], read_snapshot(other)[1])


def test_another_backend_takes_a_checkpoint_over_and_trains_each_pair_once(manifest):
    whole = train(manifest)
    stop(manifest, at=0.7)
    resumed = train(manifest, "--resume", "--set", "runtime.parallelism={backend: processes, workers: 1}")
    assert 0 < resumed["resumed_pairs"] < resumed["pairs_trained"] == whole["pairs_trained"]
    assert purity(compile_manifest(manifest)) > 0.95


def test_a_changed_setting_or_input_is_refused_and_the_checkpoint_kept(manifest, tmp_path):
    train(manifest)
    saved = stop(manifest).read_bytes()
    with pytest.raises(rf.TrainingError, match="embed_negative_samples was 5, and is now 3"):
        train(manifest, "--resume", "--set", "compute.embed_negative_samples=3")
    with pytest.raises(rf.TrainingError, match="start_from has changed"):
        train(manifest, "--resume", "--start-from", manifest)
    pairs, counts = planted()
    pq.write_table(pairs.slice(1), tmp_path / "pairs.parquet")
    with pytest.raises(rf.TrainingError, match=r"train_pairs \(word\) has changed"):
        train(manifest, "--resume")
    pq.write_table(counts.set_column(1, "count", pa.array([99] * len(counts))), tmp_path / "counts.parquet")
    with pytest.raises(rf.TrainingError, match="vocab_counts has changed"):
        train(manifest, "--resume")
    assert (tmp_path / "vectors.parquet.checkpoint").read_bytes() == saved


def test_a_missing_or_damaged_checkpoint_is_refused(manifest):
    with pytest.raises(rf.TrainingError, match="There is no checkpoint"):
        train(manifest, "--resume")
    path = stop(manifest)
    saved = path.read_bytes()
    for damaged in (b"", saved[:-100], saved[:5000] + b"flipped!" + saved[5008:]):
        path.write_bytes(damaged)
        with pytest.raises(rf.TrainingError, match="cannot be read as a checkpoint"):
            train(manifest, "--resume")


def test_a_new_run_never_costs_an_earlier_one_its_checkpoint(manifest, tmp_path, caplog):
    saved = (path := stop(manifest)).read_bytes()
    caplog.clear()
    assert train(manifest, "--set", "runtime.checkpoint.seconds=300")["resumed_pairs"] == 0
    assert "with --resume. Otherwise" in caplog.text
    assert path.read_bytes() == saved
    train(manifest)
    assert checkpoints(tmp_path) == ["vectors.parquet.checkpoint.earlier-1"]
    assert (tmp_path / checkpoints(tmp_path)[0]).read_bytes() == saved


def test_a_checkpoint_that_cannot_be_written_is_one_warning(manifest, tmp_path, caplog):
    (tmp_path / "file").touch()
    train(manifest, "--set", "runtime.checkpoint.path=file/saved")
    assert caplog.text.count("cannot write its checkpoint") == 1
    assert purity(compile_manifest(manifest)) > 0.95


def test_a_checkpoint_of_format_1_goes_on_with_the_counts_that_it_began_with(manifest, monkeypatch):
    thinned = "compute.embed_subsample=1e-3"
    with monkeypatch.context() as patched:
        patched.setattr("relflow_embed.engine.checkpoint.FORMAT", 1)
        whole = train(manifest, "--set", thinned)
        _, expected = read_snapshot(manifest)
        stop(manifest, thinned, at=0.3)
    stop(manifest, thinned, at=0.7, resume=True)
    assert train(manifest, "--set", thinned, "--resume")["count_scale"] == whole["count_scale"] == 1
    np.testing.assert_array_equal(read_snapshot(manifest)[1], expected)
