"""How every kernel is compiled."""

from collections.abc import Callable
from typing import Any

import numba


def compiled(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    """`numba.njit` with these options, and with its cache if there is a folder that it can write."""

    def decorate(function: Callable[..., Any]) -> Any:
        try:
            return numba.njit(cache=True, **options)(function)
        except RuntimeError:  # Numba looks for the folder now, and has no narrower error for finding none.
            return numba.njit(**options)(function)

    return decorate
