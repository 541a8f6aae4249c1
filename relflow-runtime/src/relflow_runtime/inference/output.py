"""Predictions as an Arrow table that nests as the input does."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor
from torch.nn import functional

from relflow.arrow.layouts import filled
from relflow.datatype import checks
from relflow.datatype.model_view import ModelView
from relflow.errors import SchemaError
from relflow.schema.nodes import Branch, RequestBase
from relflow.structs.packages import Prediction
from relflow.tokens import STATES, Tokens
from relflow_data.predictions import RESERVED
from relflow_runtime.batching.batch import Bound, Nesting

_STATES = [pa.field(token.name, pa.float32()) for token in Tokens]


class Writer:
    """Writes the batches of one prediction run. Each datatype's output type is compiled once, here."""

    def __init__(self, model: ModelView) -> None:
        self.model, self.schema = model, model.schema
        if not self.schema.written:
            raise SchemaError("The model has nothing to predict. Give a field mask=True, or a node embed=True.")
        self.types = {leaf.address: self._compile(leaf) for leaf in self.schema.targets}

    def __call__(self, batch: Bound, tokens: Mapping[str, Tensor], predictions: Mapping[str, Prediction]) -> pa.Table:
        columns = self._members(self.schema.root, batch, tokens, predictions)
        return pa.Table.from_arrays(list(columns.values()), list(columns))

    def _members(
        self, branch: Branch, batch: Bound, tokens: Mapping[str, Tensor], predictions: Mapping[str, Prediction]
    ) -> dict[str, pa.Array]:
        columns, written = {}, self.schema.written
        for name, node in branch.fields.items():
            if (address := node.address) not in written:
                continue
            if isinstance(node, Branch):
                items = _struct(self._members(node, batch, tokens, predictions))
                columns[name] = _nested(items, node, batch.nesting[address])
            else:
                columns[name] = self._leaf(self.schema.requests[address], batch, predictions.get(address))
        if branch.embed:
            columns["embedding"] = _vectors(functional.normalize(tokens[branch.address].float(), dim=-1))
        return columns

    def _compile(self, leaf: RequestBase) -> pa.StructType | None:
        if "output" not in leaf.extension.components:
            return None
        with checks.calling(leaf, "output"):
            datatype = leaf.extension.components["output"](self.model, leaf.address)
        if datatype is not None and not isinstance(datatype, pa.StructType):
            raise checks.fault(leaf, f"output returned {datatype!r:.80}. Return a pyarrow.struct([...]), or None.")
        for member in datatype or ():
            if member.name in RESERVED:
                raise checks.fault(leaf, f"output declares {member.name!r}, which the runtime adds itself. Rename it.")
        return datatype

    def _leaf(self, leaf: RequestBase, batch: Bound, prediction: Prediction | None) -> pa.Array:
        """One struct for each of the parent's items. There is no prediction if it has none."""
        slots = batch.positions[leaf.address].slots

        def packed(tensor: Tensor | None, width: int) -> Tensor:
            flat = torch.zeros(0, width) if tensor is None else tensor.reshape(-1, width)
            return flat if slots is None or tensor is None else flat[slots]

        columns: dict[str, pa.Array] = {}
        if leaf.reconstructed:
            if (datatype := self.types[leaf.address]) is not None:
                written = pa.array([], datatype) if prediction is None else self._write(leaf, prediction, datatype)
                written = written if slots is None else written.take(slots.cpu().numpy())
                columns.update(zip(datatype.names, written.flatten(), strict=True))
            states = packed(prediction.state if prediction else None, STATES).softmax(-1, torch.float32)
            columns["state"] = pa.StructArray.from_arrays(list(states.numpy(force=True).T.copy()), fields=_STATES)
            field, size = batch.fields.get(leaf.address), states.shape[0]  # A blank leaf may have no field.
            inferred = filled(size, True, np.bool_) if field is None else packed(field.inferred, 1).numpy(force=True)
            columns["inferred"] = pa.array(inferred.ravel())
        if leaf.embed:
            columns["embedding"] = _vectors(
                packed(prediction.embedding if prediction else None, self.model.schema.d_model)
            )
        return _struct(columns)

    def _write(self, leaf: RequestBase, prediction: Prediction, datatype: pa.StructType) -> pa.Array:
        assert prediction.state is not None
        with checks.calling(leaf, "write"):
            written = leaf.extension.components["write"](self.model, prediction, datatype)
        if not isinstance(written, pa.StructArray) or written.type != datatype:
            found = getattr(written, "type", type(written).__name__)
            raise checks.fault(leaf, f"write returned {found}. Return a StructArray of the declared type, {datatype}.")
        if len(written) != (expected := prediction.state.shape[:-1].numel()):
            raise checks.fault(
                leaf, f"write returned {len(written)} entries. Return one for each of the {expected} positions, flat."
            )
        return written


def _struct(columns: Mapping[str, pa.Array]) -> pa.Array:
    return pa.StructArray.from_arrays(list(columns.values()), list(columns))


def _vectors(rows: Tensor) -> pa.Array:
    return pa.FixedSizeListArray.from_arrays(rows.flatten().cpu().numpy(), rows.shape[1])


def _nested(items: pa.Array, branch: Branch, nesting: Nesting) -> pa.Array:
    """The items in their parents' lists, item for item, with null where one was dropped."""
    if branch.length is None:
        return items
    offsets = np.concatenate([[0], np.cumsum(nesting.sizes.clip(min=0))])
    if offsets[-1] > len(items) or branch.order_by is not None:
        source = np.full(offsets[-1], -1)
        source[offsets[nesting.owner] + nesting.origin] = np.arange(len(items))
        items = items.take(pa.array(source, mask=source < 0))
    return pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), items, mask=pa.array(nesting.sizes < 0))
