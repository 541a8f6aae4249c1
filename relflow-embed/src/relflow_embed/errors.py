"""The errors of `embed_train`, and its optional dependencies."""

import importlib
from typing import Any

import relflow as rf


class ManifestError(rf.RelflowError, ValueError):
    """A manifest breaks a rule. The message gives the key's path and the fix."""


class SinkError(rf.RelflowError):
    """A snapshot cannot be written or read."""


def optional(module: str, extra: str) -> Any:
    """Import a module that an extra provides, or say what to install."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise rf.RelflowError(f"This needs the module {module!r}. Install relflow-embed[{extra}].") from error
