"""What three reasons cost beside a plain prediction, and how close they come to a thorough explanation."""

import argparse
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

import relflow as rf
import relflow_tools as tools
from benchmarks.page import table
from relflow_scoring import Scorer

RECORDS, COMPARED, REASONS = 10_000, 60, 3
MOST_TIMES = 15


def cpu_seconds(model: object, data: Path, out: Path, reasons: int | None) -> float:
    """Without imports and loading, which would hide part of the cost."""
    out.unlink(missing_ok=True)
    began = time.process_time()
    tools.predict(model, data, out, reasons=reasons)
    return time.process_time() - began


def agreement(model: Scorer, data: Path, reasons: list[list[dict]]) -> str:
    rows, firsts, signs, gaps, sizes = pq.read_table(data), [], [], [], []
    for row in range(0, len(rows), len(rows) // COMPARED)[:COMPARED]:
        fields = tools.explain(model, rows[row : row + 1], 0, against=rows, thorough=True, top=None).fields
        effects = {each.address: each.effect for each in fields}
        firsts.append(reasons[row][0]["field"] == fields[0].address)
        signs += [each["effect"] * effects[each["field"]] > 0 for each in reasons[row]]
        gaps += [abs(each["effect"] - effects[each["field"]]) for each in reasons[row]]
        sizes += [abs(effects[each["field"]]) for each in reasons[row]]
    header = ("Against `explain --thorough`", "Same first field", "Same sign", "Mean difference", "Mean effect")
    shares = (f"{np.mean(each):.0%}" for each in (firsts, signs))
    return table(header, [(f"{COMPARED} records", *shares, f"{np.mean(gaps):.3f}", f"{np.mean(sizes):.3f}")])


def main(train: Path, saved: Path | None) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        data, few, out = (Path(scratch) / f"{name}.parquet" for name in ("data", "few", "out"))
        pq.write_table(pq.read_table(train)[:RECORDS], data)
        pq.write_table(pq.read_table(train)[:100], few)
        model = rf.Model.load(saved) if saved else tools.fit(train, Path(scratch) / "m.relflow", target="y")
        models, rows, ratios, found = {"Saved": model, "Exported": Scorer.load(model.to_onnx())}, [], [], []
        for name, each in models.items():
            cpu_seconds(each, few, out, None)
            plain, explained = (cpu_seconds(each, data, out, reasons) for reasons in (None, REASONS))
            ratios.append(explained / plain)
            rows.append((name, f"{plain:.1f}", f"{explained:.1f}", f"{ratios[-1]:.1f}"))
            found.append([row["reasons"] for row in pq.read_table(out)["y"].to_pylist()])
        print(table(("Model", "CPU seconds of `predict`", f"With `--reasons {REASONS}`", "Ratio"), rows))
        sizes = [np.abs([each["effect"] for row in reasons for each in row]) for reasons in found]
        print(f"\nThe two models' effects differ by at most {np.abs(sizes[0] - sizes[1]).max():.1e}.\n", flush=True)
        print(agreement(models["Exported"], data, found[1]))
    if max(ratios) > MOST_TIMES:
        sys.exit(f"Reasons take over {MOST_TIMES} times as long as a plain prediction.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with arena/retail/train.parquet")
    parser.add_argument("--model", type=Path, help="a model that was fitted on that file already")
    options = parser.parse_args()
    main(options.data / "arena" / "retail" / "train.parquet", options.model)
