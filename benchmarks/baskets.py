"""Next basket on retail: each customer's last invoice as a Set, from the earlier ones."""

from collections import Counter
from collections.abc import Callable
from pathlib import Path
from statistics import mean
from typing import Any

import numpy as np
import pyarrow.compute as pc

import relflow as rf
from benchmarks.datasets import load

K = 10

Record = dict[str, Any]


def customers(data: Path) -> list[Record]:
    """Everyone with two uncancelled invoices before the last cutoff, once, in a seeded order."""
    table = load(data, "retail").test
    records = []
    for invoices in table.filter(pc.equal(table["cutoff"], pc.max(table["cutoff"])))["invoices"].to_pylist():
        baskets = [
            {"days_ago": invoice["days_ago"], "skus": sorted({line["sku"] for line in invoice["lines"]})}
            for invoice in invoices
            if not invoice["cancelled"]
        ]
        if len(baskets) > 1:
            records.append({"invoices": baskets[:-1], "basket": baskets[-1]["skus"]})
    return [records[index] for index in np.random.default_rng(0).permutation(len(records))]


def split(records: list[Record]) -> tuple[list[Record], list[Record], list[Record]]:
    first, second = int(0.7 * len(records)), int(0.8 * len(records))
    return records[:first], records[first:second], records[second:]


def recall(records: list[Record], suggest: Callable[[Record], list[str]]) -> float:
    """The mean share of a whole basket that the first K suggestions hold, as `all_recall_at_10` is."""
    return mean(len(set(suggest(record)[:K]) & set(record["basket"])) / len(record["basket"]) for record in records)


def baselines(train: list[Record], scored: list[Record]) -> tuple[float, float]:
    """The recall of the training baskets' commonest products, and of each customer's own commonest."""
    popularity = Counter(sku for record in train for sku in record["basket"])
    popular = [sku for sku, _ in popularity.most_common(K)]

    def again(record: Record) -> list[str]:
        own = Counter(sku for invoice in record["invoices"] for sku in invoice["skus"])
        ranked = sorted(own, key=lambda sku: (-own[sku], -popularity[sku]))
        return ranked + [sku for sku in popular if sku not in own]

    return recall(scored, lambda _: popular), recall(scored, again)


def next_basket(data: Path) -> dict[str, str]:
    train, validate, test = split(customers(data))
    invoices = rf.Branch(length=32, overflow="tail", days_ago=rf.Number, skus=rf.Set(vocabulary="sku"))
    model = rf.Model.xs(invoices=invoices, basket=rf.Set(mask=True, topk=K, vocabulary="sku"))
    model.fit(train, validate, enable_progress_bar=False)
    rows = {}
    for name, scored in (("validation", validate), ("test", test)):
        ours = model.evaluate(scored)["/basket"][f"all_recall_at_{K}"]
        popularity, again = baselines(train, scored)
        rows[f"Next basket, recall at {K} for {len(scored)} {name} customers"] = (
            f"{ours:.4f}; popularity {popularity:.4f}, buy-it-again {again:.4f}"
        )
    return rows
