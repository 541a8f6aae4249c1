"""Times `nest` on a generated marketplace, and then `--at` for its last 30 orders, whose records must be the same.

python -m benchmarks.new_events [--orders 2000000]
"""

import argparse
import multiprocessing
import re
import sys
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from relflow_tools.nest import nest

NEW, RATIO, MEMORY = 30, 0.1, 2 * 10**9
START, DAY, DAYS, STATES = np.datetime64("2022-01-01", "us"), 86_400 * 10**6, 730, 27
_HISTORY = ["days_ago", "took"]
#: Each order has its own items, and the latest deliveries of their sellers and of its customer's state.
SPEC = {
    "tables": {
        "questions": {
            "time": "asked",
            "lookup": {"orders": "order_id"},
            "derive": {"promised": "(epoch(orders.estimated) - epoch(asked)) / 86400"},
        },
        "orders": {"key": "order_id", "planned": ["estimated"]},
        "customers": {"key": "customer_id"},
        "products": {"key": "product_id"},
        "sellers": {"key": "seller_id"},
        "places": {
            "key": "order_id",
            "lookup": {"customers": "customer_id"},
            "derive": {"state": "customers.customer_state", "zip": "customers.customer_zip"},
        },
        "items": {"lookup": {"products": "product_id", "sellers": "seller_id"}},
        "shipped": {
            "time": "arrival",
            "lookup": {"orders": "order_id"},
            "derive": {"arrival": "orders.delivered", "took": "(epoch(arrival) - epoch(orders.approved)) / 86400"},
        },
        "arrived": {
            "time": "delivered",
            "lookup": {"customers": "customer_id"},
            "derive": {"state": "customers.customer_state", "took": "(epoch(delivered) - epoch(approved)) / 86400"},
        },
    },
    "cutoffs": {"each": "event"},
    "records": {
        "table": "questions",
        "fields": ["promised", {"weekday": "dayname(asked)"}],
        "lists": {
            "place": {
                "table": "places",
                "by": "order_id",
                "fields": ["state", "zip"],
                "lists": {"arrived": {"table": "arrived", "by": "state", "last": 24, "fields": _HISTORY}},
            },
            "items": {
                "table": "items",
                "by": "order_id",
                "last": 4,
                "fields": [
                    "price",
                    "freight",
                    {"weight": "products.weight", "category": "products.category", "state": "sellers.seller_state"},
                ],
                "lists": {"shipped": {"table": "shipped", "by": "seller_id", "last": 16, "fields": _HISTORY}},
            },
        },
    },
    "targets": {"y": "y"},
}
FILES = {"places": "orders", "arrived": "orders", "shipped": "items"}


@dataclass(frozen=True)
class Cost:
    """Seconds leave out the imports. `memory` and `disk` are peaks, in bytes."""

    cpu: float
    wall: float
    memory: int
    disk: int
    records: int


def write_tables(count: int, folder: Path) -> datetime:
    """Rows are in no order, and ids are 32 characters. Gives the time from which `NEW` orders were approved."""
    rng = np.random.default_rng(0)
    sellers, products = count // 30, count // 3

    def write(name: str, **columns: Any) -> None:
        ids = ", ".join(f"md5({each} || '{each}') AS {each}" for each in columns if each.endswith("_id"))
        with duckdb.connect() as connection:
            rows = connection.from_arrow(pa.table(columns)).project(f"* REPLACE ({ids})")
            rows.write_parquet(str(folder / f"{name}.parquet"))

    def skewed(kinds: int, size: int) -> Any:
        return (kinds * rng.random(size) ** 3).astype(int)

    def labels(kinds: int, size: int) -> pa.Array:
        return pa.array([f"k{each}" for each in range(kinds)]).take(skewed(kinds, size))

    order, approved = np.arange(count), START + rng.integers(DAYS * DAY, size=count)
    took = rng.gamma(3, 4, count)
    delivered = approved + (took * DAY).astype(int)
    missing = (delivered > approved.max()) | (rng.random(count) < 0.02)
    write("questions", order_id=order, asked=approved, y=pa.array(took, mask=missing))
    write(
        "orders",
        order_id=order,
        customer_id=rng.permutation(count),
        approved=approved,
        delivered=pa.array(delivered, mask=missing),
        estimated=approved + rng.integers(10, 40, count) * DAY,
    )
    write("customers", customer_id=order, customer_state=labels(STATES, count), customer_zip=skewed(20_000, count))
    write("sellers", seller_id=np.arange(sellers), seller_state=labels(STATES, sellers))
    write("products", product_id=np.arange(products), weight=skewed(30_000, products), category=labels(70, products))
    owner = rng.permutation(np.repeat(order, rng.geometric(0.88, count)))
    price, freight = rng.exponential([[120], [20]], (2, len(owner))).round(2)
    product, seller = skewed(products, len(owner)), skewed(sellers, len(owner))
    write("items", order_id=owner, product_id=product, seller_id=seller, price=price, freight=freight)
    since: datetime = np.sort(approved)[-NEW].item()
    return since


def _run(folder: Path, out: Path, at: datetime | None) -> Cost:
    tables = {name: folder / f"{FILES.get(name, name)}.parquet" for name in SPEC["tables"]}
    sizes, done = [0], threading.Event()

    def watch(spilled: Path) -> None:
        while not done.wait(0.2):
            with suppress(FileNotFoundError):
                sizes.append(sum(each.stat().st_blocks * 512 for each in spilled.rglob("*")))

    with tempfile.TemporaryDirectory(dir=folder) as tempfile.tempdir:
        threading.Thread(target=watch, args=[Path(tempfile.tempdir)], daemon=True).start()
        cpu, wall = time.process_time(), time.perf_counter()
        summary = nest(SPEC, out, at=at, tables=tables, memory=MEMORY)
        cpu, wall = time.process_time() - cpu, time.perf_counter() - wall
        done.set()
    [peak] = re.findall(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())
    return Cost(cpu, wall, int(peak) * 1024, max(sizes), summary.files[0].records)


def measure(folder: Path, out: Path, at: datetime | None = None) -> Cost:
    """In a process of its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_run, folder, out, at).result()


def compare(folder: Path, since: datetime) -> bool:
    full, new = measure(folder, folder / "all.parquet"), measure(folder, folder / "new.parquet", since)
    expected = pq.read_table(folder / "all.parquet", filters=[("cutoff", ">=", since)]).drop_columns("y")
    same = new.records == NEW and pq.read_table(folder / "new.parquet").equals(expected)
    print("| Run | Records | CPU seconds | Seconds | Peak GB | Temporary disk, GB |\n|---|---|---|---|---|---|")
    for name, cost in {"All": full, "`--at`": new}.items():
        print(
            f"| {name} | {cost.records:,} | {cost.cpu:.1f} | {cost.wall:.1f} | {cost.memory / 1e9:.2f} "
            f"| {cost.disk / 1e9:.2f} |"
        )
    print(
        f"\n`--at` takes {new.cpu / full.cpu:.1%} of the CPU time (limit {RATIO:.0%}), and its records "
        f"{'equal' if same else 'differ from'} those of the full run."
    )
    return same and new.cpu <= RATIO * full.cpu and max(full.memory, new.memory) <= MEMORY


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?", help="not read, since this makes its own")
    parser.add_argument("--orders", type=int, default=2_000_000)
    orders = parser.parse_args().orders
    with tempfile.TemporaryDirectory() as folder:
        passed = compare(Path(folder), write_tables(orders, Path(folder)))
    sys.exit(not passed)


if __name__ == "__main__":
    main()
