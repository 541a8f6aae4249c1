"""Neural models trained directly on nested records.

Every name is imported when it is first used, so importing this package loads neither torch nor a datatype.
"""

import importlib
from typing import Any

import lazy_loader

from relflow import deferred_imports as _deferred_imports

_deferred_imports.install()

_load, _, _CONTRACTS = lazy_loader.attach(
    __name__,
    submodules=["signals"],
    submod_attrs={
        "address": ["Address"],
        "arrow.ragged": ["RaggedField"],
        "arrow.summary": ["Summary"],
        "datatype": ["datatype"],
        "datatype.decoder": ["DecoderBase"],
        "datatype.embedder": ["EmbedderBase"],
        "datatype.export": ["Decoded", "Entries", "ExportBase", "Slots", "Source", "through"],
        "datatype.graph": ["Graph", "Symbol"],
        "datatype.groups": ["LinearGroup", "TableGroup"],
        "datatype.labels": ["LabelEmbedder", "LabelField", "TableEmbedder"],
        "datatype.metric": ["Metric"],
        "datatype.model_view": ["ModelView"],
        "datatype.pointer": ["Held", "Pointer"],
        "datatype.simple": ["LinearDecoder", "LinearEmbedder", "ValueEmbedder", "ValueField"],
        "datatype.tensorfield": ["Context", "TensorFieldBase"],
        "errors": [
            "DataError",
            "ModelFileError",
            "PluginError",
            "RelflowError",
            "RelflowWarning",
            "SchemaError",
            "TrainingError",
        ],
        "files": ["replacing"],
        "growth.labels": ["Labels"],
        "growth.ranks": ["gather"],
        "growth.table": ["Table"],
        "growth.vocabulary": ["Vocabulary"],
        "plugins.extension": ["Extension"],
        "plugins.hookspecs": ["hookimpl"],
        "plugins.registry": ["datatypes"],
        "plugins.advice": ["Role", "Suggestion"],
        "schema.mask": ["Mask"],
        "schema.nodes": ["Branch", "RequestBase"],
        "schema.tree": ["Schema"],
        "structs.packages": ["Parcel", "Prediction", "TensorInput"],
        "tokens": ["Strata", "Tokens"],
    },
)
#: The module of each name that another distribution brings.
_ELSEWHERE = {
    **dict.fromkeys(("postprocess", "preprocess", "run_steps"), "relflow_data.steps"),
    **dict.fromkeys(
        ("ArrowDataModule", "Header", "Holdout", "Model", "choose_device", "read_header"), "relflow_runtime"
    ),
}

__all__ = sorted([*_CONTRACTS, *_ELSEWHERE])  # noqa: PLE0605


def _datatypes() -> dict[str, str]:
    from relflow.plugins.registry import public_name, registry

    return {public_name(name): name for name in registry.names()}


def __getattr__(name: str) -> Any:
    if name in _CONTRACTS or name in _ELSEWHERE:
        from relflow.errors import requiring

        with requiring(f"rf.{name}"):
            found = _load(name) if name in _CONTRACTS else getattr(importlib.import_module(_ELSEWHERE[name]), name)
        globals()[name] = found
        return found
    if name == "__version__":
        return importlib.import_module("importlib_metadata").version("relflow-core")
    if not name[:1].isupper():
        raise AttributeError(f"module 'relflow' has no attribute {name!r}")

    from relflow.errors import closest
    from relflow.plugins.registry import datatype, registry

    if name not in _datatypes():
        registry.refresh()
    if name not in _datatypes():
        raise AttributeError(
            f"module 'relflow' has no attribute {name!r}.{closest(name, __dir__())} "
            "For a datatype, install the distribution that provides it."
        )
    # Not cached: an extension that is defined later replaces this one.
    return datatype(_datatypes()[name])


def __dir__() -> list[str]:
    return sorted({*__all__, *_datatypes()})
