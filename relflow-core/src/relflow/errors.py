"""The errors that relflow raises, and the logger that it reports through."""

import difflib
import logging
import sys
from collections.abc import Iterable


class RelflowError(Exception):
    """The base of every error that relflow raises on purpose."""


class SchemaError(RelflowError, ValueError):
    """A schema, an option or an argument cannot be used as given."""


class DataError(RelflowError, ValueError):
    """The data does not fit the schema."""


class PluginError(RelflowError):
    """A datatype is missing, broken, or does not keep the plugin contract."""


class TrainingError(RelflowError, RuntimeError):
    """A fit cannot start or cannot go on."""


class ModelFileError(RelflowError):
    """A saved model or a checkpoint cannot be read or written."""


class RelflowWarning(UserWarning):
    """A result was given, but there is a reason to doubt it."""


def closest(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known name, with a leading space; empty if none is known."""
    folded = {candidate.casefold(): candidate for candidate in known}
    matches = difflib.get_close_matches(name.casefold(), folded, n=1, cutoff=0.0)
    return f" The closest name is {folded[matches[0]]!r}." if matches else ""


class _Fallback(logging.Handler):
    """Shows messages on stderr for as long as the program has not set up logging itself."""

    def emit(self, record: logging.LogRecord) -> None:
        if not logging.getLogger().handlers:
            print(record.getMessage(), file=sys.stderr)


logger = logging.getLogger("relflow")
logger.addHandler(_Fallback())
if logger.level == logging.NOTSET:
    logger.setLevel(logging.INFO)
