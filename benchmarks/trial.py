"""One measurement in a process of its own. The last line of its output is the result, as JSON.

The peer has our import name, so this same file measures it when its environment's Python runs it.
"""

import argparse
import json
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

import relflow as rf
from benchmarks.datasets import load, retail_model

PEER_ROWS = 1024
SINGLE_ROWS = 100


def seconds(work: Callable[[], Any]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def spread(table: pa.Table, rows: int) -> pa.Table:
    return table.take(np.linspace(0, len(table) - 1, rows).astype(int))


def single_rows(model: Any, test: pa.Table) -> float:
    """Rows a second, from the median time of one row's prediction."""
    rows = spread(test, SINGLE_ROWS)
    return 1 / median(seconds(lambda at=at: model.predict(rows.slice(at, 1))) for at in range(SINGLE_ROWS))


def peer_speed(data: Path, precision: str | None = None) -> dict[str, Any]:
    splits, model = load(data, "retail"), retail_model(rf)
    train, test = spread(splits.train, PEER_ROWS), spread(splits.test, PEER_ROWS)
    options = {"early_stopping": False, "rollback": False, "limit_val_batches": 0, "max_epochs": 1}
    options |= {"precision": precision} if precision else {}
    return {
        "fit": PEER_ROWS / seconds(lambda: model.fit(rf.ArrowDataModule(model, train=train), **options)),
        "predict": PEER_ROWS / seconds(lambda: [model.predict(test.slice(at, 128)) for at in range(0, PEER_ROWS, 128)]),
        "one": single_rows(model, splits.test),
    }


def peer_one(data: Path) -> dict[str, Any]:
    splits, model = load(data, "retail"), retail_model(rf)
    options = {"early_stopping": False, "rollback": False, "limit_val_batches": 0, "precision": "32-true"}
    model.fit(rf.ArrowDataModule(model, train=spread(splits.train, 128)), max_epochs=1, **options)
    return {"one": single_rows(model, splits.test)}


def speed(data: Path, stretch: int = 1, arithmetic: bool = False) -> dict[str, Any]:
    """The first epoch of a new model, from Arrow, and prediction from Arrow to Arrow."""
    splits, model = load(data, "retail"), retail_model(rf, stretch)
    result = {
        "fit": len(splits.train) / seconds(lambda: model.fit(splits.train, None, max_epochs=1)),
        "predict": len(splits.test) / seconds(lambda: model.predict(splits.test)),
        "one": single_rows(model, splits.test),
        "peak_mb": peak_megabytes(),
    }
    if arithmetic:
        train, test = spread(splits.train, PEER_ROWS), spread(splits.test, PEER_ROWS)
        result["fit_flops"] = flops(lambda: model.fit(train, None, max_epochs=1)) / PEER_ROWS
        result["predict_flops"] = result["one_flops"] = flops(lambda: model.predict(test)) / PEER_ROWS
    return result


def saved(data: Path, folder: str) -> dict[str, Any]:
    """Write a small blend, the same network alone, and one row for them to predict."""
    splits, model = load(data, "retail"), retail_model(rf)
    train, validate = spread(splits.train, 4 * PEER_ROWS), spread(splits.validate, PEER_ROWS)
    model.fit(train, validate, max_epochs=1, trees=True)
    model.save(Path(folder, "blend.relflow"))
    model.without_trees().save(Path(folder, "network.relflow"))
    pq.write_table(splits.test.slice(0, 1), Path(folder, "row.parquet"))
    return {}


def flops(work: Callable[[], Any]) -> float:
    """The floating-point operations of its matrix products."""
    with torch.profiler.profile(with_flops=True) as profile:
        work()
    return sum(event.flops for event in profile.key_averages() if event.key.endswith("mm"))


def matrix_rate(data: Path) -> dict[str, Any]:
    """The best rate of a large single-precision product, by torch or by NumPy."""
    square = torch.randn(1024, 1024)
    fastest = min(seconds(lambda each=each: each @ each) for each in (square, square.numpy()) * 20)
    return {"flops": 2 * 1024**3 / fastest}


def cores(data: Path, threads: int = 1, devices: int = 1) -> dict[str, Any]:
    train, model = load(data, "retail").train, retail_model(rf)
    torch.set_num_threads(threads)
    return {"fit": 3 * len(train) / seconds(lambda: model.fit(train, None, max_epochs=3, devices=devices))}


def epoch(data: Path, folder: str, in_memory: bool = False) -> dict[str, Any]:
    """One epoch of retail from a folder of Parquet files, or from a table that has been read from it already."""
    model, train = retail_model(rf), pq.read_table(folder) if in_memory else folder
    return {"seconds": seconds(lambda: model.fit(train, None, max_epochs=1)), "peak_mb": peak_megabytes()}


def peak_megabytes() -> float:
    # Not getrusage, whose peak is inherited from the parent process.
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024 / 1e6


if __name__ == "__main__":
    trials = {trial.__name__: trial for trial in (peer_speed, peer_one, speed, saved, matrix_rate, cores, epoch)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trial", choices=trials)
    parser.add_argument("data", type=Path)
    parser.add_argument("options", type=json.loads)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    pa.set_cpu_count(1)
    print("\n" + json.dumps(trials[arguments.trial](arguments.data, **arguments.options)))
