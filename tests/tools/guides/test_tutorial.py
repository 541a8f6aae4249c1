"""The tutorial works as it is written."""

import csv
import json
import re
import shlex
from pathlib import Path

import pyarrow.parquet as pq
from fastapi.testclient import TestClient
from sklearn.metrics import roc_auc_score

import relflow as rf
from examples import shop
from relflow_tools import create_app
from tests.tools.cli.test_commands import run

PAGE = (Path(__file__).parents[3] / "docs" / "tools" / "tutorial.md").read_text(encoding="utf-8")


def test_the_tutorial_leads_from_csv_files_to_an_answer(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shop.main()
    *commands, serve, curl = map(shlex.split, re.findall(r"^(?:relflow|curl) .*", PAGE, re.MULTILINE))
    for command in commands:
        run(*command[1:])
    assert Path("shop.yaml").read_text().partition("\n")[2] == re.search(r"```yaml\n(.*?)```", PAGE, re.DOTALL)[1]
    model = rf.Model.load(serve[-1])
    assert set(model.schema.fields) == {"country", "orders", "buys_again"}
    test = pq.read_table("records/test.parquet").to_pylist()
    recency = [-min((order["days_ago"] for order in row["orders"]), default=999) for row in test]
    assert model.evaluate(test)["/buys_again"]["auc"] > roc_auc_score([row["buys_again"] for row in test], recency)
    scores = list(csv.DictReader(Path("scores.csv").read_text().splitlines()))
    assert [row["customer_id"] for row in scores[:2]] == ["0000", "0001"]
    assert all(row["buys_again.decision"] == str(float(row["buys_again.probability"]) >= 0.5).lower() for row in scores)
    assert "boosted trees" in Path("report.html").read_text(encoding="utf-8")
    with TestClient(create_app(model)) as client:
        (answer,) = client.post("/predict", json=json.loads(curl[-1])).json()["predictions"]
    assert 0 < answer["buys_again"]["probability"] < 1
