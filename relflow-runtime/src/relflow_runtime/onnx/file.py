"""Refuses what cannot be exported, and turns the rest into the bytes of an ONNX file."""

import hashlib
import importlib.util
from typing import Any

import numpy as np
import torch

from relflow.datatype import checks
from relflow.datatype.decoder import DecoderBase
from relflow.datatype.export import ExportBase
from relflow.datatype.graph import ELEMENTS, Graph
from relflow.errors import ModelFileError, PluginError, SchemaError
from relflow_runtime.inference.executor import Executor
from relflow_runtime.inference.output import Writer
from relflow_runtime.metrics.diagnostics import broken_weights
from relflow_runtime.network.torch_state import frozen
from relflow_runtime.onnx import trees
from relflow_runtime.onnx.manifest import manifest
from relflow_runtime.onnx.network import Passes

#: The first in which ScatterElements takes a maximum, and the file version that goes with it.
_OPSET, _IR_VERSION = 18, 8
#: Protocol buffers end at 2 GiB.
_LARGEST = 2**31 - 2**24


def to_onnx(model: Executor) -> bytes:
    exports = _exports(model)
    if importlib.util.find_spec("onnx") is None:
        raise SchemaError("Exporting needs the package onnx. Install it: pip install onnx")
    with frozen(model), torch.no_grad():
        passes = Passes(model.network, exports)
        return _serialized(passes.graph, manifest(model, passes))


def with_checksum(content: bytes) -> bytes:
    """Adds a last entry of metadata: the SHA-256 of all before it. Protocol buffers merge what is concatenated."""
    import onnx

    ending = onnx.ModelProto()
    ending.metadata_props.add(key="relflow_sha256", value=hashlib.sha256(content).hexdigest())
    return content + bytes(ending.SerializeToString())


def _exports(model: Executor) -> dict[str, ExportBase]:
    if steps := model.trained_with.names:
        raise SchemaError(
            f"The preprocess step {steps[0]!r} is Python code, which cannot be exported. Fit a model on what the steps "
            "return, and run them yourself before scoring; or serve this model as it is."
        )
    if problem := broken_weights(model.network):
        raise ModelFileError(f"The model was not exported. {problem}")
    written, exports, refused = Writer(model).types, {}, []
    read = () if model.blend.members is None else model.blend.members.fields
    for leaf in model.schema.leaves:
        export, decoder = leaf.extension.components.get("Export"), model.network.leaves[leaf.address].decoder
        if export is None:
            refused.append(f"{leaf.address} ({leaf.type} has no Export component)")
        elif written.get(leaf.address) is not None and export.write is ExportBase.write:
            refused.append(f"{leaf.address} ({leaf.type} exports only as an input)")
        elif decoder is not None and type(decoder).pool is not DecoderBase.pool:
            refused.append(f"{leaf.address} ({leaf.type} pools in a way of its own)")
        elif leaf.address in read and leaf.extension.features != "labels" and export.encode is ExportBase.encode:
            refused.append(f"{leaf.address} ({leaf.type} has no Export.encode, which a model with trees needs)")
        else:
            with checks.calling(leaf, "Export"):
                exports[str(leaf.address)] = export(model, leaf.address)
    if refused:
        raise SchemaError(
            f"These fields cannot be exported: {', '.join(refused[:20])}. Fit a model without them or with another "
            "datatype for them, or serve this model as it is."
        )
    return exports


def _serialized(graph: Graph, described: str) -> bytes:
    import onnx
    from onnx import helper, numpy_helper

    needed, nodes = set(graph.outputs), []
    for node in reversed(graph.nodes):
        if needed.intersection(node.outputs):
            needed.update(node.inputs)
            given: dict[str, Any] = {
                name: numpy_helper.from_array(value) if isinstance(value, np.ndarray) else value
                for name, value in node.attributes.items()
            }
            nodes.append(helper.make_node(node.operator, node.inputs, node.outputs, **given))
    constants = {name: values for name, values in graph.constants.items() if name in needed}
    if (size := sum(each.nbytes for each in constants.values()) + len(described)) > _LARGEST:
        raise SchemaError(
            f"The model takes {size / 2**30:.1f} GiB, and an ONNX file holds 2. Lower d_model, or keep fewer labels."
        )
    inputs, outputs = (
        [helper.make_tensor_value_info(name, ELEMENTS[symbol.dtype], shape) for name, (symbol, shape) in ends.items()]
        for ends in (graph.inputs, graph.outputs)
    )
    weights = [numpy_helper.from_array(values, name) for name, values in constants.items()]
    opsets = {"": _OPSET} | {each.domain: trees.OPSET for each in nodes if each.domain == trees.DOMAIN}
    file = helper.make_model(
        helper.make_graph(nodes[::-1], "relflow", inputs, outputs, weights),
        opset_imports=[helper.make_opsetid(*each) for each in opsets.items()],
        ir_version=_IR_VERSION,
        producer_name="relflow",
    )
    helper.set_model_props(file, {"relflow": described})
    serialized = with_checksum(file.SerializeToString())
    try:
        onnx.checker.check_model(serialized, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        raise PluginError(
            f"The graph does not pass ONNX's checker ({error!s:.500}). Check the shapes in each datatype's Export."
        ) from error
    return serialized
