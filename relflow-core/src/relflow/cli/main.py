"""The entry point. It imports neither torch nor a datatype until a command needs one."""

import gc
import os
import sys
from typing import Any

import importlib_metadata
import pluggy
import typer
from typer.core import TyperGroup

from relflow.cli.plugins import plugins
from relflow.cli.signals import stopping_quietly
from relflow.errors import RelflowError, without_passwords
from relflow.plugins import hookspecs
from relflow.plugins.registry import distribution_of


class _Commands(TyperGroup):
    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except Exception as error:
            # The parser's errors quote the argument at fault.
            if isinstance(message := vars(error).get("message"), str):
                vars(error)["message"] = without_passwords(message)
            raise


def build() -> typer.Typer:
    app = typer.Typer(cls=_Commands, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)

    @app.callback()
    def relflow() -> None:
        """Neural models trained directly on nested records."""

    app.command()(plugins)
    for entry in importlib_metadata.entry_points(group=hookspecs.COMMANDS):
        # A manager each, so that one broken plugin cannot take another's commands down.
        manager = pluggy.PluginManager(hookspecs.PROJECT)
        manager.add_hookspecs(hookspecs)
        try:
            manager.register(entry.load(), entry.name)
            manager.check_pending()
            manager.hook.relflow_commands(app=app, contract=hookspecs.CONTRACT)
        except Exception as error:
            print(
                f"The command {entry.name!r} of {distribution_of(entry)} failed to load: "
                f"{type(error).__name__}: {error}. Upgrade or reinstall that distribution.",
                file=sys.stderr,
            )
    return app


def main() -> None:
    # Read as torch loads. By default its threads spin so long for one another that a busy core stalls a fit.
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "3000")
    # Importing torch makes a million objects that last, and the collector would go through them again and again.
    gc.set_threshold(50_000, 20, 100)
    try:
        with stopping_quietly():
            build()(prog_name="relflow")
    except RelflowError as error:
        sys.exit(str(error))
    finally:
        gc.freeze()
