"""One measurement in a process of its own, on one thread. The last line of its output is the result, as JSON.

The peer has our import name, so this same file measures it when its environment's Python runs it.
"""

import argparse
import importlib.metadata
import json
import resource
import time
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

import relflow as rf
from benchmarks.datasets import adult_model, load, retail_model

PEER_ROWS = 1024


def spread(table: pa.Table) -> pa.Table:
    return table.take(np.linspace(0, len(table) - 1, PEER_ROWS).astype(int))


def peer_speed(data: Path, precision: str | None = None) -> dict[str, Any]:
    splits, model = load(data, "retail"), retail_model(rf)
    train, test = spread(splits.train), spread(splits.test)
    options = {"early_stopping": False, "rollback": False, "limit_val_batches": 0, "max_epochs": 1}
    start = time.perf_counter()
    model.fit(rf.ArrowDataModule(model, train=train), **options, **({"precision": precision} if precision else {}))
    fitted = time.perf_counter()
    for first in range(0, PEER_ROWS, 128):
        model.predict(test.slice(first, 128))
    return {
        "fit": PEER_ROWS / (fitted - start),
        "predict": PEER_ROWS / (time.perf_counter() - fitted),
        "version": importlib.metadata.version("relflow"),
    }


def speed(data: Path, stretch: int = 1) -> dict[str, Any]:
    """The first epoch of a new model, from Arrow, and prediction from Arrow to Arrow."""
    splits, model = load(data, "retail"), retail_model(rf, stretch)
    start = time.perf_counter()
    model.fit(splits.train, None, max_epochs=1)
    fitted = time.perf_counter()
    model.predict(splits.test)
    return {
        "fit": len(splits.train) / (fitted - start),
        "predict": len(splits.test) / (time.perf_counter() - fitted),
        "peak_mb": peak_megabytes(),
    }


def epoch(data: Path, folder: str, in_memory: bool = False) -> dict[str, Any]:
    """One epoch of retail from a folder of Parquet files, or from a table that has been read from it already."""
    model, train = retail_model(rf), pq.read_table(folder) if in_memory else folder
    start = time.perf_counter()
    model.fit(train, None, max_epochs=1)
    return {"seconds": time.perf_counter() - start, "peak_mb": peak_megabytes()}


def quality(data: Path, name: str, seed: int = 0) -> dict[str, Any]:
    """A whole fit with the defaults, scored on the test split."""
    splits = load(data, name)
    model = retail_model(rf, seed=seed) if name == "retail" else adult_model(rf, splits.train.schema, seed=seed)
    start = time.perf_counter()
    model.fit(splits.train, splits.validate)
    seconds, peak = time.perf_counter() - start, peak_megabytes()
    (scores,) = model.evaluate(splits.test).values()
    return {**scores, "seconds": seconds, "epochs": len(model.history), "peak_mb": peak}


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6


if __name__ == "__main__":
    trials = {trial.__name__: trial for trial in (peer_speed, speed, epoch, quality)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trial", choices=trials)
    parser.add_argument("data", type=Path)
    parser.add_argument("options", type=json.loads)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    pa.set_cpu_count(1)
    print("\n" + json.dumps(trials[arguments.trial](arguments.data, **arguments.options)))
