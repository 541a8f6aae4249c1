"""From a manifest, as a file or a mapping, to a checked `EmbedTrainModeSpec`."""

from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

from relflow_embed.errors import ManifestError
from relflow_embed.manifest import document, rules, schema
from relflow_embed.manifest.spec import EmbedTrainModeSpec

__all__ = ["compile_manifest"]


def compile_manifest(
    manifest: str | PathLike[str] | Mapping[str, Any], overrides: Sequence[str] = ()
) -> EmbedTrainModeSpec:
    """Check a manifest and fill in its defaults. No data is read, and no code that it names is run.

    Each override is `dotted.key=value`. Paths are relative to the file, or for a mapping to the working folder.
    """
    file = None if isinstance(manifest, Mapping) else Path(manifest).absolute()
    try:
        tree = manifest if isinstance(manifest, Mapping) else document.read(Path(manifest))
        return compile_tree(tree, overrides, file)
    except ManifestError as error:
        if file is None:
            raise
        raise ManifestError(f"{manifest}: {error}") from None


def compile_tree(tree: Mapping[str, Any], overrides: Sequence[str], file: Path | None) -> EmbedTrainModeSpec:
    """Compile a manifest's keys as if they were in `file`."""
    for override in overrides:
        tree = document.overridden(tree, override)
    return rules.build(schema.validate(tree), file)
