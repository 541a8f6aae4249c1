"""`relflow fit` with no choices made, beside the report's rivals: `python -m benchmarks.arena DATA [TASK...]`.

DATA/arena has a folder for each task, with train.parquet, validate.parquet and test.parquet. The target is `y`.
"""

import argparse
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
import torch
from threadpoolctl import threadpool_limits

from benchmarks.datasets import Splits, load
from benchmarks.page import table
from relflow_data.roles import Roles
from relflow_tools import fit
from relflow_tools.rivals import compete
from relflow_tools.rivals.contests import Contest

#: A task made from DATA/retail, whose error is decided by a few huge values.
SPEND = "retail-spend"


@dataclass(frozen=True)
class Match:
    """One task's contest, and the CPU seconds that each side took."""

    task: str
    contest: Contest
    our_seconds: float
    their_seconds: float

    @property
    def ratio(self) -> float:
        """Against the best rival. It is below 1 where the model is ahead."""
        ratio = self.contest.score / self.contest.standings[0].score
        return 1 / ratio if self.contest.higher_is_better else ratio

    def row(self) -> tuple[str, ...]:
        best = self.contest.standings[0]
        ours, theirs = (f"{score:.4f}" if score < 10 else f"{score:,.1f}" for score in (self.contest.score, best.score))
        scores = ours, f"{theirs}, {best.rival}", f"{self.ratio:.3f}"
        seconds = f"{self.our_seconds:.0f} / {self.their_seconds:.0f}"
        return f"`{self.task}`", f"`{self.contest.metric}`", *scores, best.outcome, seconds


def timed(work: Callable[[], Any]) -> tuple[Any, float]:
    start = time.process_time()
    return work(), time.process_time() - start


def play(folder: Path, seed: int) -> Match:
    test = pq.read_table(folder / "test.parquet")
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(scratch, "model.relflow")
        model, ours = timed(lambda: fit(folder, out, seed=seed, enable_progress_bar=False))
    results, theirs = timed(lambda: compete(model, test, train=folder, seed=seed))
    if not results.contests:
        sys.exit(f"{folder.name}: {results.skipped}")
    # `compete` also has the model predict, which is not the rivals' cost.
    _, predicting = timed(lambda: model.predict(test, warn=False))
    match = Match(folder.name, results.contests[0], ours, theirs - predicting)
    print(*match.row(), file=sys.stderr, flush=True)
    return match


def write_task(folder: Path, splits: Sequence[pa.Table]) -> Path:
    """With roles, as `nest` writes its records, so that the model and the rivals both find the validation split."""
    folder.mkdir()
    for name, rows in zip(Splits._fields, splits, strict=True):
        pq.write_table(rows.cast(Roles(targets=("y",)).attached(rows.schema)), folder / f"{name}.parquet")
    return folder


def read_task(data: Path, name: str) -> Sequence[pa.Table]:
    if name != SPEND:
        return load(data / "arena", name)
    return [rows.select(["country", "invoices"]).append_column("y", rows["spend"]) for rows in load(data, "retail")]


def warm_up(scratch: Path) -> None:
    """A first fit imports much of torch and the rivals' libraries, which no task should pay for."""
    splits = [pa.table({"x": [start + n / 100 for n in range(50)], "y": [True, False] * 25}) for start in range(3)]
    folder = write_task(scratch / "warm-up", splits)
    model = fit(folder, scratch / "model.relflow", keep=["x"], max_epochs=1, enable_progress_bar=False)
    compete(model, splits[-1], train=folder)


def main(data: Path, tasks: list[str], seed: int) -> None:
    tasks = tasks or sorted([SPEND, *(file.parent.name for file in data.glob("arena/*/train.parquet"))])
    torch.set_num_threads(1)
    pa.set_cpu_count(1)
    with tempfile.TemporaryDirectory() as scratch:
        warm_up(Path(scratch))
        with threadpool_limits(1):
            matches = [play(write_task(Path(scratch, name), read_task(data, name)), seed) for name in tasks]
    header = ("Task", "Score", "relflow", "Best rival", "Ratio", "Verdict", "CPU seconds, ours / theirs")
    print(table(header, [match.row() for match in sorted(matches, key=lambda match: match.ratio)]))
    ratio = geometric_mean(match.ratio for match in matches)
    cost = sum(match.our_seconds for match in matches) / sum(match.their_seconds for match in matches)
    print(
        f"\nOver these {len(matches)} tasks, the geometric mean of the ratio is {ratio:.3f}. "
        f"In all, relflow takes {cost:.1f} times the rivals' time."
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("tasks", nargs="*")
    parser.add_argument("--seed", type=int, default=0)
    main(**vars(parser.parse_args()))
