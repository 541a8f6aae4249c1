"""predict, explain and report on targets that rank labels."""

import csv
import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import relflow as rf
from relflow_tools import explain, predict, report
from relflow_tools.explain import records
from tests.tools.cli.test_commands import run

SKUS = ["=A1", *(f"p{n}" for n in range(19))]


def customers(count):
    random, rows = np.random.default_rng(0), []
    for number in range(count):
        skus = random.choice(SKUS, 4).tolist()
        baskets = [{"lines": [{"sku": sku} for sku in part], "best": part[0]} for part in (skus[:2], skus[2:])]
        rows.append({"id": number, "baskets": baskets, "next": skus, "size": 1.0 * number})
    return rows


def holding(*baskets):
    return {"id": 0, "baskets": [{"lines": [{"sku": sku} for sku in skus], "best": None} for skus in baskets]}


def whole(model, row):
    """The probability of every label, from a ranking with room for all."""
    with model.override("/next", topk=1000):
        return {each["value"]: each["probability"] for each in model.predict([row])["next"][0].as_py()["members"]}


ROWS = customers(200)


@pytest.fixture(scope="module")
def model():
    lines = rf.Branch(length=4, sku=rf.Category(vocabulary="sku"))
    baskets = rf.Branch(length=2, lines=lines, best=rf.Category(mask=True, vocabulary="sku", topk=2))
    targets = {"next": rf.Set(mask=True, vocabulary="sku", topk=2), "size": rf.Number(mask=True)}
    model = rf.Model.xs(d_model=16, batch_size=16, baskets=baskets, **targets)
    return model.fit(ROWS, None, max_epochs=4, enable_progress_bar=False)


@pytest.fixture
def files(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model.save("m")
    pq.write_table(pa.Table.from_pylist(ROWS[:40]), "d.parquet")


def test_each_ranked_label_is_a_row_and_stays_text(model, files):
    result = run("predict", "m", "d.parquet", "--ranked", "next", "--retain", "who=id", "--out", "p.csv", "--json")
    expected = [
        (str(number), str(rank), each["value"].replace("=", "'="), pytest.approx(each["probability"], abs=1e-6))
        for number, output in enumerate(model.predict(ROWS[:40])["next"].to_pylist())
        for rank, each in enumerate(output["members"], 1)
    ]
    with Path("p.csv").open(newline="") as file:
        header, *rows = csv.reader(file)
    assert header == ["who", "rank", "label", "probability"]
    assert [(*row[:3], float(row[3])) for row in rows] == expected
    assert "'=A1" in {row[2] for row in rows}
    assert json.loads(result.stdout)["rows"] == 80


def test_labels_ranked_in_a_list_say_which_row_and_item_they_are_of(model, tmp_path):
    rows = [holding(["p1"], ["p2"], ["p3"]), holding(), *ROWS[:20]]
    expected = [
        {"row": number, "baskets": place, "rank": rank, "label": each["value"], "probability": each["probability"]}
        for number, baskets in enumerate(model.predict(rows)["baskets"].to_pylist())
        for place, basket in enumerate(baskets)
        for rank, each in enumerate(basket["best"]["topk"] if basket else (), 1)
    ]
    predict(model, rows, tmp_path / "p.parquet", ranked="best")
    assert pq.read_table(tmp_path / "p.parquet").to_pylist() == expected
    assert expected[0]["baskets"] == 1


@pytest.mark.parametrize(
    ("line", "code", "message"),
    [
        ("predict m d.parquet --out p.csv --ranked size", 2, "/size ranks no labels"),
        ("predict m d.parquet --out p.csv --ranked nxt", 2, "Choose with --ranked: "),
        ("predict m d.parquet --out p.csv --ranked next --retain rank=id", 2, "two columns called rank"),
        ("explain m d.parquet --row 0 --target size --label p1", 2, "/size ranks no labels"),
        ("explain m d.parquet --row 0 --target next --label p99", 3, "does not rank 'p99'"),
    ],
)
def test_a_mistake_about_a_ranking_is_named(files, tmp_path, line, code, message):
    assert message in run(*line.split(), code=code).stderr
    assert not (tmp_path / "p.csv").exists()


def test_a_label_that_leaves_the_ranking_keeps_its_probability(model):
    row, without = holding(["p1", "p2"], ["p3"]), holding(["p1", "p2"], [])
    own, left = whole(model, row)["p3"], whole(model, without)["p3"]
    assert "p3" not in list(whole(model, without))[:2]
    assert left > 1e-3
    schema, found = model.schema, explain(model, [row], 0, target="next", label="p3")
    assert (found.label, found.prediction, found.without_holding) == ("p3", *map(pytest.approx, (own, left)))
    assert [(each.address, each.effect) for each in found.holding] == [
        ("/baskets/1/lines/0", pytest.approx(own - left, abs=1e-5))
    ]
    assert model.schema == schema


def test_the_first_label_is_explained_by_every_item_that_holds_it(model):
    row = holding(["new", "new"], ["new"])
    found = explain(model, [row], 0, target="next")
    assert found.label == next(iter(whole(model, row))) == "new"
    assert {each.address for each in found.holding} == {f"/baskets/{a}/lines/{b}" for a, b in ("00", "01", "10")}
    assert "new" not in whole(model, holding([], []))
    assert found.without_holding == 0


def test_a_nested_target_is_followed_without_the_items_that_hold_its_label(model):
    found = explain(model, [holding(["p1", "p2"], ["p1", "p3"])], 0, target="best", label="p1")
    with model.override("/baskets/best", topk=1000):
        ranking = model.predict([holding(["p2"], ["p3"])])["baskets"][0].as_py()[1]["best"]["topk"]
    assert found.without_holding == pytest.approx(next(e["probability"] for e in ranking if e["value"] == "p1"))


def test_a_threshold_that_no_label_passes_still_leaves_one_to_explain(model):
    row = holding(["p1"])
    label, probability = next(iter(whole(model, row).items()))
    with model.override("/next", threshold=1.0):
        found = explain(model, [row], 0, target="next")
    assert (found.label, found.prediction) == (label, pytest.approx(probability))


def test_a_label_out_of_reach_gets_a_bound_and_a_note(model, monkeypatch):
    row = holding(["p1", "p2"], ["p3"])
    label = next(iter(whole(model, row)))
    left = whole(model, holding(*([sku for sku in skus if sku != label] for skus in (["p1", "p2"], ["p3"]))))
    monkeypatch.setattr(records, "_WIDTHS", ())
    found = explain(model, [row], 0, target="next")
    assert found.without_holding == pytest.approx(list(left.values())[1])
    assert any("left the ranking" in note for note in found.notes)


def test_integer_labels_in_sets_are_found_from_the_command_line(tmp_path):
    rows = [{"carts": [{"skus": [n % 5, 7]}, {"skus": [9]}], "next": [7]} for n in range(32)]
    carts = rf.Branch(length=2, skus=rf.Set(vocabulary="sku"))
    model = rf.Model.xs(d_model=8, carts=carts, next=rf.Set(mask=True, vocabulary="sku"))
    model.fit(rows, None, max_epochs=1, enable_progress_bar=False).save(tmp_path / "m")
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "d.parquet")
    command = ("explain", tmp_path / "m", tmp_path / "d.parquet", "--row", 0, "--label")
    found = json.loads(run(*command, 9, "--json").stdout)
    assert (found["label"], [each["address"] for each in found["holding"]]) == (9, ["/carts/1"])
    assert "its labels are int64" in run(*command, "tea", code=2).stderr


def test_the_report_sets_a_pointing_target_beside_a_constant_list(model, tmp_path):
    found = report(model, ROWS[:60], tmp_path / "r.html")
    target = next(each for each in found.figures.targets if each.address == "/next")
    assert target.metrics == model.evaluate(ROWS[:60])["/next"]
    assert target.metrics["all_ndcg_at_2"] > 0.9 > 0.5 > target.baseline["all_ndcg_at_2"]
    assert target.gain > 0
    assert target.importance[0].rise > 0
