"""The benchmarks' data, and retail's schema. `rf` is an argument, since the peer takes the same calls."""

from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq


class Splits(NamedTuple):
    train: pa.Table
    validate: pa.Table
    test: pa.Table


def load(data: Path, name: str) -> Splits:
    return Splits(*(pq.read_table(data / name / f"{split}.parquet") for split in Splits._fields))


def retail_model(rf: Any, stretch: int = 1, **options: Any) -> Any:
    lines = rf.Branch(length=64 * stretch, overflow="tail", sku=rf.Category, quantity=rf.Number, price=rf.Number)
    invoices = rf.Branch(length=32 * stretch, overflow="tail", days_ago=rf.Number, cancelled=rf.Boolean, lines=lines)
    return rf.Model.xs(
        batch_size=128, country=rf.Category, invoices=invoices, buys_again=rf.Boolean(mask=True), **options
    )
