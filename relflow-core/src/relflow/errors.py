"""The errors that relflow raises, and the logger that it reports through."""

import difflib
import logging
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Self

#: What comes before a password, as a group, and then the password.
_PASSWORDS = (
    # A URL. A path makes one slash of its two. A password may have spaces, but a port and a sentence are not one.
    re.compile(r"(\w\w:/+[^\s:/]{0,256}:)(?:(?!\d+[\s/.,])[^@\n]{0,80}|\S{0,4096})(?=@)(?:\S{0,4096}(?=@))?"),
    re.compile(r"""((?<![^\s'"(=])[\w.-]{1,64}:)[^\s/]\S{0,256}(?=@)"""),
    # An option of a connection string, or of a signed URL.
    re.compile(
        r"(?i)((?:password|pwd|[?&](?:sig|[\w-]{0,32}(?:signature|token|secret|key)))\s*=\s*)(?:'(?:\\.|[^\\'])*'|\S+)"
    ),
)


def without_passwords(message: str) -> str:
    """With *** for the password of any URL or connection string."""
    for pattern in _PASSWORDS if "@" in message else _PASSWORDS[-1:]:
        message = pattern.sub(r"\1***", message)
    return message


def _hidden(args: tuple[object, ...]) -> tuple[object, ...]:
    return tuple(without_passwords(each) if isinstance(each, str) else each for each in args)


class RelflowError(Exception):
    """The base of every error that relflow raises on purpose. Its message never shows a URL's password.

    Attributes:
        option: The argument at fault, such as "learning_rate", or None.
        address: The field or branch at fault, such as "/orders/price", or None.
        row: The row at fault, counted from 0 in the data as it was given, or None.
        command_message: The message for the command line, if that has flags where Python has arguments.
    """

    def __init__(
        self,
        *args: object,
        option: str | None = None,
        address: str | None = None,
        row: int | None = None,
        command_message: str | None = None,
    ) -> None:
        # Messages quote arguments, and any argument may have been given a database's URL.
        super().__init__(*_hidden(args))
        self.option, self.address, self.row = option, address, None if row is None else int(row)
        self.command_message = command_message and without_passwords(command_message)
        # A traceback also shows the errors that led to this one.
        earlier = sys.exception() if self.args != args else None
        while earlier is not None:
            earlier.args = _hidden(earlier.args)
            if isinstance(earlier, OSError) and earlier.filename:
                earlier.filename = without_passwords(str(earlier.filename))
            earlier = earlier.__context__

    @classmethod
    def at(cls, address: str, problem: str, **attributes: Any) -> Self:
        """An error about one field or branch. Its message starts with the address."""
        return cls(f"{address}: {problem}", address=address, **attributes)

    @classmethod
    def of_option(cls, option: str, problem: str, value: object = ...) -> Self:
        """An error about one argument. Its message starts with `option=value`, or in a command `--option value`."""
        shown = "" if value is ... else repr(value)
        flag = f"--{option.replace('_', '-')} {shown}".rstrip()
        return cls(f"{option}={shown} {problem}", option=option, command_message=f"{flag} {problem}")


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


class NotInstalledError(RelflowError, ModuleNotFoundError):
    """A part of relflow that is needed here has not been installed."""


#: The distribution that brings each optional module.
_DISTRIBUTIONS = {
    "relflow_runtime": "relflow-runtime and relflow-types-builtin, which relflow-tools[fit] brings",
    "relflow_conformance": "relflow-conformance",
    "relflow_data": "relflow-data",
    "torch": "relflow-core[torch]",
    "tensordict": "relflow-core[torch]",
}


@contextmanager
def requiring(what: str) -> Iterator[None]:
    """Says what to install, if `what` fails to import an optional part of relflow."""
    try:
        yield
    except ModuleNotFoundError as error:
        if isinstance(error, NotInstalledError) or error.name not in _DISTRIBUTIONS:
            raise
        raise NotInstalledError(
            f"{what} needs {error.name}. Install {_DISTRIBUTIONS[error.name]}, or all of relflow: "
            "run pip install . in a clone."
        ) from None


def nearest(name: str, known: Iterable[str], likeness: float = 0.0) -> str | None:
    """The known name that is most like `name`, whatever their letter case, unless it is less alike than `likeness`."""
    folded = {candidate.casefold(): candidate for candidate in known}
    matches = difflib.get_close_matches(name.casefold(), folded, n=1, cutoff=likeness)
    return folded[matches[0]] if matches else None


def closest(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known name, with a leading space; empty if none is known."""
    return "" if (near := nearest(name, known)) is None else f" The closest name is {near!r}."


class _Fallback(logging.Handler):
    """Shows messages on stderr for as long as the program has not set up logging itself."""

    def emit(self, record: logging.LogRecord) -> None:
        if not logging.getLogger().handlers:
            print(record.getMessage(), file=sys.stderr)


logger = logging.getLogger("relflow")
logger.addHandler(_Fallback())
if logger.level == logging.NOTSET:
    logger.setLevel(logging.INFO)
