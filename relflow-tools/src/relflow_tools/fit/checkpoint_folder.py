"""The folder in which `fit` keeps a checkpoint until its model is saved."""

import contextlib
import hashlib
import itertools
import logging
from collections.abc import Iterator
from pathlib import Path

from relflow_data.locations import Location

logger = logging.getLogger("relflow")

CHECKPOINT = "last.ckpt"


def folder_for(out: Location) -> Path:
    """Beside the model. For a URL it is in the working folder, with a name that no other URL's has."""
    if isinstance(out, Path):
        return out.with_name(f"{out.name}.checkpoint")
    return Path(f"{out.name}.{hashlib.sha256(str(out).encode()).hexdigest()[:8]}.checkpoint")


def written(folder: Path) -> tuple[int, int] | None:
    """What tells one writing of the checkpoint from another."""
    with contextlib.suppress(OSError):
        status = (folder / CHECKPOINT).stat()
        return status.st_ino, status.st_mtime_ns
    return None


@contextlib.contextmanager
def checkpointing(folder: Path, resume: bool) -> Iterator[None]:
    """Keeps the checkpoint only if the work inside does not finish, and after Ctrl-C says how to go on."""
    last = folder / CHECKPOINT
    aside = _set_aside(last) if last.exists() and not resume else None
    try:
        yield
        last.unlink(missing_ok=True)
    except BaseException as error:
        if aside is not None and not last.exists():
            aside.rename(last)
        if isinstance(error, KeyboardInterrupt) and last.exists():
            logger.warning(f"Stopped, with a checkpoint in {folder}. To go on, run the same command with --resume.")
        raise
    finally:
        with contextlib.suppress(OSError):  # Only an empty folder goes.
            folder.rmdir()


def _set_aside(last: Path) -> Path:
    names = (last.with_name(f"earlier-{number}.ckpt") for number in itertools.count(1))
    aside = last.rename(next(name for name in names if not name.exists()))
    logger.warning(
        f"This fit starts anew, and keeps an earlier one's checkpoint as {aside}. "
        f"To go on from that instead, stop, rename it to {CHECKPOINT}, and add --resume."
    )
    return aside
