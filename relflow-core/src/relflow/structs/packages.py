"""What an embedder is given and returns, and what a decoder's result travels in."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from relflow.address import Address
from relflow.structs.geometry import Movable

__all__ = ["Parcel", "Prediction", "TensorInput"]


@dataclass(frozen=True, eq=False)
class TensorInput(Movable):
    """The present positions of one leaf. It holds no target and no loss bit.

    `state` and `content` have them along one axis, and `members` is the TensorField's.
    """

    state: Tensor  # (present,) Tokens values
    content: Any  # a Tensor or a TensorDict, (present, ...)
    members: Tensor | None = None  # the flat values that `content` points into, for values of varying size
    valued: Tensor | None = None  # the indices of the positions that have a value, if they have been worked out


@dataclass(frozen=True, eq=False)
class Parcel:
    """Vectors on their way from a leaf to its parent, as `payload`. `EmbedderBase.parcel` makes one."""

    payload: Tensor  # (present, d_model)
    present: Tensor  # (present,) bool
    origin: Address
    destination: Address


@dataclass(frozen=True, eq=False)
class Prediction:
    """One leaf's decoded positions: its `address`, and as `payload` the TensorDict that `decode` returned.

    In a shared vocabulary, `new_labels` has the batch's unknown labels that -2, -3 and so on stand for. Unknown answers
    are among them, so use it only to name labels that the record holds.

    `blend` is None unless the target has members beside the network. Call `blended`, which allows for that.
    """

    address: Address
    payload: Any
    state: Tensor | None = None  # (..., len(Tokens)) logits, owned by the runtime
    embedding: Tensor | None = None  # (..., d_model) of unit length, if the leaf has embed=True
    new_labels: Sequence[Any] = ()
    blend: Callable[[Tensor], Tensor] | None = None

    def blended(self, scores: Tensor) -> Tensor:
        """The whole model's scores, from the network's for all of these positions. See `DecoderBase.task`."""
        return scores if self.blend is None else self.blend(scores)


def tensors_in(content: Any) -> Iterator[Tensor]:
    """The tensors of some content, which is a Tensor or a TensorDict of them."""
    if isinstance(content, Tensor):
        yield content
    elif isinstance(content, Mapping | TensorDictBase):
        for member in content.values():
            yield from tensors_in(member)
    else:
        yield content


def mapped(content: Any, change: Callable[[Tensor], Tensor], leading: tuple[int, ...]) -> Any:
    """`content` with every tensor changed, which leaves each with the `leading` shape."""
    if isinstance(content, Tensor):
        return change(content)
    return TensorDict({name: mapped(member, change, leading) for name, member in content.items()}, batch_size=leading)


def taken(content: Any, index: Tensor, axes: int) -> Any:
    """The positions at `index`, counted flat through the first `axes` axes."""
    return mapped(content, lambda tensor: tensor.flatten(0, axes - 1).index_select(0, index), (len(index),))
