"""Output files, which are never written in place of an input."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import relflow as rf


def check_writable(path: Path, *inputs: object) -> None:
    """Refuse a destination before the work that leads to it. `inputs` that are not paths are ignored."""
    target = Path(os.path.realpath(path))  # Path.resolve raises on a loop of links.
    # A pipe or a device is written to, and a file is replaced within its folder.
    stream = path.exists() and not path.is_file()
    writable = os.access(path, os.W_OK) if stream else target.parent.is_dir() and os.access(target.parent, os.W_OK)
    if path.is_dir() or not writable:
        raise rf.SchemaError(f"{path} cannot be written. Name a file in a folder that exists and is writable.")
    for each in inputs:
        if isinstance(each, str | os.PathLike) and target.is_relative_to(Path(each).resolve()):
            raise rf.SchemaError(f"{path} would overwrite or join the input {each}. Write to another place.")


@contextmanager
def replacing(path: Path, *inputs: object) -> Iterator[Path]:
    """`rf.replacing`, for a destination that `check_writable` accepts."""
    check_writable(path, *inputs)
    with rf.replacing(path) as partial:
        yield partial
