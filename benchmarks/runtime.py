"""Training speed against an earlier commit, on models that it saved."""

import argparse
import io
import subprocess
import tarfile
import tempfile
from pathlib import Path
from statistics import median

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.page import table
from benchmarks.processes import trial

RELEASE = "2d3ee91"
EPOCHS, BATCH, ROUNDS = 4, 128, 3


def released(folder: Path) -> tuple[Path, ...]:
    """Unpacks the release there, and gives its source folders."""
    packed = subprocess.check_output(["git", "archive", RELEASE], cwd=Path(__file__).parents[1])
    with tarfile.open(fileobj=io.BytesIO(packed)) as archive:
        archive.extractall(folder, filter="data")
    return tuple(folder.glob("relflow-*/src"))


def wide(path: Path, rows: int = 2560) -> Path:
    random = np.random.default_rng(0)
    numbers = {f"number_{n}": random.normal(size=rows) for n in range(200)}
    labels = {f"label_{n}": random.integers(20, size=rows).astype(str) for n in range(100)}
    pq.write_table(pa.table({**numbers, **labels, "y": random.random(rows) < 0.5}), path)
    return path


def main(data: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder, lines = Path(scratch), []
        release = released(folder)
        tasks = {f"`arena/{name}`": data.resolve() / "arena" / name / "train.parquet" for name in ("retail", "adult")}
        for title, rows in (tasks | {"200 Numbers and 100 Categories": wide(folder / "wide.parquet")}).items():
            files = {"rows": str(rows), "model": str(folder / "model.relflow")}
            trial("saved_model", data, sources=release, **files)
            # The two take turns, so that both meet the same machine.
            rounds = [
                [trial("saved_fit", data, sources=each, epochs=EPOCHS, **files)["seconds"] for each in (release, ())]
                for _ in range(ROUNDS)
            ]
            steps = EPOCHS * -(-pq.read_metadata(rows).num_rows // BATCH)
            ratios = sorted(then / now for then, now in rounds)
            times = (f"{1000 * median(each) / steps:.1f} ms" for each in zip(*rounds, strict=True))
            lines.append((title, *times, f"{median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f})"))
    print(table(("A step", f"Commit {RELEASE}", "Now", "Times as fast"), lines))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    main(parser.parse_args().data)
