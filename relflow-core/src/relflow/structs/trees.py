"""Content is a Tensor or a TensorDict of them. These treat both alike."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from tensordict import TensorDict, TensorDictBase
from torch import Tensor


def tensors_in(content: Any) -> Iterator[Tensor]:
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
