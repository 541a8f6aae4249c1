"""Output files, which take the place of nothing but an earlier output of their own kind."""

import os
import re
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import relflow as rf
from relflow_data.output_kinds import OutputKind

#: The file behind one of these is the shell's, and is added to.
_DESCRIPTOR = re.compile(r"/dev/std(out|err)|/(dev|proc/\w+)/fd/\d+")
_PRINT_HEAD = "import sys; sys.stdout.buffer.write(open(sys.argv[1], 'rb').read(4096))"


def check_writable(path: Path, kind: OutputKind | None, *inputs: object) -> None:
    """Refuse a destination before the work that leads to it.

    Args:
        path: The destination.
        kind: What is written. If that is not known yet it is None, and the caller checks again once it is.
        *inputs: What the work reads. Those that are not paths are ignored.
    """
    target = Path(os.path.realpath(path))  # Path.resolve raises on a loop of links.
    # A pipe or a device is written to, and a file is replaced within its folder.
    stream = path.exists() and not path.is_file()
    writable = os.access(path, os.W_OK) if stream else target.parent.is_dir() and os.access(target.parent, os.W_OK)
    if path.is_dir() or not writable:
        raise rf.SchemaError(f"{path} cannot be written. Name a file in a folder that exists and is writable.")
    for each in inputs:
        if isinstance(each, str | os.PathLike) and target.is_relative_to(Path(each).resolve()):
            raise rf.SchemaError(f"{path} would overwrite or join the input {each}. Write to another place.")
    if kind is not None and not is_replaceable(path, kind):
        raise rf.SchemaError(
            f"{path} exists and is not {kind.description}, so it stays. Move or delete it, or write to another place."
        )


def is_replaceable(path: Path, kind: OutputKind) -> bool:
    """Whether writing there would lose nothing, or only an earlier output of that kind."""
    if not path.is_file() or not path.stat().st_size or _DESCRIPTOR.fullmatch(str(path)):
        return not path.is_dir()
    # It may be a database that our caller has open, whose locks would be lost if this process closed the file.
    head = subprocess.run(
        [sys.executable, "-I", "-S", "-c", _PRINT_HEAD, path], capture_output=True, check=False
    ).stdout
    try:
        return kind.matches(path, head)
    except Exception:  # Each format's reader has errors of its own for a file that it cannot read.
        return False


@contextmanager
def replacing(path: Path, kind: OutputKind | None, *inputs: object) -> Iterator[Path]:
    """`rf.replacing`, for a destination that `check_writable` accepts."""
    check_writable(path, kind, *inputs)
    with rf.replacing(path) as partial:
        yield partial
