"""A temporary copy of rows in small blocks, for a file whose own layout cannot be read in a random order."""

import mmap
import tempfile
import weakref
from collections.abc import Iterable

import numpy as np
import pyarrow as pa

from relflow.errors import DataError
from relflow_runtime.splits.in_memory import Rows


class Spill:
    """Its file has no name, so it goes with the process however that ends."""

    def __init__(self, chunks: Iterable[Rows], block_bytes: float) -> None:
        """`chunks` are compact."""
        self._ends = [0]
        try:
            self._file = tempfile.TemporaryFile()  # noqa: SIM115
            weakref.finalize(self, self._file.close)
            for chunk in chunks:
                batch = pa.record_batch({"records": chunk.records, "numbers": chunk.numbers})
                size = max(1, int(block_bytes * len(batch) / max(batch.nbytes, 1)))
                for start in range(0, len(batch), size):
                    self._ends.append(self._ends[-1] + self._file.write(_packed(batch.slice(start, size))))
            self._file.flush()
        except OSError as error:
            raise DataError(
                f"The training data is sorted, and the copy that mixes it cannot be written: {error}. "
                "Set TMPDIR to a folder with more room, or shuffle the data's rows."
            ) from error

    def __len__(self) -> int:
        return len(self._ends) - 1

    def block(self, number: int) -> Rows:
        # Mapped and not read, because forked ranks share the file's position.
        with mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ) as mapped:
            batch = pa.ipc.open_stream(mapped[self._ends[number] : self._ends[number + 1]]).read_next_batch()
        return Rows(batch["records"], np.arange(len(batch)), batch["numbers"].to_numpy())


def _packed(batch: pa.RecordBatch) -> pa.Buffer:
    sink, options = pa.BufferOutputStream(), pa.ipc.IpcWriteOptions(compression="lz4", use_threads=False)
    with pa.ipc.new_stream(sink, batch.schema, options=options) as writer:
        writer.write_batch(batch)
    return sink.getvalue()
