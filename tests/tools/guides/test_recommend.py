"""The guide to recommending products works as it is written."""

import csv
import re
import shlex
from collections import Counter, defaultdict
from pathlib import Path

import pyarrow.parquet as pq

import relflow as rf
from examples import grocer
from tests.tools.cli.test_commands import run

PAGE = (Path(__file__).parents[3] / "docs" / "recommend.md").read_text(encoding="utf-8")


def lists_in(name):
    found = defaultdict(list)
    for row in csv.DictReader(Path(name).read_text().splitlines()):
        found[row["customer_id"]].append(row["label"])
        assert int(row["rank"]) == len(found[row["customer_id"]])
    return found


def test_the_guide_leads_from_a_csv_file_to_personal_lists(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    grocer.main()
    spec, schema, line = re.findall(r"```yaml\n(.*?)```", PAGE, re.DOTALL)
    Path("grocer.yaml").write_text(spec)
    Path("schema.yaml").write_text(schema)
    Path("new.yaml").write_text("".join(schema.splitlines(keepends=True)[:-1]) + line)
    printed = [run(*shlex.split(each)).stdout for each in re.findall(r"^relflow (.*)", PAGE, re.MULTILINE)]
    assert any("Without any of the items that hold it" in each for each in printed)
    assert "<th>buy it again</th>" in Path("report.html").read_text(encoding="utf-8")

    test = [row for row in pq.read_table("records/test.parquet").to_pylist() if row["next_skus"]]
    best = {sku for sku, _ in Counter(sku for row in test for sku in row["next_skus"]).most_common(10)}
    same_for_all = sum(len(best & set(row["next_skus"])) / len(row["next_skus"]) for row in test) / len(test)
    assert rf.Model.load("grocer.relflow").evaluate(test)["/next_skus"]["all_recall_at_10"] > 2 * same_for_all

    top, new = lists_in("top10.csv"), lists_in("new10.csv")
    for row in pq.read_table("today.parquet").to_pylist():
        seen = {line["sku"] for basket in row["baskets"] for line in basket["lines"]}
        assert len(set(top[row["customer_id"]])) == len(set(new[row["customer_id"]]) - seen) == 10
        assert seen & set(top[row["customer_id"]])
