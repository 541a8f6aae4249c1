"""The guide to deploying works as it is written, and the server holds its caps and leaves no process behind."""

import hashlib
import json
import os
import re
import shlex
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, chdir, contextmanager, suppress
from pathlib import Path

import httpx
import pyarrow as pa
import pytest

import relflow as rf
from examples import shop
from relflow_tools import Limits, export
from tests.tools.cli.test_commands import run
from tests.tools.guides.test_tutorial import PAGE as TUTORIAL
from tests.tools.serve import test_serving as serving
from tests.tools.serve.test_serving import GOOD, HEAD, RECORDS, ROWS, chances, connect, expected, metric, running

model = serving.model
PAGE = (Path(__file__).parents[3] / "docs" / "deploying.md").read_text(encoding="utf-8")
RECORD = {"country": "FR", "orders": [{"days_ago": 12.5, "channel": "web", "total": 30.0}]}


def typed(program):
    return [shlex.split(each)[1:] for each in re.findall(rf"^{program} (?:[^'\n]|'[^']*')*", PAGE, re.MULTILINE)]


def until(holds):
    deadline = time.monotonic() + 60
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def processes(group):
    """Those of a process group that still run."""
    found = []
    for file in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            state, _, its_group = file.read_text().rpartition(")")[2].split()[:3]
            found += [int(file.parent.name)] if int(its_group) == group and state != "Z" else []
    return found


@contextmanager
def served(*arguments):
    command = [Path(sys.executable).with_name("relflow"), *arguments, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True) as server:
        try:
            line = server.stderr.readline()
            assert line.startswith("Serving on http://127.0.0.1:"), line
            # Each request has its own connection, and so may meet any worker.
            with httpx.Client(
                base_url=line.split()[-1], trust_env=False, verify=False, timeout=60, headers={"connection": "close"}
            ) as client:
                yield server, client
            until(lambda: not processes(server.pid))
        finally:
            with suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)


@pytest.fixture(scope="module")
def exported(model, tmp_path_factory):
    path = tmp_path_factory.mktemp("served") / "m.onnx"
    export(model, path)
    return path


def test_the_guide_leads_from_the_export_to_a_health_check(tmp_path):
    with chdir(tmp_path):
        shop.main(60)
        Path("shop.yaml").write_text(re.search(r"```yaml\n(.*?)```", TUTORIAL, re.DOTALL)[1])
        run("nest", "shop.yaml", "--out", "records")
        run("nest", "shop.yaml", "--at", "2024-10-25", "--out", "today.parquet")
        run("fit", "records", "--out", "shop.relflow", "--epochs", 1)
        *commands, serve = typed("relflow")
        for command in commands:
            run(*command)
        assert len(Path("scores.csv").read_text().splitlines()) == 61
        [wanted] = rf.Model.load("shop.relflow").predict([RECORD]).flatten()["buys_again.probability"].to_pylist()
        with served(*serve) as (server, client):
            answers = {}
            for curl in typed("curl"):
                path = next(each for each in curl if each.startswith("localhost")).removeprefix("localhost:8000")
                answers[path] = client.post(path, json=json.loads(curl[-1])) if "--json" in curl else client.get(path)
                assert answers[path].status_code == 200, answers[path].text
            [whole], [raw] = (answers[path].json()["predictions"] for path in ("/predict", "/score"))
            assert [each["buys_again"]["probability"] for each in (whole, raw)] == pytest.approx([wanted] * 2, abs=1e-4)
            assert raw["customer_id"] == "0007"
            assert "/score" in client.get("/openapi.json").json()["paths"]
            for body in ({"at": "2024-10-25", "tables": {"customers": "customers.csv", "orders": []}}, {"at": 1}, []):
                assert client.post("/score", json=body).status_code == 422

            with ThreadPoolExecutor(4) as pool:
                assert {
                    each.status_code for each in pool.map(lambda _: client.post("/predict", json=RECORD), range(40))
                } == {200}
            assert {metric(client, 'relflow_requests_total{status="200"}') for _ in range(6)} == {42}
            assert metric(client, "relflow_workers") == 2
            identity = hashlib.sha256(Path("shop.onnx").read_bytes()).hexdigest()
            refused = client.get("/nowhere"), client.post("/predict", json={})
            assert {each.headers["relflow-model"] for each in (*answers.values(), *refused)} == {identity}
            assert not any("libtorch" in Path(f"/proc/{pid}/maps").read_text() for pid in processes(server.pid))

            body = json.dumps(RECORD).encode()
            with connect(client.base_url.port) as slow:
                slow.sendall(HEAD + b"expect: 100-continue\r\ncontent-length: %d\r\n\r\n" % len(body))
                assert slow.recv(100).startswith(b"HTTP/1.1 100")
                os.killpg(server.pid, signal.SIGINT)  # As a terminal sends Ctrl-C.
                time.sleep(0.3)
                slow.sendall(body)
                assert slow.recv(12) == b"HTTP/1.1 200"
            assert server.wait(60) == 0
            assert "Traceback" not in server.stderr.read()


@pytest.mark.parametrize(("victim", "number", "code"), [(0, "SIGTERM", 0), (0, "SIGKILL", -9), (1, "SIGKILL", 1)])
def test_no_worker_outlives_the_server(exported, victim, number, code):
    with served("serve", exported, "--workers", "2") as (server, client):
        assert client.post("/predict", json=GOOD).status_code == 200
        workers = [pid for pid in processes(server.pid) if "spawn_main" in Path(f"/proc/{pid}/cmdline").read_text()]
        assert len(workers) == 2
        os.kill([server.pid, *workers][victim], getattr(signal, number))
        assert server.wait(60) == code


def test_exported_file_is_answered_as_its_model_is(model, exported):
    changes = [{}, {"age": 3.5}, {"age": 2**70}, {"age": None}, {"shop": 99}, {"orders": [{}, None]}, {"orders": None}]
    changes += [{"age": "3"}, {"shop": 1.5}, {"member": 2}, {"orders": [{"prise": 1}]}]
    with running(exported) as client, running(model) as saved:
        for change in changes:
            one, other = (each.post("/predict", json=GOOD | change) for each in (client, saved))
            assert one.status_code == other.status_code, change
            assert chances(one) == pytest.approx(chances(other), abs=1e-5) if one.is_success else one.text == other.text
        assert chances(client.post("/predict", json=RECORDS)) == expected(model, ROWS)
        assert chances(client.post("/predict", json=[])) == []
        table = serving.arrow(pa.Table.from_pylist(ROWS))
        headers = serving.ARROW | {"accept": "application/json"}
        assert chances(client.post("/predict", content=table, headers=headers)) == expected(model, ROWS)
        assert client.get("/openapi.json").json() == saved.get("/openapi.json").json()
        assert "relflow nest" in client.post("/score", json={"at": 1, "tables": {}}).json()["detail"]
        client.get("/metrics")
        client.post("/predict", json=[each | {"age": 1e6} for each in RECORDS])
        assert metric(client, 'relflow_unlike_training_total{field="/age"}') == len(RECORDS)


def test_connection_past_the_cap_is_refused_and_the_others_are_served(exported):
    with running(exported, limits=Limits(max_connections=2)) as client:
        assert client.get("/health").status_code == 200
        with connect(client.base_url.port), connect(client.base_url.port) as third:
            assert re.match(rb"HTTP/1.1 503.*relflow-model.*--max-connections", third.recv(1000), re.DOTALL)
            assert client.post("/predict", json=GOOD).status_code == 200
            assert metric(client, "relflow_refused_connections_total") == 1


def test_unfinished_uploads_share_one_cap_and_give_it_back(exported):
    start = HEAD + b"content-length: 1000\r\n\r\n" + b" " * 600
    with running(exported, limits=Limits(max_bytes=1000, max_upload_bytes=1500)) as client:
        with ExitStack() as stack:
            for held in (600, 1200):
                stack.enter_context(connect(client.base_url.port)).sendall(start)
                until(lambda held=held: metric(client, "relflow_upload_bytes") == held)
            (third := stack.enter_context(connect(client.base_url.port))).sendall(start)
            assert third.recv(12) == b"HTTP/1.1 503"
            assert client.post("/predict", json=GOOD).status_code == 200
        until(lambda: metric(client, "relflow_upload_bytes") == 0)
