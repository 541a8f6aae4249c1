"""The report's rivals on some tasks: their test scores, and the CPU seconds that each takes.

    python -m benchmarks.rivals DATA [TASK...]

DATA/arena has a folder for each task, with train.parquet, validate.parquet and test.parquet. The target is `y`.
"""

import argparse
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from relflow_tools.rivals.levels import Layout, flattened, is_list
from relflow_tools.rivals.questions import Choice, Material, Quantity, Question, Ranking


def lines(task: Path, seed: int) -> Iterator[str]:
    """A rival's time includes making whatever features it is the first to need."""
    tables = [pq.read_table(task / f"{split}.parquet") for split in ("train", "validate", "test")]
    kind, began = tables[0]["y"].type, time.process_time()
    question: Question = Ranking() if is_list(kind) else Quantity() if pa.types.is_floating(kind) else Choice()
    material = Material(tables, flattened(tables, Layout({("y",)})), seed=seed)
    # As in the report, a label that training never met is not scored.
    met = np.asarray(pc.is_in(tables[2]["y"], tables[0]["y"])) if isinstance(question, Choice) else slice(None)
    for rival, scores in question.rivals(material, material.truths(("y",))):
        score, seconds = question.metric.of(np.nanmean(scores[met])), time.process_time() - began
        yield f"| {task.name} | {question.metric.name} | {rival} | {score:.4f} | {seconds:.1f} |"
        began = time.process_time()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("tasks", nargs="*")
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    arena = given.folder / "arena"
    print("| Task | Metric | Rival | Test score | CPU seconds |\n|---|---|---|---|---|")
    for name in given.tasks or sorted(file.parent.name for file in arena.glob("*/train.parquet")):
        for line in lines(arena / name, given.seed):
            print(line, flush=True)


if __name__ == "__main__":
    main()
