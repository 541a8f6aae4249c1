"""Skip-gram embeddings from co-occurrence counts. Names load when they are first used."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from relflow_embed.errors import ManifestError, SinkError
    from relflow_embed.manifest import compile_manifest
    from relflow_embed.pairs import make_pairs
    from relflow_embed.run import run_embed_train
    from relflow_embed.sinks import read_snapshot
    from relflow_embed.spec import EmbedTrainModeSpec
    from relflow_embed.stats import EmbedTrainStats

__all__ = [
    "EmbedTrainModeSpec",
    "EmbedTrainStats",
    "ManifestError",
    "SinkError",
    "compile_manifest",
    "make_pairs",
    "read_snapshot",
    "run_embed_train",
]
_MODULES = ("spec", "stats", "errors", "errors", "manifest", "pairs", "sinks", "run")


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[__all__.index(name)]}"), name)
