"""Neural models trained directly on nested records.

Every name is imported when it is first used, so importing this package loads neither torch nor a datatype.
"""

import importlib
from typing import Any

_MODULES = {
    "address": ("Address",),
    "arrow.folders": ("check_plain_folder",),
    "arrow.ragged": ("RaggedField",),
    "arrow.summary": ("Summary",),
    "contracts.context": ("Context",),
    "contracts.decoder": ("DecoderBase",),
    "contracts.embedder": ("EmbedderBase",),
    "contracts.exporting": ("Decoded", "Entries", "ExportBase", "Slots", "Source"),
    "contracts.graph": ("Graph", "Symbol"),
    "contracts.layers": ("through",),
    "contracts.groups": ("LinearGroup", "TableGroup"),
    "contracts.labelled": ("LabelEmbedder", "LabelField"),
    "contracts.linear": ("LinearDecoder", "LinearEmbedder"),
    "contracts.model": ("ModelView",),
    "contracts.pointing": ("Held", "Pointer"),
    "contracts.tensorfield": ("TensorFieldBase",),
    "contracts.values": ("ValueEmbedder", "ValueField"),
    "errors": (
        "DataError",
        "ModelFileError",
        "PluginError",
        "RelflowError",
        "RelflowWarning",
        "SchemaError",
        "TrainingError",
    ),
    "growth.labels": ("Labels",),
    "growth.ranks": ("gather",),
    "growth.table": ("Table",),
    "growth.vocabulary": ("Vocabulary",),
    "outputs": ("replacing",),
    "plugins.extension": ("Extension",),
    "plugins.hookspecs": ("hookimpl",),
    "plugins.registry": ("datatype", "datatypes"),
    "plugins.suggestion": ("Suggestion",),
    "runtime.training.accelerators": ("choose_device",),
    "runtime.training.datamodule": ("ArrowDataModule",),
    "runtime.data.holdout": ("Holdout",),
    "runtime.model": ("Model",),
    "runtime.data.steps": ("postprocess", "preprocess", "run_steps"),
    "runtime.storage.header": ("Header", "read_header"),
    "schema.mask": ("Mask",),
    "schema.nodes": ("Branch", "RequestBase"),
    "schema.tree": ("Schema",),
    "structs.packages": ("Parcel", "Prediction", "TensorInput"),
    "tokens": ("Strata", "Tokens"),
}
_HOMES = {name: f"{__name__}.{module}" for module, names in _MODULES.items() for name in names}

__all__ = sorted(_HOMES)  # noqa: PLE0605


def _datatypes() -> dict[str, str]:
    from relflow.plugins.registry import public_name, registry

    return {public_name(name): name for name in registry.names()}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        globals()[name] = getattr(importlib.import_module(_HOMES[name]), name)
        return globals()[name]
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
