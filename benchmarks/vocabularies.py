"""What a large vocabulary costs, on one thread: `python -m benchmarks.vocabularies [--only NAME]`."""

import argparse
import sys
import time
from collections.abc import Callable
from statistics import median
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from lightning import Callback

import relflow as rf
from benchmarks.page import measures
from benchmarks.trial import peak_megabytes

FEW, MANY = 1_000, 1_000_000
ROUNDS, WARM_UP, TIMED = 3, 20, 60
FIT_STEPS, VALIDATE_EVERY, VALIDATION_ROWS = 1_000, 50, 1_000
ZIPF_LABELS, ZIPF_CONTEXTS, ZIPF_ROWS, ZIPF_HELD_OUT = 10_000, 20, 30_000, (2_000, 10_000)


class Stopwatch(Callback):
    """The CPU time from each step's start to the next one's, which covers encoding the batch."""

    def __init__(self) -> None:
        self.starts: list[float] = []

    def on_train_batch_start(self, *_: Any) -> None:
        self.starts.append(time.process_time())


def step_seconds(model: rf.Model, rows: pa.Table) -> list[float]:
    watch = Stopwatch()
    model.fit(rows, None, max_epochs=1, callbacks=[watch], enable_progress_bar=False)
    return list(np.diff(watch.starts))


def records(labels: np.ndarray) -> pa.Table:
    x = np.random.default_rng(0).normal(size=len(labels))
    return pa.table({"label": pa.array(labels).cast(pa.string()), "x": x, "y": x > 0})


def declare(target: bool, **options: Any) -> rf.Model:
    if target:
        return rf.Model.xs(x=rf.Number, y=rf.Boolean, label=rf.Category(mask=True), **options)
    return rf.Model.xs(label=rf.Category, x=rf.Number, y=rf.Boolean(mask=True), **options)


def knowing(size: int, target: bool) -> rf.Model:
    model = declare(target)
    model.encode(records(np.arange(size)), strata="train")
    return model


def compared(seconds: dict[int, list[float]]) -> str:
    few, many = median(seconds[FEW]), median(seconds[MANY])
    return f"{many / few:.2f} times ({1000 * many:.2f} ms against {1000 * few:.2f})"


def training(models: dict[int, rf.Model]) -> str:
    """The sizes take turns, so that a change in the machine's speed meets both."""
    random = np.random.default_rng(0)
    seconds: dict[int, list[float]] = {size: [] for size in models}
    for _ in range(ROUNDS):
        for size, model in models.items():
            rows = records(random.integers(size, size=(WARM_UP + TIMED + 1) * model.schema.batch_size))
            seconds[size] += step_seconds(model, rows)[WARM_UP:]
    return compared(seconds)


def predicting(models: dict[int, rf.Model]) -> str:
    random = np.random.default_rng(0)
    seconds: dict[int, list[float]] = {size: [] for size in models}
    for _ in range(WARM_UP + ROUNDS * TIMED):
        for size, model in models.items():
            row = records(random.integers(size, size=1))
            start = time.process_time()
            model.predict(row)
            seconds[size].append(time.process_time() - start)
    return compared({size: each[WARM_UP:] for size, each in seconds.items()})


def inputs() -> dict[str, str]:
    models = {size: knowing(size, target=False) for size in (FEW, MANY)}
    return {
        f"Training step with {MANY:,} input labels, against {FEW:,}": training(models),
        f"One-row prediction with {MANY:,} input labels, against {FEW:,}": predicting(models),
    }


def fit_seconds(model: rf.Model, labels: int, steps: int) -> float:
    """A whole call of `fit`. The rate is so low that each validation is the best so far, which costs the most."""
    rows = records(np.random.default_rng(0).integers(labels, size=steps * model.schema.batch_size + VALIDATION_ROWS))
    options = {"max_epochs": 1, "val_check_interval": VALIDATE_EVERY, "min_epochs": 1, "learning_rate": 1e-5}
    start = time.process_time()
    model.fit(rows[VALIDATION_ROWS:], rows[:VALIDATION_ROWS], enable_progress_bar=False, **options)
    return time.process_time() - start


def fits() -> dict[str, str]:
    models = {size: knowing(size, target=False) for size in (FEW, MANY)}
    fit_seconds(models[FEW], FEW, VALIDATE_EVERY)  # A first fit pays for imports.
    seconds: dict[int, list[float]] = {size: [] for size in models}
    for _ in range(ROUNDS):
        for size, model in models.items():
            seconds[size].append(fit_seconds(model, size, FIT_STEPS))
    few, many = median(seconds[FEW]), median(seconds[MANY])
    return {
        f"A fit of {FIT_STEPS:,} steps, validated every {VALIDATE_EVERY}, with {MANY:,} labels, against {FEW:,}": (
            f"{many / few:.2f} times ({many:.2f} s against {few:.2f})"
        )
    }


def targets() -> dict[str, str]:
    models = {size: knowing(size, target=True) for size in (FEW, MANY)}
    return {f"Training step with {MANY:,} target labels, against {FEW:,}": training(models)}


def sampling() -> dict[str, str]:
    """Labels follow Zipf's law, and each context favours its own twentieth of them fiftyfold."""
    random, labels = np.random.default_rng(0), np.arange(ZIPF_LABELS)
    law = np.where(labels % ZIPF_CONTEXTS == np.arange(ZIPF_CONTEXTS)[:, None], 50, 1) / (labels + 1)
    law /= law.sum(1, keepdims=True)

    def draw(size: int) -> pa.Table:
        drawn = np.concatenate([random.choice(labels, size // ZIPF_CONTEXTS, p=shares) for shares in law])
        return pa.table({"context": np.arange(size) // (size // ZIPF_CONTEXTS), "label": drawn})

    train, validate, test = (draw(size) for size in (ZIPF_ROWS, *ZIPF_HELD_OUT))

    def log_loss(**options: Any) -> float:
        model = rf.Model.xs(context=rf.Category, label=rf.Category(mask=True, **options))
        model.encode(pa.table({"context": labels % ZIPF_CONTEXTS, "label": labels}), strata="train")
        return model.fit(train, validate, enable_progress_bar=False).evaluate(test)["/label"]["log_loss"]

    sampled, full = log_loss(), log_loss(sample_above=None)
    contexts, answers = test["context"].to_numpy(), test["label"].to_numpy()
    best, blind = -np.log(law[contexts, answers]).mean(), -np.log(law.mean(0)[answers]).mean()
    return {
        f"Sampled against full softmax at {ZIPF_LABELS:,} labels, test `log_loss`": (
            f"{sampled / full - 1:+.2%} ({sampled:.4f} against {full:.4f}; "
            f"the true law scores {best:.4f}, and {blind:.4f} without the context)"
        )
    }


def growth() -> dict[str, str]:
    """A first epoch in which no label repeats. Larger batches keep it short."""
    model, rows = declare(target=False, batch_size=512), records(np.arange(MANY))
    before = peak_megabytes()
    seconds = step_seconds(model, rows)
    tenth = len(seconds) // 10
    early, late = median(seconds[WARM_UP:tenth]), median(seconds[-tenth:])
    added, table = peak_megabytes() - before, model.embedder("/label").table.weight.nbytes / 1e6
    return {
        f"A new label in each of {MANY:,} rows, last tenth of the steps against the first": (
            f"{late / early:.2f} times ({1000 * late:.2f} ms against {1000 * early:.2f}; "
            f"the slowest takes {1000 * max(seconds):.0f})"
        ),
        "The same fit, rise in peak memory": f"{added:,.0f} MB, {added / table:.1f} times the table's {table:,.0f}",
    }


if __name__ == "__main__":
    # Growth comes first, since a process's peak memory never falls.
    parts: dict[str, Callable[[], dict[str, str]]] = {
        "growth": growth,
        "inputs": inputs,
        "fits": fits,
        "targets": targets,
        "sampling": sampling,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?", help="not read, since this makes its own")
    parser.add_argument("--only", choices=parts)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    pa.set_cpu_count(1)
    results: dict[str, str] = {}
    for name in [arguments.only] if arguments.only else parts:
        start = time.process_time()
        results |= (result := parts[name]())
        print(name, result, f"{time.process_time() - start:.0f} CPU seconds", file=sys.stderr, flush=True)
    print(measures(results))
