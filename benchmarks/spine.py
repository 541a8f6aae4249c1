"""Speed against the peer, accuracy and memory on retail and Adult: `python -m benchmarks.spine DATA --peer PYTHON`."""

import argparse
from pathlib import Path
from statistics import mean, median

from benchmarks.processes import trial

SEEDS = (0, 1, 2)
REPEATS = 3


def speed_rows(data: Path, peer: str | None) -> dict[str, str]:
    pairs = [(trial("speed", data), trial("speed", data, stretch=10)) for _ in range(REPEATS)]
    ours, long = ({key: median(run[key] for run in runs) for key in runs[0]} for runs in zip(*pairs, strict=True))
    theirs = [trial("peer_speed", data, peer, precision=each) for each in (None, "32-true")] if peer else []
    rows = {}
    for verb in ("fit", "predict"):
        best = max((run[verb] for run in theirs), default=None)
        against = f", {ours[verb] / best:.0f} times the peer's {best:.0f}" if best else ""
        rows[f"Retail `{verb}`, rows a second"] = f"{ours[verb]:,.0f}{against}"
    rows["Retail with both lengths tenfold"] = (
        f"{ours['fit'] / long['fit']:.2f} times the time, {long['peak_mb'] / ours['peak_mb']:.2f} times the memory"
    )
    return rows


def quality_rows(data: Path) -> dict[str, str]:
    rows = {}
    for name in ("retail", "adult"):
        runs = [trial("quality", data, name=name, seed=seed) for seed in SEEDS]
        for metric in ("log_loss", "auc"):
            each = ", ".join(f"{run[metric]:.4f}" for run in runs)
            rows[f"{name.title()} test `{metric}`"] = f"{mean(run[metric] for run in runs):.4f} ({each})"
        rows[f"{name.title()} whole fit"] = (
            f"{mean(run['seconds'] for run in runs):.0f} s, peak {max(run['peak_mb'] for run in runs):,.0f} MB"
        )
    return rows


def show(rows: dict[str, str]) -> None:
    print("| Measure | Result |\n|---|---|", *(f"| {name} | {value} |" for name, value in rows.items()), sep="\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with retail/ and adult/")
    parser.add_argument("--peer", help="the Python of an environment that has PyPI's relflow")
    parser.add_argument("--only", choices=("speed", "quality"))
    arguments = parser.parse_args()
    speed = {} if arguments.only == "quality" else speed_rows(arguments.data, arguments.peer)
    show(speed | ({} if arguments.only == "speed" else quality_rows(arguments.data)))
