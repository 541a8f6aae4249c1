"""Text and nested records as one stream of token numbers, with `BREAK` after each passage or basket."""

import bz2
import gzip
import itertools
import lzma
import unicodedata
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import NDArray

import relflow as rf

BREAK = -1
CHARACTERS = 2**21
RECORDS = 2048
OPENERS: dict[str, Callable[..., IO[str]]] = {".gz": gzip.open, ".xz": lzma.open, ".bz2": bz2.open}
LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)

Numbers = NDArray[np.int32]


class Lexicon:
    """Numbers tokens in the order in which they appear. NUL stands for a break in text; None does in baskets."""

    def __init__(self, separator: str | None) -> None:
        self.type: pa.DataType | None = None
        self._numbers: defaultdict[Any, int] = defaultdict(itertools.count().__next__, {separator: BREAK})

    def encode(self, tokens: list[Any]) -> Numbers:
        return np.fromiter(map(self._numbers.__getitem__, tokens), np.int32, len(tokens))

    def tokens(self) -> pa.Array:
        return pa.array(list(self._numbers)[1:], self.type or pa.string())


def _text(path: Path) -> Iterator[str]:
    line = 1
    try:
        # Bytes that are not UTF-8 arrive as lone surrogates, so that their line can be named.
        with OPENERS.get(path.suffix.lower(), open)(path, "rt", encoding="utf-8-sig", errors="surrogateescape") as file:
            while text := file.read(CHARACTERS):
                bad = text.find("\0")
                try:
                    text.encode()
                except UnicodeEncodeError as error:
                    bad = error.start
                if bad >= 0:
                    line += text.count("\n", 0, bad)
                    raise rf.DataError(
                        f"{path}, line {line}: is not UTF-8 text. Save it as UTF-8, plain or named .gz, .xz or .bz2. "
                        "For Parquet records, name the items with --column."
                    )
                line += text.count("\n")
                yield text
    except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
        raise rf.DataError(
            f"{path}: cannot be read ({error}). Give a whole text file, or Parquet records with --column."
        ) from error


def words(path: Path, lexicon: Lexicon) -> Iterator[Numbers]:
    """Each line is a passage, of any length, and whitespace separates its tokens."""
    unfinished = ""
    for text in _text(path):
        tokens = unicodedata.normalize("NFC", unfinished + text).replace("\n", " \0 ").split()
        unfinished = "" if text[-1].isspace() else tokens.pop()
        yield lexicon.encode(tokens)
    yield lexicon.encode([*unfinished.split(), "\0"])


def _batches(source: Path | pa.Table, column: str) -> Iterator[tuple[str, pa.RecordBatch]]:
    if not isinstance(source, Path):
        yield from (("The table", batch) for batch in source.to_batches(RECORDS))
        return
    for path in sorted(source.rglob("*.parquet")) if source.is_dir() else [source]:
        try:
            with pq.ParquetFile(path) as file:
                # Without the column, read them all: the error that follows lists their names.
                wanted = [column] if column in file.schema_arrow.names else None
                for batch in file.iter_batches(RECORDS, columns=wanted):
                    yield str(path), batch
        except (OSError, pa.ArrowException) as error:
            raise rf.DataError(f"{path}: cannot be read ({error}). Give a Parquet file or a folder of them.") from error


def _items(batch: pa.RecordBatch, path: tuple[str, ...], where: str) -> tuple[pa.Array, NDArray[np.int64]]:
    """The values at `path` that are not null, and which innermost list each is in."""
    values, owners = batch.to_struct_array(), None
    for name in path:
        fields = [field.name for field in values.type] if pa.types.is_struct(values.type) else []
        if fields.count(name) != 1:
            raise rf.DataError(f"{where} needs exactly one field {name!r}, and finds {fields}. Correct the path.")
        values = values.flatten()[fields.index(name)]
        while isinstance(values.type, LISTS):
            lengths = pc.list_value_length(values).fill_null(0).to_numpy()
            values, owners = values.flatten(), np.repeat(np.arange(len(values)), lengths)
    if owners is None:
        raise rf.DataError(f"{where} passes through no list, so it has no baskets. Name a field inside a list.")
    if pa.types.is_dictionary(values.type):
        values = values.dictionary_decode()
    if pa.types.is_integer(values.type):
        values = values if values.type == pa.uint64() else values.cast(pa.int64())
    elif values.type in (pa.string(), pa.large_string(), pa.string_view()):
        values = values.cast(pa.string())
    elif not pa.types.is_null(values.type):
        raise rf.DataError(f"{where} holds {values.type}. Name a field of strings or integers.")
    return values.drop_null(), owners[values.is_valid().to_numpy(zero_copy_only=False)]


def baskets(source: Path | pa.Table, path: tuple[str, ...], lexicon: Lexicon) -> Iterator[Numbers]:
    """The distinct items of each innermost list on `path`. Every chunk ends with a whole basket."""
    for name, batch in _batches(source, path[0]):
        where = f"{name}: the path {'.'.join(path)}"
        values, owners = _items(batch, path, where)
        if not len(values):
            continue
        if lexicon.type is not None and lexicon.type != values.type:
            raise rf.DataError(f"{where} holds {values.type}, after files with {lexicon.type}. Give all one type.")
        lexicon.type = values.type
        owners, numbers = np.divmod(np.unique(owners * 2**31 + lexicon.encode(values.to_pylist())), 2**31)
        ends = np.flatnonzero(np.diff(owners, append=-1)) + 1
        yield np.insert(numbers, ends, BREAK).astype(np.int32)
