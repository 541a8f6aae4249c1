"""Rivals hold all of their rows in memory. If those cannot fit, there are no rivals, and never weaker ones."""

import contextlib
import math
import os
from pathlib import Path


def available() -> float:
    """The bytes of this machine, or of its container. Where neither is known, an allocation fails by itself."""
    limits = [math.inf]
    with contextlib.suppress(AttributeError, OSError, ValueError):
        limits.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    with contextlib.suppress(OSError, ValueError):
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return min(limits)


def require(size: float) -> None:
    if size > available():
        raise MemoryError
