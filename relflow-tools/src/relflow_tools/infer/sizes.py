"""How many items to keep of each list, and the batch size and width that suit the data."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from relflow_tools.infer.columns import Column

#: A list is cut if an average record would keep more of its items than this, since time follows that number.
MAX_MEAN_ITEMS = 1024
#: And if any one record would keep more than this, since a record is computed whole.
MAX_RECORD_ITEMS = 65_536
#: Items that do not exist cost nothing, so a length leaves room for lists so many times the longest in the sample.
_ROOM = 8
#: The room is within these lengths. An exported model stores the features of its positions up to the second.
_LEAST_ROOM, _MOST_ROOM = 256, 4096
#: A datatype that pads pays for the whole length, so its lists get the least that keeps this share of the items.
_KEPT_IF_PADDED = 0.99
#: With fewer items in a batch, a step is mostly overhead. With more, there are too few steps in the time.
_BATCH_ITEMS = 24_000
#: It lowered the validation loss of the nested benchmark tasks by up to 1%.
_DROPOUT = 0.15


def length_of(column: Column, inside: float, *, padded: bool = False) -> tuple[int, float]:
    """A power of two that cuts the lists only if they cost too much, and the share of the items that it keeps.

    `inside` is the share of the items that the lists around this one keep. `padded` says that a field in them pads.
    """
    sizes, length = column.sizes, 1
    longest = int(sizes.max())
    wanted = min(max(longest, int(np.clip(_ROOM * longest, _LEAST_ROOM, _MOST_ROOM))), MAX_RECORD_ITEMS)
    while length < wanted and (length >= longest or _affordable(column, 2 * length, inside)):
        if padded and (_kept(sizes, length) >= _KEPT_IF_PADDED * sizes.sum() or length >= _MOST_ROOM):
            break
        length *= 2
    return length, _kept(sizes, length) / int(sizes.sum())


def _affordable(column: Column, length: int, inside: float) -> bool:
    kept = inside * np.bincount(column.owners["/"], column.sizes.clip(max=length))  # (records,)
    return bool(kept.mean() <= MAX_MEAN_ITEMS and kept.max() <= MAX_RECORD_ITEMS)


def _kept(sizes: NDArray[np.int64], length: int) -> int:
    return int(sizes.clip(max=length).sum())


@dataclass(frozen=True)
class Setting:
    value: float
    reason: str


def settings(rows: int, items: float) -> dict[str, Setting]:
    """The model's options for so many records, which keep so many items each."""
    wanted = min(rows**0.5 * (1 if items else 3), _BATCH_ITEMS / max(items, 1))
    batch_size = int(np.clip(2 ** np.round(np.log2(max(wanted, 1))), 16, 512))
    # On flat tables 32 would save a quarter of the time, but on two of six it validated 7% and 14% worse.
    d_model = 32 if items >= 16 else 64
    return {
        "batch_size": Setting(
            batch_size,
            f"from 16 to 512: the root of the {rows:,} rows (three times that without lists), "
            f"or {_BATCH_ITEMS:,} items if that is less",
        ),
        "d_model": Setting(
            d_model, f"32 where a record keeps 16 items or more, and otherwise 64; here it keeps {items:,.0f}"
        ),
        "dropout": Setting(_DROPOUT, "against memorising records"),
    }
