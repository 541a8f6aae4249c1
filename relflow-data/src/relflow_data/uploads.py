"""Outputs in an object store. Each is written to a temporary file, and uploaded once it is whole."""

import tempfile
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

import pyarrow as pa

from relflow.errors import DataError, RelflowError
from relflow.files import replacing
from relflow_data import stores
from relflow_data.locations import Location, Url, forget_answers

#: In a folder while its files are being swapped for new ones, so that some may be old and some new.
_UNFINISHED = "_unfinished"
#: S3 renames no larger object.
_MOVABLE_BYTES = 5 * 10**9

_STAGED: ContextVar[dict[Url, Path] | None] = ContextVar("staged", default=None)


@contextmanager
def whole(path: Location, failure: type[RelflowError] = RelflowError) -> Iterator[Path]:
    """`rf.replacing`, for a URL too."""
    if not isinstance(path, Url) or (staged := (_STAGED.get() or {}).get(path)):
        with replacing(path if isinstance(path, Path) else str(staged), failure) as partial:
            yield partial
        return
    with tempfile.TemporaryDirectory(prefix="relflow-") as folder:
        file = Path(folder, path.name)
        with replacing(file, failure) as partial:
            yield partial
        if path.scheme.startswith("abfs"):  # Azure's client empties a blob as it opens it.
            _upload(file, _hidden(path))
            _move(_hidden(path), path)
        else:
            _upload(file, path)


@contextmanager
def together(folder: Url, written: Collection[str], removed: Collection[str]) -> Iterator[None]:
    """Holds back what `whole` writes to these files of the folder, and changes them all if the block succeeds.

    A store changes one object at a time. So the files are uploaded under hidden names and then renamed, and during
    the renaming the folder is marked for `check_finished`.
    """
    with tempfile.TemporaryDirectory(prefix="relflow-") as temporary:
        staged = {folder / name: Path(temporary, name) for name in written}
        token = _STAGED.set(staged)
        try:
            yield
        finally:
            _STAGED.reset(token)
        movable = [url for url, file in staged.items() if file.stat().st_size <= _MOVABLE_BYTES]
        mark = Path(temporary, _UNFINISHED)
        mark.touch()
        try:
            for url in movable:
                _upload(staged[url], _hidden(url))
            _upload(mark, folder / _UNFINISHED)
        except BaseException:
            with suppress(DataError):
                for url in movable:
                    _hidden(url).unlink()
            raise
        for url, file in staged.items():
            if url in movable:
                _move(_hidden(url), url)
            else:
                _upload(file, url)
        for name in (*removed, _UNFINISHED):
            (folder / name).unlink()


def check_finished(folder: Url) -> None:
    if folder / _UNFINISHED in folder.iterdir():
        raise DataError(
            f"{folder} is being written, or its writing was cut short, so its files may be from two runs. "
            "Wait for that command, or run it again."
        )


def _hidden(url: Url) -> Url:
    return url.parent / f".partial-{url.name}"


def _upload(file: Path, url: Url) -> None:
    def send() -> None:
        # Not `pyarrow.fs.copy_files`, which reports no error if the store refuses.
        with pa.memory_map(str(file)) as source:
            content = source.read_buffer()
            with url.filesystem.open_output_stream(url.path, compression=None) as stream:
                stream.write(content)

    # A stream cannot be abandoned: it would publish what it has so far. So this runs where Ctrl-C does not reach.
    with stores.reaching(url, "written"), ThreadPoolExecutor(1) as pool:
        pool.submit(send).result()
    forget_answers()


def _move(source: Url, target: Url) -> None:
    with stores.reaching(target, "written"):
        source.filesystem.copy_file(source.path, target.path)
        source.filesystem.delete_file(source.path)
    forget_answers()
