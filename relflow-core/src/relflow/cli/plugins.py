"""`relflow plugins`."""

import json
from dataclasses import asdict, dataclass
from typing import Annotated

import typer
from rich.console import Console
from rich.table import Table

from relflow.errors import PluginError
from relflow.plugins.registry import distribution_of, public_name, registry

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
