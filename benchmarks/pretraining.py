"""Retail with 500 labelled rows, pretrained against from scratch: `python -m benchmarks.pretraining DATA`."""

import argparse
import copy
import logging
import sys
import tempfile
from pathlib import Path
from statistics import mean, stdev

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

import relflow as rf
from benchmarks.datasets import load
from benchmarks.page import measures
from relflow_embed import compile_manifest, make_pairs, run_embed_train

SEEDS = range(5)
LABELLED, HELD_OUT = 500, 100
#: What each run may freeze. Its own held-out rows choose.
GRID = ((), ("/invoices",))
DAYS, SKU = "/invoices/days_ago", "/invoices/lines/sku"


def declare(seed: int, snapshot: Path | None) -> rf.Model:
    """Quantile reads a number as Number does, and reconstructs it on a scale where recent days count."""
    lines = rf.Branch(length=64, sku=rf.Category, quantity=rf.Number, price=rf.Number)
    invoices = rf.Branch(length=32, days_ago=rf.Quantile, cancelled=rf.Boolean, lines=lines)
    model = rf.Model.xs(seed=seed, batch_size=128, country=rf.Category, invoices=invoices)
    if snapshot:
        rf.Category.initialize(model, SKU, snapshot)
    return model


def embed_products(train: pa.Table, folder: str) -> Path:
    """The records of the last cutoff hold each of the split's invoices once."""
    latest = train.filter(pc.equal(train["cutoff"], pc.max(train["cutoff"])))
    made = make_pairs(latest.select(["invoices"]), folder, column="invoices.lines.sku")
    run_embed_train(compile_manifest(made["manifest"], ["compute.embed_dim=64"]))
    return Path(folder) / "vectors.parquet"


def pretrain(model: rf.Model, records: pa.Table) -> rf.Model:
    """Most products are hidden meanwhile, so that the model cannot lean on them to recall a customer or a season."""
    model.update(SKU, mask=0.9).fit(records, None, max_epochs=3, enable_progress_bar=False)
    return model.update(SKU, mask=[])


def on_dates(model: rf.Model, records: pa.Table) -> rf.Model:
    """Plain masked reconstruction of a column that the model reads."""
    return pretrain(model.update(DAYS, mask=rf.Mask(rate=0.3, reconstruct=True)), records).update(DAYS, mask=[])


def on_gaps(model: rf.Model, records: pa.Table) -> rf.Model:
    """Reconstruction of a derived column that it never reads: the days since the record's previous invoice."""
    lists = records["invoices"].combine_chunks()
    items, owners = lists.flatten(), lists.value_parent_indices().to_numpy()
    gaps = pa.array(-np.diff(items.field("days_ago").to_numpy(), prepend=0), mask=np.diff(owners, prepend=-1) > 0)
    items = pa.StructArray.from_arrays([*items.flatten(), gaps], [*items.type.names, "gap"])
    records = records.drop_columns("invoices").append_column("invoices", type(lists).from_arrays(lists.offsets, items))
    return pretrain(model.extend("/invoices", gap=rf.Quantile(mask=True)), records).delete("/invoices/gap")


def tune(start: rf.Model, train: pa.Table, seed: int) -> rf.Model:
    """The best of the grid, from one seed's labelled rows. Every arm gets the same rows, grid and stopping rule."""
    rows = train.take(np.random.default_rng(seed).permutation(len(train))[:LABELLED])
    fitted, held = rows[HELD_OUT:], rows[:HELD_OUT]
    models = []
    for frozen in GRID:
        model = copy.deepcopy(start).extend("/", buys_again=rf.Boolean(mask=True))
        for address in frozen:
            model.freeze(address)
        models.append(model.fit(fitted, held, patience=8, max_epochs=40, seed=seed, enable_progress_bar=False))
    return min(models, key=lambda model: model.evaluate(held)["/buys_again"]["log_loss"])


def measure(train: pa.Table, scored: pa.Table, snapshot: Path | None) -> dict[str, list[dict[str, float]]]:
    """Each seed's metrics from scratch, and from each pretraining, which the seeds share."""
    unlabelled, suffix = train.select(["country", "invoices"]), ", `sku` seeded" if snapshot else ""
    pretrained = {
        "Pretrained on masked dates": on_dates(declare(0, snapshot), unlabelled),
        "Pretrained on gaps": on_gaps(declare(0, snapshot), unlabelled),
    }
    arms: dict[str, list[dict[str, float]]] = {}
    for seed in SEEDS:
        for name, start in {"From scratch": declare(seed, snapshot), **pretrained}.items():
            scores = tune(start, train, seed).evaluate(scored)["/buys_again"]
            arms.setdefault(name + suffix, []).append(scores)
            print(name + suffix, seed, scores["log_loss"], scores["auc"], file=sys.stderr, flush=True)
    return arms


def summarize(runs: list[dict[str, float]], scratch: list[dict[str, float]]) -> str:
    each = ", ".join(f"{run['log_loss']:.4f}" for run in runs)
    text = f"{mean(run['log_loss'] for run in runs):.4f} ({each}); AUC {mean(run['auc'] for run in runs):.3f}"
    if runs is scratch:
        return text
    changes = [run["log_loss"] - base["log_loss"] for run, base in zip(runs, scratch, strict=True)]
    return f"{text}; change {mean(changes):+.4f} ± {stdev(changes) / len(changes) ** 0.5:.4f}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with retail/")
    parser.add_argument("--split", choices=("validate", "test"), default="test", help="the rows to score")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    pa.set_cpu_count(1)
    logging.getLogger("relflow").setLevel(logging.ERROR)
    splits = load(arguments.data, "retail")
    train, scored = splits.train, getattr(splits, arguments.split)
    with tempfile.TemporaryDirectory() as scratch:
        arms = measure(train, scored, None) | measure(train, scored, embed_products(train, scratch))
    print(measures({name: summarize(runs, arms["From scratch"]) for name, runs in arms.items()}))
