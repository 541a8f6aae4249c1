"""The errors that scoring raises."""

import difflib
from collections.abc import Iterable


class ScoringError(Exception):
    """The base of every error that relflow_scoring raises on purpose."""


class DataError(ScoringError, ValueError):
    """The data does not fit the model."""


class ModelFileError(ScoringError):
    """The file is not an exported model that this version can run."""


class DriftWarning(UserWarning):
    """Predictions were given, but the records are grossly unlike those of training."""


def closest(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known name, with a leading space; empty if none is known."""
    folded = {candidate.casefold(): candidate for candidate in known}
    matches = difflib.get_close_matches(name.casefold(), folded, n=1, cutoff=0.0)
    return f" The closest name is {folded[matches[0]]!r}." if matches else ""
