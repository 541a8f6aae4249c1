"""One leaf: its datatype's modules, and the parts around them that every datatype shares."""

import math
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor, nn
from torch.nn import functional

from relflow.contracts import checks
from relflow.contracts.decoder import DecoderBase
from relflow.contracts.embedder import EmbedderBase
from relflow.contracts.tensorfield import TensorFieldBase
from relflow.draws import derive
from relflow.growth.stored import Stored, from_bytes, to_bytes
from relflow.runtime.network.seeding import seeded
from relflow.runtime.network.segments import WORTH_SHARING, Term
from relflow.schema.nodes import RequestBase
from relflow.schema.tree import Schema
from relflow.structs.geometry import Positions
from relflow.structs.packages import Parcel, Prediction, TensorInput
from relflow.tokens import Tokens


class Source(Stored):
    """The Arrow type that a leaf was first trained on."""

    KEYS = ("type",)
    datatype: pa.DataType | None = None

    def store(self) -> tuple[Tensor, ...]:
        return (to_bytes(pa.schema({} if self.datatype is None else {"source": self.datatype}).empty_table()),)

    def restore(self, *tensors: Tensor) -> None:
        self.datatype = next(iter(from_bytes(tensors[0]).schema.types), None)


class StateHead(nn.Module):
    """Predicts a position's state as a correction to how often training has met each."""

    counts: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(len(Tokens), width))
        self.register_buffer("counts", torch.zeros(len(Tokens), dtype=torch.int64))

    def forward(self, pooled: Tensor) -> Tensor:
        return functional.linear(pooled, self.weight) + (self.counts + 0.01).log()


def _distinct(inputs: TensorInput) -> tuple[TensorInput, Tensor | None]:
    """Each different input once, and every position's place among them, where that saves work."""
    content = inputs.content
    if inputs.state.shape[0] < WORTH_SHARING or not (
        isinstance(content, Tensor) and content.ndim == 1 and content.is_cpu
    ):
        return inputs, None
    encoded = pa.array(content.numpy()).dictionary_encode()
    if 2 * len(encoded.dictionary) > len(content):
        return inputs, None
    keys = encoded.indices.to_numpy() * np.int64(len(Tokens)) + inputs.state.numpy()
    holders = np.full(len(encoded.dictionary) * len(Tokens), -1)
    holders[keys] = np.arange(len(keys))
    chosen = torch.from_numpy(holders[holders >= 0])
    places = torch.from_numpy((np.cumsum(holders >= 0) - 1)[keys])
    return TensorInput(inputs.state[chosen], content[chosen], inputs.members), places


def _state_vectors(vectors: Tensor, states: Tensor) -> Tensor:
    if states.is_cpu and len(each := states.numpy()) and not np.count_nonzero(each != each[0]):
        return vectors[int(each[0])]
    # A product with one-hot rows has a much cheaper gradient than a lookup.
    return (states[:, None] == torch.arange(len(Tokens), device=states.device)).to(vectors.dtype) @ vectors


class LeafNetwork(nn.Module):
    def __init__(self, schema: Schema, leaf: RequestBase) -> None:
        super().__init__()
        self.leaf = leaf
        leaf.extension.check_requirements(leaf.address)
        self.source = Source()
        self.gate = nn.Parameter(torch.ones(schema.d_model))
        with seeded(derive(schema.seed, leaf.address, "embedder")), checks.calling(leaf, "Embedder"):
            self.states = nn.Parameter(0.3 * torch.randn(len(Tokens), schema.d_model))
            # Nearly every position is valued, and a large vector that all share would drown what tells them apart.
            self.states.data[Tokens.valued] = 0
            self.embedder: EmbedderBase = leaf.extension.components["Embedder"](schema=schema, address=leaf.address)
        self.decoder: DecoderBase | None = None
        if leaf.reconstructed or leaf.embed:
            with seeded(derive(schema.seed, leaf.address, "decoder")), checks.calling(leaf, "Decoder"):
                decoder = leaf.extension.components["Decoder"](schema=schema, address=leaf.address)
                decoder.attach(self.embedder)
            self.decoder = decoder
        self.state_head = StateHead(schema.d_model) if leaf.reconstructed else None

    def term(self, field: TensorFieldBase, positions: Positions, items: int) -> Term:
        """What this leaf adds to each of its parent's items."""
        index = positions.present
        if positions.slots is not None:
            index = positions.slots if index is None else positions.slots[index]
        inputs, places = field.inputs(index), None
        if self.embedder.pointwise:
            inputs, places = _distinct(inputs)
        with checks.calling(self.leaf, "Embedder.forward"):
            parcel: Parcel = self.embedder(inputs)
        gate = self.gate
        checks.parcel(self.leaf, parcel, inputs.state.shape[0], gate.shape[0])
        vectors = parcel.payload + _state_vectors(self.states, inputs.state)
        if not (vectors.is_cpu and parcel.present.numpy().all()):
            vectors = torch.where(parcel.present[:, None], vectors, 0)
        vectors = vectors * gate
        if positions.present is None:
            return Term(vectors, places)
        # Skipped positions take a last row of zeros.
        rows = positions.present.new_full((items,), len(vectors))
        rows[positions.present] = torch.arange(len(vectors), device=rows.device) if places is None else places
        return Term(functional.pad(vectors, (0, 0, 0, 1)), rows)

    def decode(self, ancestors: Sequence[Tensor], positions: Positions) -> Prediction:
        """The prediction for the selected positions, from their ancestors' tokens, nearest first."""
        assert self.decoder is not None
        pooled = self.decoder.pool(ancestors)  # (selected, d_model)
        if positions.slots is not None:
            padded = pooled.new_zeros(math.prod(positions.shape), pooled.shape[1])
            pooled = padded.index_copy(0, positions.slots[positions.selected], pooled).unflatten(0, positions.shape)
        with checks.calling(self.leaf, "Decoder.decode"):
            payload = self.decoder.decode(pooled)
        checks.leading(self.leaf, "the result of Decoder.decode", payload, tuple(pooled.shape[:-1]))
        return Prediction(
            address=self.leaf.address,
            payload=payload,
            state=None if self.state_head is None else self.state_head(pooled),
            embedding=functional.normalize(pooled.float(), dim=-1) if self.leaf.embed else None,
        )
