"""TimeToEvent against lifelines, on planted waits and on retail's next order: `python -m benchmarks.survival DATA`."""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import yaml
from lifelines import CoxPHFitter, WeibullAFTFitter
from lifelines.utils import concordance_index

import relflow as rf
from benchmarks.page import table
from relflow_tools import nest

SPEC = Path(__file__).parents[1] / "examples" / "retail.yaml"
ANSWER = ["wait.duration", "wait.observed"]


def medians(model: rf.Model, rows: pa.Table) -> np.ndarray:
    return model.predict(rows).flatten()["wait.median"].to_numpy()


def concordance(answers: pd.DataFrame, longer: Any) -> float:
    return concordance_index(answers[ANSWER[0]], longer, answers[ANSWER[1]])


def planted() -> list[list[str]]:
    """Weibull waits whose logarithm is linear in two inputs, which is just what lifelines' model assumes."""

    def draw(rows: int, seed: int) -> tuple[pa.Table, np.ndarray]:
        random = np.random.default_rng(seed)
        (a, b), watched = random.normal(size=(2, rows)), random.uniform(0, 120, rows)
        scale = 40 * np.exp(0.6 * a - 0.3 * b)
        waits = scale * random.weibull(1.5, rows)
        wait = pa.StructArray.from_arrays([np.minimum(waits, watched), waits <= watched], ["duration", "observed"])
        return pa.table({"a": a, "b": b, "wait": wait}), scale * np.log(2) ** (1 / 1.5)

    (train, _), (test, true) = draw(20_000, 0), draw(5000, 1)
    model = rf.Model.xs(a=rf.Number, b=rf.Number, wait=rf.TimeToEvent(mask=True))
    model.fit(train, enable_progress_bar=False)
    answers, weibull = test.flatten().to_pandas(), WeibullAFTFitter().fit(train.flatten().to_pandas(), *ANSWER)
    return [
        [
            "Planted",
            name,
            "",
            f"{concordance(answers, each):.4f}",
            f"medians off by {np.abs(each / true - 1).mean():.1%}",
        ]
        for name, each in {
            "relflow": medians(model, test),
            "Weibull regression": weibull.predict_median(answers),
        }.items()
    ]


def features(rows: pa.Table) -> pd.DataFrame:
    """Recency, frequency, money and rhythm, as logarithms."""

    def describe(record: dict[str, Any]) -> dict[str, float]:
        invoices = record["invoices"]
        orders = [each for each in invoices if not each["cancelled"]] or invoices
        ages = np.array([each["days_ago"] for each in orders])
        lines = [line for each in orders for line in each["lines"]]
        spent = abs(sum(line["quantity"] * line["price"] for line in lines))
        return {
            "recency": ages.min(),
            "tenure": ages.max(),
            "orders": len(orders),
            "gap": ages.max() / len(orders),
            **{f"orders_{days}": (ages <= days).sum() for days in (30, 90, 180)},
            "cancellations": len(invoices) - len(orders),
            "spent": spent,
            "spent_each": spent / len(orders),
            "products": len({line["sku"] for line in lines}),
            "home": record["country"] == "United Kingdom",
        }

    described = np.log1p(pd.DataFrame(map(describe, rows.to_pylist())).astype(float))
    return described.join(rows.flatten().select(ANSWER).to_pandas())


def retail(data: Path, folder: Path) -> list[list[str]]:
    spec = yaml.safe_load(SPEC.read_text()) | {"targets": {"wait": {"wait": "days", "where": "not cancelled"}}}
    nest(spec, folder, tables={"lines": data / "retail" / "flat.parquet"})
    train, validate, test = (pq.read_table(folder / f"{name}.parquet") for name in ("train", "validate", "test"))
    known, held, answers = map(features, (train, validate, test))
    fits = [CoxPHFitter(penalizer=each).fit(known, *ANSWER) for each in (0.001, 0.01, 0.1, 1.0)]
    cox = max(fits, key=lambda fit: concordance(held, -fit.predict_partial_hazard(held)))
    scores = (f"{concordance(each, -cox.predict_partial_hazard(each)):.4f}" for each in (held, answers))
    rows = [["Retail", "Cox on 12 features", *scores, ""]]
    for seed in range(3):
        file, start = folder.with_name(f"{seed}.relflow"), time.perf_counter()
        command = [Path(sys.executable).with_name("relflow"), "fit", folder, "--out", file, "--seed", str(seed)]
        subprocess.run(command, check=True, stdout=sys.stderr)
        seconds, model = time.perf_counter() - start, rf.Model.load(file)
        remark = f"calibration error {model.evaluate(test)['/wait']['calibration_error']:.3f}; {seconds:.0f} s to fit"
        scores = (
            f"{concordance(*each):.4f}" for each in [(held, medians(model, validate)), (answers, medians(model, test))]
        )
        rows.append(["Retail", f"`relflow fit`, seed {seed}", *scores, remark])
    return rows


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with retail/flat.parquet")
    with tempfile.TemporaryDirectory() as scratch:
        found = [*retail(parser.parse_args().data, Path(scratch, "records")), *planted()]
    print(table(("Data", "Method", "Concordance on validation", "On test", "Also"), found))
