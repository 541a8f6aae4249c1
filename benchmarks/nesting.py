"""Times `nest`, checks its retail records against the three retail tables, and measures how it scales.

    python -m benchmarks.nesting DATA

DATA is the folder that has retail/flat.parquet, and train, validate and test.parquet beside it.
"""

import argparse
import multiprocessing
import re
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from relflow_tools.nest import nest

SPEC = Path(__file__).parent.parent / "examples" / "retail.yaml"
SECONDS = 15
TOLERANCE = 0.01 + 1e-9
COPIES, COPIES_RATIO, PEAK = 10, 12, 2e9
FEW_EVENTS, MANY_EVENTS, EVENTS_RATIO = 8_000, 32_000, 5
#: A record for each event of one account, with a target whose window holds up to half of them.
BUSY = {
    "tables": {"events": {"key": "id", "time": "time"}},
    "cutoffs": {"each": "event"},
    "records": {
        "fields": ["amount"],
        "lists": {"past": {"by": "account", "last": 16, "fields": ["amount", "days_ago"]}},
    },
    "targets": {"again": {"by": "account", "window": "30 days", "value": "count(*) > 0"}},
}


def differences(ours: pa.Array, theirs: pa.Array, place: str) -> list[str]:
    if pa.types.is_struct(theirs.type):
        names = [field.name for field in theirs.type]
        return [each for name in names for each in differences(ours.field(name), theirs.field(name), f"{place}/{name}")]
    if pa.types.is_list(theirs.type):
        if not ours.value_lengths().equals(theirs.value_lengths()):
            return [f"{place} (lengths)"]
        return differences(ours.flatten(), theirs.flatten(), place)
    if pa.types.is_floating(theirs.type):
        same = np.allclose(*(each.to_numpy(zero_copy_only=False) for each in (ours, theirs)), rtol=0, atol=TOLERANCE)
    else:
        same = ours.cast(theirs.type).equals(theirs)
    return [] if same else [place]


def read(path: Path) -> pa.Array:
    table = pq.read_table(path).sort_by([("customer_id", "ascending"), ("cutoff", "ascending")])
    return table.to_struct_array().combine_chunks()


def write_copies(lines: pa.Table, path: Path) -> None:
    """Each copy has customers and invoices of its own."""
    step = pc.max(lines["CustomerID"]).as_py() + 1
    with pq.ParquetWriter(path, lines.schema) as writer:
        for copy in range(COPIES):
            columns = dict(zip(lines.column_names, lines.columns, strict=True))
            columns["CustomerID"] = pc.add(lines["CustomerID"], copy * step)
            columns["InvoiceNo"] = pc.binary_join_element_wise(lines["InvoiceNo"], str(copy), "")
            writer.write_table(pa.table(columns, schema=lines.schema))


def write_events(count: int, path: Path) -> None:
    """One account's events, spread evenly over sixty days."""
    times = np.datetime64("2024-01-01", "us") + np.arange(count) * (np.timedelta64(60 * 86_400_000_000, "us") // count)
    amounts = np.random.default_rng(0).exponential(size=count)
    pq.write_table(pa.table({"id": np.arange(count), "account": [0] * count, "time": times, "amount": amounts}), path)


def _run(spec: Any, out: Path, tables: dict[str, Path]) -> tuple[float, float, int]:
    start = time.process_time()
    summary = nest(spec, out, tables=tables)
    seconds = time.process_time() - start
    # getrusage would count the parent's peak too.
    [peak] = re.findall(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())
    return seconds, int(peak) * 1024, sum(file.records for file in summary.files)


def measure(spec: Any, out: Path, **tables: Path) -> tuple[float, float, int]:
    """CPU seconds without the imports, peak bytes and records, in a process of its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_run, spec, out, tables).result()


def check_retail(retail: Path, out: Path) -> bool:
    command = Path(sys.executable).with_name("relflow")
    start = time.perf_counter()
    subprocess.run(
        [command, "nest", SPEC, "--table", f"lines={retail / 'flat.parquet'}", "--out", out],
        check=True,
        stdout=sys.stderr,
    )
    seconds = time.perf_counter() - start
    wrong = []
    for split in ("train", "validate", "test"):
        ours, theirs = (read(folder / f"{split}.parquet") for folder in (out, retail))
        wrong += differences(ours, theirs, split) if len(ours) == len(theirs) else [f"{split} (rows)"]
    print(f"{seconds:.1f} s (limit {SECONDS}). Differences: {', '.join(wrong) or 'none'}.")
    return not wrong and seconds < SECONDS


def check_scaling(retail: Path, folder: Path) -> bool:
    write_copies(pq.read_table(retail / "flat.parquet"), folder / "copies.parquet")
    runs = {
        "Retail": measure(SPEC, folder / "one", lines=retail / "flat.parquet"),
        f"{COPIES} copies of retail": measure(SPEC, folder / "copies", lines=folder / "copies.parquet"),
    }
    for count in (FEW_EVENTS, MANY_EVENTS):
        write_events(count, events := folder / "events.parquet")
        runs[f"{count:,} events of one account"] = measure(BUSY, folder / "busy.parquet", events=events)
    print("\n| Data | Records | CPU seconds | Peak GB |\n|---|---|---|---|")
    for name, (seconds, peak, records) in runs.items():
        print(f"| {name} | {records:,} | {seconds:.1f} | {peak / 1e9:.2f} |")
    (one, _, records), (copies, peak, copied), (few, _, _), (many, _, _) = runs.values()
    print(
        f"\n{COPIES} copies take {copies / one:.1f} times the time of one (limit {COPIES_RATIO}), in "
        f"{peak / 1e9:.2f} GB (limit {PEAK / 1e9:g}). {MANY_EVENTS:,} events take {many / few:.1f} times the time of "
        f"{FEW_EVENTS:,} (limit {EVENTS_RATIO})."
    )
    return copied == COPIES * records and peak < PEAK and copies <= COPIES_RATIO * one and many <= EVENTS_RATIO * few


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    retail = parser.parse_args().data / "retail"
    with tempfile.TemporaryDirectory() as folder:
        passed = [check_retail(retail, Path(folder, "retail")), check_scaling(retail, Path(folder))]
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
