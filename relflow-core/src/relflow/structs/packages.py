"""What an embedder is given and returns, and what a decoder's result travels in."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from relflow.address import Address
from relflow.structs.geometry import Movable

__all__ = ["Parcel", "Prediction", "TensorInput"]


@dataclass(frozen=True, eq=False)
class TensorInput(Movable):
    """The present positions of one leaf. It holds no target and no loss bit."""

    state: Tensor  # (present,) Tokens values
    content: Any  # a Tensor or a TensorDict, (present, ...)
    members: Tensor | None = None  # the flat values that `content` points into, for values of varying size
    valued: Tensor | None = None  # the indices of the positions that have a value, if they have been worked out


@dataclass(frozen=True, eq=False)
class Parcel:
    """Vectors on their way from a leaf to its parent."""

    payload: Tensor  # (present, d_model)
    present: Tensor  # (present,) bool
    origin: Address
    destination: Address


@dataclass(frozen=True, eq=False)
class Prediction:
    """One leaf's decoded positions."""

    address: Address
    payload: Any  # the TensorDict that `decode` returned
    state: Tensor | None = None  # (..., len(Tokens)) logits, owned by the runtime
    embedding: Tensor | None = None  # (..., d_model) of unit length, if the leaf has embed=True
    new_labels: Sequence[Any] = ()  # in a shared vocabulary, the batch's unknown labels that -2, -3, ... stand for
