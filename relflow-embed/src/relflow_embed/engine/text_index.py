"""Finds strings among others. Arrow's `index_in` would hash the whole vocabulary again for every chunk."""

from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from relflow_embed.engine.jit import compiled


class TextIndex:
    """A hash table of distinct large strings. No array here may have nulls."""

    def __init__(self, texts: pa.Array) -> None:
        self.texts = _buffers(texts)
        self.slots = np.full(2 << len(texts).bit_length(), -1, dtype=np.int32)
        _probe(self.slots, *self.texts, *self.texts, True)

    def find(self, texts: pa.Array) -> NDArray[np.int32]:
        """The place of each string, or -1."""
        return np.asarray(_probe(self.slots, *self.texts, *_buffers(texts), False))


def _buffers(texts: pa.Array) -> tuple[NDArray[np.uint64], NDArray[np.uint8]]:
    _, offsets, data = (memoryview(buffer or b"").toreadonly() for buffer in texts.buffers())
    return np.frombuffer(offsets, np.uint64, len(texts) + 1, 8 * texts.offset), np.frombuffer(data, np.uint8)


@compiled(nogil=True)
def _probe(slots: Any, known_offsets: Any, known: Any, offsets: Any, data: Any, insert: bool) -> Any:
    places = np.empty(len(offsets) - 1, dtype=np.int32)
    for row in range(len(places)):
        start, size, bits = offsets[row], offsets[row + 1] - offsets[row], np.uint64(1)
        for at in range(size):
            bits = (bits ^ (bits >> np.uint64(32)) ^ np.uint64(data[start + at])) * np.uint64(0x9E3779B97F4A7C15)
        slot = np.int64(bits >> np.uint64(32)) & (len(slots) - 1)
        while slots[slot] >= 0:
            other = known_offsets[slots[slot]]
            if known_offsets[slots[slot] + 1] - other == size:
                differs = False
                for at in range(size):
                    differs |= known[other + at] != data[start + at]
                if not differs:
                    break
            slot = (slot + 1) & (len(slots) - 1)
        if insert:
            slots[slot] = row
        places[row] = slots[slot]
    return places
