"""A number for each value of any Arrow type, so that equal values can be found across batches."""

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from relflow.arrow.layouts import flags, is_list, ranks_within, spans, stored
from relflow.random_draws import derive, scramble

Hashes = NDArray[np.uint64]


def hashes(values: pa.Array) -> Hashes:
    """Of a plain array. Equal values of one type get equal numbers, and null gets 0."""
    values = stored(values)
    kind, found = values.type, np.zeros(len(values), dtype=np.uint64)
    if values.null_count == len(values):
        return found
    if pa.types.is_struct(kind):
        for member in values.flatten():
            found = scramble(found ^ hashes(member))
    elif is_list(kind) or pa.types.is_map(kind):
        starts, sizes = spans(values, np.arange(len(values)))
        sizes = sizes.clip(min=0)
        places = ranks_within(sizes)
        items = scramble(hashes(values.values.take(starts.repeat(sizes) + places)) ^ scramble(places))
        np.add.at(found, np.arange(len(values)).repeat(sizes), items)
        found = scramble(found)
    elif pa.types.is_primitive(kind) and kind.bit_width in (8, 16, 32, 64):
        bits = np.frombuffer(values.buffers()[1], f"u{kind.bit_width // 8}", values.offset + len(values))
        found = scramble(bits[values.offset :])
    else:
        try:
            coded = values.dictionary_encode()
            distinct, codes = coded.dictionary, coded.indices.fill_null(0).to_numpy()
        except pa.ArrowNotImplementedError:  # Arrow cannot hash every type, such as decimal32.
            distinct, codes = values, np.arange(len(values))
        found = np.fromiter(map(derive, distinct.to_pylist()), np.uint64, len(distinct))[codes]
    found[flags(values.is_null(nan_is_null=True))] = 0
    return found
