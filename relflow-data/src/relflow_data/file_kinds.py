"""Tells files apart by their suffixes, and opens them."""

import fnmatch
import io
import itertools
import lzma
import os
import re
import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TextIO

import pyarrow as pa

import relflow as rf
from relflow_data.locations import Location, Url, location, on_disk

MAX_COLUMNS = 4096
MAX_RECORD_BYTES = 16 * 2**20

_FORMATS = {
    ".csv": "csv",
    ".txt": "csv",
    ".tsv": "tsv",
    ".tab": "tsv",
    ".json": "json",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".xlsx": "xlsx",
    ".parquet": "parquet",
    ".pq": "parquet",
    ".arrow": "ipc",
    ".feather": "ipc",
    ".ipc": "ipc",
    ".arrows": "stream",
}
_CODECS = {".gz": "gzip", ".zst": "zstd", ".bz2": "bz2", ".lz4": "lz4", ".xz": "xz"}
COLUMNAR = ("parquet", "ipc", "stream")
#: What each format keeps at the top of a table's folder.
_LOGS = {"Delta Lake": "_delta_log", "Iceberg": "metadata/*.metadata.json*", "Hudi": ".hoodie"}


def format_of(path: Location) -> str | None:
    """The format that a file's suffixes name, if it is one that is read."""
    compressed = path.suffix.lower() in _CODECS
    kind = _FORMATS.get((Path(path.stem) if compressed else path).suffix.lower())
    return None if compressed and kind in ("parquet", "ipc", "xlsx") else kind


def located(given: str | os.PathLike[str]) -> tuple[Location, str]:
    """A path or a URL, and its format."""
    path = location(given)
    if not path.exists():
        if isinstance(path, Url):
            raise rf.DataError(f"{path} does not exist. Check the bucket and the key; * is not a pattern.")
        if re.match(r"[A-Za-z][A-Za-z0-9+]+:/", str(given)):
            raise rf.DataError(f"{given} is a URL, but not one of s3://, gs:// or abfs://. Download it first.")
        raise rf.DataError(f"{path} does not exist. Check the path; * and ? in it are not patterns.")
    if path.is_dir():
        return path, "parquet"
    if (kind := format_of(path)) is None:
        raise rf.DataError(
            f"{path} has no suffix that relflow reads. Unpack it, or save it as .parquet, .csv, .tsv, .xlsx, .json or "
            f".jsonl. Text may be compressed as {', '.join(_CODECS)}."
        )
    return path, kind


def check_plain_folder(files: Iterable[str | Path]) -> None:
    """Refuse files, found by listing a folder, that belong to a Delta Lake, Iceberg or Hudi table.

    Such a table leaves deleted and replaced rows in its folder, and only its log says which they are.
    """
    folders = {Path(file).parent for file in files}
    for folder in sorted({above for each in map(Path.resolve, folders) for above in (each, *each.parents)}):
        for name, log in _LOGS.items():
            if any(folder.glob(log)):
                raise _logged_table(folder, name)


def check_plain_prefix(url: Url) -> None:
    """As `check_plain_folder`. Above the URL it looks only as far as the names are those of a table's own folders."""
    above = [url]
    while above[-1].key and ("=" in above[-1].name or above[-1].name == "data"):
        above.append(above[-1].parent)
    found = url.files()
    for folder, log in itertools.product(above[1:], _LOGS.values()):
        with suppress(rf.DataError):  # Its owner may share only the folder below.
            found += (folder / log.partition("/")[0]).files()
    for name, log in _LOGS.items():
        top = f"/{log.partition('/')[0]}/"
        for file in found:
            if top in str(file) and fnmatch.fnmatchcase(str(file), f"*/{log}*"):
                raise _logged_table(str(file).rpartition(top)[0], name)


def _logged_table(folder: object, name: str) -> rf.DataError:
    remedy = f"Read it with a library for {name}, and save its current rows as Parquet elsewhere."
    return rf.DataError(
        f"{folder} holds a table in the {name} format, whose files keep rows that were deleted or replaced. "
        + ("Name that very folder as the data, to read its current rows." if name == "Delta Lake" else remedy)
    )


@contextmanager
def naming(file: object, *also: type[Exception]) -> Iterator[None]:
    """Names the file in whatever pyarrow or the system raises, and in the errors of the kinds `also`."""
    try:
        yield
    except (pa.ArrowException, OSError, *also) as error:
        cause = str(error).partition("\n")[0].removeprefix("Invalid Input Error: ")[:400].rstrip(". ")
        raise rf.DataError(
            f"{file} cannot be read ({cause}). Check that it is whole, readable, and what its suffix says "
            "(an Arrow stream is .arrows)."
        ) from error


@contextmanager
def opened(path: Location, encoding: str | None) -> Iterator[TextIO]:
    """The file's text, with every line end as \\n."""
    try:
        "".encode(encoding or "utf-8")
    except (LookupError, UnicodeError):
        raise rf.SchemaError(f"--encoding {encoding} is not known. Name one such as cp1252 or utf-16.") from None
    try:
        with (
            naming(path, EOFError, lzma.LZMAError),
            on_disk(path) as file,
            io.TextIOWrapper(_bytes(file), encoding or "utf-8") as text,
        ):
            yield text
    except UnicodeError:
        raise _not_text(path, encoding) from None


def _bytes(path: Path) -> Any:
    codec = _CODECS.get(path.suffix.lower())
    return lzma.LZMAFile(path) if codec == "xz" else pa.input_stream(path, compression=codec)  # Arrow lacks xz.


def beginning(text: TextIO, path: Location, encoding: str | None) -> str:
    """The first lines, from which a file's layout is told."""
    head = (text.read(2**18) + text.readline(MAX_RECORD_BYTES)).removeprefix("\ufeff")
    if "\0" in head:
        raise _not_text(path, encoding)
    if not head.strip():
        raise rf.DataError(f"{path} is empty. Export it again.")
    return head


@contextmanager
def staged(head: str, rest: TextIO) -> Iterator[Path]:
    """A plain UTF-8 copy, which is all that DuckDB sees of a file's name, compression and line ends."""
    with tempfile.TemporaryDirectory(prefix="relflow-") as folder:
        copy = Path(folder, "text")
        with copy.open("w", encoding="utf-8", newline="") as out:
            out.write(head)
            shutil.copyfileobj(rest, out)
        yield copy


def temporary_dataset(write: Callable[[Path], Path], kind: str, schema: pa.Schema | None = None) -> Any:
    """A Dataset of the file that `write` makes in the folder that it is given. It lasts as long as that very object."""
    import pyarrow.dataset  # Slow to import.

    folder = Path(tempfile.mkdtemp(prefix="relflow-"))
    try:
        dataset = pyarrow.dataset.dataset(write(folder), schema, kind)
        weakref.finalize(dataset, _remove, folder, os.getpid())
    except BaseException:
        _remove(folder, os.getpid())
        raise
    return dataset


def _remove(folder: Path, owner: int) -> None:
    if os.getpid() == owner:  # A forked worker has a copy of the dataset, but not of the file.
        shutil.rmtree(folder, ignore_errors=True)


def _not_text(path: Location, encoding: str | None) -> rf.DataError:
    return rf.DataError(
        f"{path} is not {encoding or 'UTF-8'} text, or holds NUL bytes. Save it as UTF-8, or name its encoding, "
        "such as --encoding cp1252 or --encoding utf-16."
    )
