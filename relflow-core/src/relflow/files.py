"""Output files, which are whole or absent."""

import errno
import os
import re
import shutil
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from relflow.errors import RelflowError

_FULL = [os.strerror(number) for number in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)]


@contextmanager
def replacing(path: str | os.PathLike[str], failure: type[RelflowError] = RelflowError) -> Iterator[Path]:
    """A temporary path to write to, which becomes `path` in one step if the block succeeds.

    An existing file keeps its mode. A link stays, and its target is replaced. A pipe or a device, such as
    /dev/stdout, is sent the contents once they are whole.

    Args:
        path: A file in a folder that exists. The temporary path has the same suffixes.
        failure: What is raised if the file cannot be written.
    """
    path = Path(path)
    try:
        before = None
        with suppress(FileNotFoundError):
            before = path.stat()
        if before and stat.S_ISDIR(before.st_mode):
            raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR))
        stream = before is not None and (not stat.S_ISREG(before.st_mode) or _is_descriptor(path))
        target = path.resolve()
        # A folder that only we can enter also hides, and takes away, any file that a writer makes for itself.
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=None if stream else target.parent) as folder:
            partial = Path(folder, path.name)
            if before:
                partial.touch(0o600)
            yield partial
            if stream:
                with partial.open("rb") as source, path.open("ab") as sink:
                    shutil.copyfileobj(source, sink)
            else:
                _settle(partial, before)
                partial.replace(target)
    except Exception as error:
        if full := _lack_of_room(error):
            raise failure(f"{path} cannot be written: {full}. Free some space, or write to another disk.") from error
        if isinstance(error, OSError):
            reason = error.strerror or error
            raise failure(f"{path} cannot be written: {reason}. Name a file in a writable folder.") from error
        raise


def _is_descriptor(path: Path) -> bool:
    """Whether it leads through an open descriptor, as /dev/stdout does. The file behind one is the shell's."""
    if re.fullmatch(r"/dev/fd|/proc/.+/fd", str(path.parent.resolve())):
        return True
    return path.is_symlink() and _is_descriptor(path.parent / path.readlink())


def _settle(partial: Path, before: os.stat_result | None) -> None:
    with partial.open("r+b") as file:
        os.fsync(file.fileno())
    if before is None:
        return
    # A mode means the same only with the same group and owner. Only root may give a file away.
    for owner in (-1, before.st_uid) if hasattr(os, "chown") else ():
        with suppress(OSError):
            os.chown(partial, owner, before.st_gid)
    # Some file systems have no modes.
    with suppress(OSError):
        partial.chmod(stat.S_IMODE(before.st_mode))


def _lack_of_room(error: BaseException | None) -> str | None:
    """The system's words for a full disk. DuckDB and torch pass on only those, in errors of their own."""
    if error is None:
        return None
    found = [] if isinstance(error, RelflowError) else [words for words in _FULL if words in str(error)]
    return found[0] if found else _lack_of_room(error.__context__)
