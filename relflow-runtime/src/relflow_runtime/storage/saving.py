"""Writes a model to its file or into a checkpoint, and reads it back."""

import json
from dataclasses import asdict
from typing import Any, NamedTuple

import pyarrow as pa
import safetensors.torch

from relflow.arrow.summary import Summary
from relflow.errors import ModelFileError
from relflow.schema.tree import Schema
from relflow_data.locations import Location
from relflow_runtime.network.description import describe
from relflow_runtime.network.network import Network
from relflow_runtime.preprocessing.last_fit import TrainedWith
from relflow_runtime.storage import archive
from relflow_runtime.storage.header import FORMAT, History, parse
from relflow_runtime.storage.migrations import State, upgrade

#: Where a checkpoint has the state of early stopping, which holds a second `state_dict()`: the best so far.
_EARLY_STOPPING = "Keeper"


class Contents(NamedTuple):
    """A stored model, as this relflow and the datatypes installed now expect it."""

    schema: Schema
    state: State
    history: History
    summary: dict[str, Summary]
    provenance: dict[str, Any]


def header_of(network: Network, trained_with: TrainedWith, history: History, **more: Any) -> str:
    """Everything but the tensors, as JSON."""
    fields = {}
    for address, request in network.schema.requests.items():
        source = network.leaves[address].source.datatype if request.active else None
        extension = request.extension
        fields[address] = {
            "distribution": extension.distribution,
            "version": extension.version,
            "source": None if source is None else str(source),
        }
    schema = json.loads(network.schema.to_json())
    saved = {"format": FORMAT, "schema": schema, "fields": fields, "preprocess": trained_with.names}
    summary = {address: asdict(each) for address, each in trained_with.summary.items()}
    origin = {"provenance": trained_with.provenance, "summary": summary}
    try:
        return json.dumps({**saved, **more, **origin, "history": history}, indent=1)
    except TypeError as error:
        raise ModelFileError(f"The model's provenance cannot be stored ({error}). Keep only JSON values.") from None


def write(
    path: Location,
    state: State,
    network: Network,
    trained_with: TrainedWith,
    history: History,
    columns: pa.Schema,
    members: dict[str, Any],
) -> None:
    """Write the model's file. Its header also has what a reader without torch could not work out."""
    header = header_of(
        network,
        trained_with,
        history,
        description=describe(network, members),
        targets=[leaf.address for leaf in network.schema.targets],
        columns={column.name: str(column.type) for column in columns},
        members=members,
    )
    # Copies, since safetensors refuses tensors that share memory.
    tensors = safetensors.torch.save({name: tensor.to("cpu", copy=True).contiguous() for name, tensor in state.items()})
    archive.write(path, header, tensors)


def read(path: Location) -> Contents:
    header, tensors = archive.read(path)
    with archive.blaming(path, safetensors.SafetensorError):
        return _contents(header, safetensors.torch.load(tensors))


def from_checkpoint(checkpoint: dict[str, Any]) -> Contents:
    """The model at a checkpoint's last step. The best state is upgraded too, in `checkpoint` itself."""
    if "relflow" not in checkpoint:
        raise ModelFileError("This checkpoint does not hold a relflow model. Pass one that a fit of a Model wrote.")
    header = checkpoint["relflow"]["header"]
    contents = _contents(header, checkpoint["state_dict"])
    stopping = checkpoint.get("callbacks", {}).get(_EARLY_STOPPING, {})
    if stopping.get("best_state") is not None:
        stopping["best_state"] = upgrade(parse(header), stopping["best_state"])[1]
    return contents


def _contents(header: str | bytes, state: State) -> Contents:
    saved, state = upgrade(parse(header), state)
    summary = {address: Summary.from_json(each) for address, each in saved.get("summary", {}).items()}
    return Contents(Schema(**saved["schema"]), state, saved["history"], summary, dict(saved.get("provenance", {})))


def require_same_schema(saved: Schema, own: Schema) -> None:
    if saved.to_json() != own.to_json():
        differing = [a for a in {**saved.requests, **own.requests} if saved.requests.get(a) != own.requests.get(a)]
        raise ModelFileError(
            f"The checkpoint has another schema than this model{f' (at {differing[0]})' if differing else ''}. "
            "Declare the same one, or take it from Model.load_from_checkpoint()."
        )
