"""Whether an unknown key was meant as a known one. Files and the server judge alike."""

import re

_SHORTEST = 4


def misspells(given: str, wanted: str) -> bool:
    """Whether they differ only in case and punctuation, or by one slip. `line2` is no slip for `line1`."""
    one, other = (re.sub(r"[\W_]", "", name.casefold()) for name in (given, wanted))
    if one == other:
        return bool(one)
    if len(other) < _SHORTEST or abs(len(one) - len(other)) > 1 or re.findall(r"\d", one) != re.findall(r"\d", other):
        return False
    same = next((at for at, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), min(len(one), len(other)))
    one, other = one[same:], other[same:]
    return one[1:] in (other, other[1:]) or one == other[1:] or (one[1::-1], one[2:]) == (other[:2], other[2:])
