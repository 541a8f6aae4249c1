"""Output files, which appear whole or not at all, and never in place of an input."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import relflow as rf


def check_writable(path: Path, *inputs: object) -> None:
    """Refuse a destination before the work that leads to it. `inputs` that are not paths are ignored."""
    if path.is_dir() or not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise rf.SchemaError(f"{path} cannot be written. Name a file in a folder that exists and is writable.")
    for each in inputs:
        if isinstance(each, str | os.PathLike) and path.resolve().is_relative_to(Path(each).resolve()):
            raise rf.SchemaError(f"{path} would overwrite or join the input {each}. Write to another place.")


@contextmanager
def replacing(path: Path, *inputs: object) -> Iterator[Path]:
    """A temporary path with the same suffixes, which becomes `path` if the block succeeds."""
    check_writable(path, *inputs)
    partial = path.with_name(f".{secrets.token_hex(4)}.{path.name[-100:]}")
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
