"""Speed against the peer, on a second core, and at start-up."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from benchmarks.page import bars, table
from benchmarks.processes import trial

VERBS = {"fit": "`fit`", "predict": "`predict`", "one": "One-row `predict`"}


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
        ("`fit` on two cores against one, by two threads", f"{threads / alone:.2f} times"),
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
