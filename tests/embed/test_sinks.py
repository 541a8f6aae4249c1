"""A snapshot is replaced whole or not at all, and trained vectors are never lost."""

import json
import re
import sys
import threading
import time
from contextlib import closing
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from qdrant_client import QdrantClient, models

import relflow as rf
from relflow_embed import run_embed_train
from relflow_embed.errors import SinkError
from relflow_embed.manifest.spec import ParquetOutput, QdrantOutput, Runtime
from relflow_embed.sinks import check_sink, qdrant, read_snapshot, write_snapshot
from tests.embed.corpus import planted_spec, purity

IDS = pa.array([5, 10**12, -3, 2**63 - 1])
VECTORS = np.random.default_rng(0).normal(scale=3, size=(4, 6)).astype(np.float32)
PARAMS = models.VectorParams(size=1, distance=models.Distance.DOT)


@pytest.fixture
def parquet(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return replace(planted_spec(tmp_path), output=ParquetOutput("token", tmp_path / "out" / "vectors.parquet"))


@pytest.fixture
def embedded(parquet, tmp_path):
    return replace(parquet, output=QdrantOutput("token", "words", path=tmp_path / "out" / "qdrant"))


@pytest.fixture(params=["parquet", "embedded"])
def spec(request):
    return request.getfixturevalue(request.param)


def client_of(spec):
    return closing(QdrantClient(path=str(spec.output.path)))


def collections(spec):
    with client_of(spec) as client:
        return {collection.name for collection in client.get_collections().collections}


def holds(source, ids=IDS, vectors=VECTORS):
    found_ids, found = read_snapshot(source)
    return found_ids.equals(ids) and found.dtype == np.float32 and np.array_equal(found, vectors)


def rescue_file(caught):
    return re.search(r"saved in (.*\.parquet)", str(caught.value))[1]


def break_after(monkeypatch, owner, name):
    real = getattr(owner, name)

    def broken(*arguments, **options):
        real(*arguments, **options)
        monkeypatch.setattr(owner, name, real)
        raise OSError("No space left on device")

    monkeypatch.setattr(owner, name, broken)


@pytest.mark.parametrize("ids", [IDS, pa.array(["007", "7", "", "é"]), pa.array([2**64 - 1, 0, 1, 2], pa.uint64())])
def test_a_snapshot_keeps_the_original_ids_and_the_vectors_unscaled(spec, ids):
    check_sink(spec)
    assert not spec.output.path.parent.exists()
    assert str(spec.output.path) in write_snapshot(spec, ids, VECTORS)
    assert holds(spec.output, ids)


def test_a_second_run_replaces_the_first_whatever_its_shape(spec):
    write_snapshot(spec, IDS, VECTORS)
    check_sink(spec)
    write_snapshot(spec, IDS[1:3], VECTORS[:2, :3])
    assert holds(spec.output, IDS[1:3], VECTORS[:2, :3])


def test_parquet_has_the_run_the_id_and_the_vector(parquet):
    table = pq.read_table(write_snapshot(parquet, IDS, VECTORS))
    assert table.column_names == ["run_id", "token", "vector"]
    assert set(table["run_id"].to_pylist()) == {parquet.runtime.run_id}


def test_a_failing_sink_keeps_the_previous_snapshot_and_rescues_the_vectors(spec, monkeypatch):
    write_snapshot(spec, IDS, VECTORS)
    to_file = isinstance(spec.output, ParquetOutput)
    break_after(monkeypatch, *((pq, "write_table") if to_file else (QdrantClient, "upsert")))
    with pytest.raises(SinkError, match="No space left") as caught:
        write_snapshot(replace(spec, runtime=Runtime("a/b")), IDS, VECTORS * 2)
    assert holds(spec.output)
    assert holds(rescue_file(caught), vectors=VECTORS * 2)
    assert len(list(spec.output.path.parent.iterdir())) == 2
    assert to_file or len(collections(spec)) == 1


def test_a_switch_whose_answer_is_lost_leaves_a_whole_snapshot(embedded, monkeypatch):
    write_snapshot(embedded, IDS, VECTORS)
    break_after(monkeypatch, QdrantClient, "update_collection_aliases")
    with pytest.raises(SinkError, match="saved in"):
        write_snapshot(embedded, IDS, VECTORS * 2)
    assert holds(embedded.output, vectors=VECTORS * 2)


def test_an_unwritable_place_is_refused_early_and_rescued_elsewhere_late(spec):
    spec.output.path.parent.write_text("a file where the folder should be")
    with pytest.raises(SinkError, match=r"Cannot write in .*out"):
        check_sink(spec)
    with pytest.raises(SinkError) as caught:
        write_snapshot(spec, IDS, VECTORS)
    assert holds(rescue_file(caught))


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_vectors_that_are_not_finite_replace_nothing(spec, value):
    write_snapshot(spec, IDS, VECTORS)
    with pytest.raises(SinkError, match="not finite"):
        write_snapshot(spec, IDS, np.where(VECTORS.max() == VECTORS, value, VECTORS))
    assert holds(spec.output)


def test_reading_a_missing_snapshot_names_it_and_creates_nothing(spec):
    with pytest.raises(SinkError, match=re.escape(str(spec.output.path))):
        read_snapshot(spec.output)
    assert not spec.output.path.parent.exists()


def test_reading_another_parquet_file_lists_its_columns(parquet):
    with pytest.raises(SinkError, match="center_token_id"):
        read_snapshot(parquet.pairs.path)


def test_only_our_own_collections_without_an_alias_are_deleted(embedded):
    others = {"words--notes", "words--2-0123abcd"}
    with client_of(embedded) as client:
        for name in (*others, "words--1-0123abcd"):
            client.create_collection(name, PARAMS)
        pin = models.CreateAlias(collection_name="words--2-0123abcd", alias_name="pinned")
        client.update_collection_aliases([models.CreateAliasOperation(create_alias=pin)])
    for _ in range(2):
        write_snapshot(embedded, IDS, VECTORS)
    assert others < collections(embedded)
    assert len(collections(embedded)) == 3


def test_a_folder_in_use_and_a_name_that_is_no_alias_are_refused_early(embedded):
    with client_of(embedded) as client:
        client.create_collection("words", PARAMS)
        with pytest.raises(SinkError, match="Close any other client"):
            check_sink(embedded)
    with pytest.raises(SinkError, match="not an alias"):
        check_sink(embedded)


def test_a_missing_qdrant_extra_names_what_to_install(embedded, monkeypatch):
    monkeypatch.setitem(sys.modules, "qdrant_client", None)
    with pytest.raises(rf.RelflowError, match=r"relflow-embed\[qdrant\]"):
        check_sink(embedded)


def test_a_run_into_qdrant_learns_and_skips_geometry(embedded):
    result = json.dumps(run_embed_train(embedded))
    assert purity(embedded) > 0.9
    assert "loss" in result
    assert "hubness" not in result
    assert "l2_norm" not in result


class Imitation(BaseHTTPRequestHandler):
    """Answers as Qdrant's REST API does, and records the requests."""

    def answer(self):
        server = self.server
        raw = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body, result = json.loads(raw or "{}"), True
        server.requests.append((self.command, self.path, body, len(raw), self.headers["api-key"]))
        if self.path == "/collections":
            result = {"collections": [{"name": name} for name in server.names]}
        elif self.path == "/aliases":
            result = {"aliases": [{"alias_name": "words", "collection_name": server.current}]}
        elif self.path.endswith("/points/count"):
            result = {"count": len(server.tokens) - server.lost}
        elif "/points" in self.path:
            server.tokens += [payload["token"] for payload in body["batch"]["payloads"]]
            result = {"operation_id": 1, "status": "completed"}
        elif "actions" in body:
            server.current = body["actions"][-1]["create_alias"]["collection_name"]
        reply = json.dumps({"result": result, "status": "ok", "time": 0}).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(reply)))
        self.end_headers()
        self.wfile.write(reply)

    do_GET = do_PUT = do_POST = do_DELETE = answer  # noqa: N815


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("WORDS_KEY", "sesame")
    with HTTPServer(("127.0.0.1", 0), Imitation) as server:
        server.names = [f"words--{int(time.time())}-{letter * 8}" for letter in "ab"]
        server.current, server.requests, server.tokens, server.lost = server.names[0], [], [], 0
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def remote(parquet, server):
    url = f"http://127.0.0.1:{server.server_port}"
    return replace(parquet, output=QdrantOutput("token", "words", url=url, api_key_env="WORDS_KEY"))


@pytest.mark.filterwarnings("ignore:Api key is used with an insecure connection")
class TestByUrl:
    def test_uploads_fit_the_limit_and_are_waited_for_before_one_switch(self, remote, server, monkeypatch):
        assert qdrant.REQUEST_BYTES < 32 << 20
        monkeypatch.setattr(qdrant, "REQUEST_BYTES", 20_000)
        ids = pa.array([f"{n}{'é' * n}" for n in range(200)])
        check_sink(remote)
        write_snapshot(remote, ids, np.full((200, 64), -1.2345678e-5, np.float32))
        uploads = [(path, size) for _, path, body, size, _ in server.requests if "batch" in body]
        assert server.tokens == ids.to_pylist()
        assert all("wait=true" in path and size <= 20_000 for path, size in uploads)
        assert {key for *_, key in server.requests} == {"sesame"}
        *_, switch, delete = (request for request in server.requests if request[0] != "GET")
        assert [list(action) for action in switch[2]["actions"]] == [["delete_alias"], ["create_alias"]]
        # The other young collection may be another run's upload.
        assert delete[:2] == ("DELETE", f"/collections/{server.names[0]}")

    def test_a_collection_that_lacks_points_is_not_switched_in(self, remote, server):
        server.lost = 1
        with pytest.raises(SinkError, match="3 of 4 points") as caught:
            write_snapshot(remote, IDS, VECTORS)
        assert server.current == server.names[0]
        assert holds(rescue_file(caught))

    def test_a_missing_key_is_refused_before_any_request(self, remote, server, monkeypatch):
        monkeypatch.delenv("WORDS_KEY")
        with pytest.raises(SinkError, match="WORDS_KEY"):
            check_sink(remote)
        assert server.requests == []
