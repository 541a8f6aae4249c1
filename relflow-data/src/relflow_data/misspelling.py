"""Which known name an unknown one was meant as. Files, specs and the server judge alike."""

import re
from collections.abc import Iterable

from rapidfuzz.distance import OSA

from relflow.errors import closest, nearest

__all__ = ["closest", "misspells", "suggestion"]

#: Names with fewer letters than this are one slip away from too many others.
_SHORTEST = 4
#: difflib's usual bound on how alike two names must be.
_LIKENESS = 0.6
_MOST_LISTED = 40


def misspells(given: str, wanted: str) -> bool:
    """Whether they differ only in case and punctuation, or by one slip. `line2` is no slip for `line1`."""
    one, other = (re.sub(r"[\W_]", "", name.casefold()) for name in (given, wanted))
    if one == other:
        return bool(one)
    same_digits = re.findall(r"\d", one) == re.findall(r"\d", other)
    return len(other) >= _SHORTEST and same_digits and OSA.distance(one, other, score_cutoff=1) == 1


def suggestion(name: str, names: Iterable[str]) -> str:
    """A sentence that offers a name that is much like `name`, or else the names to choose from."""
    known = list(dict.fromkeys(names))
    near = nearest(name, known, _LIKENESS)
    return f"Did you mean {near}?" if near else f"Choose from: {', '.join(known[:_MOST_LISTED])}."
