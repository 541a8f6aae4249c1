"""Rows that stay in their files, and pass through a buffer of bounded size."""

from collections import deque
from collections.abc import Container, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Self, TypeAlias

import numpy as np
import pyarrow as pa

from relflow.arrow.layouts import Flags, single
from relflow.draws import derive
from relflow.runtime.data import sources
from relflow.runtime.data.rows import Rows

if TYPE_CHECKING:
    from relflow.runtime.data.scans import Piece, Scan

BUFFER_MB = 128
#: Pieces that are read side by side, so that a buffer mixes distant parts of sorted data.
_LANES = 8
_NUMBERING_BYTES = 32


@dataclass(frozen=True, eq=False)
class Stream:
    """It is used as `Rows` is."""

    scan: "Scan"
    buffer: float  # bytes
    kept: Flags | None = None  # for each row of the scan; None stands for all

    @cached_property
    def _length(self) -> int:
        return len(self.scan) if self.kept is None else int(self.kept.sum())

    def __len__(self) -> int:
        return self._length

    def only(self, chosen: Flags) -> Self:
        if self.kept is None:
            return replace(self, kept=chosen)
        kept = self.kept.copy()
        kept[self.kept] = chosen
        return replace(self, kept=kept)

    @property
    def names(self) -> list[str]:
        return list(self.scan.schema.names)

    def column(self, name: str) -> pa.Array:
        column = single(pa.chunked_array(chunk for table in self.scan.only(name) for chunk in table[name].chunks))
        return column if self.kept is None else column.filter(self.kept)

    def dealt(self, size: int, seed: int | None = None) -> Iterator[Rows]:
        """Every row once, `size` at a time. With a seed, pieces come in any order, and each bufferful is shuffled."""
        pieces, random = self.scan.pieces, None if seed is None else np.random.default_rng(derive(seed, "stream"))
        chunks: Iterator[Rows]
        if random is None:
            chunks = (chunk for piece in pieces for chunk in self._chunks(piece))
        else:
            chunks = _interleaved(deque(self._chunks(pieces[at]) for at in random.permutation(len(pieces))))
        held: list[Rows] = []
        while _fill(held, chunks, size, 0 if random is None else self.buffer):
            rows = _joined(held)
            rows = rows if random is None else rows.only(random.permutation(len(rows)))
            whole = len(rows) - len(rows) % size
            # Copies, so that no batch keeps a bufferful alive while the next is read.
            for start in range(0, whole, size):
                yield rows.only(slice(start, start + size)).compact()
            held = [rows.only(slice(whole, None)).compact()]
            del rows
        if held and len(held[0]):
            yield held[0]

    def _chunks(self, piece: "Piece") -> Iterator[Rows]:
        first = piece.first
        if self.kept is not None and not self.kept[first : first + piece.rows].any():
            return
        for table in self.scan.read(piece):
            rows = Rows.read(table, self.scan.columns, first)
            yield rows if self.kept is None else rows.only(self.kept[rows.numbers]).compact()
            first += len(table)

    def whole(self) -> Rows:
        return _joined([chunk for piece in self.scan.pieces for chunk in self._chunks(piece)])

    def fingerprint(self) -> dict[str, int]:
        return {**next(self.dealt(16)).fingerprint(), "rows": len(self), "buffer": int(self.buffer)}


Split: TypeAlias = Rows | Stream


def open_split(data: sources.Data, wanted: Container[str], buffer_mb: float = BUFFER_MB) -> Split:
    """The data in memory if it is there already or fits the buffer, and as a stream otherwise."""
    scan = sources.scan(data, wanted)
    if scan is None:
        return Rows.read(data, wanted)
    tables, room = [], buffer_mb * 1e6
    for table in scan:
        tables.append(table)
        if (room := room - table.nbytes) < 0:
            return Stream(scan, buffer_mb * 1e6)
    return Rows.read(pa.concat_tables(tables), wanted)


def _interleaved(waiting: deque[Iterator[Rows]]) -> Iterator[Rows]:
    lanes = deque(waiting.popleft() for _ in range(min(_LANES, len(waiting))))
    while lanes:
        lane = lanes.popleft()
        if (chunk := next(lane, None)) is not None:
            yield chunk
            lanes.append(lane)
        elif waiting:
            lanes.append(waiting.popleft())


def _fill(held: list[Rows], chunks: Iterator[Rows], size: int, room: float) -> bool:
    """Add chunks until there is a batch and no more room. False if there were none."""
    before, count = len(held), sum(map(len, held))
    for chunk in chunks:
        held.append(chunk)
        count, room = count + len(chunk), room - chunk.records.nbytes - _NUMBERING_BYTES * len(chunk)
        if count >= size and room <= 0:
            break
    return len(held) > before


def _joined(parts: list[Rows]) -> Rows:
    """Compact rows as one. It empties `parts`, so that they are freed."""
    records = pa.concat_arrays([part.records for part in parts])
    numbers = np.concatenate([part.numbers for part in parts])
    parts.clear()
    return Rows(records, np.arange(len(records)), numbers)
