"""The entry point, and `relflow plugins`. It imports neither torch nor a datatype until a command needs one."""

import gc
import json
import os
import sys
from dataclasses import asdict, dataclass
from typing import Annotated, Any

import importlib_metadata
import pluggy
import typer
from rich.console import Console
from rich.table import Table
from typer.core import TyperGroup

from relflow.errors import PluginError, RelflowError, without_passwords
from relflow.plugins import hookspecs
from relflow.plugins.registry import distribution_of, public_name, registry
from relflow.signals import stopping_quietly

_CAPABILITIES = {
    "input": {"Request", "TensorField", "Embedder"},
    "target": {"Decoder", "loss"},
    "embed": {"Decoder"},
    "output": {"output", "write"},
    "export": {"Export"},
}


@dataclass(frozen=True)
class Listing:
    name: str
    distribution: str
    version: str
    capabilities: list[str]
    error: str | None


def _listing(name: str) -> Listing:
    entries, capabilities, error = registry.installed.get(name, []), [], None
    try:
        extension = registry.get(name)
        capabilities = [ability for ability, needs in _CAPABILITIES.items() if needs <= extension.components.keys()]
        capabilities += ["packed"] * extension.packed
        extension.check("", reconstructed=False, embedded=False)
        extension.check_requirements("")
    except PluginError as problem:
        error = str(problem)
    versions = (entry.dist.version for entry in entries if entry.dist)
    return Listing(name, ", ".join(map(distribution_of, entries)), ", ".join(versions), capabilities, error)


def plugins(as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False) -> None:
    """List each installed datatype, with its distribution, its capabilities and any load error."""
    listings = [_listing(name) for name in registry.names()]
    if as_json:
        print(json.dumps([asdict(listing) for listing in listings], indent=2))
        return
    table = Table("Datatype", "Distribution", "Version", "Capabilities", box=None)
    for listing in listings:
        abilities = " ".join(listing.capabilities) + (" (error below)" if listing.error else "")
        table.add_row(public_name(listing.name), listing.distribution, listing.version, abilities.strip())
    console = Console(markup=False, highlight=False, emoji=False)
    console.print(table if listings else "No datatype is installed.")
    for listing in listings:
        if listing.error:
            console.print(f"\n{listing.error}", soft_wrap=True)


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
