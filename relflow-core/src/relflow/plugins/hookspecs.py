"""The hooks of the pluggy project `relflow`."""

from typing import TYPE_CHECKING

import pluggy

if TYPE_CHECKING:
    import typer

PROJECT = "relflow"
DATATYPES = "relflow.datatypes"
COMMANDS = "relflow.commands"

#: The version of the plugin contract. It rises only when a plugin written for the last one would break.
CONTRACT = 1

hookspec = pluggy.HookspecMarker(PROJECT)
hookimpl = pluggy.HookimplMarker(PROJECT)
"""Marks a function as a plugin's hook, such as `relflow_commands`, which adds commands to `relflow`."""


@hookspec(firstresult=True)
def relflow_datatype(name: str, contract: int) -> object:
    """Return the `Extension` called `name`, or None. Every Extension implements this for itself."""


@hookspec
def relflow_commands(app: "typer.Typer", contract: int) -> None:
    """Add commands to `app`, the `relflow` command."""
