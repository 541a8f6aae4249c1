"""`relflow embed`, from text to an exported file."""

import json
import random
import subprocess
import sys
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from gensim.models import KeyedVectors
from typer.testing import CliRunner

import relflow as rf
from relflow.cli.main import build
from relflow_embed import read_snapshot

VECTORS = np.array([[1, 0], [9, 1 / 3], [1, 1], [0, 0], [-1, 1e-9]], np.float32)


def invoke(*arguments):
    result = CliRunner().invoke(build(), ["embed", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result


def printed(*arguments):
    return json.loads(invoke(*arguments).stdout)


def snapshot_of(folder, tokens):
    vectors = pa.FixedSizeListArray.from_arrays(VECTORS.ravel(), 2)
    pq.write_table(pa.table({"run_id": ["r"] * 5, "token_id": tokens, "vector": vectors}), folder / "v.parquet")
    return folder / "v.parquet"


@pytest.fixture
def manifest(tmp_path):
    rng = random.Random(0)
    lines = [" ".join(f"{topic}{rng.randrange(8)}" for _ in range(8)) for topic in "abcdef" * 50]
    (tmp_path / "text").write_text("\n".join(lines))
    return printed("pairs", tmp_path / "text", "--out", tmp_path, "--subsample", 0)["manifest"]


def test_text_becomes_vectors_whose_neighbours_share_a_topic(manifest, tmp_path):
    result = invoke("train", manifest, "--set", "compute.embed_dim=16", "--set", "runtime.run_id=mine")
    assert json.loads(result.stdout)["run_id"] == "mine"
    assert "100%" in result.stderr
    nearest = printed("neighbors", tmp_path / "vectors.parquet", "a0", "--top", 4)
    assert [row["token"][0] for row in nearest] == ["a"] * 4
    assert printed("neighbors", manifest, "a0", "--top", 4) == nearest


def test_one_command_goes_from_a_csv_to_vectors_that_are_judged_and_updated(tmp_path):
    rng = random.Random(0)
    rows = [f"{order},{'abcdef'[order % 6]}{item}" for order in range(300) for item in rng.sample(range(5), 3)]
    (tmp_path / "orders.csv").write_text("\n".join(["order,sku", *rng.sample(rows, len(rows))]))
    data = (tmp_path / "orders.csv", "--group", "order", "--column", "sku")
    snapshot = printed("fit", *data, "--out", tmp_path / "old", "--dim", 16, "--epochs", 2)["snapshot"]
    compute = printed("train", tmp_path / "old" / "manifest.drtml", "--check")["compute"]
    assert (compute["dim"], compute["epochs"]) == (16, 2)
    scores = printed("evaluate", snapshot, *data, "--k", 4, "--json")["scores"]
    assert [scores[name]["hit_rate"] for name in ("vectors", "cooccurrence")] == pytest.approx([1, 1])
    assert f"{scores['popularity']['hit_rate']:.4f}" in invoke("evaluate", snapshot, *data, "--k", 4).stdout
    assert printed("neighbors", snapshot, "a0", "a1", "b0", "--minus", "b1")[0]["token"][0] == "a"
    assert printed("neighbors", snapshot, "--all", "--out", tmp_path / "all.csv", "--top", 2)["rows"] == 60

    (tmp_path / "more").write_text("a0 a1 a9\n" * 5)
    new = printed("fit", tmp_path / "more", "--baskets", "--out", tmp_path / "new", "--start-from", snapshot)
    (old_ids, _), (ids, vectors) = read_snapshot(snapshot), read_snapshot(new["snapshot"])
    assert (set(ids.to_pylist()), vectors.shape[1]) == ({*old_ids.to_pylist(), "a9"}, 16)


@pytest.mark.parametrize("command", ["pairs", "fit"])
def test_a_table_with_no_flags_is_told_which_it_needs(tmp_path, command):
    (tmp_path / "orders.csv").write_text("order,sku\n1,a\n")
    with pytest.raises(rf.DataError, match=r"--group.*--column"):
        invoke(command, tmp_path / "orders.csv")
    arguments = ["embed", command, str(tmp_path / "orders.csv"), "--group", "order", "--column", "sku"]
    assert "Name the folder" in CliRunner().invoke(build(), arguments).stderr


def test_a_csv_updates_integer_ids_unless_that_would_respell_one(tmp_path):
    snapshot = snapshot_of(tmp_path, [1, 2, 3, 4, 5])
    (tmp_path / "new.csv").write_text("order,sku\n1,2\n1,-9\n")
    arguments = ("fit", tmp_path / "new.csv", "--group", "order", "--column", "sku", "--min-count", 1)
    arguments += ("--start-from", snapshot, "--out", tmp_path / "new")
    assert sorted(read_snapshot(printed(*arguments)["snapshot"])[0].to_pylist()) == [-9, 1, 2, 3, 4, 5]
    (tmp_path / "new.csv").write_text("order,sku\n1,2\n1,003\n")
    with pytest.raises(rf.DataError, match="'003', and the ids must be integers"):
        invoke(*arguments)


def test_words_of_any_script_are_printed_as_they_are_spelled(tmp_path):
    assert '"кот"' in invoke("neighbors", snapshot_of(tmp_path, ["a", "кот", "b", "c", "d"]), "a").stdout


def test_fit_refuses_a_wrong_setting_before_it_counts(tmp_path):
    with pytest.raises(rf.RelflowError, match="embed_dim"):
        invoke("fit", tmp_path / "absent", "--out", tmp_path / "out", "--dim", 0)
    assert not (tmp_path / "out").exists()


def test_check_validates_without_training(manifest, tmp_path):
    assert printed("train", manifest, "--check", "--set", "compute.embed_dim=3")["compute"]["dim"] == 3
    assert not (tmp_path / "vectors.parquet").exists()
    with pytest.raises(rf.RelflowError, match="embed_dim"):
        invoke("train", manifest, "--check", "--set", "compute.embed_dim=0")


def test_neighbours_are_ranked_by_cosine_and_keep_integer_ids(tmp_path):
    snapshot = snapshot_of(tmp_path, [-3, 10**12, 5, 6, 7])
    nearest = printed("neighbors", snapshot, "--", -3)
    assert [row["token"] for row in nearest] == [10**12, 5, 6, 7]
    assert [row["similarity"] for row in nearest[1:]] == pytest.approx([0.5**0.5, 0, -1])
    with pytest.raises(rf.DataError, match="no token '8'"):
        invoke("neighbors", snapshot, 8)


@pytest.mark.parametrize("flags", [[], ["--binary"]])
def test_gensim_loads_an_export_exactly_whatever_the_tokens_hold(tmp_path, flags):
    tokens = ["new york", "new%20york", "a\nb\u00a0", "100%", ""]
    assert printed("export", snapshot_of(tmp_path, tokens), "--out", tmp_path / "w", *flags)["escaped_tokens"] == 3
    loaded = KeyedVectors.load_word2vec_format(tmp_path / "w", binary=bool(flags))
    assert [unquote(key) for key in loaded.index_to_key] == tokens
    np.testing.assert_array_equal(loaded.vectors, VECTORS)


def test_an_export_cannot_overwrite_its_snapshot(tmp_path):
    snapshot = snapshot_of(tmp_path, list("abcde"))
    with pytest.raises(rf.RelflowError, match="would overwrite"):
        invoke("export", snapshot, "--out", snapshot)


def test_registering_the_commands_imports_nothing_heavy():
    heavy = {"numpy", "pyarrow", "numba", "duckdb", "torch"}
    code = f"import sys, relflow_embed.cli; print(*{heavy} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "\n"
