"""From a leaf's encoded input to vectors of the model's width."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

from torch import Tensor, nn

from relflow.address import Address
from relflow.datatype.tensorfield import TensorFieldBase
from relflow.schema.tree import Schema
from relflow.structs.packages import Parcel, TensorInput
from relflow.tokens import Strata


class EmbedderBase(nn.Module, ABC):
    """The network adds an embedding of each position's state, so an embedder only has to express content.

    Attributes:
        address: The field's address.
        request: The field's options.
        pointwise: Promises that a vector follows from its own position's state and content alone. On a CPU, equal
            inputs of one number may then share one. It is inherited, so set it back to False in a subclass that adds
            dropout, noise or statistics of the batch.
        binds_measures: Whether `bind` gives the field `measures`, whose mean and last for each kind then add to a
            target's score.
        blank_when_hidden: Promises that a hidden position keeps the state `masked` and gets zeros, and that `bind`
            does nothing else for it in a prediction. A packed field that is always hidden is then never embedded, and
            `predict` neither encodes nor binds it.
    """

    pointwise: ClassVar[bool] = False
    binds_measures: bool = False
    blank_when_hidden: bool = False

    def __init__(self, schema: Schema, address: Address) -> None:
        super().__init__()
        self.address = self.origin = address
        self.request = schema.requests[address]
        self.destination: Address = self.request.parent.address

    @property
    def context(self) -> Any:
        """A resource that is safe to use in a data worker, such as a tokenizer. It becomes `context.state`."""
        return None

    def bind(self, field: Any, strata: Strata) -> TensorFieldBase:
        """Resolve a field against learned state, in the model's process, before `learn` and the forward pass."""
        return field  # type: ignore[no-any-return]

    @abstractmethod
    def forward(self, inputs: TensorInput) -> Parcel:
        """One vector for each present position."""

    def parcel(self, payload: Tensor) -> Parcel:
        """`payload` on its way to this leaf's parent, with every position present."""
        present = payload.new_ones(payload.shape[:1], dtype=bool)  # type: ignore[call-overload]
        return Parcel(payload=payload, present=present, origin=self.origin, destination=self.destination)

    def embed(self, field: TensorFieldBase) -> Parcel:
        """`forward` in the field's own geometry, with zeros where nothing is present."""
        index = field.present.flatten().nonzero()[:, 0]
        compact: Parcel = self(field.inputs(index))
        width = compact.payload.shape[-1]
        payload = compact.payload.new_zeros(field.present.numel(), width).index_copy(0, index, compact.payload)
        present = compact.present.new_zeros(field.present.numel()).index_copy(0, index, compact.present)
        shape = field.present.shape
        return Parcel(payload.view(*shape, width), present.view(shape), compact.origin, compact.destination)
