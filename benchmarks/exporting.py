"""An exported model against the model itself and the peer: speed, start-up, memory and agreement."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import torch

import relflow as rf
from benchmarks.datasets import load, retail_model
from benchmarks.page import table
from benchmarks.processes import trial
from benchmarks.trial import SINGLE_ROWS, seconds, single_rows, spread
from relflow_scoring import Scorer
from relflow_tools import infer

ROUNDS = 5
STEPS = 150
BLENDED_TASKS = ("retail", "adult", "icu")
PEAK = "print(open('/proc/self/status').read().partition('VmHWM:')[2].split()[0])"
FIRST_ANSWERS = {
    "saved": "import json, sys, relflow; relflow.Model.load(sys.argv[1]).predict([json.load(sys.stdin)])",
    "exported": "import json, sys, relflow_scoring as s; s.Scorer.load(sys.argv[1]).predict_one(json.load(sys.stdin))",
}


def first_answer(kind: str, path: Path, record: dict) -> tuple[float, float]:
    """The seconds and the peak MB of a whole process."""
    command = [sys.executable, "-c", f"{FIRST_ANSWERS[kind]}; {PEAK}", path]
    environment, start = os.environ | {"OMP_NUM_THREADS": "1"}, time.perf_counter()
    done = subprocess.run(
        command, input=json.dumps(record), capture_output=True, text=True, check=True, env=environment
    )
    return time.perf_counter() - start, int(done.stdout) * 1024 / 1e6


def speeds(data: Path, peer: Path) -> str:
    splits = load(data, "retail")
    model = retail_model(rf).fit(splits.train, None, max_epochs=1, enable_progress_bar=False)
    file, inputs = model.to_onnx(), model.input_schema()
    scorer, test = Scorer.load(file), splits.test.select(inputs.names).cast(inputs)
    records = spread(test, SINGLE_ROWS).to_pylist()
    rounds = []
    with tempfile.TemporaryDirectory() as folder:
        model.save(saved := Path(folder, "retail.relflow"))
        (exported := Path(folder, "retail.onnx")).write_bytes(file)
        # Everything takes turns, so that all meet the same machine.
        for _ in range(ROUNDS):
            rounds.append(
                (
                    trial("peer_one", data, str(peer))["one"],
                    single_rows(model, test),
                    1 / median(seconds(lambda each=each: scorer.predict_one(each)) for each in records * 3),
                    *(
                        len(test) / seconds(lambda each=each: each.predict(test, warn=False))
                        for each in (model, scorer)
                    ),
                    *first_answer("saved", saved, records[SINGLE_ROWS // 2]),
                    *first_answer("exported", exported, records[SINGLE_ROWS // 2]),
                )
            )
    theirs, one, fast_one, batch, fast_batch, start, peak, fast_start, fast_peak = np.median(rounds, axis=0)
    rows = [
        (
            "One record, against the peer's",
            f"{1e3 / theirs:.1f} ms",
            f"{1e3 / fast_one:.2f} ms",
            f"{fast_one / theirs:.0f} times as fast",
        ),
        ("One record", f"{1e3 / one:.1f} ms", f"{1e3 / fast_one:.2f} ms", f"{fast_one / one:.1f} times as fast"),
        (
            "Records a second, from a table",
            f"{batch:,.0f}",
            f"{fast_batch:,.0f}",
            f"{fast_batch / batch:.2f} times as fast",
        ),
        (
            "A new process to its first answer",
            f"{start:.2f} s",
            f"{fast_start:.2f} s",
            f"{fast_start / start:.3f} of the time",
        ),
        ("Its peak memory", f"{peak:.0f} MB", f"{fast_peak:.0f} MB", f"{fast_peak / peak:.2f} of the memory"),
    ]
    return table(("Retail", "Not exported", "Exported", "Ratio"), rows)


def cost_of_trees(folder: Path) -> tuple[str, ...]:
    """The default model's export against that of its network alone, by CPU time."""
    train, test = (pq.read_table(folder / f"{split}.parquet") for split in ("train", "test"))
    model = rf.Model(infer(train, "y").schema).fit(train, enable_progress_bar=False)
    scorers = [Scorer.load(model.to_onnx()), Scorer.load(model.fit_trees(train).to_onnx())]
    test = test.drop_columns("y")
    records = spread(test, SINGLE_ROWS).to_pylist()
    one = np.median([[cpu_seconds(each.predict_one, row) for each in scorers] for row in records * ROUNDS], axis=0)
    whole = np.median([[cpu_seconds(each.predict, test) for each in scorers] for _ in range(ROUNDS)], axis=0)
    gap, _ = difference(*(each.predict(test, warn=False)["y"].combine_chunks() for each in (model, scorers[1])))
    times = f"{1e3 * one[0]:.2f} ms", f"{1e3 * one[1]:.2f} ms", f"{one[1] / one[0]:.2f}", f"{whole[1] / whole[0]:.2f}"
    return f"`{folder.name}`", *times, f"{gap:.1e}"


def cpu_seconds(predict: Callable[[Any], object], data: Any) -> float:
    start = time.process_time()
    predict(data)
    return time.process_time() - start


def difference(ours: pa.Array, theirs: pa.Array) -> tuple[float, int]:
    """The largest between numbers, as a share of those above 1; and the count of other values that differ."""
    if pa.types.is_struct(ours.type):
        gaps, counts = zip(*map(difference, ours.flatten(), theirs.flatten()), strict=True)
        return max(gaps), sum(counts)
    if pa.types.is_list(ours.type):
        assert pc.list_value_length(ours) == pc.list_value_length(theirs)
        return difference(ours.flatten(), theirs.flatten())
    assert ours.is_null() == theirs.is_null()
    if not pa.types.is_floating(ours.type):
        return 0.0, pc.not_equal(ours, theirs).true_count
    one, other = (each.drop_null().to_numpy() for each in (ours, theirs))
    return float(np.max(abs(one - other) / np.maximum(1, abs(one)), initial=0)), 0


def agreement(folder: Path) -> tuple[str, ...]:
    train, test = (pq.read_table(folder / f"{split}.parquet") for split in ("train", "test"))
    model = rf.Model(infer(train, "y").schema).fit(train, None, max_steps=STEPS, enable_progress_bar=False)
    found, took = [], []
    for each in (model, Scorer.load(model.to_onnx())):
        took.append(seconds(lambda each=each: found.append(each.predict(test.drop_columns("y"), warn=False))))
    gap, swapped = difference(*(each["y"].combine_chunks() for each in found))
    return f"`{folder.name}`", f"{len(test):,}", f"{gap:.1e}", f"{swapped:,}", f"{took[0] / took[1]:.2f}"


def measure(data: Path, peer: Path) -> str:
    torch.set_num_threads(1)
    pa.set_cpu_count(1)
    header = ("Arena task", "Test records", "Largest difference", "Labels in another place", "Times as fast")
    tasks = sorted(each for each in (data / "arena").iterdir() if each.is_dir())
    trees = table(
        ("One record", "Network alone", "With trees", "Ratio", "Ratio on a table", "Largest difference"),
        (cost_of_trees(data / "arena" / name) for name in BLENDED_TASKS),
    )
    return f"{speeds(data, peer)}\n\n{trees}\n\n{table(header, map(agreement, tasks))}"
