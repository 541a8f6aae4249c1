"""Test scores with the defaults, beside LightGBM's on hand-made features."""

import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import mean

from benchmarks.page import bars, table
from benchmarks.processes import trial
from examples import flights
from relflow_tools import nest

SAMPLE = 2000
NAMES = {"flights": "Flights", "retail": "Retail", "spend": "Retail `spend`", "adult": "Adult"}
#: How many seeds each task runs with all its rows, and with a sample.
SEEDS = {"flights": (1, 3), "retail": (5, 3), "spend": (3, 3), "adult": (5, 3)}


def measure(data: Path) -> str:
    with tempfile.TemporaryDirectory() as name, ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
        nest(flights.unpack(folder := Path(name)), folder / "flights")
        started = {
            (task, rows): [
                pool.submit(trial, "quality", folder if task == "flights" else data, task=task, seed=seed, rows=rows)
                for seed in range(SEEDS[task][rows is not None])
            ]
            for rows in (None, SAMPLE)
            for task in NAMES
        }
        results = {key: [each.result() for each in runs] for key, runs in started.items()}
    lines, ratios = [], {}
    for (task, rows), runs in results.items():
        label, metric = NAMES[task] + (f", {rows:,} rows" if rows else ""), "rmse" if task == "spend" else "log_loss"
        shown = "{:,.0f}".format if metric == "rmse" else "{:.4f}".format
        ours, theirs = (mean(run[who][metric] for run in runs) for who in ("ours", "boosted"))
        aucs = [f"{mean(run[who]['auc'] for run in runs):.4f}" for who in ("ours", "boosted") if metric != "rmse"]
        ratios[label] = 100 * (ours / theirs - 1)
        seeds = " ".join(shown(run["ours"][metric]) for run in runs)
        cost = f"{mean(run['seconds'] for run in runs):.0f} s"
        lines.append((label, shown(ours), shown(theirs), f"{ratios[label]:+.1f}%", " / ".join(aucs), seeds, cost))
    header = ("Task", "Test loss", "LightGBM's", "Difference", "AUC / LightGBM's", "By seed", "A fit")
    return f"{table(header, lines)}\n\n{bars('accuracy', 'Test loss against LightGBM, in % (lower is better)', ratios)}"
