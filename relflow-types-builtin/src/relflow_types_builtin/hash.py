"""Hash: an identifier of which the model learns only whether it equals another in the same record."""

from typing import Any, Literal

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray
from torch import Tensor

import relflow as rf
from relflow_types_builtin.labels import options

hash_ = rf.Extension(name="hash", types=(str, int | float, bytes), packed=True)

_BITS = 32
_STRIDE = np.uint64(0x9E3779B97F4A7C15)


@hash_.register
class Request(rf.RequestBase):
    """An identifier, as an input only. Nothing is stored, so a new one works as well as one that training met."""

    type: Literal["hash"] = "hash"


def _mix(bits: Any) -> Any:
    """The SplitMix64 finaliser, for an array or a symbol of uint64. Python's own `hash` differs between processes."""
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


@hash_.register
class TensorField(rf.ValueField):
    @classmethod
    def encode(cls, field: rf.RaggedField, request: Request, context: rf.Context) -> NDArray[np.int64]:
        values = options.as_labels(field).values
        if not len(values):
            return np.zeros(0, dtype=np.int64)
        # An integer is hashed as its digits, so that neither its width nor a trip through a text file matters.
        spelled = (values.cast(pa.large_string()) if pa.types.is_integer(values.type) else values).cast(
            pa.large_binary()
        )
        _, offsets, data = spelled.buffers()
        ends = np.frombuffer(offsets, np.int64, len(spelled) + 1, 8 * spelled.offset)
        octets, ends = np.frombuffer(data or b"", np.uint8)[ends[0] : ends[-1]], ends - ends[0]
        # Each byte draws 64 bits by its value, its place and the salt. An identifier's hash comes from their sum.
        places = np.arange(len(octets)) - np.repeat(ends[:-1], np.diff(ends))
        salt = np.uint64(context.salt)
        draws = _mix((256 * places + octets + 1).astype(np.uint64) * _STRIDE + salt)
        sums = np.concatenate([np.zeros(1, np.uint64), draws.cumsum()])
        return np.asarray(_mix(np.diff(sums[ends]) + salt)).view(np.int64)


@hash_.register
class Embedder(rf.ValueEmbedder):
    """Each channel is a bit of the hash. The map has no weights, so equal ids look alike in every field."""

    bit: Tensor

    def __init__(self, schema: rf.Schema, address: rf.Address) -> None:
        super().__init__(schema, address)
        self.register_buffer("bit", torch.arange(schema.d_model) % _BITS, persistent=False)

    def vectors(self, content: Tensor) -> Tensor:
        # Larger than other content: at ±0.3 or ±0.6, a match between sibling branches was not learned.
        return 2.0 * ((content[:, None] >> self.bit) & 1) - 1


@hash_.register
class Export(rf.ExportBase):
    def embed(self, source: rf.Source) -> rf.Symbol:
        graph, (octets, items) = source.graph, source.bytes()
        sizes = graph.full([items.size()], 1, np.int64).added(items, source.count)
        places = graph.arange(items.size()) - (sizes.cumsum() - sizes)[items]
        draws = _mix((places * 256 + octets + 1).cast(np.uint64) * _STRIDE + source.salt)
        hashes = _mix(draws.added(items, source.count) + source.salt)
        bits = ((hashes.unsqueeze() >> self.embedder.bit) % 2).cast(np.float32)
        vectors: rf.Symbol = bits * 2 - 1
        return vectors
