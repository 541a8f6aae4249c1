"""An input's Parquet files, a checked chunk at a time.

`open_table` takes no glob, and decodes every string. Here tokens stay in their dictionaries, so that one is looked up
once in a chunk and not in every row.
"""

import glob
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

import relflow as rf
from relflow_data.file_kinds import check_plain_folder
from relflow_embed.manifest.rules import type_family

_ROWS_AT_ONCE = 2**19


@dataclass(frozen=True, eq=False)
class Chunk:
    file: Path
    first: int
    rows: pa.RecordBatch

    def require(self, valid: NDArray[np.bool_], column: str, remedy: str) -> None:
        if not valid.all():
            row = int(valid.argmin())
            value = self.rows[column][row].as_py()
            raise rf.DataError(f"{self.file}: row {self.first + row:,} has {value!r} as its {column!r}. {remedy}")

    def counts(self, column: str) -> NDArray[np.float64]:
        counts = np.asarray(self.rows[column].cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False))
        self.require((counts >= 0) & (counts < np.inf), column, "A count is a finite number, and not negative.")
        return counts

    def tokens(self, column: str, needed: NDArray[np.bool_] | bool = True) -> pa.Array:
        """The ids as 64-bit integers or large strings, which a dictionary may still encode."""
        ids = self.rows[column]
        if ids.null_count:
            self.require(
                np.asarray(ids.is_valid()) | np.logical_not(needed), column, "Give every row a token, or drop the row."
            )
        if pa.types.is_dictionary(ids.type):
            return pa.DictionaryArray.from_arrays(ids.indices, ids.dictionary.cast(pa.large_string()), safe=False)
        if pa.types.is_uint64(ids.type):
            return ids
        return ids.cast(pa.int64() if pa.types.is_integer(ids.type) else pa.large_string())

    def labels(self, column: str) -> tuple[list[Any], NDArray[np.integer]]:
        """The column's distinct values as text, with None last, and each row's place among them."""
        coded = self.rows[column].dictionary_encode()
        names = [*coded.dictionary.cast(pa.string()).to_pylist(), None]
        return names, coded.indices.fill_null(len(names) - 1).to_numpy()


class Input:
    """A file, a folder or a glob, whose files all have the declared columns."""

    def __init__(self, path: Path, columns: Mapping[str, str]) -> None:
        if path.is_dir():
            found = [file for file in path.rglob("*") if not any(p[0] in "._" for p in file.relative_to(path).parts)]
        else:
            found = [path] if path.exists() else list(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207
        self.files = sorted(file for file in found if file.is_file())
        if not self.files:
            raise rf.DataError(f"{path} matches no file. Paths in a manifest are relative to the manifest.")
        if not path.is_file():
            check_plain_folder(self.files)
        self.kinds = {name: type_family(pa.type_for_alias(declared)) for name, declared in columns.items()}
        sizes = {file: self._check(file, columns) for file in self.files}
        self.files, self.rows = [file for file in self.files if sizes[file]], sum(sizes.values())
        if not self.rows:
            raise rf.DataError(f"{path} has no rows, so there is nothing to train on. Check what wrote it.")

    def _check(self, file: Path, columns: Mapping[str, str]) -> int:
        try:
            schema, rows = pq.read_schema(file), pq.read_metadata(file).num_rows
        except (pa.ArrowException, OSError) as error:
            raise _unreadable(file, error) from error
        for name, declared in columns.items() if rows else ():
            if schema.names.count(name) != 1:
                raise rf.DataError(
                    f"{file} needs one column {name!r}, and has {schema.names}. Correct the manifest, or write the "
                    "column into the file: a folder's name, as in key=value, is not read."
                )
            found = schema.field(name).type
            if type_family(found) != self.kinds[name] and (type_family(found), self.kinds[name]) != ("integer", "real"):
                raise rf.DataError(f"{file}: {name!r} is {found}, but the manifest declares {declared}. Change one.")
        return int(rows)

    def chunks(self, columns: list[str], threads: bool = False) -> Iterator[Chunk]:
        text = [name for name in columns if self.kinds.get(name) == "text"]
        for file in self.files:
            try:
                first = 0
                with pq.ParquetFile(file, read_dictionary=text, buffer_size=2**20, pre_buffer=False) as parquet:
                    for rows in parquet.iter_batches(_ROWS_AT_ONCE, columns=columns, use_threads=threads):
                        yield Chunk(file, first, rows)
                        first += len(rows)
            except (pa.ArrowException, OSError) as error:
                raise _unreadable(file, error) from error


def _unreadable(file: Path, error: Exception) -> rf.DataError:
    return rf.DataError(f"{file} cannot be read as Parquet ({error}). Write it again, or leave it out of the path.")
