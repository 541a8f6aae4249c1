"""Rows that stay in their files, and pass through a buffer of bounded size."""

from collections import deque
from collections.abc import Container, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from relflow.arrow.hashing import hashes
from relflow.arrow.layouts import Flags, is_list, single, stored
from relflow.random_draws import derive, scramble
from relflow_data.opener import open_table
from relflow_data.source import Data
from relflow_runtime.splits.in_memory import Rows
from relflow_runtime.splits.spill import Spill

if TYPE_CHECKING:
    from relflow_data.scans import Piece, Scan

BUFFER_MB = 128
#: Pieces that are read side by side, so that a buffer mixes distant parts of sorted data.
_LANES = 8
_NUMBERING_BYTES = 32
#: A buffer that holds this many random pieces is a fair mix. Sorted data in larger ones is cut into `_BLOCKS` a buffer.
_FEWEST_PIECES, _BLOCKS = 64, 512
#: A sample has at most so many rows and bytes, and is read from at most so many pieces.
_SAMPLE_ROWS, _SAMPLE_BYTES, _SAMPLE_PIECES = 100_000, 2**24, 32
#: A column is sorted if neighbours are more alike than chance by this many standard errors.
_SORTED = 4.0


@dataclass(frozen=True, eq=False)
class Stream:
    """It is used as `Rows` is."""

    scan: "Scan"
    buffer: float  # bytes
    kept: Flags | None = None  # for each row of the scan; None stands for all
    mixes: bool | None = None  # whether the rows are copied to be shuffled; None does so if they are sorted
    stops_early: bool = False  # whether a piece is left after its last kept row, which changes a shuffle's order

    def __getstate__(self) -> dict[str, Any]:
        # A spawned rank makes its own copy.
        return {name: value for name, value in vars(self).items() if name not in ("_spill", "_mixed_shares")}

    @cached_property
    def spills(self) -> bool:
        """Whether reading the pieces in a random order would leave the rows sorted."""
        if self.mixes is not None or not len(self):
            return bool(self.mixes and len(self))
        largest = max(piece.rows for piece in self.scan.pieces) * _row_bytes(self)
        return largest * _FEWEST_PIECES > self.buffer and _is_sorted(sample(self).compact().records)

    @cached_property
    def _spill(self) -> Spill:
        return Spill(self._in_order(), self.buffer / _BLOCKS)

    @cached_property
    def _mixed_shares(self) -> dict[tuple[int, int], Self]:
        return {}

    def release(self) -> None:
        """Give back the disk that a mixed copy takes. Another shuffled pass would write it again."""
        vars(self).pop("_spill", None)
        vars(self).pop("_mixed_shares", None)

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
            chunks = self._in_order()
        elif self.spills:
            chunks = map(self._spill.block, random.permutation(len(self._spill)).tolist())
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

    def dealt_to(self, rank: int, world: int, size: int, seed: int | None = None) -> Iterator[Rows]:
        """One rank's batches, for which it reads only its own pieces. Between them, the ranks get every row once.

        The pieces are put in one order, and cut by the row counts of their footers. So all ranks have equally many
        batches of `size`, and divide the last step's rows, which may leave one an empty batch.
        """
        steps, rest = divmod(len(self), size * world)
        edges = np.cumsum([0, *(steps * size + rest // world + (each < rest % world) for each in range(world))])
        start, stop = edges[rank : rank + 2].tolist()
        if seed is not None and self.spills:
            # The same rows in every epoch, so that they are copied only once.
            if (start, stop) not in self._mixed_shares:
                self._mixed_shares[start, stop] = replace(self._share(start, stop, seed=0), mixes=True)
            share = self._mixed_shares[start, stop]
        else:
            share = self._share(start, stop, seed)
        yield from share.dealt(size, None if seed is None else derive(seed, "rank", rank))
        if rest and rank >= rest:
            yield Rows.read(self.scan.take(np.arange(0)), self.scan.columns)

    def _share(self, start: int, stop: int, seed: int | None) -> Self:
        """The rows from `start` to before `stop`, when the pieces are in the seed's order."""
        pieces, chosen, done = self.scan.pieces, np.zeros(len(self.scan), dtype=np.bool_), 0
        if seed is not None:
            pieces = [pieces[at] for at in np.random.default_rng(derive(seed, "shares")).permutation(len(pieces))]
        for piece in pieces:
            span = slice(piece.first, piece.first + piece.rows)
            rows = np.arange(piece.rows) if self.kept is None else np.flatnonzero(self.kept[span])
            chosen[span][rows[max(start - done, 0) : stop - done]] = True
            if (done := done + len(rows)) >= stop:
                break
        return replace(self, kept=chosen, mixes=False, stops_early=True)

    def _chunks(self, piece: "Piece") -> Iterator[Rows]:
        first, end = piece.first, piece.first + piece.rows
        if self.kept is not None and not self.kept[first:end].any():
            return
        for table in self.scan.read(piece):
            rows = Rows.read(table, self.scan.columns, first)
            yield rows if self.kept is None else rows.only(self.kept[rows.numbers]).compact()
            first += len(table)
            if self.stops_early and self.kept is not None and first < end and not self.kept[first:end].any():
                return

    def rows_in_buffer(self, judged_by: int) -> int:
        """About how many rows the buffer holds, by the size of so many first ones."""
        first = next(self.dealt(judged_by))
        return int(self.buffer * len(first) / max(first.records.nbytes, 1))

    def whole(self) -> Rows:
        return _joined(list(self._in_order()))

    def _in_order(self) -> Iterator[Rows]:
        kept = self.kept
        pieces = [each for each in self.scan.pieces if kept is None or kept[each.first : each.first + each.rows].any()]
        return (chunk for piece in self.scan.fetching(pieces) for chunk in self._chunks(piece))

    def fingerprint(self) -> dict[str, int]:
        mixed = {"mixed": 1} if self.spills else {}
        return {**next(self.dealt(16)).fingerprint(), "rows": len(self), "buffer": int(self.buffer), **mixed}


Split: TypeAlias = Rows | Stream


def open_split(data: Data, wanted: Container[str], buffer_mb: float = BUFFER_MB) -> Split:
    """The data in memory if it is there already or fits the buffer, and as a stream otherwise."""
    source = open_table(data, wanted)
    if (scan := source.scan) is None:
        return Rows.read(source, wanted)
    tables, room = [], buffer_mb * 1e6
    for table in scan:
        tables.append(table)
        if (room := room - table.nbytes) < 0:
            return Stream(scan, buffer_mb * 1e6)
    return Rows.read(pa.concat_tables(tables), wanted)


def sample(split: Split) -> Rows:
    """Random rows from all over the data, in its order: all of them if they are few."""
    places = np.arange(len(split))
    if isinstance(split, Stream) and len(pieces := split.scan.pieces) > _SAMPLE_PIECES:
        read = np.zeros(len(split.scan), dtype=np.bool_)
        for at in np.linspace(0, len(pieces) - 1, _SAMPLE_PIECES).astype(np.int64):
            read[pieces[at].first : pieces[at].first + pieces[at].rows] = True
        read = read if split.kept is None else read[split.kept]
        places = places[read] if read.any() else places
    if (count := min(_SAMPLE_ROWS, int(_SAMPLE_BYTES / _row_bytes(split)) + 1)) < len(places):
        places = places[np.argpartition(scramble(places), count)[:count]]
    chosen = np.zeros(len(split), dtype=np.bool_)
    chosen[places] = True
    drawn = split.only(chosen)
    return drawn.whole() if isinstance(drawn, Stream) else drawn


def _row_bytes(split: Split) -> float:
    first = next(split.dealt(256)).compact()
    return float(max(first.records.nbytes / max(len(first), 1), 1))


def _is_sorted(values: pa.Array) -> bool:
    """Whether any column, or the length or first item of any list, is more like its neighbours than chance."""
    values = stored(values)
    if pa.types.is_struct(values.type):
        return any(map(_is_sorted, values.flatten()))
    if is_list(values.type):
        return _is_sorted(pc.list_value_length(values)) or _is_sorted(pc.list_slice(values, 0, 1).flatten())
    try:
        ranks = pc.rank(values, tiebreaker="min").to_numpy().astype(np.float64)
    except pa.ArrowException:  # Values without an order can still come in runs.
        ranks = hashes(values).astype(np.float64)
    ranks -= ranks.sum() / max(len(ranks), 1)
    return bool(ranks[1:] @ ranks[:-1] * np.sqrt(len(ranks)) > _SORTED * (ranks @ ranks))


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
