"""One leaf: its datatype's modules, and the parts around them that every datatype shares."""

import math
from collections.abc import Sequence
from typing import Any

import pyarrow as pa
import torch
from torch import Tensor, nn
from torch.nn import functional

from relflow.datatype import checks
from relflow.datatype.decoder import DecoderBase
from relflow.datatype.embedder import EmbedderBase
from relflow.datatype.pointer import Held
from relflow.errors import SchemaError
from relflow.growth.extra_state import Stored, from_bytes, to_bytes
from relflow.growth.vocabulary import Vocabulary
from relflow.random_draws import derive
from relflow.schema.nodes import RequestBase
from relflow.schema.tree import Schema
from relflow.structs.geometry import Positions
from relflow.structs.packages import Parcel, Prediction, mapped
from relflow.tokens import MASKED, STATES, Tokens
from relflow_runtime.network.label_layers import KindPool, LabelCounts, Match
from relflow_runtime.network.layout import LeafInput
from relflow_runtime.network.torch_state import seeded


def key_of(address: str) -> str:
    """An address as one segment of a `state_dict()` key. JSON Pointer leaves `~2` free for the dot."""
    return address.replace(".", "~2")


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
        self.weight = nn.Parameter(torch.zeros(STATES, width))
        self.register_buffer("counts", torch.zeros(STATES, dtype=torch.int64))

    def forward(self, pooled: Tensor) -> Tensor:
        return functional.linear(pooled, self.weight) + self.prior()

    def prior(self) -> Tensor:
        return (self.counts + 0.01).log()


class LeafNetwork(nn.Module):
    def __init__(self, schema: Schema, leaf: RequestBase) -> None:
        super().__init__()
        self.leaf = leaf
        leaf.extension.check_requirements(leaf.address)
        self.source = Source()
        self.gate = nn.Parameter(torch.ones(schema.d_model))
        with seeded(derive(schema.seed, leaf.address, "embedder")), checks.calling(leaf, "Embedder"):
            self.states = nn.Parameter(0.3 * torch.randn(STATES, schema.d_model))
            # Nearly every position is valued, and a large vector that all share would drown what tells them apart.
            self.states.data[Tokens.valued] = 0
            self.embedder: EmbedderBase = leaf.extension.components["Embedder"](schema=schema, address=leaf.address)
        if leaf.vocabulary_name is not None:
            if self.vocabulary is None:
                raise SchemaError.at(
                    leaf.address, f"a {leaf._title()} learns no labels to share. Leave out vocabulary=."
                )
            self.vocabulary.rename(leaf.vocabulary_name, leaf.address)
        with seeded(derive(schema.seed, leaf.address, "sharing")):
            holds = leaf.vocabulary_name is not None and not leaf.always_hidden
            #: Tells a decoder that points which field holds a label.
            self.role = nn.Parameter(0.3 * torch.randn(schema.d_model)) if holds else None
            matches = {
                key_of(each.address): Match(schema.d_model, len(each.enclosing_scopes) < len(leaf.enclosing_scopes))
                for each in leaf.matched_leaves
            }
            self.kinds = KindPool(schema.d_model) if self.tells_kinds(schema) else None
            self.matches = nn.ModuleDict(matches) if matches else None
        targets = self.counted_for(schema)
        self.counts = nn.ModuleDict({key_of(each.address): LabelCounts() for each in targets}) if targets else None
        self.decoder: DecoderBase | None = None
        if leaf.reconstructed or leaf.embed:
            with seeded(derive(schema.seed, leaf.address, "decoder")), checks.calling(leaf, "Decoder"):
                decoder = leaf.extension.components["Decoder"](schema=schema, address=leaf.address)
                decoder.attach(self.embedder)
            self.decoder = decoder
        self.state_head = StateHead(schema.d_model) if leaf.reconstructed else None

    @property
    def vocabulary(self) -> Vocabulary | None:
        found = getattr(self.embedder, "vocabulary", None)
        return found if isinstance(found, Vocabulary) else None

    def counted_for(self, schema: Schema) -> tuple[RequestBase, ...]:
        """The targets that this leaf has a direct path to."""
        counts = self.vocabulary is not None or self.embedder.binds_measures
        return schema.counted.get(self.leaf.address, ()) if counts else ()

    def tells_kinds(self, schema: Schema) -> bool:
        return self.vocabulary is not None and self.leaf.address in schema.kinds

    def blank(self, items: int) -> Tensor:
        """What `forward` would give, if the leaf is among `Network.blank`."""
        return (self.states[MASKED] * self.gate).expand(items, -1)

    def forward(self, given: LeafInput) -> Tensor:
        """What this leaf adds to its parent's items."""
        inputs, gate = given.inputs, self.gate
        with checks.calling(self.leaf, "Embedder.forward"):
            parcel: Parcel = self.embedder(inputs)
        checks.parcel(self.leaf, parcel, inputs.state.shape[0], gate.shape[0])
        if given.state is None:
            # A product with one-hot rows has a much cheaper gradient than a lookup.
            states = (inputs.state[:, None] == torch.arange(STATES, device=gate.device)).to(gate.dtype) @ self.states
        else:
            states = self.states[given.state]
        vectors = torch.where(parcel.present[:, None], parcel.payload + states, 0) * gate
        return functional.pad(vectors, (0, 0, 0, 1)) if given.shared else vectors

    def decode(
        self,
        ancestors: Sequence[Tensor],
        positions: Positions,
        held: Held | None,
        new_labels: Sequence[Any],
        counted: Tensor | None,
    ) -> Prediction:
        """The prediction for the selected positions, from their ancestors' tokens, nearest first."""
        decoder, state_head = self.decoder, self.state_head
        assert decoder is not None
        packed = decoder.pool(ancestors)  # (selected, d_model)
        pooled = _in_geometry(packed, positions)
        with checks.calling(self.leaf, "Decoder.decode"):
            payload = decoder.decode(pooled)
        checks.leading(self.leaf, "the result of Decoder.decode", payload, tuple(pooled.shape[:-1]))
        if counted is not None:
            score = checks.score(self.leaf, payload, decoder.score_member, tuple(pooled.shape[:-1]))
            payload[decoder.score_member] = score + _in_geometry(counted, positions)
        point = None if held is None else getattr(decoder, "point", None)
        with checks.calling(self.leaf, "Decoder.point"):
            pointed = None if point is None else point(packed, held)
        if pointed is not None:
            checks.leading(self.leaf, "the result of Decoder.point", pointed, (len(packed),))
            payload.update(mapped(pointed, lambda rows: _in_geometry(rows, positions), pooled.shape[:-1]))
        return Prediction(
            address=self.leaf.address,
            payload=payload,
            state=None if state_head is None else state_head(pooled),
            embedding=functional.normalize(pooled.float(), dim=-1) if self.leaf.embed else None,
            new_labels=new_labels,
        )


def _in_geometry(rows: Tensor, positions: Positions) -> Tensor:
    """The rows of the selected positions, in the shape that the leaf's datatype works in."""
    if positions.slots is None:
        return rows
    padded = rows.new_zeros(math.prod(positions.shape), *rows.shape[1:])
    return padded.index_copy(0, positions.slots[positions.selected], rows).view(*positions.shape, *rows.shape[1:])
