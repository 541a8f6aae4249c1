"""The benchmark data sets and their schemas. `rf` is an argument, since the peer takes the same calls."""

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
    target = rf.Boolean(mask=True)
    return rf.Model.xs(batch_size=128, country=rf.Category, invoices=invoices, buys_again=target, **options)


def adult_model(rf: Any, columns: pa.Schema, **options: Any) -> Any:
    fields = {column.name: rf.Number if pa.types.is_integer(column.type) else rf.Category for column in columns}
    return rf.Model.xs(**(fields | {"high_income": rf.Boolean(mask=True)}), **options)
