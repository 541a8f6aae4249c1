"""How many items to keep of each list, and the batch size and width that suit the data."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from relflow_tools.inferring.columns import Column

#: A length keeps this share of a list's items. Time follows the items present, so cutting more gains little.
_KEPT = 0.99
#: A list's items in an average record, beyond which it is cut further.
MAX_MEAN_ITEMS = 1024
MAX_LENGTH = 4096
#: With fewer items in a batch, a step is mostly overhead. With more, there are too few steps in the time.
_BATCH_ITEMS = 12_000
#: It lowered the validation loss of the nested benchmark tasks by up to 1%.
_DROPOUT = 0.15


def length_of(column: Column, records: int, inside: float) -> tuple[int, float]:
    """The least power of two that keeps nearly all items and stays affordable, and the share that it keeps.

    `inside` is the share of the items that the lists around this one keep.
    """
    sizes, length = column.sizes, 1
    affordable = MAX_MEAN_ITEMS * records / inside
    while _kept(sizes, length) < _KEPT * sizes.sum() and length < MAX_LENGTH and _kept(sizes, 2 * length) <= affordable:
        length *= 2
    return length, _kept(sizes, length) / int(sizes.sum())


def _kept(sizes: NDArray[np.int64], length: int) -> int:
    return int(sizes.clip(max=length).sum())


@dataclass(frozen=True)
class Setting:
    value: float
    reason: str


def settings(rows: int, items: float) -> dict[str, Setting]:
    """The model's options for so many records, which keep so many items each."""
    wanted = min(rows**0.5 * (1 if items else 2), _BATCH_ITEMS / max(items, 1))
    batch_size = int(np.clip(2 ** np.round(np.log2(max(wanted, 1))), 16, 512))
    d_model = 32 if items >= 16 else 64
    return {
        "batch_size": Setting(
            batch_size,
            f"from 16 to 512: the root of the {rows:,} rows (twice that without lists), "
            f"or {_BATCH_ITEMS:,} items if that is less",
        ),
        "d_model": Setting(
            d_model, f"32 where a record keeps 16 items or more, and otherwise 64; here it keeps {items:,.0f}"
        ),
        "dropout": Setting(_DROPOUT, "against memorising records"),
    }
