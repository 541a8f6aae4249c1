"""The errors of `embed_train`, and its optional dependencies."""

import importlib
import re
from typing import Any

import relflow as rf


def without_credentials(text: str) -> str:
    """The text without each URL's user and password. Core hides only a password, and a user may be an API key."""
    return re.sub(r"://\S*@", "://", text)


class _RedactedError(rf.RelflowError):
    """An error that may quote a manifest's values, or a client's words about them."""

    def __init__(self, message: str) -> None:
        super().__init__(without_credentials(message))


class ManifestError(_RedactedError, ValueError):
    """A manifest breaks a rule. The message gives the key's path and the fix."""


class SinkError(_RedactedError):
    """A snapshot cannot be written or read."""


def optional(module: str, extra: str) -> Any:
    """Import a module that an extra provides, or say what to install."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise rf.RelflowError(f"This needs the module {module!r}. Install relflow-embed[{extra}].") from error
