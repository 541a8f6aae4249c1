"""The server answers as `model.predict` does, and turns bad requests away one at a time."""

import datetime
import decimal
import json
import os
import random
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import httpx
import pyarrow as pa
import pytest
import schemathesis
from hypothesis import HealthCheck, given, settings
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import response_schema_conformance

import relflow as rf
from relflow_tools.serve import Limits, create_app, serve
from relflow_tools.serve.server import server_of

JSON = {"content-type": "application/json"}
ARROW = {"content-type": "application/vnd.apache.arrow.stream"}
HEAD = b"POST /predict HTTP/1.1\r\nhost: localhost\r\n"
ROWS = [
    {
        "shop": n % 4,
        "age": n,
        "member": n % 2,
        "seen at": datetime.datetime(2024, 1, 1 + n),
        "orders": [{"sku": "ab"[n % 2], "price": n / 2}] * (n % 3),
        "returns": n % 3 > 0,
    }
    for n in range(24)
]
RECORDS = [row | {"seen at": row["seen at"].isoformat()} for row in ROWS]
GOOD = RECORDS[1]


def trained(rows=ROWS, preprocess=None, **fields):
    model = rf.Model.xs(**fields, returns=rf.Boolean(mask=True))
    return model.fit(rows, None, preprocess=preprocess, max_epochs=1, enable_progress_bar=False)


@pytest.fixture(scope="module")
def model():
    orders = rf.Branch(length=4, sku=rf.Category, price=rf.Number)
    return trained(shop=rf.Category, age=rf.Number, member=rf.Boolean, orders=orders, **{"seen at": rf.DateParts})


@contextmanager
def running(model, timeout=30, **options):
    server = server_of(create_app(model, **options), timeout)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        try:
            with httpx.Client(base_url=url, trust_env=False, verify=False, timeout=60) as client:
                yield client
        finally:
            server.should_exit = True
            thread.join()


@pytest.fixture(scope="module")
def client(model):
    with running(model, limits=Limits(max_bytes=100_000, max_depth=8, max_rows=50)) as client:
        yield client


@contextmanager
def held(model, monkeypatch, **options):
    """A server whose model waits for the event."""
    with running(model, **options) as client, ThreadPoolExecutor(8) as pool:
        release, predict = threading.Event(), model.predict
        monkeypatch.setattr(model, "predict", lambda *args, **kwargs: release.wait(60) and predict(*args, **kwargs))

        def post(record):
            before = metric(client, "relflow_queue")
            future = pool.submit(client.post, "/predict", json=record)
            while metric(client, "relflow_queue") == before and not future.done():
                time.sleep(0.01)
            return future

        try:
            yield client, post, release
        finally:
            release.set()


def metric(client, name):
    return next(float(line.split()[1]) for line in client.get("/metrics").text.splitlines() if line.startswith(name))


def chances(response):
    assert response.status_code == 200, response.text
    return [each["returns"]["probability"] for each in response.json()["predictions"]]


def expected(model, rows, **steps):
    return pytest.approx(model.predict(rows, **steps).flatten()["returns.probability"].to_pylist(), abs=1e-5)


def arrow(table, new=pa.ipc.new_stream, compression=None):
    sink = pa.BufferOutputStream()
    with new(sink, table.schema, options=pa.ipc.IpcWriteOptions(compression=compression)) as writer:
        writer.write_table(table)
    return sink.getvalue().to_pybytes()


def connect(port):
    return socket.create_connection(("127.0.0.1", port), timeout=60)


def test_each_form_of_json_gets_the_models_answer(client, model):
    assert chances(client.post("/predict", json=GOOD)) == expected(model, ROWS[1:2])
    assert chances(client.post("/predict", json=RECORDS)) == expected(model, ROWS)
    assert chances(client.post("/predict", json={"records": RECORDS})) == expected(model, ROWS)
    assert chances(client.post("/predict", json=[])) == []


@pytest.mark.parametrize(
    "change", [{"age": 3.5}, {"shop": 2**60}, {"age": 1e25}, {"age": None}, {"shop": 99}, {"id": "[" * 20 + '\\"'}]
)
def test_fractions_nulls_new_labels_and_other_keys_are_taken(client, model, change):
    before = expected(model, ROWS)
    assert chances(client.post("/predict", json=GOOD | change)) == expected(model, [ROWS[1] | change])
    assert chances(client.post("/predict", json=RECORDS)) == before


def test_integer_past_64_bits_is_a_number(client, model):
    assert chances(client.post("/predict", json=GOOD | {"age": 10**25})) == expected(model, [ROWS[1] | {"age": 1e25}])


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"shop": "3"}, "/shop"),
        ({"shop": 3.5}, "/shop"),
        ({"shop": 3.0}, "/shop"),
        ({"shop": 2**63}, "/shop"),
        ({"age": True}, "/age"),
        ({"age": "3"}, "/age"),
        ({"age": float("nan")}, "/age"),
        ({"age": 10**400}, "/age"),
        ({"member": 2}, "/member"),
        ({"seen at": "01/02/2024"}, "/seen at"),
        ({"seen at": "2024-01-02T00:00:00+02:00"}, "/seen at"),
        ({"seen at": 20240102}, "/seen at"),
        ({"orders": {"sku": "a", "price": 1}}, "/orders"),
        ({"orders": [{"sku": "a", "prize": 1}]}, "/orders/0/price"),
        ({"orders": [{"sku": "\ud800", "price": 1}]}, "/orders/0/sku"),
    ],
)
def test_bad_value_is_refused_by_name(client, change, named):
    response = client.post("/predict", content=json.dumps(GOOD | change), headers=JSON)
    assert (response.status_code, response.json()["detail"].split(":")[0]) == (422, named)


@pytest.mark.parametrize(
    ("body", "status", "said"),
    [
        (b"", 422, "not JSON"),
        (b"\xff", 422, "not JSON"),
        (b"9" * 5000, 422, "not JSON"),
        (b"[null]", 422, "Record 0"),
        (b'{"age": 1, "age": 2}', 422, "'age'"),
        (b"[" * 9 + b"]" * 9, 422, "--max-depth"),
        (b"[" * 90_000, 422, "--max-depth"),
        (json.dumps([GOOD] * 51), 422, "--max-rows"),
        (b" " * 100_001, 413, "--max-bytes"),
        ([b" " * 60_000] * 2, 413, "--max-bytes"),
    ],
    ids=range(10),
)
def test_bad_body_is_refused_with_its_cause(client, body, status, said):
    response = client.post("/predict", content=iter(body) if isinstance(body, list) else body, headers=JSON)
    assert response.status_code == status
    assert said in response.json()["detail"]


@pytest.mark.parametrize(("new", "compression"), [(pa.ipc.new_stream, None), (pa.ipc.new_file, "zstd")])
def test_arrow_is_answered_in_arrow_or_as_asked(client, model, new, compression):
    table = pa.Table.from_pylist(ROWS)
    table = table.set_column(0, "shop", table["shop"].dictionary_encode())
    body = arrow(table.append_column("note", pa.array(["a" * 20] * 24, pa.string_view())), new, compression)
    answer = pa.ipc.open_stream(client.post("/predict", content=body, headers=ARROW).content).read_all()
    assert answer.flatten()["returns.probability"].to_pylist() == expected(model, ROWS)
    response = client.post("/predict", content=body, headers=ARROW | {"accept": "application/json"})
    assert chances(response) == expected(model, ROWS)


def test_arrow_that_expands_past_the_limit_is_refused(client):
    nulls = pa.ListArray.from_arrays([0, 10**6], pa.nulls(10**6))
    repeated = pa.DictionaryArray.from_arrays([0] * 40, ["a" * 10_000])
    views = pa.array(["a" * 10_000], pa.string_view()).buffers()
    viewed = pa.Array.from_buffers(pa.string_view(), 40, [None, pa.py_buffer(bytes(views[1])[:16] * 40), views[2]])
    for column, compression in ((["a" * 10**6], "zstd"), (nulls, None), (repeated, None), (viewed, None)):
        body = arrow(pa.table({"shop": column}), compression=compression)
        assert len(body) < 100_000
        assert client.post("/predict", content=body, headers=ARROW).status_code == 413


def test_damaged_arrow_is_never_a_server_error(client):
    chance, table = random.Random(0), pa.Table.from_pylist(ROWS[:3])
    for compression in (None, "lz4") * 75:
        body = bytearray(arrow(table, compression=compression))
        body[chance.randrange(len(body))] = chance.randrange(256)
        assert client.post("/predict", content=bytes(body), headers=ARROW).status_code in (200, 413, 422)


def test_bad_request_leaves_its_batch_alone(model, monkeypatch):
    alone = [expected(model, [row]) for row in ROWS[:4]]
    with held(model, monkeypatch) as (client, post, release):
        sent = [post(each) for each in (*RECORDS[:2], GOOD | {"member": 2}, GOOD | {"age": "x"}, *RECORDS[2:4])]
        release.set()
        responses = [each.result() for each in sent]
        assert metric(client, "relflow_batch_rows_count") == 2
    assert [chances(each) for each in responses[:2] + responses[4:]] == alone
    assert [(each.status_code, each.json()["detail"][:4]) for each in responses[2:4]] == [(422, "/mem"), (422, "/age")]


def test_full_queue_answers_503_and_recovers(model, monkeypatch):
    with held(model, monkeypatch, limits=Limits(max_queue=2)) as (client, post, release):
        sent = [post(GOOD) for _ in range(3)]
        assert client.get("/health").status_code == 200
        release.set()
        assert [each.result().status_code for each in sent] == [200, 200, 503]
        assert client.post("/predict", json=GOOD).status_code == 200


def test_stalled_client_is_dropped(model):
    with running(model, 0.3, limits=Limits(timeout=0.3)) as client:
        for start, reply in ((b"", b""), (HEAD, b""), (HEAD + b"content-length: 9\r\n\r\n{", b"HTTP/1.1 408")):
            with connect(client.base_url.port) as stalled:
                stalled.sendall(start)
                assert stalled.recv(12) == reply


def test_token_is_checked_before_the_body_is_read(model):
    with running(model, token="s3cret") as client, connect(client.base_url.port) as raw:
        raw.sendall(HEAD + b"authorization: Bearer \xff\r\ncontent-length: 9\r\n\r\n")
        assert raw.recv(12) == b"HTTP/1.1 401"
        assert [client.get(path).status_code for path in ("/health", "/metrics", "/openapi.json")] == [200, 401, 401]
        assert client.post("/predict", json=GOOD, headers={"authorization": "Bearer s3cret"}).status_code == 200
    with pytest.raises(rf.SchemaError, match="token is empty"):
        create_app(model, token="")


def test_steps_are_required_and_run_on_each_request():
    def halve(table):
        return table.append_column("half", pa.array([each / 2 for each in table["records"].to_pylist()]))

    @rf.postprocess(columns=["id"])
    def stamp(table):
        added = {"on": datetime.date(2024, 1, 2), "due": decimal.Decimal("1.50"), "raw": b"\xff", "x": float("nan")}
        return table.append_column("added", pa.array([added] * len(table)))

    rows = [{"records": n, "returns": n > 3} for n in range(8)]
    model = trained(rows, halve, half=rf.Number)
    with pytest.raises(rf.SchemaError, match="halve"):
        create_app(model)
    with running(model, preprocess=halve, postprocess=stamp) as client:
        response = client.post("/predict", json={"records": 3, "id": "007"})
    assert chances(response) == expected(model, rows[3:4], preprocess=halve)
    [answer] = response.json()["predictions"]
    assert (answer["id"], answer["added"]) == ("007", {"on": "2024-01-02", "due": "1.50", "raw": "_w==", "x": None})


def test_description_has_the_real_fields_and_an_example_that_works(client):
    described = client.get("/openapi.json").json()
    record, prediction = (described["components"]["schemas"][name] for name in ("Record", "Prediction"))
    assert set(record["required"]) == set(GOOD) - {"returns"}
    assert [record["properties"][name]["anyOf"][0]["type"] for name in ("shop", "age")] == ["integer", "number"]
    assert "probability" in prediction["properties"]["returns"]["anyOf"][0]["properties"]
    example = described["paths"]["/predict"]["post"]["requestBody"]["content"]["application/json"]["example"]
    assert len(chances(client.post("/predict", json=example))) == 1
    assert client.get("/docs").status_code == 404


def test_description_has_durations_as_text_or_seconds_in_records_and_as_seconds_in_answers():
    rows = [{"wait": datetime.timedelta(seconds=n), "trip": datetime.timedelta(minutes=n)} for n in range(8)]
    model = rf.Model.xs(d_model=8, wait=rf.Number, trip=rf.Number(mask=True))
    model.fit(rows, None, max_epochs=1, enable_progress_bar=False)
    schemas = create_app(model).openapi_schema["components"]["schemas"]
    text, number, null = {"type": "string", "format": "duration"}, {"type": "number"}, {"type": "null"}
    assert schemas["Record"]["properties"]["wait"] == {"anyOf": [text, number, null]}
    assert schemas["Prediction"]["properties"]["trip"]["anyOf"][0]["properties"]["value"] == {"anyOf": [number, null]}


def test_schemathesis_finds_no_server_error(client):
    operation = schemathesis.openapi.from_dict(client.get("/openapi.json").json())["/predict"]["POST"]
    valid, invalid = (operation.as_strategy(generation_mode=mode) for mode in schemathesis.GenerationMode)

    @settings(max_examples=40, suppress_health_check=list(HealthCheck))
    @given(valid | invalid)
    def check(case):
        case.call_and_validate(base_url=str(client.base_url), checks=[not_a_server_error, response_schema_conformance])

    check()


def test_port_in_use_is_a_plain_error(client, model):
    with pytest.raises(rf.SchemaError, match=r"in use.*--port"):
        serve(model, port=client.base_url.port)


def test_sigterm_answers_the_request_in_hand_and_exits_0(model, tmp_path):
    model.save(tmp_path / "model")
    command = [Path(sys.executable).with_name("relflow"), "serve", tmp_path / "model", "--port", "0"]
    body = json.dumps(GOOD).encode()
    with subprocess.Popen(
        command, stderr=subprocess.PIPE, text=True, env=os.environ | {"RELFLOW_TOKEN": "t"}
    ) as server:
        try:
            address, _, port = server.stderr.readline().rpartition(":")
            assert address == "Serving on http://127.0.0.1"
            with connect(int(port)) as idle, connect(int(port)) as raw:
                raw.sendall(HEAD + b"authorization: Bearer t\r\nexpect: 100-continue\r\n")
                raw.sendall(b"content-length: %d\r\n\r\n" % len(body))
                assert raw.recv(100).startswith(b"HTTP/1.1 100")
                server.send_signal(signal.SIGTERM)
                assert idle.recv(1) == b""
                raw.sendall(body)
                assert raw.recv(12) == b"HTTP/1.1 200"
            assert server.wait(60) == 0
        finally:
            server.kill()
