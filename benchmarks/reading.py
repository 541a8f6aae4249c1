"""Reading CSV: a wide file against pyarrow's reader, and how memory grows with a long file."""

import argparse
import multiprocessing
import resource
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv

from relflow_data import open_table

_PART_ROWS = 50_000


def write(path: Path, columns: int, rows: int) -> None:
    """A third of the columns are labels, and the others are measurements with three decimals."""
    random = np.random.default_rng(0)
    with path.open("wb") as file:
        for start in range(0, rows, _PART_ROWS):
            size = min(_PART_ROWS, rows - start)
            part = {
                f"n{index}": random.normal(size=size).round(3) if index % 3 else random.choice(list("abcde"), size)
                for index in range(columns)
            }
            options = pyarrow.csv.WriteOptions(include_header=not start, quoting_style="none")
            pyarrow.csv.write_csv(pa.table(part), file, options)


def measured(ours: bool, path: Path) -> tuple[float, float]:
    """CPU seconds, and the process's peak MB."""
    start = time.process_time()
    (open_table if ours else pyarrow.csv.read_csv)(path)
    return time.process_time() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def apart(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main(rows: int) -> None:
    print("| CSV file | MB | CPU seconds | Peak MB | Time against pyarrow |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "rows.csv")
        for columns, length in ((2000, 1500), (20, rows), (20, 4 * rows)):
            apart(write, path, columns, length)
            (seconds, peak), (theirs, _) = (apart(measured, ours, path) for ours in (True, False))
            print(
                f"| {columns:,} columns, {length:,} rows | {path.stat().st_size / 2**20:.0f} | {seconds:.1f} "
                f"| {peak:.0f} | {seconds / theirs:.1f} |"
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?", help="not read, since this makes its own")
    parser.add_argument("--rows", type=int, default=1_000_000, help="The rows of the shorter of the long files.")
    main(parser.parse_args().rows)
