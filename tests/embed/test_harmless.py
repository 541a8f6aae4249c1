"""No command replaces a user's file, leaves half an update, or prints a password."""

import signal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from typer.testing import CliRunner

import relflow as rf
import relflow_embed as embed
from relflow.cli.main import build
from relflow_embed import lookup, run
from tests.embed.corpus import planted
from tests.embed.manifests import manifest_for, train

SPRING = [["tea", "milk", "sugar"], ["nail", "hammer", "saw"]] * 20
SUMMER = [["tea", "milk", "honey"], ["nail", "hammer", "glue"]] * 20
FOUR = ["counts.parquet", "manifest.drtml", "pairs.parquet", "vectors.parquet"]


def fit(data, folder, **options):
    return embed.fit(data, folder, **{"baskets": True, "dim": 8, "epochs": 4} | options)


def contents(folder):
    return {path.name: path.is_file() and path.read_bytes() for path in folder.iterdir()}


def interrupt(done):
    if done > 0.5:
        raise KeyboardInterrupt


@pytest.mark.parametrize("name", [*FOUR, "vectors.parquet.checkpoint"])
@pytest.mark.parametrize("earlier_run", [False, True])
def test_fit_refuses_a_users_file_under_any_of_its_names(tmp_path, name, earlier_run):
    if earlier_run:
        fit(SPRING, tmp_path)
    pq.write_table(pa.table({"token_id": ["tea"], "count": [7]}), tmp_path / name)
    mine = (tmp_path / name).read_bytes()
    with pytest.raises(rf.RelflowError, match=f"{name} exists"):
        fit(SUMMER, tmp_path)
    assert (tmp_path / name).read_bytes() == mine


def test_pairs_made_elsewhere_are_not_replaced(tmp_path):
    manifest_for(tmp_path, *planted())
    before = contents(tmp_path)
    with pytest.raises(rf.DataError, match=r"pairs\.parquet exists"):
        embed.make_pairs(SPRING, tmp_path)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("baskets", [False, True])
def test_the_unmarked_files_of_earlier_releases_are_replaced(tmp_path, baskets):
    fit(SPRING, tmp_path, baskets=baskets)
    for name in ("pairs.parquet", "counts.parquet"):
        pq.write_table(pq.read_table(tmp_path / name).replace_schema_metadata(), tmp_path / name)
    manifest = tmp_path / "manifest.drtml"
    manifest.write_text(manifest.read_text().partition("\n")[2])
    assert "honey" in embed.read_snapshot(fit(SUMMER, tmp_path)["snapshot"])[0].to_pylist()


@pytest.mark.parametrize("name", ["out.txt", "out.bin", "out.csv", "out.parquet"])
def test_exports_and_neighbors_replace_only_their_like(tmp_path, name):
    snapshot, out = fit(SPRING, tmp_path)["snapshot"], tmp_path / name

    def write():
        if out.suffix in (".csv", ".parquet"):
            return embed.write_neighbors(snapshot, out)
        return lookup.export(snapshot, out, binary=out.suffix == ".bin")

    assert write() == write()
    others = [b"1 2\ntea 0.1 0.2\n", b"1 2\ntea " + np.float32([0.1, 0.2]).tobytes(), b"token,rank\ntea,1\n"]
    for mine in (*others, (tmp_path / "counts.parquet").read_bytes()):
        out.write_bytes(mine)
        with pytest.raises(rf.RelflowError, match=f"{name} exists"):
            write()
        assert out.read_bytes() == mine


def test_an_interrupted_update_in_place_leaves_all_old_and_resumes_to_all_new(tmp_path):
    snapshot = fit(SPRING, tmp_path)["snapshot"]
    old = contents(tmp_path)
    with pytest.raises(KeyboardInterrupt):
        fit(SUMMER, tmp_path, start_from=snapshot, progress=interrupt)
    assert contents(tmp_path) == old
    with pytest.raises(KeyboardInterrupt):
        fit(SUMMER, tmp_path, start_from=snapshot, progress=interrupt, overrides=["runtime.checkpoint.seconds=1e-9"])
    assert old.items() < contents(tmp_path).items()
    result = train(tmp_path / "manifest.drtml", "--resume")
    assert (result["new_tokens"], result["resumed_pairs"] > 0) == (2, True)
    assert sorted(contents(tmp_path)) == FOUR
    assert not old.items() & contents(tmp_path).items()


def test_ctrl_c_just_after_the_vectors_are_written_leaves_all_new(tmp_path, monkeypatch):
    snapshot = fit(SPRING, tmp_path)["snapshot"]
    old, write = contents(tmp_path), run.write_snapshot
    monkeypatch.setattr(run, "write_snapshot", lambda *given: (write(*given), signal.raise_signal(signal.SIGINT)))
    with pytest.raises(KeyboardInterrupt):
        fit(SUMMER, tmp_path, start_from=snapshot)
    assert sorted(contents(tmp_path)) == FOUR
    assert not old.items() & contents(tmp_path).items()


@pytest.mark.parametrize("keys", ["url: 'URL'", "url: 'URL", "url: 'URL', kind: 'URL'", "url: ['URL'}"])
def test_a_password_in_a_url_is_never_printed(tmp_path, keys):
    keys = keys.replace("URL", "http://ann:hunter2@127.0.0.1:6333")
    kind = "" if "kind" in keys else "kind: vector_vocab, "
    output = f"outputs.vectors={{{kind}uniq: id, backend: qdrant, collection: words, {keys}}}"
    manifest = manifest_for(tmp_path, *planted())
    result = CliRunner().invoke(build(), ["embed", "train", str(manifest), "--check", "--set", output])
    said = result.output + str(result.exception)
    assert "outputs.vectors" in said or "127.0.0.1" in said
    assert "hunter2" not in said
