"""The processor time of `relflow report` on a wide table, and what it finds there."""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.page import table

ROWS, NUMBERS, LABELS = 2560, 200, 100
ROUNDS = 3
#: The columns that decide the answer, with their weights.
PLANTED = {"number_150": 3.0, "number_7": 2.0, "number_90": 1.0}


def wide(path: Path, seed: int) -> str:
    random = np.random.default_rng(seed)
    numbers = {f"number_{n}": random.normal(size=ROWS) for n in range(NUMBERS)}
    labels = {f"label_{n}": random.integers(20, size=ROWS).astype(str) for n in range(LABELS)}
    score = sum(weight * numbers[name] for name, weight in PLANTED.items()) + random.normal(size=ROWS)
    pq.write_table(pa.table({**numbers, **labels, "y": score > 0}), path)
    return str(path)


def relflow(*arguments: str) -> tuple[float, str]:
    """The processor seconds of a whole command, and its output."""
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    command = [str(Path(sys.executable).with_name("relflow")), *arguments]
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(done.stderr)
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before, done.stdout


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        model = str(folder / "model.relflow")
        train, test = wide(folder / "train.parquet", 0), wide(folder / "test.parquet", 1)
        relflow("fit", train, "--target", "y", "--epochs", "6", "--out", model)
        command = "report", model, test, "--json", "--out", str(folder / "report.html")
        seconds, outputs = zip(*(relflow(*command) for _ in range(ROUNDS)), strict=True)
    first = json.loads(outputs[0])["figures"]["targets"][0]["importance"][: len(PLANTED)]
    found = sum(each["address"][1:] in PLANTED for each in first)
    row = f"{NUMBERS + LABELS}", f"{np.median(seconds):.1f}", f"{found} of {len(PLANTED)}"
    print(table(("Columns", "CPU seconds of `report`", "Planted columns ranked first"), [row]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?", help="not read, since this makes its own")
    parser.parse_args()
    main()
