"""Reads a column of sample weights."""

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

import relflow as rf


def weights_in(table: pa.Table, name: str) -> NDArray[np.float64]:
    try:
        weights: NDArray[np.float64] = table[name].cast(pa.float64(), safe=False).to_numpy()
    except pa.ArrowException as error:
        raise rf.DataError(f"The sample weights in {name!r} are not numbers ({error}). Cast them.") from error
    if not (valid := np.isfinite(weights) & (weights >= 0)).all():
        raise rf.DataError(
            f"A row has {table[name][int(valid.argmin())].as_py()!r} in {name!r}, but a sample weight is a finite "
            "number from 0 up. Fix it, or drop the row."
        )
    return weights
