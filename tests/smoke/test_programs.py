"""The `relflow` program, used with nothing but what the distributions declare.

`nox -s versions` runs these beside tests.txt. They stand in for tests that need gensim or schemathesis, whose own
requirements would lift the versions under test.
"""

import json
import os
import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path
from urllib.request import ProxyHandler, Request, build_opener

import pyarrow.csv
import pytest
import typer.main

import relflow as rf
from examples import shop
from relflow.cli.main import build
from tests.tools.cli.test_commands import run

DOCS = Path(__file__).parents[2] / "docs"
PROGRAM = Path(sys.executable).with_name("relflow")
RECORD = {"country": "FR", "orders": [{"days_ago": 12.5, "channel": "web", "total": 30}]}
ROWS = {
    "customers": [{"customer_id": "0007", "country": "FR"}],
    "orders": [{"order_id": 1, "customer_id": "0007", "placed": "2024-10-12T12:00:00", "channel": "web", "total": 30}],
}


def commands(command, *path):
    yield path
    for name, inner in getattr(command, "commands", {}).items():
        yield from commands(inner, *path, name)


def test_every_command_has_help_and_refuses_an_unknown_flag():
    paths = list(commands(typer.main.get_command(build())))
    assert {("plugins",), ("fit",), ("embed", "fit")} <= set(paths)
    for path in paths:
        assert "Usage" in run(*path, "--help").output
        assert "No such option" in run(*path, "--unheard-of", code=2).output


def test_a_missing_argument_or_flag_is_named():
    assert "Missing argument" in run("fit", code=2).output
    assert "Missing option" in run("export", "shop.relflow", code=2).output


def test_every_datatype_loads():
    listings = json.loads(run("plugins", "--json").stdout)
    assert {listing["error"] for listing in listings} == {None}


@pytest.fixture(scope="module")
def tutorial(tmp_path_factory):
    """The folder in which the tutorial's commands have run, up to the server, and the model was exported."""
    folder, page = tmp_path_factory.mktemp("shop"), (DOCS / "tools" / "tutorial.md").read_text(encoding="utf-8")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        shop.main()
        for line in re.findall(r"^relflow (?!serve)(.*)", page, re.MULTILINE):
            run(*shlex.split(line, comments=True))
        run("export", "shop.relflow", "--out", "shop.onnx", "--data", "records/test.parquet")
    return folder


def test_the_tutorial_leaves_a_report_and_scores(tutorial):
    assert "boosted trees" in (tutorial / "report.html").read_text(encoding="utf-8")
    scores = pyarrow.csv.read_csv(tutorial / "scores.csv")["buys_again.probability"].to_pylist()
    assert 0 < min(scores) < 0.5 < max(scores) < 1


def test_a_server_of_the_export_answers_as_the_model_does(tutorial):
    (expected,) = rf.Model.load(tutorial / "shop.relflow").predict([RECORD], warn=False).to_pylist()
    command = [PROGRAM, "serve", tutorial / "shop.onnx", "--port", "0"]
    with subprocess.Popen(
        command, stderr=subprocess.PIPE, text=True, env=os.environ | {"RELFLOW_TOKEN": "t"}
    ) as server:
        try:
            announced = server.stderr.readline()
            assert announced.startswith("Serving on http://127.0.0.1:")

            def ask(route, body=None):
                headers = {"content-type": "application/json", "authorization": "Bearer t"}
                request = Request(announced.split()[-1] + route, body and json.dumps(body).encode(), headers)
                with build_opener(ProxyHandler({})).open(request, timeout=120) as response:
                    return response.read().decode()

            for route, body in {"/predict": RECORD, "/score": {"at": "2024-10-25", "tables": ROWS}}.items():
                (answer,) = json.loads(ask(route, body))["predictions"]
                chance = answer["buys_again"]["probability"]
                assert chance == pytest.approx(expected["buys_again"]["probability"], abs=1e-4)
            assert "/predict" in json.loads(ask("/openapi.json"))["paths"]
            assert "relflow_requests_total" in ask("/metrics")
            server.send_signal(signal.SIGTERM)
            assert server.wait(60) == 0
        finally:
            server.kill()


def test_baskets_in_a_csv_file_become_vectors(tmp_path):
    baskets = [["tea", "milk", "sugar"], ["nail", "hammer", "saw"], ["pen", "ink", "paper"]] * 200
    lines = (f"{number},{item}\n" for number, basket in enumerate(baskets) for item in basket)
    (tmp_path / "sales.csv").write_text("basket,item\n" + "".join(lines))
    run("embed", "fit", tmp_path / "sales.csv", "--group", "basket", "--column", "item", "--dim", 16, "--out", tmp_path)
    nearest = run("embed", "neighbors", tmp_path / "vectors.parquet", "tea", "--top", 2).stdout
    assert {row["token"] for row in json.loads(nearest)} == {"milk", "sugar"}
