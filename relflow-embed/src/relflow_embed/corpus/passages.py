"""Text, lists and nested records as one stream of token numbers, with `BREAK` after each passage or basket."""

import bz2
import gzip
import itertools
import lzma
import unicodedata
import zlib
from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

import relflow as rf
from relflow_embed.corpus.tables import TableReader

BREAK = -1
CHARACTERS = 2**21
RECORDS = 2048
LISTED = 2**18  # tokens
OPENERS: dict[str, Callable[..., IO[str]]] = {".gz": gzip.open, ".xz": lzma.open, ".bz2": bz2.open}
LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)

Numbers = NDArray[np.int32]
Chunks = Generator[Numbers, None, None]


class Lexicon:
    """Numbers tokens in the order in which they appear. NUL stands for a break in text; None does elsewhere."""

    def __init__(self, separator: str | None) -> None:
        self.type: pa.DataType | None = None
        self._numbers: defaultdict[Any, int] = defaultdict(itertools.count().__next__, {separator: BREAK})

    def encode(self, tokens: pa.Array, where: str = "The source") -> Numbers:
        """Only the distinct tokens pass through Python. No token may be null."""
        if not len(tokens):
            return np.empty(0, np.int32)
        if self.type is not None and self.type != tokens.type:
            raise rf.DataError(f"{where} holds {tokens.type}, after {self.type}. Give all tokens one type.")
        self.type, encoded = tokens.type, tokens.dictionary_encode()
        distinct = encoded.dictionary.to_pylist()
        numbers = np.fromiter(map(self._numbers.__getitem__, distinct), np.int32, len(distinct))
        return np.asarray(numbers.take(np.asarray(np.from_dlpack(encoded.indices), np.int32)))

    def tokens(self) -> pa.Array:
        tokens = list(self._numbers)[1:]
        return _strings(tokens) if self.type in (None, pa.string()) else pa.array(tokens, self.type)


def _strings(texts: list[str]) -> pa.Array:
    """`pa.array` would import pandas, where it is installed, which takes as long as reading five million words."""
    encoded = list(map(str.encode, texts))
    offsets = np.cumsum([0, *map(len, encoded)], dtype=np.int64)
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(b"".join(encoded))]
    return pa.Array.from_buffers(pa.large_string(), len(texts), buffers).cast(pa.string())


def as_tokens(values: pa.Array, where: str) -> pa.Array:
    """Strings or 64-bit integers. Whole floats count as integers, since pandas makes them of a column with gaps."""
    if pa.types.is_dictionary(values.type):
        values = values.dictionary_decode()
    if pa.types.is_floating(values.type):
        digits = {16: 11, 32: 24, 64: 53}[values.type.bit_width]
        floats = values.to_numpy(zero_copy_only=False).astype(np.float64)
        missing = np.isnan(floats)
        if (bad := ~missing & ((np.floor(floats) != floats) | (np.abs(floats) >= 2**digits))).any():
            raise rf.DataError(
                f"{where} holds {values.type} values such as {floats[bad][0]}, which are not exact ids. "
                "Name a field of strings or integers."
            )
        return pa.array(np.where(missing, 0, floats).astype(np.int64), mask=missing)
    if pa.types.is_integer(values.type):
        return values if values.type == pa.uint64() else values.cast(pa.int64())
    if values.type in (pa.string(), pa.large_string(), pa.string_view()):
        return values.cast(pa.string())
    if not pa.types.is_null(values.type):
        raise rf.DataError(f"{where} holds {values.type}. Name a field of strings or integers.")
    return values


def as_id_type(tokens: pa.Array, id_type: pa.DataType, where: str) -> pa.Array:
    """Integers as text, or text as integers if that changes no spelling: 007 must not become 7."""
    if pa.types.is_integer(id_type) and not pa.types.is_integer(tokens.type):
        odd = tokens.filter(pc.invert(pc.match_substring_regex(tokens, "^(0|-?[1-9][0-9]*)$")))
        if len(odd):
            raise rf.DataError(
                f"{where} has the token {odd[0].as_py()!r:.80}, and the ids must be integers. "
                "Correct it, or cast the snapshot's token_id to strings."
            )
    try:
        return as_tokens(tokens.cast(id_type), where)
    except pa.ArrowException as error:
        raise rf.DataError(f"{where} has a token that is no {id_type} ({error}). Use strings as ids.") from error


def with_breaks(numbers: Numbers, owners: NDArray[np.int64]) -> Numbers:
    """A break after each run of equal `owners`."""
    return np.insert(numbers, np.flatnonzero(np.diff(owners, append=-1)) + 1, BREAK)


def distinct(chunks: Iterable[Numbers]) -> Chunks:
    """Passages as baskets: each item once, and every chunk ends with a whole basket."""
    waiting: list[Numbers] = []
    for chunk in chunks:
        if len(ends := np.flatnonzero(chunk == BREAK)):
            whole, waiting = np.concatenate([*waiting, chunk[: ends[-1]]]), [chunk[ends[-1] + 1 :]]
            keys = np.cumsum(whole == BREAK) * 2**31 + whole
            owners, numbers = np.divmod(np.unique(keys[whole != BREAK]), 2**31)
            yield with_breaks(numbers.astype(np.int32), owners)
        else:
            waiting.append(chunk)


def read_text(path: Path) -> Iterator[str]:
    """A file or a pipe, some characters at a time."""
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


def _split(text: str) -> pa.Array:
    """The tokens that `str.split` gives, and NUL for each line's end."""
    text = unicodedata.normalize("NFC", text).replace("\n", " \0 ").strip()
    # Twice as fast, but it does not know these four controls, which Unicode counts as whitespace.
    plain = text.isascii() and not any(control in text for control in "\x1c\x1d\x1e\x1f")
    split = pc.ascii_split_whitespace if plain else pc.utf8_split_whitespace
    return split(_strings([text] if text else [])).flatten()


def words(path: Path, lexicon: Lexicon) -> Chunks:
    """Each line is a passage, of any length, and whitespace separates its tokens."""
    unfinished = ""
    for read in read_text(path):
        text = unfinished + read
        unfinished = "" if text[-1].isspace() else text.rsplit(None, 1)[-1]
        yield lexicon.encode(_split(text[: len(text) - len(unfinished)]))
    yield lexicon.encode(_split(unfinished + "\n"))


def lists(source: Iterable[Iterable[Any]], lexicon: Lexicon) -> Chunks:
    """Each list is a passage. The source is read once, and None is skipped."""
    tokens: list[Any] = []
    ends: list[int] = []
    first = 0

    def encoded() -> Numbers:
        where = f"One of lists {first:,} to {first + len(ends) - 1:,}"
        try:
            values = as_tokens(pa.array(tokens, from_pandas=True), where)
        except (pa.ArrowException, OverflowError, UnicodeError) as error:
            raise rf.DataError(f"{where} has an unfit token ({error}). Give only strings or only integers.") from error
        valid = values.is_valid().to_numpy(zero_copy_only=False)
        return np.insert(lexicon.encode(values.drop_null(), where), np.cumsum(np.append(0, valid))[ends], BREAK)

    for number, passage in enumerate(source):
        if isinstance(passage, str | bytes | Mapping) or not isinstance(passage, Iterable):
            raise rf.DataError(
                f"Entry {number:,} of the source is {passage!r:.60}, not a list of tokens. "
                "Split each sentence into a list, or give records as a table."
            )
        tokens.extend(passage)
        ends.append(len(tokens))
        if len(tokens) + len(ends) >= LISTED:
            yield encoded()
            tokens, ends, first = [], [], number + 1
    if ends:
        yield encoded()


def _items(records: pa.Array, path: tuple[str, ...], where: str) -> tuple[pa.Array, NDArray[np.int64]]:
    """The values at `path` that are not null, and which innermost list each is in."""
    values, owners = records, None
    for name in path:
        fields = [field.name for field in values.type] if pa.types.is_struct(values.type) else []
        if fields.count(name) != 1:
            raise rf.DataError(f"{where} needs exactly one field {name!r}, and finds {fields}. Correct the path.")
        values = values.flatten()[fields.index(name)]
        while isinstance(values.type, LISTS):
            lengths = pc.list_value_length(values).fill_null(0).to_numpy()
            values, owners = values.flatten(), np.repeat(np.arange(len(values)), lengths)
    if owners is None:
        raise rf.DataError(
            f"{where} passes through no list, so it has no baskets. Name a field inside a list, "
            "or with --group the column that the rows of a basket share."
        )
    values = as_tokens(values, where)
    return values.drop_null(), owners[values.is_valid().to_numpy(zero_copy_only=False)]


def nested(table: TableReader, path: tuple[str, ...], lexicon: Lexicon) -> Chunks:
    """Each innermost list on `path` is a passage."""
    where = f"{table.name}: the path {'.'.join(path)}"
    for [column] in table.read(path[:1], rows=RECORDS):
        values, owners = _items(pa.StructArray.from_arrays([column], path[:1]), path, where)
        if len(values):
            yield with_breaks(lexicon.encode(values, where), owners)
