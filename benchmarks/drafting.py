"""Times `draft` on each database, on ten times its rows, and on many tables and many columns.

    python -m benchmarks.drafting DATA

DATA has questions/, with a folder for each task, and databases/, with the folder of tables that its task.json names.
"""

import argparse
import json
import multiprocessing
import re
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from relflow_tools.draft import draft

SECONDS, COPIES, COPIES_RATIO = 20, 10, 5
ENTITIES, EVENTS = 5_000, 50_000
#: The columns that name a thing of which each copy has its own. Years, leagues and types are shared.
IDENTIFIER = re.compile(r"(?i)id_.*|(?!year|lg|.*type).*id")


def _run(tables: Path, questions: Path, memory: str | None) -> tuple[float, int]:
    draft(tables, questions=questions, time="asked", memory=memory)
    [peak] = re.findall(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())
    return time.process_time(), int(peak) * 1024


def measure(name: str, tables: Path, questions: Path, memory: str | None = None) -> float:
    """Prints a row: CPU seconds of all threads with the imports, and the peak, in a process of its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        seconds, peak = pool.submit(_run, tables, questions, memory).result()
    rows = sum(pq.read_metadata(each).num_rows for each in tables.glob("*.parquet"))
    print(f"| {name} | {rows:,} | {seconds:.1f} | {peak / 1e9:.2f} |", flush=True)
    return seconds


def write_copies(file: Path, out: Path) -> None:
    table = pq.read_table(file)
    own = [name for name in table.column_names if IDENTIFIER.fullmatch(name)]
    with pq.ParquetWriter(out, table.schema) as writer:
        for copy in range(COPIES if own else 1):
            columns = {name: _of_copy(table[name], copy) if name in own else table[name] for name in table.column_names}
            writer.write_table(pa.table(columns, schema=table.schema))


def _of_copy(values: pa.ChunkedArray, copy: int) -> pa.ChunkedArray:
    if pa.types.is_integer(values.type) or pa.types.is_floating(values.type):
        return pc.add(values, copy * 10_000_000)
    return pc.binary_join_element_wise(values.cast(pa.string()), str(copy), "")


def write_invented(folder: Path, tables: int, columns: int) -> Path:
    """Customers, tables of their events, and questions whose answers the first column of the first table tells."""
    draw = np.random.default_rng(0)
    level = draw.normal(size=ENTITIES)

    def rows(count: int, when: str) -> dict[str, np.ndarray]:
        times = np.datetime64("2024-01-01", "s") + draw.integers(0, 365 * 86_400, count)
        return {"customer_id": draw.integers(0, ENTITIES, count), when: times}

    folder.mkdir()
    pq.write_table(pa.table({"customer_id": np.arange(ENTITIES)}), folder / "customers.parquet")
    for number in range(tables - 1):
        events = rows(EVENTS, "time") | {f"x{each}": draw.normal(size=EVENTS) for each in range(columns - 2)}
        events["x0"] += level[events["customer_id"]] * (number == 0)
        pq.write_table(pa.table(events), folder / f"events{number}.parquet")
    asked = rows(4 * ENTITIES, "asked")
    asked["y"] = draw.normal(level[asked["customer_id"]]) > 0
    pq.write_table(pa.table(asked), questions := folder.with_suffix(".parquet"))
    return questions


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    data, seconds, ratios = parser.parse_args().data, [], []
    print("| Database | Rows | CPU seconds | Peak GB |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        for task in sorted((data / "questions").iterdir()):
            tables = data / "databases" / json.loads((task / "task.json").read_text())["database"]
            (copies := Path(scratch, task.name)).mkdir()
            for file in tables.glob("*.parquet"):
                write_copies(file, copies / file.name)
            write_copies(task / "questions.parquet", questions := copies.with_suffix(".parquet"))
            seconds.append(measure(f"`{task.name}`", tables, task / "questions.parquet"))
            ratios.append(measure(f"{COPIES} copies of it", copies, questions) / seconds[-1])
        measure("The same, with `--memory 1GB`", copies, questions, "1GB")
        for name, shape in {"50 tables of 8 columns": (50, 8), "A table of 500 columns": (2, 500)}.items():
            questions = write_invented(folder := Path(scratch, name), *shape)
            measure(name, folder, questions)
    print(
        f"\nThe slowest database takes {max(seconds):.1f} s (limit {SECONDS}). {COPIES} copies take at most "
        f"{max(ratios):.1f} times the time of one (limit {COPIES_RATIO})."
    )
    sys.exit(max(seconds) > SECONDS or max(ratios) > COPIES_RATIO)


if __name__ == "__main__":
    main()
