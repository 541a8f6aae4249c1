"""Reasons in batch, and explanations and monitoring with an exported model."""

import csv
import json
import sqlite3
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import relflow as rf
from relflow_scoring import Scorer
from relflow_tools import explain, monitor, predict, predict_frame
from tests.tools.cli.test_commands import run

STORED = Path(__file__).parents[2] / "stored"
TARGETS = ("late", "total", "kind", "grade", "next")
QUIET = {"enable_progress_bar": False, "max_epochs": 1}


def customers(count, seed):
    random, rows = np.random.default_rng(seed), []
    for size, noise in random.normal(size=(count, 2)).tolist():
        lines = [
            {"sku": f"p{random.integers(3)}", "day": int(day), "price": random.normal(), "dear": bool(day % 2)}
            for day in random.permutation(random.integers(5))
        ]
        answers = {"late": size > 0, "total": 3 * size, "kind": "abc"[int(size * 2) % 3], "grade": "xyz"[int(size) % 3]}
        rows.append({"size": size, "noise": noise, "lines": lines, "next": [each["sku"] for each in lines], **answers})
    return pa.Table.from_pylist(rows)


TRAIN, ROWS = customers(256, 0), customers(24, 1).drop_columns(list(TARGETS))


@pytest.fixture(scope="module")
def model():
    """Its lists overflow and are sorted, and its rankings are so short that labels leave them."""
    lines = {"sku": rf.Category(vocabulary="sku"), "price": rf.Number(by="sku"), "dear": rf.Boolean(mask=True)}
    return rf.Model.xs(
        d_model=8,
        size=rf.Number,
        noise=rf.Number,
        lines=rf.Branch(length=3, order_by="day", **lines),
        late=rf.Boolean(mask=True),
        total=rf.Number(mask=True),
        kind=rf.Category(mask=True, topk=1),
        grade=rf.Enum(labels=list("xyz"), mask=True, topk=1),
        next=rf.Set(mask=True, vocabulary="sku", threshold=0.6),
    ).fit(TRAIN[:200], TRAIN[200:], **QUIET | {"max_epochs": 4})


@pytest.fixture(scope="module")
def scorer(model):
    return Scorer.load(model.to_onnx())


@pytest.fixture(scope="module")
def blend():
    model = rf.Model.xs(d_model=8, batch_size=16, size=rf.Number, noise=rf.Number, late=rf.Boolean(mask=True))
    return model.fit(TRAIN[:200], TRAIN[200:], trees=True, **QUIET)


@pytest.fixture(scope="module")
def written(model, tmp_path_factory):
    return predicted(model, ROWS, tmp_path_factory.mktemp("reasons"), reasons=20)


def predicted(model, rows, folder, **options):
    predict(model, rows, folder / "out.parquet", **options)
    return pq.read_table(folder / "out.parquet").to_pylist()


def effects(reasons):
    return {each["field"]: each["effect"] for each in reasons}


def explained(*arguments, **options):
    fields = explain(*arguments, top=None, **options).fields
    return pytest.approx({each.address: each.effect for each in fields}, abs=1e-4)


@pytest.mark.parametrize("target", TARGETS)
def test_reasons_are_what_explain_gives(scorer, written, target):
    for row in (max(range(24), key=lambda at: len(ROWS["lines"][at])), ROWS["lines"].to_pylist().index([])):
        reasons = written[row][target]["reasons"]
        assert effects(reasons) == explained(scorer, ROWS, row, target=target)
        assert reasons == sorted(reasons, key=lambda each: -abs(each["effect"]))
        assert ("/lines/sku" in effects(reasons)) == bool(ROWS["lines"][row].as_py())


def test_each_kept_item_has_its_own_reasons(scorer, written):
    row = next(at for at, lines in enumerate(ROWS["lines"].to_pylist()) if len(lines) == 4)
    assert written[row]["lines"].count(None) == 1
    for item, line in enumerate(written[row]["lines"]):
        if line is not None:
            assert effects(line["dear"]["reasons"]) == explained(scorer, ROWS, row, target="dear", item=item)
            assert any(name.startswith("/lines/price[sku=p") for name in effects(line["dear"]["reasons"]))


def test_an_export_gives_the_saved_models_reasons_whatever_rows_are_beside(scorer, written, tmp_path):
    found = predicted(scorer, ROWS.take(list(range(23, 11, -1))), tmp_path, reasons=20, against=ROWS)
    for ours, theirs in zip(found, written[:11:-1], strict=True):
        for target in TARGETS:
            assert effects(ours[target]["reasons"]) == pytest.approx(effects(theirs[target]["reasons"]), abs=1e-4)


def test_a_blends_reasons_are_near_the_mean_over_all_other_values(blend, tmp_path):
    rows = TRAIN[:32].select(["size", "noise"])
    pairs = [row | {"size": size} for row in rows.to_pylist() for size in rows["size"].to_pylist()]
    chances = np.reshape([each["probability"] for each in blend.predict(pairs)["late"].to_pylist()], (32, 32))
    found = [row["late"]["reasons"] for row in predicted(blend, rows.to_reader(5), tmp_path, reasons=1)]
    assert {each["field"] for (each,) in found} == {"/size"}
    assert [each["effect"] for (each,) in found] == pytest.approx(chances.diagonal() - chances.mean(axis=1), abs=0.02)


def test_reasons_stay_with_their_rows_when_steps_sort_and_drop(tmp_path):
    def tidy(table):
        table = table.filter(np.asarray(table["noise"]) > -1).sort_by("size")
        return table.append_column("twice", [2 * np.asarray(table["size"])])

    model = rf.Model.xs(d_model=8, batch_size=10, twice=rf.Number, noise=rf.Number, total=rf.Number(mask=True))
    model.fit(TRAIN[:40], None, preprocess=tidy, **QUIET)
    found = predicted(model, ROWS, tmp_path, reasons=2, preprocess=[tidy])
    kept = np.asarray(ROWS["noise"]) > -1
    assert [row["total"] is not None for row in found] == kept.tolist() != [True] * 24
    for row in np.flatnonzero(kept)[[2, -1]].tolist():
        assert effects(found[row]["total"]["reasons"]) == explained(model, ROWS, row, preprocess=[tidy])


def test_flat_outputs_have_columns_for_each_reason(blend, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("m.onnx").write_bytes(blend.to_onnx())
    pq.write_table(ROWS, "d.parquet")
    for out in (["p.jsonl"], ["p.csv"], ["p.sqlite", "--table", "scores"]):
        run("predict", "m.onnx", "d.parquet", "--reasons", 3, "--threshold", 0.5, "--out", *out)
    reasons = json.loads(Path("p.jsonl").read_text().splitlines()[0])["late"]["reasons"]
    (database := sqlite3.connect("p.sqlite")).row_factory = sqlite3.Row
    rows = [
        next(csv.DictReader(Path("p.csv").read_text().splitlines())),
        database.execute("select * from scores").fetchone(),
    ]
    database.close()
    for row in (*rows, predict_frame("m.onnx", ROWS, reasons=3).iloc[0]):
        assert {row[f"late.reasons.{n}.field"]: float(row[f"late.reasons.{n}.effect"]) for n in (1, 2)} == effects(
            reasons
        )
    assert [row["late.reasons.3.field"] for row in rows] == ["", None]
    run("predict", "m.onnx", "d.parquet", "--out", "p.csv")  # An output with reasons is still known as an output.
    for flags, message in (("--reasons 0", "Ask for 1"), ("--against d.parquet", "--reasons 3")):
        assert message in run("predict", "m.onnx", "d.parquet", "--out", "q.csv", *flags.split(), code=2).stderr


def test_too_few_rows_have_no_reasons_until_others_are_named(blend, tmp_path, caplog):
    assert predicted(blend, ROWS[:0], tmp_path, reasons=2) == []
    assert predicted(blend, ROWS[:1], tmp_path, reasons=2)[0]["late"]["reasons"] == []
    assert "--against" in caplog.text


def test_an_export_is_monitored_as_the_saved_model_is_and_holds_no_records_value(model, scorer):
    rows = customers(120, 2)
    rows = rows.set_column(0, "size", [np.asarray(rows["size"]) + 2])
    ours, theirs = ({each.address: each for each in monitor(each, rows).shifts} for each in (scorer, model))
    assert (ours["/size"].moved, ours["/noise"].moved, ours["/total/value"].kind) == (True, False, "prediction")
    for member in ("distance", "limit", "moved"):
        expected = {address: getattr(each, member) for address, each in theirs.items()}
        assert {address: getattr(each, member) for address, each in ours.items()} == pytest.approx(expected, abs=1e-4)
    shared = scorer.manifest["distributions"]["/size"]["percentiles"]
    assert not set(shared) & set(TRAIN["size"].to_pylist())
    assert np.mean(np.less_equal.outer(np.asarray(TRAIN["size"][:200]), shared), axis=0) == pytest.approx(
        np.linspace(0, 1, 101), abs=0.02
    )


@pytest.mark.parametrize("folder", ["exported-1", "exported-2"])
def test_an_earlier_export_says_what_it_lacks(folder, tmp_path):
    file, rows = STORED / folder / "model.onnx", json.loads((STORED / folder / "rows.json").read_text()) * 20
    for call in (lambda: explain(file, rows, 0), lambda: predicted(file, rows, tmp_path, reasons=1)):
        with pytest.raises(rf.ModelFileError, match="Export the saved model again"):
            call()
    with pytest.raises(rf.SchemaError, match=r"earlier release.*--train"):
        monitor(file, rows)
    assert not monitor(file, rows, train=rows).moved
