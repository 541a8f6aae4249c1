"""Output files, which take the place of nothing but an earlier output of their own kind."""

import os
import re
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import relflow as rf
from relflow_data.locations import Location, Url, forget_answers, is_within
from relflow_data.output_kinds import OutputKind
from relflow_data.uploads import whole

#: The file behind one of these is the shell's, and is added to.
_DESCRIPTOR = re.compile(r"/dev/std(out|err)|/(dev|proc/\w+)/fd/\d+")
_PRINT_HEAD = "import sys; sys.stdout.buffer.write(open(sys.argv[1], 'rb').read(4096))"


def check_writable(path: Location, kind: OutputKind | None, *inputs: object) -> None:
    """Refuse a destination before the work that leads to it.

    Args:
        path: The destination.
        kind: What is written. If that is not known yet it is None, and the caller checks again once it is.
        *inputs: What the work reads. Those that are not paths are ignored.
    """
    if isinstance(path, Url):
        forget_answers(path)
        check_bucket(path)
    if path.is_dir() or not (isinstance(path, Url) or _has_access(path)):
        raise rf.SchemaError(f"{path} cannot be written. Name a file in a folder that exists and is writable.")
    for each in inputs:
        if isinstance(each, str | os.PathLike) and is_within(path, each):
            raise rf.SchemaError(f"{path} would overwrite or join the input {each}. Write to another place.")
    if kind is not None and not is_replaceable(path, kind):
        raise rf.SchemaError(
            f"{path} exists and is not {kind.description}, so it stays. Move or delete it, or write to another place."
        )


def check_bucket(url: Url) -> None:
    """Refuse to write to a bucket that does not exist."""
    bucket = Url(url.scheme, url.bucket, "")
    with suppress(rf.DataError):  # One may write to a part of a bucket without being allowed to ask about it all.
        if not bucket.exists():
            raise rf.SchemaError(f"{url} cannot be written, as {bucket} does not exist. Create it, or name another.")


def _has_access(path: Path) -> bool:
    """A pipe or a device is written to, and a file is replaced within its folder."""
    if path.exists() and not path.is_file():
        return os.access(path, os.W_OK)
    folder = Path(os.path.realpath(path)).parent  # Path.resolve raises on a loop of links.
    return folder.is_dir() and os.access(folder, os.W_OK)


def is_replaceable(path: Location, kind: OutputKind) -> bool:
    """Whether writing there would lose nothing, or only an earlier output of that kind."""
    if not path.is_file() or _DESCRIPTOR.fullmatch(str(path)):
        return not path.is_dir()
    if not (path.info().size if isinstance(path, Url) else path.stat().st_size):
        return True
    if isinstance(path, Url):
        with path.open() as file:
            head = file.read(4096)
    else:
        # It may be a database that our caller has open, whose locks would be lost if this process closed the file.
        command = [sys.executable, "-I", "-S", "-c", _PRINT_HEAD, str(path)]
        head = subprocess.run(command, capture_output=True, check=False).stdout
    try:
        return kind.matches(path, head)
    except Exception:  # Each format's reader has errors of its own for a file that it cannot read.
        return False


@contextmanager
def replacing(path: Location, kind: OutputKind | None, *inputs: object) -> Iterator[Path]:
    """`uploads.whole`, for a destination that `check_writable` accepts."""
    check_writable(path, kind, *inputs)
    with whole(path) as partial:
        yield partial
