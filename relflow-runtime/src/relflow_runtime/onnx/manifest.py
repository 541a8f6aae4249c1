"""Gives the graph its outputs, and says in JSON how records become its inputs and its outputs predictions."""

import base64
import json
from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from pydantic_core import to_jsonable_python

from relflow.arrow.summary import Summary
from relflow.datatype import checks
from relflow.datatype.export import Choices, Entries, Member, Slots
from relflow.datatype.graph import Symbol
from relflow.errors import ModelFileError
from relflow.growth.vocabulary import Vocabulary
from relflow.schema.nodes import Branch, Node, RequestBase
from relflow.schema.options import keys_of
from relflow.schema.tree import Schema
from relflow.tokens import Tokens
from relflow_runtime.batching.summaries import of_training
from relflow_runtime.inference.executor import Executor
from relflow_runtime.inference.input_schema import input_schema
from relflow_runtime.inference.output import Writer
from relflow_runtime.inference.prediction import Predictions
from relflow_runtime.network.description import describe
from relflow_runtime.onnx.blend import Blender, blenders, width_of
from relflow_runtime.onnx.items import acting
from relflow_runtime.onnx.network import Passes

#: Raise it when a scorer of today would misread the file.
FORMAT = 2

Json = dict[str, Any]
#: The keys of a spec's table that say where its rows came from.
_ORIGIN = ("file", "sheet", "database", "table", "query")


def manifest(model: Executor, passes: Passes) -> str:
    root = _Describing(passes, Writer(model).types, blenders(model.blend.members, passes)).branch(model.schema.root)
    targets = [model.network.leaves[leaf.address] for leaf in model.schema.targets]
    widths = [len(each.vocabulary) for each in targets if each.vocabulary is not None]
    widths += [
        len(weight) for each in targets if each.decoder for weight in each.decoder.parameters() if weight.dim() == 2
    ]
    columns = input_schema(model.network, model.trained_with.as_stored(), targets=False)
    described = {
        "format": FORMAT,
        "root": root,
        "vocabularies": list(map(_vocabulary, passes.vocabularies)),
        "attends": bool(model.schema.n_layers),
        "widest": max([1, *widths]) + width_of(model.blend.members),
        "batch_size": model.schema.batch_size,
        "schema": json.loads(model.schema.to_json()),
        "description": describe(model.network),
        "provenance": _shared_provenance(model.trained_with.provenance),
        "summary": _shared_summary(of_training(model), model.schema),
        "distributions": {at: asdict(each.rounded()) for at, each in of_training(model).items()},
        "input_schema": _arrow(columns),
        "output_schema": _arrow(Predictions(model, columns.empty_table(), (), None, None, warn=False).table().schema),
    }
    try:
        return json.dumps(described, separators=(",", ":"))
    except TypeError as error:
        raise ModelFileError(f"The model's provenance cannot be stored ({error}). Keep only JSON values.") from None


def _arrow(schema: pa.Schema) -> str:
    return base64.b64encode(schema.serialize()).decode()


def _vocabulary(known: Choices) -> Json:
    growing = isinstance(known, Vocabulary)
    labels = known.take(torch.arange(len(known))) if isinstance(known, Vocabulary) else pa.array(known)
    spelled = to_jsonable_python(labels.to_pylist(), bytes_mode="base64")
    return {"type": str(labels.type), "shared": growing and getattr(known, "name", None) is not None, "labels": spelled}


class _Describing:
    def __init__(
        self, passes: Passes, types: Mapping[Any, pa.StructType | None], blends: Mapping[str, Blender]
    ) -> None:
        self.passes, self.graph, self.types, self.blends = passes, passes.graph, types, blends

    def branch(self, branch: Branch) -> Json:
        items, fields = self.passes.items[branch.address], []
        for node in branch.fields.values():
            if isinstance(node, Branch):
                fields.append(self.branch(node))
            elif isinstance(node, RequestBase) and node.active:
                fields.append(self.leaf(node))
        return {
            **self._node("branch", branch, self.passes.tokens[branch.address], items.axis),
            **{name: getattr(branch, name) for name in ("length", "overflow", "descending")},
            "order_by": None if branch.order_by is None else keys_of(branch.order_by),
            "ordered_by_field": bool(branch.order_leaves),
            "parent": None if items.owner is None else items.owner.name,
            "counted": None if items.counted is None else items.counted.name,
            "totals": None if items.totals is None else items.totals.name,
            "fields": fields,
        }

    def leaf(self, leaf: RequestBase) -> Json:
        node, axis = self.passes.network.leaves[leaf.address], self.passes.items[leaf.parent.address].axis
        decoded = self.passes.decoded(leaf) if leaf.address in self.passes.schema.written else None
        state, states, members = f"{leaf.address}:state", None, []
        if decoded is not None and node.state_head is not None:
            logits = decoded.pooled @ node.state_head.weight.T + node.state_head.prior()
            states = self.graph.output(f"{leaf.address}:states", logits.softmax(), axis, len(Tokens))
            if (datatype := self.types[leaf.address]) is not None:
                blend = self.blends.get(leaf.address)
                with checks.calling(leaf, "Export.write"):
                    written = self.passes.exports[leaf.address].write(replace(decoded, blend=blend))
                    members = self._member(written, datatype, f"{leaf.address}:out", (axis,))["members"]
                if blend is not None and not blend.called:
                    raise checks.fault(leaf, "Export.write leaves out the trees. Pass its scores to decoded.blended.")
        return {
            **self._node("leaf", leaf, None if decoded is None else decoded.pooled, axis),
            "type": leaf.type,
            "learned": None if node.source.datatype is None else str(node.source.datatype),
            "state": state if state in self.graph.inputs else None,
            "inputs": self.passes.sources[leaf.address].readings,
            "seen": seen.reading if (seen := self.passes.seen.get(leaf.address)) else None,
            "reconstructed": leaf.reconstructed,
            "learns_labels": isinstance(getattr(node.embedder, "vocabulary", None), Vocabulary),
            "references": leaf.references(),
            "label_holders": [each.address for each in leaf.label_holders] if leaf.reconstructed else [],
            "states": states,
            "members": members,
        }

    def _node(self, kind: str, node: Node, vectors: Symbol | None, axis: str) -> Json:
        embedding = None
        if node.embed and vectors is not None:
            unit = vectors / (vectors * vectors).sum(keepdims=True).sqrt().clamp(1e-12)
            embedding = self.graph.output(f"{node.address}:embedding", unit, axis, self.passes.width)
        masks = [
            {
                "query": None if each.query is None else keys_of(each.query),
                "skip": each.skip,
                "reconstruct": each.reconstruct,
            }
            for each in acting(node, above=False)
        ]
        return {
            "kind": kind,
            "name": node.name if node.ancestors else "",
            "address": node.address,
            "source": node.source_keys if node.ancestors else (),
            "masks": masks,
            "embedding": embedding,
            "writes": node.address in self.passes.schema.written,
        }

    def _member(self, given: Member, datatype: pa.DataType, name: str, shape: tuple[str, ...]) -> Json:
        if isinstance(given, Mapping) and pa.types.is_struct(datatype) and set(given) == set(datatype.names):
            parts = (
                (each, self._member(given[each.name], each.type, f"{name}.{each.name}", shape)) for each in datatype
            )
            return {"members": [{"name": each.name, **part} for each, part in parts]}
        if isinstance(given, Entries) and pa.types.is_list(datatype) and len(shape) == 1:
            shape = (*shape, f"{name}:entries")
            kept = None if given.kept is None else self.graph.output(f"{name}:kept", given.kept, *shape)
            return {
                "entries": {"name": "item", **self._member(given.member, datatype.value_type, name, shape)},
                "kept": kept,
            }
        width = datatype.list_size if pa.types.is_fixed_size_list(datatype) else None
        scalar = datatype if width is None else datatype.value_type
        if pa.types.is_nested(scalar) or not (given is None or isinstance(given, Symbol | Slots)):
            raise TypeError(f"{name} is declared as {datatype}, and {given!r:.200} does not fit that")
        described = {"type": str(scalar), "output": None, "width": width, "vocabulary": None}
        if isinstance(given, Slots):
            described["vocabulary"], given = self.passes.vocabulary(given.known), given.slots
        elif given is not None and pa.types.is_floating(scalar):
            given = given.cast(np.float64 if scalar == pa.float64() else np.float32)
        if given is not None:
            described["output"] = self.graph.output(name, given, *shape, *([] if width is None else [width]))
        return described


def _shared_summary(training: Mapping[str, Summary], schema: Schema) -> dict[str, Any]:
    """Only what the drift warning reads. The file is handed to others, and a percentile is one record's own value."""
    inputs = (at for at in training if at in schema.branches or at in schema.requests)
    return {at: asdict(replace(training[at], percentiles=(), labels={})) for at in inputs}


def _shared_provenance(provenance: Mapping[str, Any]) -> dict[str, Any]:
    """Of the spec that the commands keep under `roles`, only the rules that turn rows into a record's inputs."""
    roles = provenance.get("roles")
    spec = roles.get("spec") if isinstance(roles, dict) else None
    if not (isinstance(roles, dict) and isinstance(spec, dict) and isinstance(spec.get("tables"), dict)):
        return dict(provenance)
    rules = {key: spec[key] for key in ("cutoffs", "records") if key in spec}
    tables = {name: table if isinstance(table, dict) else {} for name, table in spec["tables"].items()}
    mentions = json.dumps([rules, next(iter(tables), None), [table.get("lookup") for table in tables.values()]])
    for name, table in tables.items():
        used = json.dumps(name) in mentions
        tables[name] = {key: value for key, value in table.items() if used and key not in _ORIGIN}
    return {**provenance, "roles": roles | {"spec": {"tables": tables, **rules}}}
