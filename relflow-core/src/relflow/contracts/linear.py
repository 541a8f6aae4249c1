"""Short cuts for a datatype whose content is a few numbers, and whose modules are one linear layer each."""

from typing import ClassVar

from tensordict import TensorDict
from torch import Tensor, nn

from relflow.address import Address
from relflow.contracts.decoder import DecoderBase
from relflow.contracts.values import ValueEmbedder
from relflow.schema.tree import Schema


class LinearEmbedder(ValueEmbedder):
    """Embeds content of `width` numbers for each value. Encode them on a scale near one."""

    width: ClassVar[int] = 1

    def __init__(self, schema: Schema, address: Address) -> None:
        super().__init__(schema, address)
        self.linear = nn.Linear(self.width, schema.d_model)

    def vectors(self, content: Tensor) -> Tensor:
        vectors: Tensor = self.linear(content.to(self.linear.weight.dtype))
        return vectors


class LinearDecoder(DecoderBase):
    """Predicts `width` numbers for each position, as `payload["value"]` of the shape `(..., width)`."""

    width: ClassVar[int] = 1

    def __init__(self, schema: Schema, address: Address) -> None:
        super().__init__(schema, address)
        self.head = nn.Linear(schema.d_model, self.width)
        self.head.weight.data *= 0.1

    def decode(self, pooled: Tensor) -> TensorDict:
        return TensorDict({"value": self.head(pooled).float()}, pooled.shape[:-1])
