"""Streaming: how memory and time grow with the rows, and the speed against a table in memory."""

import argparse
import tempfile
from pathlib import Path

import pyarrow.parquet as pq

from benchmarks.processes import trial


def copies(data: Path, folder: Path, count: int) -> str:
    """A folder with `count` files of the retail training rows."""
    (parts := folder / str(count)).mkdir()
    pq.write_table(pq.read_table(data / "retail" / "train.parquet"), parts / "0.parquet")
    for number in range(1, count):
        (parts / f"{number}.parquet").hardlink_to(parts / "0.parquet")
    return str(parts)


def main(data: Path) -> None:
    with tempfile.TemporaryDirectory() as folder:
        ten, hundred = (copies(data, Path(folder), count) for count in (10, 100))
        table = trial("epoch", data, folder=ten, in_memory=True)
        small, large = (trial("epoch", data, folder=each) for each in (ten, hundred))
    print("| One epoch of retail | Seconds | Peak MB |\n|---|---|---|")
    for name, result in {"10 times, a table": table, "10 times, streamed": small, "100 times, streamed": large}.items():
        print(f"| {name} | {result['seconds']:.1f} | {result['peak_mb']:.0f} |")
    print(
        f"\n100 times against 10: {large['seconds'] / small['seconds']:.2f} times the time, "
        f"{large['peak_mb'] / small['peak_mb']:.2f} times the memory. "
        f"Streamed against a table: {table['seconds'] / small['seconds']:.2f} of the speed."
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    main(parser.parse_args().data)
