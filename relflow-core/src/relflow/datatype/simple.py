"""Base classes for the usual datatype: one whose values are each encoded on their own, and go through one layer."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, Self

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor, nn

from relflow.address import Address
from relflow.arrow.ragged import RaggedField
from relflow.datatype.decoder import DecoderBase
from relflow.datatype.embedder import EmbedderBase
from relflow.datatype.tensorfield import Context, TensorFieldBase
from relflow.schema.tree import Schema
from relflow.structs.packages import Parcel, TensorInput, mapped, taken
from relflow.tokens import Strata, Tokens


def states(field: RaggedField) -> Tensor:
    return torch.from_numpy(field.dense.astype(np.int64))


class ValueField(TensorFieldBase):
    """A TensorField that only has to `encode`. Content is zero wherever there is no value."""

    @classmethod
    @abstractmethod
    def encode(cls, field: RaggedField, request: Any, context: Context) -> Any:
        """One NumPy row for each of `field.values`, or a dict of such arrays. There may be no values."""

    @classmethod
    def new(
        cls,
        input: RaggedField,
        target: RaggedField,
        present: Tensor,
        trainable: Tensor,
        inferred: Tensor,
        address: Address,
        schema: Schema,
        strata: Strata,
        context: Context,
    ) -> Self:
        def content(field: RaggedField) -> Any:
            rows = cls.encode(field, schema.requests[address], context)
            if isinstance(rows, Mapping):
                return TensorDict({name: torch.from_numpy(field.place(rows[name])) for name in rows}, field.shape)
            return torch.from_numpy(field.place(rows))

        given = content(input)
        answers = content(target) if len(target.values) else mapped(given, torch.zeros_like, target.shape)
        return cls(
            state=states(input),
            content=given,
            present=present,
            trainable=trainable,
            inferred=inferred,
            targets=TensorDict({"state": states(target), "content": answers}, target.shape),
        )


class ValueEmbedder(EmbedderBase):
    """An Embedder that is only asked about positions with a value. The others get zeros."""

    def __init__(self, schema: Schema, address: Address) -> None:
        super().__init__(schema, address)
        self._d_model = schema.d_model

    @abstractmethod
    def vectors(self, content: Any) -> Tensor:
        """`(values, d_model)`, for content of the shape `(values, ...)`."""

    def forward(self, inputs: TensorInput) -> Parcel:
        valued = (inputs.state == Tokens.valued).nonzero()[:, 0] if inputs.valued is None else inputs.valued
        if len(valued) == len(inputs.state):
            return self.parcel(self.vectors(inputs.content))
        if not len(valued) and (self.pointwise or not torch.is_grad_enabled()):
            return self.parcel(torch.zeros(len(inputs.state), self._d_model, device=valued.device))
        vectors = self.vectors(taken(inputs.content, valued, axes=1))
        return self.parcel(vectors.new_zeros(len(inputs.state), vectors.shape[-1]).index_copy(0, valued, vectors))


class LinearEmbedder(ValueEmbedder):
    """Embeds `(values, width)` content with one layer, `linear`. Encode it on a scale near one.

    An Export needs no `embed` for it. Nor does a `LinearGroup` need any method, if `width` is 1.
    """

    width: ClassVar[int] = 1

    def __init__(self, schema: Schema, address: Address) -> None:
        super().__init__(schema, address)
        self.linear = nn.Linear(self.width, schema.d_model)

    def vectors(self, content: Tensor) -> Tensor:
        vectors: Tensor = self.linear(content.to(self.linear.weight.dtype))
        return vectors


def embeds_as(embedder: EmbedderBase, base: type[ValueEmbedder]) -> bool:
    """Whether `embedder` leaves all of its arithmetic to `base`, so that a Group or an Export can repeat it."""
    steps = ("bind", "forward", "vectors")
    return isinstance(embedder, base) and all(getattr(type(embedder), step) is getattr(base, step) for step in steps)


class LinearDecoder(DecoderBase):
    """Predicts `width` numbers for each position with one layer, `head`. `payload["value"]` is `(..., width)`."""

    width: ClassVar[int] = 1

    def __init__(self, schema: Schema, address: Address) -> None:
        super().__init__(schema, address)
        self.head = nn.Linear(schema.d_model, self.width)
        self.head.weight.data *= 0.1

    def decode(self, pooled: Tensor) -> TensorDict:
        return TensorDict({"value": self.head(pooled).float()}, pooled.shape[:-1])
