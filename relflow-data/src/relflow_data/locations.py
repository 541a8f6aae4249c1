"""Where a file is: on this machine, as a `Path`, or in an object store, as a `Url` with the same methods."""

import io
import os
import posixpath
import re
import tempfile
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from pathlib import Path, PurePosixPath
from typing import IO, Any, Self, TypeAlias, TypeVar

from relflow.errors import DataError, SchemaError
from relflow_data import stores

Answer = TypeVar("Answer")

#: pathlib, and so typer, makes one slash of a URL's two.
_URL = re.compile(r"(?is)(s3|gs|abfss?):/+([^/]*)/?(.*)")
_BUCKET = re.compile(r"[\w.-]+")
_CONTAINER = re.compile(r"[\w$-]+(@\w+\.(dfs|blob)\.core\.windows\.net)?")
#: The most that one request fetches, unless a single row group is larger.
REQUEST_BYTES = 32 * 2**20

_ANSWERS: ContextVar[tuple[dict[Hashable, Any], ExitStack] | None] = ContextVar("answers", default=None)


@contextmanager
def asking_once() -> Iterator[None]:
    """Within this block or function, a store is asked only once for each size, listing, footer and download."""
    with ExitStack() as stack:
        if _ANSWERS.get() is None:
            stack.callback(_ANSWERS.reset, _ANSWERS.set(({}, stack)))
        yield


def once(question: Hashable, ask: Callable[[], Answer]) -> Answer:
    """What `ask` returns, or has returned within `asking_once`."""
    answers = scope[0] if (scope := _ANSWERS.get()) else {}
    if question not in answers:
        answers[question] = ask()
    answer: Answer = answers[question]
    return answer


def forget_answers(about: "Url | None" = None) -> None:
    """For when the store has changed, or may have: whether one object is there, or else all."""
    if (scope := _ANSWERS.get()) and about:
        scope[0].pop(("info", about), None)
    elif scope:
        scope[0].clear()


class Url(os.PathLike[str]):
    """An object, or the folder of those that begin with its key. It never holds a secret.

    Only the methods that ask about the object contact its store. `size` is known if a listing gave it.
    """

    def __init__(self, scheme: str, bucket: str, key: str, size: int | None = None) -> None:
        self.scheme, self.bucket, self.size = scheme, bucket, size
        self.key = posixpath.normpath(f"/{key.lstrip('/')}")[1:]

    def __fspath__(self) -> str:
        return f"{self.scheme}://{self.bucket}/{self.key}".removesuffix("/")

    __str__ = __fspath__

    def __repr__(self) -> str:
        return f"Url({str(self)!r})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Url) and str(self) == str(other)

    def __hash__(self) -> int:
        return hash(str(self))

    def __truediv__(self, name: str) -> "Url":
        return Url(self.scheme, self.bucket, f"{self.key}/{name}")

    @property
    def parent(self) -> "Url":
        return self / ".."

    @property
    def name(self) -> str:
        return posixpath.basename(self.key) or self.bucket

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.key).suffix

    @property
    def stem(self) -> str:
        return self.name.removesuffix(self.suffix)

    def with_stem(self, stem: str) -> "Url":
        return self.parent / f"{stem}{self.suffix}"

    def resolve(self) -> Self:
        return self

    @property
    def filesystem(self) -> Any:
        with stores.reaching(self):
            return stores.filesystem(self.scheme, self.bucket)

    @property
    def path(self) -> str:
        """As `filesystem` names it."""
        return f"{self.bucket.partition('@')[0]}/{self.key}".removesuffix("/")

    def info(self) -> Any:
        """pyarrow's FileInfo."""
        with stores.reaching(self):
            return once(("info", self), lambda: self.filesystem.get_file_info(self.path))

    def exists(self) -> bool:
        return bool(self.info().type.name != "NotFound")

    def is_file(self) -> bool:
        return bool(self.info().is_file)

    def is_dir(self) -> bool:
        return bool(self.info().type.name == "Directory")

    def iterdir(self) -> list["Url"]:
        return [self / each.base_name for each in self._listing(recursive=False)]

    def files(self) -> list["Url"]:
        """Those in the folder at any depth, in the order of their keys."""
        found = (each for each in self._listing(recursive=True) if each.is_file)
        return [Url(self.scheme, self.bucket, each.path.partition("/")[2], each.size) for each in found]

    def _listing(self, recursive: bool) -> list[Any]:
        from pyarrow.fs import FileSelector

        selector = FileSelector(self.path, allow_not_found=True, recursive=recursive)
        with stores.reaching(self):
            found = once(("listing", self, recursive), lambda: self.filesystem.get_file_info(selector))
        return sorted(found, key=lambda each: each.path)

    def open(self, mode: str = "rb") -> IO[bytes]:
        """For reading a small part of the object. `on_disk` is for all of it."""
        assert mode == "rb"
        return io.BufferedReader(Ranges(self), 2**16)

    def unlink(self) -> None:
        if self.is_file():
            with stores.reaching(self, "removed"):
                self.filesystem.delete_file(self.path)
            forget_answers()


Location: TypeAlias = Path | Url


def as_url(given: str | os.PathLike[str]) -> Url | None:
    """None unless it is in an object store. Nothing is contacted."""
    if isinstance(given, Url) or not (found := _URL.fullmatch(os.fspath(given))):
        return given if isinstance(given, Url) else None
    scheme, bucket, key = found[1].lower(), found[2], found[3]
    if "?" in key or not (_CONTAINER if scheme.startswith("abfs") else _BUCKET).fullmatch(bucket):
        # No part of it is shown, as there is no telling where a secret begins.
        raise SchemaError(
            f"A URL is written as {stores.form(scheme)}, with no key, token or ?option in it. "
            f"{stores.credentials(scheme)}"
        )
    return Url(scheme, bucket, key)


def location(given: str | os.PathLike[str]) -> Location:
    """A URL, or else a path with its ~ expanded."""
    return as_url(given) or Path(os.path.expanduser(given))  # noqa: PTH111 (pathlib raises on the name ~$orders.csv.)


def below(folder: Location, name: str) -> Location:
    """What a file in `folder` means by `name`, which may be a URL or an absolute path too."""
    return as_url(name) or (Path(name) if Path(name).is_absolute() else folder / name)


def is_within(inner: str | os.PathLike[str], outer: str | os.PathLike[str]) -> bool:
    """Whether the two are the same, or `outer` is a folder that holds `inner`."""
    one, other = location(inner), location(outer)
    if isinstance(one, Url) or isinstance(other, Url):
        return f"{one}/".startswith(f"{other}/")
    return Path(os.path.realpath(one)).is_relative_to(os.path.realpath(other))  # resolve() raises on a loop of links.


def local_only(given: str | os.PathLike[str], what: str) -> Path:
    if url := as_url(given):
        raise SchemaError(f"{url} is in an object store, and {what} must be on this machine. Name a local path.")
    return Path(given)


@contextmanager
def on_disk(path: Location) -> Iterator[Path]:
    """The file itself, or a temporary copy of the object, which lasts as long as any `asking_once` around this."""
    with asking_once():
        yield once(("copy", path), lambda: _temporary_copy(path)) if isinstance(path, Url) else path


def _temporary_copy(url: Url) -> Path:
    scope = _ANSWERS.get()
    assert scope is not None
    return download(url, Path(scope[1].enter_context(tempfile.TemporaryDirectory(prefix="relflow-"))))


def download(url: Url, folder: Path) -> Path:
    copy = folder / url.name
    before = url.info()
    with Ranges(url) as source, copy.open("wb") as sink:
        while part := source.read(REQUEST_BYTES):
            sink.write(part)
    with stores.reaching(url):
        after = url.filesystem.get_file_info(url.path)
    if (after.size, after.mtime_ns) != (before.size, before.mtime_ns):
        raise DataError(f"{url} changed while it was being read. Try again.")
    return copy


class Ranges(io.RawIOBase):
    """An object as a file. Each read is a request, unless it lies within one of the ranges that are `fetched` first."""

    def __init__(self, url: Url, fetched: Iterable[tuple[int, int]] = ()) -> None:
        if url.size is None and not url.is_file():
            raise DataError(f"{url} does not exist. Check the bucket and the key.")
        self._url, self._at = url, 0
        self._file: Any = None
        self._size: int = url.info().size if url.size is None else url.size
        self._held = [(start, self._fetch(start, end)) for start, end in fetched]

    def _fetch(self, start: int, end: int) -> memoryview:
        with stores.reaching(url := self._url):
            if self._file is None:  # Opening is a request too. A forked worker opens its own.
                self._file = once(("file", url, os.getpid()), lambda: url.filesystem.open_input_file(url.path))
            return memoryview(self._file.read_at(end - start, start))

    def readinto(self, buffer: Any) -> int:
        start, end = self._at, min(self._at + len(buffer), self._size)
        if end <= start:
            return 0
        held = (part[start - at : end - at] for at, part in self._held if at <= start and end <= at + len(part))
        found = next(held, None) or self._fetch(start, end)
        buffer[: len(found)] = found
        self._at += len(found)
        return len(found)

    def readall(self) -> bytes:
        return self.read(max(self._size - self._at, 0)) or b""

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._at = max(offset + (0, self._at, self._size)[whence], 0)
        return self._at

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True
