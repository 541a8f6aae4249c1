"""Skip-gram embeddings from co-occurrence counts. Names load when they are first used."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from relflow_embed.errors import ManifestError, SinkError
    from relflow_embed.evaluating import evaluate
    from relflow_embed.fitting import fit
    from relflow_embed.lookup import neighbors, write_neighbors
    from relflow_embed.manifest import compile_manifest
    from relflow_embed.pairs import make_pairs
    from relflow_embed.run import run_embed_train
    from relflow_embed.sinks import read_snapshot
    from relflow_embed.spec import EmbedTrainModeSpec
    from relflow_embed.stats import EmbedTrainStats
    from relflow_embed.word_tests import evaluate_analogies, evaluate_similarity

__all__ = [
    "EmbedTrainModeSpec",
    "EmbedTrainStats",
    "ManifestError",
    "SinkError",
    "compile_manifest",
    "evaluate",
    "evaluate_analogies",
    "evaluate_similarity",
    "fit",
    "make_pairs",
    "neighbors",
    "read_snapshot",
    "run_embed_train",
    "write_neighbors",
]
_MODULES = {
    "errors": ("ManifestError", "SinkError"),
    "evaluating": ("evaluate",),
    "fitting": ("fit",),
    "lookup": ("neighbors", "write_neighbors"),
    "manifest": ("compile_manifest",),
    "pairs": ("make_pairs",),
    "run": ("run_embed_train",),
    "sinks": ("read_snapshot",),
    "spec": ("EmbedTrainModeSpec",),
    "stats": ("EmbedTrainStats",),
    "word_tests": ("evaluate_analogies", "evaluate_similarity"),
}


def __getattr__(name: str) -> Any:
    for module, names in _MODULES.items():
        if name in names:
            return getattr(importlib.import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
