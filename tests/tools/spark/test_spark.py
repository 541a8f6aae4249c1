"""Spark itself, in one local session that stays on loopback."""

import json
import os
import shutil
import sys
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml

import relflow as rf
import relflow_tools as tools
from relflow_tools import spark
from tests.project.test_docs import BLOCK, SPARK_PAGE
from tests.tools.spark.test_buckets import assert_same

SETTINGS = {
    "spark.driver.bindAddress": "127.0.0.1",
    "spark.driver.host": "127.0.0.1",
    "spark.ui.enabled": "false",
    "spark.ui.showConsoleProgress": "false",
    "spark.sql.execution.arrow.maxRecordsPerBatch": "64",
    # Java's slower compiler would not pay for itself in so short a run.
    "spark.driver.extraJavaOptions": "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC",
}
ZONES = ("America/Los_Angeles", "Asia/Kolkata")
#: Los Angeles skips an hour on the tenth.
START = datetime(2024, 3, 1)
SPEC = {
    "tables": {"orders": {"file": "orders.parquet", "time": "placed"}},
    "cutoffs": {"from": "2024-03-05", "to": "2024-03-20", "every": "5 days"},
    "records": {
        "group": "customer",
        "lists": {"orders": {"fields": ["amount", "placed", "local", "day", {"hour": "hour(placed)"}]}},
    },
    "targets": {"returns": {"window": "2 days", "value": "count(*) > 0"}},
    "splits": {"validate": "2024-03-15"},
}


@pytest.fixture(scope="module")
def session(tmp_path_factory):
    if not shutil.which("java"):
        (pytest.fail if "CI" in os.environ else pytest.skip)("Install Java 17 to run this test.")
    from pyspark.sql import SparkSession

    # The executors find this in place of torch.
    folder = tmp_path_factory.mktemp("executors")
    (folder / "torch.py").write_text("raise RuntimeError('An executor imported torch.')")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SPARK_LOCAL_IP", "127.0.0.1")
        patch.setenv("PYSPARK_PYTHON", sys.executable)
        patch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
        settings = SETTINGS | {"spark.sql.warehouse.dir": str(folder)}
        with SparkSession.builder.master("local[1]").config(map=settings).getOrCreate() as started:
            yield started


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    """A folder with orders, their records, and a blend that reads every kind of time, in a list too."""
    folder, rng = tmp_path_factory.mktemp("shop"), np.random.default_rng(0)
    times = [START + timedelta(hours=int(hours)) for hours in rng.integers(0, 24 * 24, 1200)]
    orders = {
        "customer": rng.integers(0, 150, len(times)),
        "amount": rng.random(len(times)),
        "placed": [time.replace(tzinfo=UTC) for time in times],
        "local": times,
        "day": [time.date() for time in times],
    }
    pq.write_table(pa.table(orders), folder / "orders.parquet")
    (folder / "spec.yaml").write_text(yaml.safe_dump(SPEC))
    tools.nest(folder / "spec.yaml", folder / "records")
    rows = pq.read_table(folder / "records/train.parquet")
    parts = rf.DateParts(parts=("hour", "weekday"))
    items = rf.Branch(length=8, amount=rf.Number, placed=parts, local=parts, day=rf.DateParts(parts=("weekday",)))
    model = rf.Model.xs(cutoff=parts, orders=items, returns=rf.Boolean(mask=True))
    validate = folder / "records/validate.parquet"
    model.fit(rows, validate, max_epochs=1, enable_progress_bar=False).fit_trees(rows, validate)
    model.save(folder / "model.relflow")
    (folder / "model.onnx").write_bytes(model.to_onnx())
    return folder


def members(table):
    while any(map(pa.types.is_struct, table.schema.types)):
        table = table.flatten()
    return table.to_pydict()


@pytest.mark.parametrize("zone", ZONES)
def test_scores_are_those_of_the_saved_blend_in_any_time_zone(session, shop, tmp_path, zone):
    session.conf.set("spark.sql.session.timeZone", zone)
    retain, records = (
        {"customer.id": "customer", "cutoff": "cutoff", "orders": "orders"},
        shop / "records/train.parquet",
    )
    tools.predict(shop / "model.relflow", records, tmp_path / "scores.parquet", retain=retain)
    frame = session.read.parquet(str(records))
    # Its first partition is empty.
    frame = frame.where("customer * customer < 0").union(frame)
    assert frame.rdd.getNumPartitions() == 2
    found = members(spark.predict(shop / "model.onnx", frame, retain=retain).toArrow())
    expected = members(pq.read_table(tmp_path / "scores.parquet"))
    assert list(found) == list(expected)
    for name, values in expected.items():
        assert found[name] == (pytest.approx(values, abs=1e-4) if isinstance(values[0], float) else values), name
    assert np.ptp(expected["returns.probability"]) > 1e-2


def test_ranked_labels_come_through_as_a_list(session):
    stored = Path(__file__).parents[2] / "stored" / "exported-2"
    rows = pa.Table.from_pylist(json.loads((stored / "rows.json").read_text()))
    found = spark.predict(stored / "model.onnx", session.createDataFrame(rows)).toArrow().to_pylist()
    expected = json.loads((stored / "predicted.json").read_text())
    for member, compared in (("value", list), ("probability", partial(pytest.approx, abs=1e-4))):
        ours, theirs = ([each[member] for row in table for each in row["next"]["topk"]] for table in (found, expected))
        assert ours == compared(theirs) != []


def test_a_wrong_model_or_column_is_refused_before_any_job(session, shop):
    frame = session.read.parquet(str(shop / "records/train.parquet"))
    with pytest.raises(rf.ModelFileError, match=r"model\.relflow is not an exported model.*relflow export"):
        spark.predict(shop / "model.relflow", frame)
    with pytest.raises(rf.DataError, match=r"cutoff.*cut_off"):
        spark.predict(shop / "model.onnx", frame.withColumnRenamed("cutoff", "cut_off"))
    with pytest.raises(rf.DataError, match=r"'custom'.*customer"):
        spark.predict(shop / "model.onnx", frame, retain="custom")


@pytest.mark.parametrize(("zone", "at"), [(ZONES[0], None), (ZONES[1], "2024-03-22")])
def test_a_dataframe_gives_the_records_of_its_file_in_any_time_zone(session, shop, tmp_path, zone, at):
    session.conf.set("spark.sql.session.timeZone", zone)
    suffix, tables = ".parquet" if at else "", {"orders": session.read.parquet(str(shop / "orders.parquet"))}
    found = spark.nest(shop / "spec.yaml", tmp_path / f"spark{suffix}", session, tables=tables, at=at, buckets=2)
    assert found.files[0].records > 100
    assert_same(tools.nest(shop / "spec.yaml", tmp_path / f"whole{suffix}", at=at), found)


def test_an_executors_refusal_is_nests_own_and_writes_nothing(session, tmp_path):
    spec = {"records": {"group": "who", "lists": {"rows": {"fields": {"number": "word::INTEGER"}}}}}
    with pytest.raises(rf.DataError, match=r"records\.lists\.rows: .*'two'"):
        spark.nest(spec, tmp_path / "out.parquet", session, tables={"t": pa.table({"who": [1], "word": ["two"]})})
    assert list(tmp_path.iterdir()) == []


def test_the_manuals_page_runs(session, shop, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(shop, tmp_path / "shop"))
    # Java keeps the working folder that it started in, so the page gives Spark whole paths.
    exec(compile("\n".join(BLOCK.findall(SPARK_PAGE.read_text(encoding="utf-8"))), SPARK_PAGE, "exec"), {})
    assert len(pq.read_table("scores")) == len(pq.read_table(Path("today.parquet"))) > 100
