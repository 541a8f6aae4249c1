"""TimeToEvent beside its rivals, on retail's next order and on planted waits: `python -m benchmarks.survival DATA`."""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import yaml
from lifelines import WeibullAFTFitter

import relflow as rf
from benchmarks.page import table
from relflow_tools import fit, nest
from relflow_tools.rivals import Results, compete

SPEC = Path(__file__).parents[1] / "examples" / "retail.yaml"
TRAINING_WAITS, TEST_WAITS = 20_000, 5_000


def rows_of(data: str, results: Results, remarks: dict[str, str]) -> list[tuple[str, ...]]:
    [contest] = results.contests
    scores = [("relflow", contest.score, ""), *((each.rival, each.score, each.outcome) for each in contest.standings)]
    return [(data, name, f"{score:.4f}", outcome, remarks.get(name, "")) for name, score, outcome in scores]


def retail(data: Path, scratch: Path) -> list[tuple[str, ...]]:
    spec = yaml.safe_load(SPEC.read_text()) | {"targets": {"wait": {"wait": "days", "where": "not cancelled"}}}
    nest(spec, records := scratch / "records", tables={"lines": data / "retail" / "flat.parquet"})
    model = fit(records, scratch / "model.relflow", enable_progress_bar=False)
    test = pq.read_table(records / "test.parquet")
    remark = f"calibration error {model.evaluate(test)['/wait']['calibration_error']:.3f}"
    return rows_of("Retail", compete(model, test, train=records), {"relflow": remark})


def draw(rows: int, seed: int) -> tuple[pa.Table, np.ndarray]:
    """Weibull waits whose logarithm is linear in two inputs, as lifelines' model assumes, and their true medians."""
    random = np.random.default_rng(seed)
    (a, b), watched = random.normal(size=(2, rows)), random.uniform(0, 120, rows)
    scale = 40 * np.exp(0.6 * a - 0.3 * b)
    waits = scale * random.weibull(1.5, rows)
    wait = pa.StructArray.from_arrays([np.minimum(waits, watched), waits <= watched], ["duration", "observed"])
    return pa.table({"a": a, "b": b, "wait": wait}), scale * np.log(2) ** (1 / 1.5)


def planted() -> list[tuple[str, ...]]:
    (train, _), (test, true) = draw(TRAINING_WAITS, 0), draw(TEST_WAITS, 1)
    model = rf.Model.xs(a=rf.Number, b=rf.Number, wait=rf.TimeToEvent(mask=True))
    model.fit(train, enable_progress_bar=False)
    weibull = WeibullAFTFitter().fit(train.flatten().to_pandas(), "wait.duration", "wait.observed")
    rival = "Weibull regression"
    medians = {
        "relflow": model.predict(test).flatten()["wait.median"].to_numpy(),
        rival: weibull.predict_median(test.flatten().to_pandas()).to_numpy(),
    }
    results = compete(model, test.append_column(rival, pa.array(medians[rival])), baseline=[rival])
    remarks = {name: f"medians off by {np.abs(each / true - 1).mean():.1%}" for name, each in medians.items()}
    return rows_of("Planted", results, remarks)


def main(data: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        found = [*retail(data, Path(scratch)), *planted()]
    print(table(("Data", "Method", "Test concordance", "relflow is", "Also"), found))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with retail/flat.parquet")
    main(parser.parse_args().data)
