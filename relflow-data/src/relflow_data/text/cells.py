"""The cells of a table as text, kept on disk in blocks. Work is done on a block's distinct texts, for all columns."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from relflow_data.duckdb_connection import Connection, appended, stored

#: Working on a block takes about ten times this. Smaller blocks repeat the work on texts that they share.
BLOCK_BYTES = 16 * 2**20


@dataclass(frozen=True)
class Block:
    """Rows from the row `first` on. The cell of a column and a row is `words[codes[column, row]]`."""

    first: int
    words: pa.Array
    codes: NDArray[np.int32]

    def filled(self) -> NDArray[np.bool_]:
        return self._where(pc.match_substring_regex(self.words, "[^\\s\u00a0]"))

    def holding(self, text: str) -> NDArray[np.bool_]:
        return self._where(pc.equal(pc.utf8_trim_whitespace(self.words), text))

    def _where(self, words: pa.Array) -> NDArray[np.bool_]:
        found: NDArray[np.bool_] = words.fill_null(False).to_numpy(zero_copy_only=False)
        return found[self.codes]


class Cells:
    """The rows up to the last that has a value. `trim` takes the padding off each cell."""

    def __init__(self, batches: Iterable[pa.RecordBatch], width: int, folder: Path, trim: bool) -> None:
        self._width, self._files = width, list[Path]()
        self.rows = self.filled_rows = self.longest = 0
        self.first_empty: int | None = None
        read = 0
        for held in _gathered(batches):
            stacked = pa.chunked_array([each.column(index) for index in range(width) for each in held], pa.string())
            if trim:
                stacked = pc.utf8_trim(stacked, " \t\n\u00a0")
                stacked = pc.if_else(pc.equal(stacked, ""), None, stacked)
            coded = stacked.combine_chunks().dictionary_encode(null_encoding="encode")
            self.longest = max(self.longest, pc.max(pc.binary_length(coded.dictionary)).as_py() or 0)
            self._files.append(folder / f"{len(self._files)}.arrow")
            with pa.ipc.new_stream(str(self._files[-1]), pa.schema({"v": coded.type})) as out:
                out.write(pa.record_batch({"v": coded}))
            filled = self._block(read, coded).filled().any(axis=0)
            if filled.any():
                self.rows = read + int(np.flatnonzero(filled)[-1]) + 1
            if self.first_empty is None and not filled.all():
                self.first_empty = read + int(filled.argmin())
            read, self.filled_rows = read + filled.size, self.filled_rows + int(filled.sum())

    def __iter__(self) -> Iterator[Block]:
        """At least one block."""
        first = 0
        for file in self._files:
            with pa.OSFile(str(file)) as handle:
                block = self._block(first, pa.ipc.open_stream(handle).read_next_batch()["v"])
            yield Block(first, block.words, block.codes[:, : self.rows - first])
            if (first := first + block.codes.shape[1]) >= self.rows:
                return

    def _block(self, first: int, coded: pa.Array) -> Block:
        return Block(first, coded.dictionary, coded.indices.to_numpy().reshape(self._width, len(coded) // self._width))

    def counts(self, connection: Connection, columns: Sequence[int]) -> str:
        """The table that a `Census` takes."""
        table = appended(connection, (_counted(block, columns) for block in self))
        if len(self._files) == 1:
            return table
        merged = stored(connection, f"SELECT c, v, sum(n)::BIGINT n, min(r) r FROM {table} GROUP BY c, v")
        connection.execute(f"DROP TABLE {table}")
        return merged

    def converted(self, connection: Connection, columns: dict[int, tuple[str, str]]) -> Iterator[pa.Table]:
        """The rows, given each column's name and the SQL that converts its text `v`."""
        alike = defaultdict(list)
        for index, (_, conversion) in columns.items():
            alike[conversion].append(index)
        for block in self:
            arrays, rows = dict[int, pa.Array](), block.codes.shape[1]
            for conversion, indices in alike.items():
                codes, used = block.codes[indices].ravel(), np.zeros(len(block.words), bool)
                used[codes] = True
                values = block.words.filter(used)
                if conversion != "v":
                    words = connection.from_arrow(pa.table({"v": values}))
                    values = pa.table(words.project(f"{conversion} AS v"))["v"].combine_chunks()
                values = values.take((np.cumsum(used, dtype=np.int32) - 1)[codes])
                arrays |= {index: values.slice(at * rows, rows) for at, index in enumerate(indices)}
            yield pa.table([arrays[index] for index in columns], [name for name, _ in columns.values()])


def _gathered(batches: Iterable[pa.RecordBatch]) -> Iterator[list[pa.RecordBatch]]:
    held, size, given = list[pa.RecordBatch](), 0, False
    for batch in batches:
        held.append(batch)
        if (size := size + batch.get_total_buffer_size()) >= BLOCK_BYTES:
            yield held
            held, size, given = [], 0, True
    if held or not given:
        yield held


def _counted(block: Block, columns: Sequence[int]) -> pa.Table:
    codes = block.codes[list(columns)]
    order = codes.argsort(axis=1, kind="stable")
    codes = np.take_along_axis(codes, order, axis=1)
    new = np.ones(codes.shape, bool)
    new[:, 1:] = codes[:, 1:] != codes[:, :-1]
    return pa.table(
        {
            "c": np.repeat(np.array(columns, np.int32), new.sum(axis=1)),
            "v": block.words.take(codes[new]),
            "n": np.diff(np.flatnonzero(new), append=new.size),
            "r": order[new] + block.first,
        }
    )
