"""Speed against the peer, on a second core, and at start-up."""

import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from statistics import geometric_mean, median

from benchmarks.page import bars, table
from benchmarks.processes import trial

VERBS = {"fit": "`fit`", "predict": "`predict`", "one": "One-row `predict`"}
TASKS = ("retail", "adult", "icu", "grocery-category", "grocery-basket")


def start_up(*command: object) -> float:
    def once() -> float:
        start = time.perf_counter()
        subprocess.run([*map(str, command)], check=True, stdout=subprocess.DEVNULL)
        return time.perf_counter() - start

    return median(once() for _ in range(3))


def first_answers(data: Path) -> list[tuple[str, str]]:
    """A whole process that loads a saved model and predicts one row, against one that only imports torch."""
    program = "import sys, relflow as rf; rf.Model.load(sys.argv[1]).predict(sys.argv[2])"
    command, times = Path(sys.executable).with_name("relflow"), {}
    with tempfile.TemporaryDirectory() as folder:
        trial("saved", data, folder=folder)
        row, out = Path(folder, "row.parquet"), Path(folder, "out.parquet")
        torch = start_up(sys.executable, "-c", "import torch")
        for kind in ("network", "blend"):
            model = Path(folder, f"{kind}.relflow")
            times[f"A saved {kind}'s first answer, in Python"] = start_up(sys.executable, "-c", program, model, row)
            times[f"The {kind}'s, by `relflow predict`"] = start_up(command, "predict", model, row, "--out", out)
    return [(name, f"{took:.2f} s: {took / torch:.2f} times `import torch`") for name, took in times.items()]


def on_two_cores(data: Path) -> list[tuple[str, str]]:
    """The whole default command's wall time on two cores against one. Only Linux can hold a process to some."""
    if sys.platform != "linux" or len(cores := sorted(os.sched_getaffinity(0))) < 2:
        return []
    environment = {name: value for name, value in os.environ.items() if not name.endswith("_NUM_THREADS")}

    def fit(folder: Path, allowed: list[int]) -> float:
        with tempfile.TemporaryDirectory() as scratch:
            command = [Path(sys.executable).with_name("relflow"), "fit", folder / "train.parquet", "--target", "y"]
            command += ["--validate", folder / "validate.parquet", "--out", Path(scratch, "model")]
            start, hold = time.perf_counter(), partial(os.sched_setaffinity, 0, allowed)
            subprocess.run(command, check=True, capture_output=True, env=environment, preexec_fn=hold)
            return time.perf_counter() - start

    ratios = {task: fit(data / "arena" / task, cores[:2]) / fit(data / "arena" / task, cores[:1]) for task in TASKS}
    each = ", ".join(f"`{task}` {ratio:.2f}" for task, ratio in ratios.items())
    return [("`relflow fit` on two cores against one", f"{geometric_mean(ratios.values()):.2f} of the time: {each}")]


def measure(data: Path, peer: Path) -> str:
    # The two take turns, so that both meet the same machine.
    runs, theirs = [trial("speed", data, arithmetic=True)], []
    for precision in (None, "32-true"):
        theirs.append(trial("peer_speed", data, str(peer), precision=precision))
        runs.append(trial("speed", data))
    ours = {key: median(run[key] for run in runs if key in run) for key in runs[0]}
    best = {verb: max(run[verb] for run in theirs) for verb in VERBS}
    rate, long = trial("matrix_rate", data)["flops"], trial("speed", data, stretch=10)
    shares = {verb: ours[verb] * ours[f"{verb}_flops"] / rate for verb in VERBS}
    speeds = [
        (name, f"{ours[verb]:,.0f}", f"{best[verb]:.1f}", f"{ours[verb] / best[verb]:.1f}", f"{shares[verb]:.1%}")
        for verb, name in VERBS.items()
    ]
    plot = bars("speed", "Times the peer's speed on retail", {n: ours[v] / best[v] for v, n in VERBS.items()})

    one, threads, ranks, again = (
        trial("cores", data, **options)["fit"] for options in ({}, {"threads": 2}, {"devices": 2}, {})
    )
    alone, slow = (one + again) / 2, start_up(peer, "-c", "import relflow")
    starts = {
        "`import relflow`": start_up(sys.executable, "-c", "import relflow"),
        "`relflow --help`": start_up(Path(sys.executable).with_name("relflow"), "--help"),
    }
    others = [
        ("The machine's matrix-product rate", f"{rate / 1e9:.0f} GFLOP/s"),
        ("Peak memory of an epoch and a prediction", f"{ours['peak_mb']:,.0f} MB"),
        *on_two_cores(data),
        ("The network's speed on two cores against one, by two threads", f"{threads / alone:.2f} times"),
        ("The same by `devices=2`", f"{ranks / alone:.2f} times"),
        (
            "`fit` with both lengths tenfold",
            f"{ours['fit'] / long['fit']:.2f} times the time, {long['peak_mb'] / ours['peak_mb']:.2f} times the memory",
        ),
        *((name, f"{took:.2f} s: {took / slow:.3f} of the peer's import") for name, took in starts.items()),
        *first_answers(data),
    ]
    header = ("Retail, rows a second", "relflow", "The peer", "Ratio", "Share of the matrix rate")
    return "\n\n".join([table(header, speeds), plot, table(("Measure", "Result"), others)])
