"""The benchmark data sets and their schemas. `rf` is an argument, since the peer takes the same calls."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

#: Each task's data set and target.
TASKS = {
    "retail": ("retail", "buys_again"),
    "adult": ("adult", "high_income"),
    "spend": ("retail", "spend"),
    "flights": ("flights", "late"),
}


class Splits(NamedTuple):
    train: pa.Table
    validate: pa.Table
    test: pa.Table

    def sample(self, rows: int, seed: int) -> "Splits":
        """Random training rows, a fifth of them to validate on, and the whole test split."""
        chosen = self.train.take(np.random.default_rng(seed).choice(len(self.train), rows, replace=False))
        return Splits(chosen[rows // 5 :], chosen[: rows // 5], self.test)


def load(data: Path, name: str) -> Splits:
    return Splits(*(pq.read_table(data / name / f"{split}.parquet") for split in Splits._fields))


def retail_model(rf: Any, stretch: int = 1, target: str = "buys_again", **options: Any) -> Any:
    lines = rf.Branch(length=64 * stretch, overflow="tail", sku=rf.Category, quantity=rf.Number, price=rf.Number)
    invoices = rf.Branch(length=32 * stretch, overflow="tail", days_ago=rf.Number, cancelled=rf.Boolean, lines=lines)
    answer = {target: (rf.Number if target == "spend" else rf.Boolean)(mask=True)}
    return rf.Model.xs(batch_size=128, country=rf.Category, invoices=invoices, **answer, **options)


def adult_model(rf: Any, columns: pa.Schema, **options: Any) -> Any:
    fields = {column.name: rf.Number if pa.types.is_integer(column.type) else rf.Category for column in columns}
    return rf.Model.xs(**(fields | {"high_income": rf.Boolean(mask=True)}), **options)


def flights_model(rf: Any, **options: Any) -> Any:
    return rf.Model.xs(
        **dict.fromkeys(("carrier", "origin", "dest", "weekday"), rf.Category),
        **dict.fromkeys(("hour", "distance", "duration"), rf.Number),
        arrivals=rf.Branch(length=6, minutes_ago=rf.Number, dest=rf.Category, arr_delay=rf.Number),
        departures=rf.Branch(length=16, minutes_ago=rf.Number, carrier=rf.Category, dep_delay=rf.Number),
        late=rf.Boolean(mask=True),
        **options,
    )


def model_for(rf: Any, task: str, splits: Splits, **options: Any) -> Any:
    if task == "adult":
        return adult_model(rf, splits.train.schema, **options)
    return flights_model(rf, **options) if task == "flights" else retail_model(rf, target=TASKS[task][1], **options)
