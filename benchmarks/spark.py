"""Spark: one job that scores copies of retail's test records, on one local core and on two."""

import argparse
import math
import os
import sys
import tempfile
import time
from pathlib import Path

import pyarrow.compute as pc
import pyarrow.parquet as pq
from pyspark.sql import SparkSession

import relflow as rf
from benchmarks.datasets import load, retail_model
from benchmarks.page import table
from relflow_scoring import Scorer
from relflow_tools import spark

GOAL = 1.5
SETTINGS = {
    "spark.driver.bindAddress": "127.0.0.1",
    "spark.driver.host": "127.0.0.1",
    "spark.driver.memory": "2g",
    "spark.ui.enabled": "false",
    "spark.ui.showConsoleProgress": "false",
}


def job(session: SparkSession, scorer: Scorer, file: Path, copies: int) -> tuple[float, int, float]:
    """The seconds, the records and their mean probability."""
    start = time.perf_counter()
    scores = spark.predict(scorer, session.read.parquet(*[str(file)] * copies))
    count, mean = scores.selectExpr("count(*)", "avg(buys_again.probability)").first()
    return time.perf_counter() - start, count, mean


def main(data: Path, least: float, rows: int | None) -> bool:
    os.environ.update(SPARK_LOCAL_IP="127.0.0.1", PYSPARK_PYTHON=sys.executable)
    splits = load(data, "retail")
    model = retail_model(rf).fit(splits.train[:512], None, max_epochs=1, enable_progress_bar=False)
    scorer, records, results, copies = Scorer.load(model.to_onnx()), splits.test[:rows], {}, 2
    expected = pc.mean(pc.struct_field(scorer.predict(records, warn=False)["buys_again"], "probability")).as_py()
    with tempfile.TemporaryDirectory() as folder:
        pq.write_table(records, file := Path(folder, "records.parquet"))
        # A file to a task, and a task to a core.
        settings = SETTINGS | {"spark.sql.files.openCostInBytes": "128m", "spark.sql.warehouse.dir": folder}
        for cores in (1, 2):
            with SparkSession.builder.master(f"local[{cores}]").config(map=settings).getOrCreate() as session:
                job(session, scorer, file, 2)  # Starts the workers.
                results[cores] = job(session, scorer, file, copies)
                while cores == 1 and (seconds := results[1][0]) < least:
                    # A short job overstates the time of a copy, so it grows in steps.
                    copies = 2 * math.ceil(copies * min(8, 1.3 * least / seconds) / 2)
                    results[1] = job(session, scorer, file, copies)
    ratio, difference = results[1][0] / results[2][0], max(abs(mean - expected) for _, _, mean in results.values())
    lines = [(f"`local[{cores}]`", f"{count:,}", f"{seconds:.1f}") for cores, (seconds, count, _) in results.items()]
    print(table(("Session", "Records", "Seconds"), lines))
    print(
        f"\nTwo cores are {ratio:.2f} times as fast as one (goal {GOAL}). "
        f"The mean probability is within {difference:.0e} of the scorer's own."
    )
    return ratio >= GOAL and difference <= 1e-4


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--seconds", type=float, default=60, help="the least that the job takes on one core")
    parser.add_argument("--rows", type=int, help="how many of the test records make a copy")
    arguments = parser.parse_args()
    sys.exit(0 if main(arguments.data, arguments.seconds, arguments.rows) else 1)
