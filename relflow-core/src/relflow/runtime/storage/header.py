"""What a saved model says about itself, and how an earlier datatype's fields are brought up to date."""

import json
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from torch import Tensor

from relflow.address import Address
from relflow.errors import ModelFileError, PluginError
from relflow.plugins.registry import registry
from relflow.runtime.network.network import key_of
from relflow.schema.tree import Schema

if TYPE_CHECKING:
    from relflow.runtime.training.module import Module

FORMAT = 2

State = dict[str, Tensor]
History = list[dict[str, Any]]


def header(model: "Module") -> str:
    """Everything but the tensors, as JSON."""
    fields = {}
    for address, request in model.schema.requests.items():
        source = model.network.leaves[address].source.datatype if request.active else None
        extension = request.extension
        fields[address] = {
            "distribution": extension.distribution,
            "version": extension.version,
            "source": None if source is None else str(source),
        }
    schema = json.loads(model.schema.to_json())
    saved = {"format": FORMAT, "schema": schema, "fields": fields, "preprocess": model.trained_with.names}
    return json.dumps({**saved, "history": model.history}, indent=1)


def interpret(text: str | bytes, state: State) -> tuple[Schema, State, History]:
    """A header and its tensors, as the datatypes installed now expect them."""
    saved = json.loads(text)
    if saved["format"] > FORMAT:
        raise ModelFileError(
            f"The model has format {saved['format']}, and this relflow reads up to {FORMAT}. Upgrade relflow-core."
        )
    state = dict(state)
    for address, options in _leaves(saved["schema"], Address()):
        _update(address, options, saved["fields"][address], state)
    return Schema(**saved["schema"]), state, saved["history"]


def from_checkpoint(checkpoint: dict[str, Any]) -> tuple[Schema, State, History]:
    if "relflow" not in checkpoint:
        raise ModelFileError("This checkpoint does not hold a relflow model. Pass one that a fit of a Model wrote.")
    return interpret(checkpoint["relflow"]["header"], checkpoint["state_dict"])


def require_same_schema(saved: Schema, own: Schema) -> None:
    if saved.to_json() != own.to_json():
        differing = [a for a in {**saved.requests, **own.requests} if saved.requests.get(a) != own.requests.get(a)]
        raise ModelFileError(
            f"The checkpoint has another schema than this model{f' (at {differing[0]})' if differing else ''}. "
            "Declare the same one, or take it from Model.load_from_checkpoint()."
        )


def _leaves(branch: dict[str, Any], address: Address) -> Iterator[tuple[Address, dict[str, Any]]]:
    for name, node in branch["fields"].items():
        yield from _leaves(node, address.child(name)) if node["type"] == "branch" else [(address.child(name), node)]


def _update(address: Address, options: dict[str, Any], origin: dict[str, Any], state: State) -> None:
    name, distribution, version = options["type"], origin["distribution"], origin["version"]
    if name not in registry.names():
        registry.refresh()
    if name not in registry.names():
        remedy = f"Install {distribution}" if distribution else "Import the module that defines it before loading"
        raise PluginError(f"{address}: the model needs the datatype {name!r}, which is not available. {remedy}.")
    extension = registry.get(name)
    if version == extension.version:
        return
    if version > extension.version or extension.migrate is None:
        raise PluginError(
            f"{address}: the field was saved by version {version} of the datatype {name!r}, and version "
            f"{extension.version} is installed, which cannot migrate it. Install the release of "
            f"{distribution or 'its code'} that saved it{', or a later one' if version > extension.version else ''}."
        )
    prefix = f"network.{key_of(address)}."
    keys = [key for key in state if key.startswith((prefix + "embedder.", prefix + "decoder."))]
    own = {key.removeprefix(prefix): state.pop(key) for key in keys}
    try:
        changed, tensors = extension.migrate(version, dict(options), own)
    except Exception as error:
        raise extension.fault(
            f"migrate raised {type(error).__name__}: {error}. Install the release that saved version {version}.",
            address,
        ) from error
    options.clear()
    options.update(changed)
    state.update({prefix + key: tensor for key, tensor in tensors.items()})
